"""Puts into words what `treadle eval` has measured in an environment."""

import math
from collections.abc import Callable, Iterator, Sequence

from treadle.cli.reports import Report
from treadle.console.tables import aligned
from treadle.console.text import cell_name, count

SIGNIFICANT_DIGITS = 4
# The terminal shows so many of the numbers in `info`, and of an action's dimensions.
MAX_SHOWN = 12
VERDICTS = {
    "better": "is better than",
    "worse": "is worse than",
    "mixed": "is in part better and in part worse than",
    "unclear": "is not clearly better or worse than",
}

Row = list[str]


def control_heading(result: Report) -> str:
    """Say how many episodes were played, and where."""
    episodes = count(result["episodes"], "episode")
    if "cells" in result:
        episodes += f" in each of {count(len(result['cells']), 'cell')}"
    if "noise" in result:
        return f"{episodes}, with noise {result['noise']:g}: {result['conditions']}"
    return f"{episodes}, without exploration: {result['conditions']}"


def risk_lines(result: Report) -> Iterator[str]:
    """Yield what follows the means of a single policy: its worst cases, and its grid."""
    yield ""
    yield from aligned(_risk_rows([result], shows_means=False))
    yield from _closing_lines([result])


def comparison_lines(results: Sequence[Report]) -> Iterator[str]:
    """Yield a table with a column for each policy, the grid, and the verdicts."""
    baseline, *others = results
    yield f"On the same seeds, {control_heading(baseline)}"
    yield ""
    rows = [["", *(own["name"] for own in results)]]
    rows += _with_interval(results, "reward", "reward", _number)
    rows += _with_interval(results, "gain", "gain", _signed)
    rows += _rows(results, "episodes won", "wins", _percent)
    if any(own["episode_length"] != baseline["episode_length"] for own in others):
        rows += _rows(results, "episode length", "episode_length", _number)
    yield from aligned(rows + _risk_rows(results, shows_means=True))
    yield from _closing_lines(results)
    for own in others:
        yield ""
        yield from _verdict_lines(own, baseline)


# The table of figures


def _risk_rows(results: Sequence[Report], *, shows_means: bool) -> list[Row]:
    rows = _rows(results, "worst tenth's reward", "worst_tenth_reward", _number)
    rows += _with_seed(results, "worst episode's reward", "worst_reward")
    if "violations" in results[0]:
        rows.append(["violations", *map(_violations, results)])
        rows += _interval_rows(results, "violations", _percent)
        if shows_means:
            rows += _with_interval(results, "mean cost", "log_mean/cost", _number)
        rows += _with_seed(results, "worst episode's mean cost", "worst_mean_cost")

    numbers = [name for name in _names_after(results, "log_max/") if name != "cost"]
    for name in numbers[:MAX_SHOWN]:
        rows += _rows(results, f"{name}, lowest", f"log_min/{name}", _number)
        if shows_means:
            rows += _rows(results, f"{name}, mean", f"log_mean/{name}", _number)
        rows += _rows(results, f"{name}, highest", f"log_max/{name}", _number)
    moved = _names_after(results, "move_mean/")
    for name in moved[:MAX_SHOWN]:
        rows += _rows(results, f"{name}, mean move", f"move_mean/{name}", _number)
        rows += _rows(results, f"{name}, largest move", f"move_max/{name}", _number)
    chosen = _names_after(results, "changes/")
    for name in chosen[:MAX_SHOWN]:
        rows += _rows(results, f"{name}, steps with a change", f"changes/{name}", _percent)
    if max(len(numbers), len(moved), len(chosen)) > MAX_SHOWN:
        rows.append(["and more, with --json", *[""] * len(results)])
    return rows


def _names_after(results: Sequence[Report], prefix: str) -> list[str]:
    keys = dict.fromkeys(key for own in results for key in own)
    return [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]


def _rows(
    results: Sequence[Report], label: str, key: str, show: Callable[[float], str]
) -> list[Row]:
    """Return the row of one figure, or none if nobody has it."""
    return _unless_empty(label, [show(own[key]) if key in own else "" for own in results])


def _unless_empty(label: str, cells: Row) -> list[Row]:
    if any(cells):
        return [[label, *cells]]
    return []


def _with_interval(
    results: Sequence[Report], label: str, key: str, show: Callable[[float], str]
) -> list[Row]:
    return _rows(results, label, key, show) + _interval_rows(results, key, show)


def _interval_rows(results: Sequence[Report], key: str, show: Callable[[float], str]) -> list[Row]:
    return _unless_empty("  95%", [_interval(own, key, show) for own in results])


def _with_seed(results: Sequence[Report], label: str, key: str) -> list[Row]:
    """Return the row of a worst case, and rows that say where it was met."""
    places = [own["worst_cases"].get(key, {}) for own in results]
    rows = _rows(results, label, key, _number)
    rows += _unless_empty("  seed", [str(place.get("seed", "")) for place in places])
    arguments = [place.get("cell", {}) | place.get("drawn", {}) for place in places]
    for name in dict.fromkeys(name for own in arguments for name in own):
        rows.append([f"  {name}", *(_setting(own.get(name, "")) for own in arguments)])
    return rows


def _violations(result: Report) -> str:
    episodes = result["episodes"] * len(result.get("cells", [None]))
    return f"{result['violating_episodes']:,} of {episodes:,}"


# The grid


def _closing_lines(results: Sequence[Report]) -> Iterator[str]:
    if "cells" not in results[0]:
        return
    yield ""
    yield from aligned(_grid_rows(results))
    yield ""
    for own in results:
        whose = f" of {own['name']}" if len(results) > 1 else ""
        worst = own["worst_cell"]
        reward = _in_words(worst, "reward", _number)
        yield f"The worst cell{whose} is {cell_name(worst['cell'])}, with a reward of {reward}."
        if "most_violating_cell" in own:
            most = own["most_violating_cell"]
            share = _in_words(most, "violations", _percent)
            yield f"  Most violations are at {cell_name(most['cell'])}: {share} of the episodes."


def _grid_rows(results: Sequence[Report]) -> list[Row]:
    """Return a row for each cell and policy, without the columns that would be empty."""
    axes = list(results[0]["cells"][0]["cell"])
    rows = []
    for same_cell in zip(*(own["cells"] for own in results), strict=True):
        values = [_setting(value) for value in same_cell[0]["cell"].values()]
        for whole, own in zip(results, same_cell, strict=True):
            name = whole["name"] if len(results) > 1 else ""
            violations = _violations(own) if "violations" in own else ""
            gain = _in_words(own, "gain", _signed) if "gain" in own else ""
            rewards = [_number(own["reward"]), _number(own["worst_reward"])]
            rows.append([*values, name, *rewards, violations, gain, own.get("verdict", "")])
            values = [""] * len(axes)

    headings = [*axes, "", "reward", "worst", "violations", "gain", "verdict"]
    columns = zip(headings, *rows, strict=True)
    return [list(row) for row in zip(*(own for own in columns if any(own[1:])), strict=True)]


# The verdict


def _verdict_lines(result: Report, baseline: Report) -> Iterator[str]:
    yield f"{result['name']} {VERDICTS[result['verdict']]} {baseline['name']}."
    direction = _direction(result, "gain", "higher", "lower")
    yield f"  Its reward is {direction}: {_in_words(result, 'gain', _signed)}."
    if result.get("violations") or baseline.get("violations"):
        direction = _direction(result, "violations_change", "higher", "lower")
        shares = f"{_percent(result['violations'])} against {_percent(baseline['violations'])}"
        yield f"  Its rate of violations is {direction}: {shares}."
    elif result["intervals"].get("violations"):
        _, highest = result["intervals"]["violations"]
        yield f"  Neither had a violation, which still allows a rate of {_percent(highest)}."

    cells = result.get("cells", [])
    harmed = [own for own in cells if own["verdict"] in ("worse", "mixed")]
    if harmed and result["verdict"] != "worse":
        yield f"  It is worse or mixed in {len(harmed)} of {count(len(cells), 'cell')}."
    if result["verdict"] == "unclear":
        yield "  More --episodes would narrow the intervals."


def _direction(result: Report, key: str, above: str, below: str) -> str:
    low, high = result["intervals"].get(key) or (0, 0)
    if low > 0:
        return above
    if high < 0:
        return below
    return "not clearly different"


# Numbers


def _number(value: float) -> str:
    """Return a value with four significant digits, or with all that stand before its point."""
    if value == round(value):
        return f"{round(value):,}"
    decimals = SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(abs(value)))
    if decimals > 2 * SIGNIFICANT_DIGITS:
        return f"{value:.2e}"
    return f"{value:,.{max(0, decimals)}f}"


def _signed(value: float) -> str:
    if value > 0:
        return f"+{_number(value)}"
    return _number(value)


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _setting(value: object) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    return str(value)


def _interval(result: Report, key: str, show: Callable[[float], str]) -> str:
    if not result["intervals"].get(key):
        return ""
    low, high = result["intervals"][key]
    return f"{show(low)} to {show(high)}"


def _in_words(result: Report, key: str, show: Callable[[float], str]) -> str:
    interval = _interval(result, key, show)
    if interval:
        return f"{show(result[key])} (95%: {interval})"
    return show(result[key])
