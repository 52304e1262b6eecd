"""Treadle: reinforcement learning for language models and control."""

import importlib
from typing import TYPE_CHECKING, Any

from treadle.errors import Interrupted, LimitReached, RunFailed, StaleRead, ToolError, UserError

if TYPE_CHECKING:
    from treadle import events
    from treadle.domains.language.merging import merge
    from treadle.domains.language.prediction.model import LanguageModel
    from treadle.launch.dashboard import report, ui
    from treadle.launch.exporting import export
    from treadle.launch.predicting import chat, predict
    from treadle.launch.remote.joining import worker
    from treadle.launch.remote.planning import plan
    from treadle.launch.rollouts import rollout
    from treadle.launch.run import Run
    from treadle.launch.scaffold import init
    from treadle.launch.serving.serve import serve
    from treadle.launch.studies.study import Study
    from treadle.launch.studies.tuning import tune
    from treadle.launch.training import resume, train
    from treadle.launch.using import check, evaluate, load
    from treadle.lm.prediction.forms import Prediction
    from treadle.lm.reward_model import RewardModel
    from treadle.tasks.chat import Reply
    from treadle.tasks.episode import Episode
    from treadle.tasks.role import Role
    from treadle.tasks.sandbox.sandbox import Sandbox
    from treadle.tasks.tools.local import search_tool, sql_tool
    from treadle.tasks.tools.mcp import MCP

__all__ = [
    "MCP",
    "Episode",
    "Interrupted",
    "LanguageModel",
    "LimitReached",
    "Prediction",
    "Reply",
    "RewardModel",
    "Role",
    "Run",
    "RunFailed",
    "Sandbox",
    "StaleRead",
    "Study",
    "ToolError",
    "UserError",
    "chat",
    "check",
    "evaluate",
    "events",
    "export",
    "init",
    "load",
    "merge",
    "plan",
    "predict",
    "report",
    "resume",
    "rollout",
    "search_tool",
    "serve",
    "sql_tool",
    "train",
    "tune",
    "ui",
    "worker",
]

# Each name's module is imported on first use, so that `import treadle` is quick in a reward's
# process and for `treadle --help`.
_MODULES = {
    "Episode": "tasks.episode",
    "LanguageModel": "domains.language.prediction.model",
    "MCP": "tasks.tools.mcp",
    "Prediction": "lm.prediction.forms",
    "Reply": "tasks.chat",
    "RewardModel": "lm.reward_model",
    "Role": "tasks.role",
    "Run": "launch.run",
    "Sandbox": "tasks.sandbox.sandbox",
    "Study": "launch.studies.study",
    "chat": "launch.predicting",
    "check": "launch.using",
    "evaluate": "launch.using",
    "export": "launch.exporting",
    "init": "launch.scaffold",
    "load": "launch.using",
    "merge": "domains.language.merging",
    "plan": "launch.remote.planning",
    "predict": "launch.predicting",
    "report": "launch.dashboard",
    "resume": "launch.training",
    "rollout": "launch.rollouts",
    "search_tool": "tasks.tools.local",
    "serve": "launch.serving.serve",
    "sql_tool": "tasks.tools.local",
    "train": "launch.training",
    "tune": "launch.studies.tuning",
    "ui": "launch.dashboard",
    "worker": "launch.remote.joining",
}


def __getattr__(name: str) -> Any:
    if name == "events":
        return importlib.import_module("treadle.events")
    if name not in _MODULES:
        raise AttributeError(f"module 'treadle' has no attribute '{name}'")
    return getattr(importlib.import_module(f"treadle.{_MODULES[name]}"), name)
