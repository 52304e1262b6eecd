"""Words the progress and the results of several seeds and of a search, from `study.json`."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from treadle.console.tables import aligned
from treadle.console.text import count, excerpt, format_number
from treadle.runtime.storage.study import CONTROLLER, SEEDS, StudyFolder

Report = Mapping[str, Any]

# How often the bootstrap's 95% interval holds the true mean of normally distributed scores, with
# up to so many seeds. It was found by simulation.
COVERAGE = {2: "50%", 3: "75%", 9: "90%"}
SHOWN_TRIALS = 5

CONCLUSIONS = {
    "better": "The tuned settings are better than the defaults, on fresh seeds too.",
    "unclear": (
        "No gain is shown: the winner led on fresh seeds, but within noise. "
        "Resume with more --seeds to tell."
    ),
    "no_gain": "No gain: on fresh seeds the winner did no better than the defaults.",
    "more_reliable": (
        "The tuned settings finished within any cost limit on more fresh seeds than the defaults."
    ),
    "less_reliable": (
        "No gain: the winner failed or broke the cost limit on more fresh seeds than the defaults."
    ),
    "untested": "The winner could not be tested: no fresh seed gave a score on both sides.",
}


def study_summary(folder: StudyFolder) -> str:
    """Return what a study's command prints at its end."""
    report = folder.read()
    if "use" not in report and "best" not in report:
        return f"{folder.path} has not ended. To go on: treadle resume {quoted(folder.path)}"
    if report["kind"] == SEEDS:
        return "\n".join(_seeds_lines(folder, report))
    if report["kind"] == CONTROLLER:
        return "\n".join(_controller_lines(folder, report))
    return "\n".join(_search_lines(folder, report))


def quoted(path: Path) -> str:
    """Return a path as a shell takes it."""
    return shlex.quote(str(path))


def with_interval(estimate: Report) -> str:
    """Return a mean with its interval, if it has one."""
    text = format_number(estimate["mean"])
    if estimate["interval"] is None:
        return text
    low, high = map(format_number, estimate["interval"])
    return f"{text} (95% interval {low} to {high})"


def cause(error: str) -> str:
    """Return an error in one line. A traceback is told by its first line and its last."""
    first, *others = error.strip().splitlines() or [""]
    if not others:
        return excerpt(first, 300)
    if first.startswith("Traceback"):
        return excerpt(others[-1], 300)
    return excerpt(f"{first.partition('Traceback')[0]} {others[-1]}", 300)


def failure_lines(errors: Sequence[str]) -> Iterator[str]:
    """Yield a line for each of the commonest causes of the trials' failures."""
    for text, times in Counter(map(cause, errors)).most_common(SHOWN_TRIALS):
        yield f"{count(times, 'trial')} failed: {text}"


# Several seeds


def seed_line(result: Report) -> str:
    """Return how one seed's run has ended."""
    if "error" in result:
        return f"seed {result['seed']}: failed. {cause(result['error'])}"
    verdict = result["verdict"].get("message", "")
    return f"seed {result['seed']}: score {format_number(result['score'])}. {verdict}".rstrip()


def _seeds_lines(folder: StudyFolder, report: Report) -> Iterator[str]:
    results = report["seeds"]
    finished = [result for result in results if "error" not in result]
    scored = [result for result in finished if result["score"] is not None]
    if len(finished) < len(results):
        yield (
            f"{len(results) - len(finished)} of {len(results)} seeds failed, and the figures leave "
            f"them out. To try them again: treadle resume {quoted(folder.path)}"
        )
    if scored:
        figure = with_interval(report["interquartile_mean"])
        yield f"Held-out score of {count(len(scored), 'seed')}: interquartile mean {figure}."
        yield f"The worst is {format_number(report['worst'])}."
        yield from _caution(len(scored))
    else:
        yield "The runs have no held-out score, so the seeds cannot be compared."
    over_limit = sum(result["verdict"].get("within_limit") is False for result in finished)
    if over_limit:
        yield f"{over_limit} of {len(results)} seeds did not keep the cost limit."

    yield from (f"  {seed_line(result)}" for result in results)
    remedies = [result["verdict"].get("remedy") for result in finished]
    yield from dict.fromkeys(remedy for remedy in remedies if remedy)
    warnings = Counter(warning for result in finished for warning in set(result["warnings"]))
    for warning, times in sorted(warnings.items()):
        yield f"Warning, in {count(times, 'seed')}: {warning}"

    reasons = {
        "estimate": "which has the best estimate from the log",
        "validation": "which validated best",
        "score": "which scored best. That choice makes its own score a little too high",
        None: "which is the first",
    }
    reason = reasons[report["chosen_by"]]
    if 0 < over_limit < len(finished):
        reason = reason.replace("best", "best of those within the limit")
    yield f"Use {folder.chosen_run()}, {reason}."
    yield f"Given {folder.path}, treadle eval and treadle export take that run."


def _caution(seeds: int) -> Iterator[str]:
    if seeds < 2:
        return
    for most_seeds, share in COVERAGE.items():
        if seeds <= most_seeds:
            yield (
                f"With {seeds} seeds this interval is too narrow: it holds the truth in about "
                f"{share} of cases. Compare methods on 10 or more."
            )
            return


# A search of settings


def assignments(settings: Report) -> str:
    """Return settings as words such as `lr=0.001`."""
    return " ".join(f"{name}={value}".replace(", ", ",") for name, value in settings.items())


def trial_line(trial: Report, *, is_best: bool) -> str:
    """Return how one trial has ended."""
    if trial["state"] == "failed":
        outcome = f"failed. {cause(trial['error'])}"
    elif trial["state"] == "pruned":
        outcome = f"pruned at {format_number(max(trial['curve']))}"
    else:
        outcome = _trial_score(trial) + (", the best so far" if is_best else "")
    return f"trial {trial['number']}: {outcome}  ({assignments(trial['settings']) or 'defaults'})"


def _trial_score(trial: Report) -> str:
    text = format_number(trial["score"])
    return text if trial.get("within_limit", True) else f"{text}, over the limit"


def _search_lines(folder: StudyFolder, report: Report) -> Iterator[str]:
    trials = report["trials"]
    winner = trials[report["winner"]]
    comparison = report["comparison"]
    if comparison:
        yield CONCLUSIONS[comparison["kind"]]
        yield from _comparison_lines(comparison)
    else:
        yield "No gain: no trial did better than the defaults."
    if not winner.get("within_limit", True):
        yield "No trial kept the cost limit. The winner is the one with the least cost."

    states = Counter(trial["state"] for trial in trials)
    yield (
        f"{count(len(trials), 'trial')}: {states['complete']} finished, {states['pruned']} pruned, "
        f"{states['failed']} failed."
    )
    yield from failure_lines([trial["error"] for trial in trials if "error" in trial])
    if comparison:
        yield from _winner_lines(report["defaults"], trials[0], winner)

    holds = "the winner's settings" if report["best"] else "the defaults"
    length = assignments(report["length"])
    yield f"{folder.best} has {holds}, and the trials' {length}."
    yield f"To train it: treadle train {quoted(folder.best)}"
    if report["use"]:
        yield f"A model of it is in {folder.chosen_run()}."


def _comparison_lines(comparison: Report) -> Iterator[str]:
    seeds = comparison["seeds"]
    rows = [["test score", *(f"seed {seed}" for seed in seeds), "mean"]]
    for side in ("defaults", "winner"):
        scores = comparison[side]["scores"]
        known = [score for score in scores if score is not None]
        mean = fmean(known) if known else None
        rows.append([side, *map(format_number, [*scores, mean])])
    yield from aligned(rows)
    if comparison["gain"]:
        yield f"Gain: {with_interval(comparison['gain'])}."
    for side in ("defaults", "winner"):
        unsound = len(seeds) - comparison[side]["sound"]
        if unsound:
            yield f"The {side} failed or broke the cost limit on {unsound} of {len(seeds)} seeds."


def _winner_lines(defaults: Report, first: Report, winner: Report) -> Iterator[str]:
    rows = [["", "defaults", f"trial {winner['number']}"]]
    for name, value in winner["settings"].items():
        rows.append([name, str(defaults[name]), str(value)])
    first_score = _trial_score(first) if "score" in first else "failed"
    rows.append(["validation, which chose", first_score, _trial_score(winner)])
    yield from aligned(rows)


# A controller's numbers


def played_line(played: Report) -> str:
    """Return how some numbers have done on their episodes."""
    if "error" in played:
        return f"failed. {cause(played['error'])}"
    text = f"return {format_number(played['reward'])}"
    if "cost" in played:
        text += f", cost {played['cost']:.3g}"
    return text


def _controller_lines(folder: StudyFolder, report: Report) -> Iterator[str]:
    test = report["test"]
    limit = report["cost_limit"]
    yield _controller_conclusion(report)
    if limit is not None:
        yield from _limit_lines(test, limit)

    sides = [side for side in ("original", "tuned") if side in test]
    rows = [["", *sides]]
    for name in report["original"]:
        rows.append([name, *(f"{report[side][name]:g}" for side in sides)])
    for label, key, form in (
        (f"return, {count(test['episodes'], 'fresh episode')}", "reward", ".3f"),
        ("worst return", "worst", ".3f"),
        ("mean cost", "cost", ".3g"),
        ("episodes with a cost", "violations", ".1%"),
    ):
        cells = [format(test[side][key], form) if key in test[side] else "failed" for side in sides]
        if any(key in test[side] for side in sides):
            rows.append([label, *cells])
    yield from aligned(rows)
    if test["gain"]:
        yield f"Gain in return, on the same episodes: {with_interval(test['gain'])}."
    for side in sides:
        if "error" in test[side]:
            yield f"In the test, the {side} numbers {played_line(test[side])}"

    trials = [trial for generation in report["generations"] for trial in generation["trials"]]
    yield f"{count(len(trials), 'trial')} in {count(len(report['generations']), 'generation')}."
    yield from failure_lines([trial["error"] for trial in trials if "error" in trial])
    yield f"Use: {shlex.quote(report['controller'])}"
    yield f"It is also in {folder.best}."


def _controller_conclusion(report: Report) -> str:
    test = report["test"]
    if "tuned" not in test:
        return "No gain: no numbers did better than the original ones."
    if report["best"] == report["original"]:
        return "No gain: on fresh episodes the tuned numbers did no better than the original ones."
    if test["gain"] is None:
        return "The tuned numbers finished the test, and the original ones failed in it."
    low, high = test["gain"]["interval"]
    if low > 0:
        return "The tuned numbers earn more than the original ones, on fresh episodes too."
    if high < 0:
        return "The tuned numbers have less cost than the original ones, and pay for it in return."
    return "No gain in return is shown: the difference is within noise."


def _limit_lines(test: Report, limit: float) -> Iterator[str]:
    for side in ("original", "tuned"):
        if "cost" not in test.get(side, {}):
            continue
        if test[side]["cost"] > limit:
            yield f"The {side} numbers break the cost limit of {limit:g}."
        elif test[side]["cost_bound"] > limit:
            yield f"The {side} numbers kept the cost limit of {limit:g}, but only within noise."
        else:
            yield f"The {side} numbers kept the cost limit of {limit:g}."
    if not test["within_limit"]:
        yield "To keep it, tune with more --episodes or --trials, or expose more of the numbers."
