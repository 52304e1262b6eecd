"""Treadle: reinforcement learning for language models and control."""

import importlib
from typing import TYPE_CHECKING, Any

from treadle.errors import Interrupted, LimitReached, RunFailed, UserError

if TYPE_CHECKING:
    from treadle.launch.run import Run
    from treadle.launch.scaffold import init
    from treadle.launch.training import resume, train
    from treadle.launch.using import check, evaluate, export, load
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
    "load",
    "resume",
    "train",
]

# Imported on first use, so that `import treadle` costs a reward's process and `treadle --help` nothing.
_HOMES = {
    "Episode": "tasks.episode",
    "Reply": "tasks.episode",
    "Run": "launch.run",
    "check": "launch.using",
    "evaluate": "launch.using",
    "export": "launch.using",
    "init": "launch.scaffold",
    "load": "launch.using",
    "resume": "launch.training",
    "train": "launch.training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'treadle' has no attribute '{name}'")
    return getattr(importlib.import_module(f"treadle.{_HOMES[name]}"), name)
