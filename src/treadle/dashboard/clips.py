"""Finds the films of a control run's episodes."""

import re
from typing import Any

from treadle.dashboard.runs import StoredRun

CLIP_TYPES = {".gif": "image/gif", ".mp4": "video/mp4"}


def clips(run: StoredRun) -> list[dict[str, Any]]:
    """Return the evaluations' clips in order, then any that `treadle eval --video` left."""
    evaluation_clips: list[dict[str, Any]] = []
    other_clips: list[dict[str, Any]] = []
    for path in sorted([*run.folder.clips.glob("*"), *run.folder.path.glob("*")]):
        if path.suffix not in CLIP_TYPES or not run.contains(path):
            continue
        name = path.relative_to(run.folder.path).as_posix()
        match = re.fullmatch(r"step-([0-9]+)", path.stem)
        if match:
            evaluation_clips.append({"name": name, "step": int(match[1])})
        else:
            other_clips.append({"name": name, "step": None})
    evaluation_clips.sort(key=lambda clip: clip["step"])
    return evaluation_clips + other_clips
