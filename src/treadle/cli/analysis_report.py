"""Puts a language model's errors, and its comparison with another, into words."""

import sys
from collections.abc import Iterator, Mapping, Sequence

from treadle.algorithms.estimates import Estimate
from treadle.cli.reports import Report
from treadle.console.tables import aligned
from treadle.console.text import count, excerpt, format_number

# A table shows so many lines. `--json` has all.
TABLE_LINES = 20
CONFUSIONS_SHOWN = 5
NAME_WIDTH = 40  # columns
TEXT_WIDTH = 88  # columns


def analysis_lines(result: Report) -> Iterator[str]:
    """Yield each section that the result has, after a blank line."""
    sections = []
    if "comparison" in result:
        sections.append(_comparison_lines(result))
    if "labels" in result:
        sections.append(_class_lines(result["labels"], result["samples"]))
        sections.append(_confusion_lines(result["labels"]["confusions"]))
    for column, parts in result.get("by", {}).items():
        sections.append(_breakdown_lines(column, parts))
    if "comparison" in result:
        changes = result["comparison"]
        sections.append(_change_lines("Fixed", changes["fixed_rows"], changes["fixed"]))
        sections.append(_change_lines("Broke", changes["broken_rows"], changes["broken"]))
    if result.get("errors"):
        sections.append(_error_lines(result))

    for lines in filter(None, map(list, sections)):
        yield ""
        yield from lines


def _comparison_lines(result: Report) -> Iterator[str]:
    comparison = result["comparison"]
    gain = Estimate(**comparison["gain"])
    relation = "is not clearly better or worse than"
    if gain.is_clearly_positive:
        relation = "is better than"
    elif gain.is_clearly_negative:
        relation = "is worse than"
    rows = count(result["rows"], "row")
    yield f"{comparison['model']} {relation} {comparison['against']}, on the same {rows}."
    if comparison["before_had_training_rows"]:
        yield f"These are training rows of {comparison['against']}, which flatters it."
    before = Estimate(**comparison["before"])
    after = Estimate(result["reward"], result["intervals"]["reward"])
    yield from aligned(
        [
            ["before", format_number(before.mean), _interval(before.interval)],
            ["after", format_number(after.mean), _interval(after.interval)],
            ["gain", f"{gain.mean:+.3f}", _interval(gain.interval)],
        ]
    )
    yield f"  {comparison['fixed_rows']:,} scored higher, and {comparison['broken_rows']:,} lower."
    if comparison.get("no_label_before"):
        yield (
            f"  Of the earlier model's replies, {comparison['no_label_before']:,} were no label at "
            "all. So a part of the gain is in the form of the replies."
        )


def _class_lines(labels: Report, samples: int) -> Iterator[str]:
    classes = labels["classes"]
    heading = f"By label (macro F1 {format_number(labels['macro_f1'])}):"
    if len(classes) > TABLE_LINES:
        classes = sorted(classes, key=lambda figures: figures["f1"])[:TABLE_LINES]
        heading = f"{heading} the worst {TABLE_LINES} of {len(labels['classes'])}"
    table = [["", "rows" if samples == 1 else "replies", "precision", "recall", "F1"]]
    for figures in classes:
        shares = [format_number(figures[key]) for key in ("precision", "recall", "f1")]
        table.append([excerpt(figures["label"], NAME_WIDTH), f"{figures['rows']:,}", *shares])
    yield heading
    yield from aligned(table)


def _confusion_lines(confusions: Sequence[Report]) -> Iterator[str]:
    if not confusions:
        return
    table = []
    for confusion in confusions[:CONFUSIONS_SHOWN]:
        expected = excerpt(confusion["expected"], NAME_WIDTH)
        mistake = f"{expected} got a reply that is no label"
        if confusion["predicted"] is not None:
            mistake = f"{expected} taken for {excerpt(confusion['predicted'], NAME_WIDTH)}"
        table.append([mistake, f"{confusion['rows']:,}"])
    yield "The commonest confusions:"
    yield from aligned(table)


def _breakdown_lines(column: str, parts: Sequence[Report]) -> Iterator[str]:
    table = [["", "rows", "reward", ""]]
    if "gain" in parts[0]:
        table[0] += ["gain", ""]
    for part in parts[:TABLE_LINES]:
        line = [excerpt(part["value"], NAME_WIDTH), f"{part['rows']:,}"]
        line += [format_number(part["reward"]), _interval(part["interval"])]
        if "gain" in part:
            line += [f"{part['gain']['mean']:+.3f}", _interval(part["gain"]["interval"])]
        table.append(line)
    yield f"By {excerpt(column, NAME_WIDTH)}:"
    yield from aligned(table)
    if len(parts) > TABLE_LINES:
        yield f"  and {count(len(parts) - TABLE_LINES, 'rarer value')}, which --json lists"


def _error_lines(result: Report) -> Iterator[str]:
    wrong = f"{result['wrong_rows']:,} of {count(result['rows'], 'row')}"
    heading = f"Below a reward of {result['pass_threshold']:g}: {wrong}."
    if len(result["errors"]) < result["wrong_rows"] and "out" not in result:
        heading += " These are some; --out FILE writes all rows."
    yield heading
    for error in result["errors"]:
        score = "not scored" if error["reward"] is None else f"reward {error['reward']:.3g}"
        if error["end_reason"] not in ("finished", "stop"):
            score += f", {error['end_reason']}"
        texts = {"prompt": error["prompt"], "expected": error["answer"], "reply": error["reply"]}
        yield from _row_lines(f"{error['place']} ({score})", texts)


def _change_lines(title: str, total: int, changes: Sequence[Report]) -> Iterator[str]:
    if not changes:
        return
    examples = ", such as" if len(changes) < total else ""
    yield f"{title}: {count(total, 'row')}{examples}"
    for change in changes:
        scores = f"reward {change['reward_before']:.3g}, now {change['reward']:.3g}"
        texts = {
            "prompt": change["prompt"],
            "expected": change["answer"],
            "before": change["reply_before"],
            "after": change["reply"],
        }
        yield from _row_lines(f"{change['place']} ({scores})", texts)


def _row_lines(heading: str, texts: Mapping[str, str | None]) -> Iterator[str]:
    yield f"  {heading}"
    for name, text in texts.items():
        if text is not None:
            yield f"    {name:<8}  {_both_ends(text)}"


def _both_ends(text: str) -> str:
    """Shorten a text in its middle, since a question or a final answer often comes last."""
    line = excerpt(text, width=sys.maxsize)
    if len(line) <= TEXT_WIDTH:
        return line
    half = TEXT_WIDTH // 2 - 2
    return f"{line[:half]} … {line[-half:]}"


def _interval(interval: Sequence[float] | None) -> str:
    if interval is None:
        return ""
    return f"(95%: {format_number(interval[0])} to {format_number(interval[1])})"
