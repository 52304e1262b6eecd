"""Writes one run as one HTML file: the page, with the answers that a server would have given."""

import base64
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from treadle.dashboard import episodes
from treadle.dashboard.episodes import Selection
from treadle.dashboard.overview import other_metrics, overview
from treadle.dashboard.page import ASSET_TYPES, page
from treadle.dashboard.runs import CLIP_TYPES, StoredRun, Unreadable
from treadle.dashboard.timing import timing
from treadle.runtime.groups import TRAIN, VALIDATION

T = TypeVar("T")

SAMPLED_STEPS = 10
HELD_OUT_ROWS = 4
MAX_CLIPS = 4
# This much is for episodes with their images, and as much again for clips.
MAX_BYTES = 6 * 2**20


def report(run: StoredRun) -> str:
    """Return the HTML of a report that needs no server and no other file."""
    summary = run.summary()
    run_overview = overview(run, first=None, last=None)
    # The data URL of each clip and image, by name.
    files = _clip_files(run, run_overview["clips"])
    run_overview["clips"] = [clip for clip in run_overview["clips"] if clip["name"] in files]
    snapshot = {
        "runs": [{"name": run.name, **summary}],
        "overview": run_overview,
        "metrics": other_metrics(run, first=None, last=None),
        "time": timing(run, first=None, last=None),
        "files": files,
    }
    try:
        facets = episodes.facets(run)
        groups, images = _sample_groups(run, facets)
    except Unreadable as error:
        snapshot["facets"] = {"error": str(error)}
    else:
        snapshot["facets"] = facets
        snapshot["groups"] = groups
        files.update(images)
    return page(
        f"{run.name} · Treadle", url_of=_data_url, allowed_source="data:", snapshot=snapshot
    )


def _data_url(path: Path) -> str:
    media_type = (ASSET_TYPES | CLIP_TYPES)[path.suffix]
    return f"data:{media_type};base64,{base64.b64encode(path.read_bytes()).decode()}"


def _evenly_spaced(items: Sequence[T], count: int) -> list[T]:
    """Return at most `count` items, including the first and the last."""
    if len(items) <= count:
        return list(items)
    last = len(items) - 1
    return [items[number * last // (count - 1)] for number in range(count)]


def _clip_files(run: StoredRun, clips: list[dict[str, Any]]) -> dict[str, str]:
    files = {}
    for clip in _evenly_spaced(clips, MAX_CLIPS):
        path = run.checked_path(run.folder.path / clip["name"])
        if path.stat().st_size < MAX_BYTES / MAX_CLIPS:
            files[clip["name"]] = _data_url(path)
    return files


def _sample_groups(
    run: StoredRun, facets: dict[str, Any]
) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """Return as many of the sampled groups as fit, the newest first, and their images by digest."""
    groups = {}
    images: dict[str, str] = {}
    bytes_left = MAX_BYTES
    for selection in _selections(facets):
        matches = episodes.page(run, selection)["episodes"]
        if not matches:
            continue
        group = episodes.group(run, matches[0]["id"])
        new_digests = _image_digests(group) - images.keys()
        new_images = {digest: episodes.image_url(run, digest) for digest in new_digests}
        size = len(json.dumps([group, new_images]))
        if size <= bytes_left:
            # Two selections can lead to one group, which its first episode identifies.
            groups[group["episodes"][0]["id"]] = group
            images.update(new_images)
            bytes_left -= size
    return sorted(groups.values(), key=lambda group: -group["step"]), images


def _selections(facets: dict[str, Any]) -> Iterator[Selection]:
    """Select groups from all over the run, and then a few held-out rows before and after."""
    first_step = facets["first"] or 0
    last_step = facets["last"] or 0
    steps = _evenly_spaced(range(first_step, last_step + 1), SAMPLED_STEPS)
    for step in reversed(steps):
        yield Selection(split="train", first=step, order="oldest")

    held_out_splits = [
        split for split in facets["labels"]["split"] if split not in (TRAIN, VALIDATION)
    ]
    if not held_out_splits:
        return
    for row in range(HELD_OUT_ROWS):
        yield Selection(split=held_out_splits[0], row=row, order="newest")
        yield Selection(split=held_out_splits[0], row=row, order="oldest")


def _image_digests(group: dict[str, Any]) -> set[str]:
    images: set[str] = set()
    for episode in group["episodes"]:
        for thread in episode["threads"]:
            for message in thread["messages"]:
                images.update(message.get("images", ()))
    return {image for image in images if image.startswith("sha256:")}
