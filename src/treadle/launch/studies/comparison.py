"""Tests a search's winner against the recipe as it was given, on seeds that chose nothing.

The best of many noisy scores is too high, so the winner's own score says little about its gain.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from treadle.algorithms.estimates import Estimate, paired_estimate
from treadle.config.layers import overlay
from treadle.config.recipe import LanguageRecipe
from treadle.console.studies import seed_line
from treadle.console.terminal import Terminal
from treadle.launch.studies.given import write_settings
from treadle.launch.studies.pools import Pool
from treadle.launch.studies.seeds import SeedResult, SeedRuns, keeps_limit
from treadle.launch.studies.space import nested
from treadle.launch.studies.trial_setup import TrialSetup
from treadle.runtime.groups import VALIDATION
from treadle.runtime.storage.folder import RunFolder
from treadle.runtime.storage.study import StudyFolder

# The two sides of the comparison.
DEFAULTS = "defaults"
WINNER = "winner"


def compare_on_fresh_seeds(
    folder: StudyFolder, setup: TrialSetup, winner: Mapping[str, Any], count: int, pool: Pool
) -> dict[str, Any]:
    """Train both recipes with `count` new seeds, and return what their test scores say."""
    first_seed = setup.defaults.seed + 1
    seeds = range(first_seed, first_seed + count)
    tuned_values = overlay(setup.values, nested(winner["settings"]))
    sides = {}
    for side, name, values in (
        (DEFAULTS, DEFAULTS, setup.values),
        (WINNER, f"trial-{winner['number']}", tuned_values),
    ):
        sides[side] = SeedRuns(StudyFolder(folder.path / "fresh-seeds" / name), values, seeds)
        sides[side].save()
        write_settings(sides[side].folder.recipe, values | {"seed": first_seed, "seeds": count})

    terminal = Terminal()
    terminal.say(f"Testing trial {winner['number']} against the defaults, on {count} fresh seeds.")
    jobs = [
        ((side, seed), runs.job(seed)) for side, runs in sides.items() for seed in runs.seeds_left
    ]
    for (side, seed), outcome in pool.run(jobs):
        terminal.say(f"{side}, {seed_line(sides[side].record(seed, outcome))}")

    comparison: dict[str, Any] = {"seeds": list(seeds)}
    for side, runs in sides.items():
        comparison[side] = _describe(runs.folder, folder.path)
    shares_rows = isinstance(setup.defaults, LanguageRecipe)
    gain = _gain(sides[DEFAULTS].folder, sides[WINNER].folder, shares_rows=shares_rows)
    comparison["gain"] = gain._asdict() if gain else None
    comparison["kind"] = judge(comparison[DEFAULTS], comparison[WINNER], gain)
    return comparison


def judge(defaults: Mapping[str, Any], winner: Mapping[str, Any], gain: Estimate | None) -> str:
    """Say what the test shows. A run that fails or breaks its limit counts before any score."""
    if winner["sound"] != defaults["sound"]:
        return "more_reliable" if winner["sound"] > defaults["sound"] else "less_reliable"
    if gain is None:
        return "untested"
    if gain.is_clearly_positive:
        return "better"
    return "unclear" if gain.mean > 0 else "no_gain"


def _describe(runs: StudyFolder, root: Path) -> dict[str, Any]:
    report = runs.read()
    finished = [result for result in report["seeds"] if "error" not in result]
    use = None
    if report.get("use"):
        use = str((runs.path / report["use"]).relative_to(root))
    return {
        "scores": [result.get("score") for result in report["seeds"]],
        # These finished, and kept any limit.
        "sound": sum(map(keeps_limit, finished)),
        "use": use,
    }


def _gain(defaults: StudyFolder, winner: StudyFolder, *, shares_rows: bool) -> Estimate | None:
    """Return the winner's mean gain, with each seed compared with itself."""
    pairs = [
        (before, after)
        for before, after in zip(defaults.read()["seeds"], winner.read()["seeds"], strict=True)
        if before.get("score") is not None and after.get("score") is not None
    ]
    if not pairs:
        return None
    gain = paired_estimate({"seeds": [after["score"] - before["score"] for before, after in pairs]})
    if not shares_rows or gain.interval is None:
        return gain

    # All seeds are tested on the same rows, so they can agree on a gain that is the luck of a few
    # rows. The interval has to hold the one over rows as well.
    before_rows = _mean_by_row(defaults, [before for before, _ in pairs])
    after_rows = _mean_by_row(winner, [after for _, after in pairs])
    over_rows = paired_estimate(
        {name: (after_rows[name] - before_rows[name]).tolist() for name in after_rows}
    )
    ends = [*gain.interval, *(over_rows.interval or ())]
    return Estimate(gain.mean, (min(ends), max(ends)))


def _mean_by_row(runs: StudyFolder, results: Sequence[SeedResult]) -> dict[str, np.ndarray]:
    """Return each test row's mean reward over the seeds' delivered models, by the row's set."""
    by_set: dict[str, list[list[float]]] = {}
    for result in results:
        run = RunFolder(runs.path / result["run"])
        step = run.model_metrics()["step"]
        lines = {line["split"]: line for line in run.row_scores.read() if line["step"] == step}
        for name, line in lines.items():
            if name != VALIDATION:
                by_set.setdefault(name, []).append(line["rewards"])
    return {name: np.mean(rewards, axis=0) for name, rewards in by_set.items()}
