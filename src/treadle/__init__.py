"""Treadle: reinforcement learning for language models."""

import importlib
from typing import TYPE_CHECKING, Any

from treadle.errors import Interrupted, LimitReached, RunFailed, UserError

if TYPE_CHECKING:
    from treadle.launch.checking import check
    from treadle.launch.evaluation import evaluate
    from treadle.launch.exporting import export
    from treadle.launch.run import Run
    from treadle.launch.scaffold import init
    from treadle.launch.training import resume, train
    from treadle.tasks.episode import Episode, Reply

__all__ = [
    "Episode",
    "Interrupted",
    "LimitReached",
    "Reply",
    "Run",
    "RunFailed",
    "UserError",
    "check",
    "evaluate",
    "export",
    "init",
    "resume",
    "train",
]

# Imported on first use, so that `import treadle` costs a reward's process and `treadle --help` nothing.
_HOMES = {
    "Episode": "tasks.episode",
    "Reply": "tasks.episode",
    "Run": "launch.run",
    "check": "launch.checking",
    "evaluate": "launch.evaluation",
    "export": "launch.exporting",
    "init": "launch.scaffold",
    "resume": "launch.training",
    "train": "launch.training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'treadle' has no attribute '{name}'")
    return getattr(importlib.import_module(f"treadle.{_HOMES[name]}"), name)
