"""One run as one HTML file: the page, with the answers that it would have asked a server for."""

import base64
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from treadle.dashboard import episodes
from treadle.dashboard.overview import other_metrics, overview
from treadle.dashboard.page import TYPES, page
from treadle.dashboard.runs import CLIP_TYPES, StoredRun, Unreadable
from treadle.dashboard.timing import timing

T = TypeVar("T")

STEPS_SAMPLED, HELD_OUT_ROWS, CLIPS = 10, 4, 4
MOST_BYTES = 6 * 2**20  # of episodes with their images, and as much again of clips


def report(run: StoredRun) -> str:
    summary, shown = run.summary(), overview(run, None, None)
    paths = {
        clip["name"]: run.within(run.folder.path / clip["name"])
        for clip in _spread(shown["clips"], CLIPS)
    }
    files = {
        name: _inlined(path)
        for name, path in paths.items()
        if path.stat().st_size < MOST_BYTES / CLIPS
    }
    snapshot = {
        "runs": [{"name": run.name, **summary}],
        "overview": shown | {"clips": [clip for clip in shown["clips"] if clip["name"] in files]},
        "metrics": other_metrics(run, None, None),
        "time": timing(run, None, None),
        "files": files,
    }
    try:
        snapshot |= _sample(run, files)
    except Unreadable as error:
        snapshot["facets"] = {"error": str(error)}
    return page(f"{run.name} · Treadle", _inlined, "data:", snapshot)


def _inlined(path: Path) -> str:
    return f"data:{(TYPES | CLIP_TYPES)[path.suffix]};base64,{base64.b64encode(path.read_bytes()).decode()}"


def _spread(items: Sequence[T], count: int) -> list[T]:
    """With the first and the last."""
    return (
        list(items)
        if len(items) <= count
        else [items[n * (len(items) - 1) // (count - 1)] for n in range(count)]
    )


def _sample(run: StoredRun, files: dict[str, str]) -> dict[str, Any]:
    """A few held-out rows before and after, and groups from all over the run. Their images go into `files`."""
    facets = episodes.facets(run)
    held_out = [name for name in facets["labels"]["split"] if name != "train"][:1]
    ends = [
        (split, row, order)
        for split in held_out
        for row in range(HELD_OUT_ROWS)
        for order in ("newest", "oldest")
    ]
    steps = _spread(range(facets["first"] or 0, (facets["last"] or 0) + 1), STEPS_SAMPLED)
    selections = [
        episodes.Selection(split="train", first=step, order="oldest") for step in reversed(steps)
    ]
    selections += [
        episodes.Selection.model_validate({"split": s, "row": r, "order": o}) for s, r, o in ends
    ]
    groups, room = {}, MOST_BYTES
    for first in (
        own for selection in selections for own in episodes.page(run, selection)["episodes"][:1]
    ):
        group = episodes.group(run, first["id"])
        images = {digest: episodes.image(run, digest) for digest in _digests(group) - files.keys()}
        if (size := len(json.dumps([group, images]))) <= room:
            groups[group["episodes"][0]["id"]], room = group, room - size
            files |= images
    return {"facets": facets, "groups": sorted(groups.values(), key=lambda own: -own["step"])}


def _digests(group: dict[str, Any]) -> set[str]:
    messages = [
        own
        for episode in group["episodes"]
        for thread in episode["threads"]
        for own in thread["messages"]
    ]
    return {
        image
        for message in messages
        for image in message.get("images", ())
        if image.startswith("sha256:")
    }
