"""Writes a run or a comparison as one HTML file: the page, with a server's answers inside it."""

import base64
import json
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from treadle.dashboard import episodes
from treadle.dashboard.clips import CLIP_TYPES
from treadle.dashboard.evaluations import evaluation, evaluation_list
from treadle.dashboard.groups import group as read_group
from treadle.dashboard.holdings import facets as read_facets
from treadle.dashboard.outcome import outcome
from treadle.dashboard.overview import other_metrics, overview
from treadle.dashboard.page import ASSET_TYPES, page
from treadle.dashboard.queries import EvaluationQuery, RepliesQuery, Selection
from treadle.dashboard.replies import replies
from treadle.dashboard.run_list import RunList
from treadle.dashboard.runs import StoredRun, Unreadable
from treadle.dashboard.timing import timing
from treadle.runtime.groups import TRAIN, VALIDATION

T = TypeVar("T")

SAMPLED_STEPS = 10
HELD_OUT_ROWS = 4
MAX_CLIPS = 4
# A report has so many rows of the replies before and after, and of the newest evaluation.
LISTED_ROWS = 200
# This much is for episodes with their images, and as much again for clips.
MAX_BYTES = 6 * 2**20


def report(run: StoredRun) -> str:
    """Return the HTML of a report that needs no server and no other file."""
    run_overview = overview(run, first=None, last=None)
    # The data URL of each clip and image, by name.
    files = _clip_files(run, run_overview["clips"])
    run_overview["clips"] = [clip for clip in run_overview["clips"] if clip["name"] in files]
    snapshot = {
        "runs": [RunList().entry(run)],
        "outcome": outcome(run),
        "overview": run_overview,
        "metrics": other_metrics(run, first=None, last=None),
        "time": timing(run, first=None, last=None),
        "evaluations": evaluation_list(run),
        "evaluation": _or_error(lambda: evaluation(run, EvaluationQuery(shown=LISTED_ROWS))),
        "files": files,
    }
    if run.summary()["kind"] == "language":
        snapshot["replies"] = _or_error(lambda: replies(run, RepliesQuery(shown=LISTED_ROWS)))
    try:
        facets = read_facets(run)
        groups, images = _sample_groups(run, facets)
    except Unreadable as error:
        snapshot["facets"] = {"error": str(error)}
        snapshot["groups"] = []
    else:
        snapshot["facets"] = facets
        snapshot["groups"] = groups
        files.update(images)
    return _page_with(snapshot, title=run.name)


def comparison_report(comparison: dict[str, Any], runs: list[dict[str, Any]]) -> str:
    """Return the HTML of a comparison, with its runs' lines of the list."""
    return _page_with({"runs": runs, "compare": comparison}, title="Comparison")


def _page_with(snapshot: dict[str, Any], title: str) -> str:
    dated = snapshot | {"saved_at": datetime.now(UTC).isoformat(timespec="seconds")}
    return page(f"{title} · Treadle", url_of=_data_url, allowed_source="data:", snapshot=dated)


def _or_error(read: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Return a view's answer, or the error that the page shows in its place."""
    try:
        return read()
    except Unreadable as error:
        return {"error": str(error)}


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
        group = read_group(run, matches[0]["id"])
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
