"""Puts each held-out row's replies at two steps side by side, with the confusions of labels."""

import sqlite3
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.algorithms.classification import (
    Prediction,
    label_key,
    label_report,
    look_like_labels,
)
from treadle.algorithms.estimates import TOLERANCE
from treadle.dashboard.database import open_database
from treadle.dashboard.holdings import removed_episodes
from treadle.dashboard.queries import RepliesQuery
from treadle.dashboard.runs import StoredRun, number_in, parse_json
from treadle.dashboard.scores import VALIDATION_ROWS, Scores, held_out_scores
from treadle.runtime.groups import TRAIN, VALIDATION
from treadle.runtime.security.redaction import redact
from treadle.tasks.rewards.thoughts import bare_answer

# The rest of a longer text is on its episode's page.
TEXT_CHARACTERS = 600
# What has become of a row, by whether its earlier and its later reply are right.
CHANGES = {
    (True, False): "broke",
    (False, False): "still_wrong",
    (False, True): "fixed",
    (True, True): "still_right",
}
# A row with only one reply is right or wrong, and the rows are listed in this order.
ORDER = ["broke", "still_wrong", "wrong", "fixed", "still_right", "right"]

Row = dict[str, Any]


def replies(run: StoredRun, query: RepliesQuery) -> dict[str, Any]:
    """Return the chosen rows of a held-out set, and the counts and label figures of all of them."""
    scores = held_out_scores(run)
    with open_database(run) as database:
        labels = database.execute("SELECT name FROM labels WHERE kind = 'split'")
        splits = [name for (name,) in labels if name != TRAIN]
        split = query.split or _default_split(splits, scores)
        steps = _stored_steps(database, split)
        answer = {
            "splits": splits,
            "split": split,
            "steps": steps,
            "removed": removed_episodes(database),
        }
        if not steps:
            return answer
        before_step, after_step = _steps_to_compare(steps, scores, query)
        after = _first_replies(database, split, after_step)
        before = {}
        if before_step != after_step:
            before = _first_replies(database, split, before_step)

    threshold = query.threshold
    if threshold is None:
        threshold = _pass_threshold(run)
    rows = [_compared_row(before.get(index), reply, threshold) for index, reply in after.items()]
    rows.sort(key=lambda row: (ORDER.index(row["change"]), row["row"]))
    reports = None
    # The results of sums come again too, and are no classes.
    if "math" not in run.recipe().get("reward", ()):
        reports = _label_reports(rows, run.recipe().get("labels", []))
    known_labels = {label_key(row["answer"]) for row in rows if row["answer"]}
    known_labels.update(map(label_key, run.recipe().get("labels", [])))
    matching = [row for row in rows if _is_chosen(row, query, known_labels)]
    return answer | {
        "before": before_step,
        "after": after_step,
        "threshold": threshold,
        "counts": Counter(row["change"] for row in rows),
        "labels": reports,
        "stores_answers": any(reply["stores_answer"] for reply in after.values()),
        "samples": max((reply["samples"] for reply in after.values()), default=1),
        "matching": len(matching),
        "rows": [_shortened(row) for row in matching[: query.shown]],
    }


def _default_split(splits: list[str], scores: Scores | None) -> str:
    """Return the set that the run's verdict is about, or the first of them."""
    if scores and scores.scored_on == VALIDATION_ROWS:
        return VALIDATION
    test_sets = [name for name in splits if name != VALIDATION]
    return next(iter(test_sets or splits), "")


def _stored_steps(database: sqlite3.Connection, split: str) -> list[int]:
    query = "SELECT DISTINCT step FROM episodes INDEXED BY by_step WHERE split = ? ORDER BY step"
    return [step for (step,) in database.execute(query, (split,))]


def _steps_to_compare(
    steps: list[int], scores: Scores | None, query: RepliesQuery
) -> tuple[int, int]:
    """Return the steps that were asked for, or else the verdict's, or the first and the last."""
    before = steps[0]
    after = steps[-1]
    if scores and scores.before.step in steps:
        before = scores.before.step
    # A run that delivers the model it started with is compared with its last one.
    if scores and scores.after and scores.after.step in steps and scores.after.step != before:
        after = scores.after.step
    if query.before is not None and query.before in steps:
        before = query.before
    if query.after is not None and query.after in steps:
        after = query.after
    return before, after


def _pass_threshold(run: StoredRun) -> float:
    """Return the least reward that the run takes for a success."""
    recipe = run.recipe()
    given = number_in(recipe, "pass_threshold")
    if given is not None:
        return given
    assumed = number_in(run.json_object(run.folder.verdict_file), "assumed_full_marks")
    if assumed is not None:
        return assumed
    weights = recipe.get("reward_weights") or [1.0] * len(recipe.get("reward", ()))
    return sum(max(0.0, weight) for weight in weights) or 1.0


def _first_replies(database: sqlite3.Connection, split: str, step: int) -> dict[int, Row]:
    """Return each row's first episode in an evaluation, and how many `samples` the row has."""
    episodes = database.execute(
        "SELECT id, row, member, reward, end_reason, prompt, completion, detail "
        "FROM episodes WHERE step = ? AND split = ? ORDER BY id",
        (step, split),
    )
    by_row: dict[int, Row] = {}
    for episode in episodes:
        if episode["member"] > 0 and episode["row"] in by_row:
            by_row[episode["row"]]["samples"] += 1
            continue
        # If a step was scored twice, this replaces the row's earlier episode.
        reply = dict(episode)
        detail = parse_json(reply.pop("detail"))
        reply["answer"] = detail.get("answer")
        reply["stores_answer"] = "answer" in detail
        reply["samples"] = 1
        by_row[episode["row"]] = reply
    return by_row


def _compared_row(before: Row | None, after: Row, threshold: float) -> Row:
    later = _reply(after, threshold)
    earlier = None
    change = "right" if later["is_right"] else "wrong"
    # After a change of the held-out rows, one number can stand for two rows.
    if before and before["prompt"] == after["prompt"]:
        earlier = _reply(before, threshold)
        change = CHANGES[earlier["is_right"], later["is_right"]]
    return {
        "row": after["row"],
        "prompt": after["prompt"],
        "answer": after["answer"],
        "before": earlier,
        "after": later,
        "change": change,
    }


def _reply(episode: Row, threshold: float) -> Row:
    reward = episode["reward"]
    return {
        "id": episode["id"],
        "text": episode["completion"],
        "reward": reward,
        "end_reason": episode["end_reason"],
        "is_right": reward is not None and reward >= threshold - TOLERANCE,
    }


def _label_reports(rows: Sequence[Row], labels: Sequence[str]) -> dict[str, Any] | None:
    """Return the figures of a classifier before and after, if the rows' answers are labels."""
    answers = [row["answer"] for row in rows]
    if not answers or None in answers or not (labels or look_like_labels(answers)):
        return None
    reports = {}
    for side in ("before", "after"):
        predictions = [
            Prediction(row["answer"], bare_answer(row[side]["text"]), row[side]["is_right"])
            for row in rows
            if row[side]
        ]
        reports[side] = label_report(predictions, [*labels, *answers]) if predictions else None
    return redact(reports)


def _is_chosen(row: Row, query: RepliesQuery, known_labels: set[str]) -> bool:
    is_wrong = not row["after"]["is_right"]
    if query.change == "wrong":
        if not is_wrong:
            return False
    elif query.change not in (None, row["change"]):
        return False
    if query.expected is None:
        return True

    expected = label_key(query.expected)
    if label_key(row["answer"] or "") != expected:
        return False
    reply = label_key(bare_answer(row["after"]["text"]))
    if query.no_label:
        return is_wrong and reply not in known_labels - {expected}
    if query.predicted is not None:
        return is_wrong and reply == label_key(query.predicted)
    return True


def _shortened(row: Mapping[str, Any]) -> Row:
    shown = redact(dict(row))
    shown["prompt"] = end_of_text(shown["prompt"])
    shown["answer"] = start_of_text(shown["answer"])
    for side in ("before", "after"):
        if shown[side]:
            shown[side]["text"] = start_of_text(shown[side]["text"])
    return shown


def start_of_text(text: str | None) -> str | None:
    """Return as much of a reply as a list shows."""
    if text is None or len(text) <= TEXT_CHARACTERS:
        return text
    return f"{text[:TEXT_CHARACTERS]}…"


def end_of_text(text: str | None) -> str | None:
    """Return as much of a prompt as a list shows. Its question is at its end."""
    if text is None or len(text) <= TEXT_CHARACTERS:
        return text
    return f"…{text[-TEXT_CHARACTERS:]}"
