"""Puts several runs on one chart."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel

from treadle.dashboard.curves import Curve, averaged, extrapolation, known_points, over_seeds
from treadle.dashboard.metrics import Columns, column_or_nans, progress, read_metrics
from treadle.dashboard.runs import DAMAGE, StoredRun, explained

# Runs that differ only in these settings are seeds of one experiment.
INCIDENTAL_SETTINGS = {
    "seed",
    "out",
    "resume",
    "log_to",
    "video",
    "checkpoint_every",
    "keep_checkpoints",
    "keep_episodes",
    "keep_best",
}
# A label names these settings before others.
LEADING_SETTINGS = ("env", "model", "algorithm")
MAX_SETTINGS_IN_LABEL = 3

# A run's settings as text, by dotted key.
FlatSettings = Mapping[str, str]


class Comparison(BaseModel):
    """What the page asks to see: `seeds` groups them, and `fit` extrapolates each line."""

    metric: str | None = None
    axis: Literal["step", "time", "tokens"] = "step"
    seeds: bool = True
    fit: bool = False


def compare(
    names: Sequence[str], runs: Mapping[str, StoredRun], comparison: Comparison
) -> dict[str, Any]:
    """Return the lines of the named runs, and the settings in which they differ."""
    settings = {}
    columns = {}
    states = {}
    problems = [f"There is no run called '{name}' here." for name in names if name not in runs]
    for run in [runs[name] for name in names if name in runs]:
        try:
            states[run.name] = run.summary()["state"]
            run_settings = run.settings()
            table = read_metrics(run)
        except DAMAGE as error:
            problems.append(f"{run.name}: {explained(error)}")
            continue
        settings[run.name] = run_settings
        columns[run.name] = table.columns
        problems.extend(f"{run.name}: {problem}" for problem in table.problems)

    metrics = _metric_names(columns.values())
    metric = _chosen_metric(comparison.metric, metrics)
    curves = {}
    for name, run_columns in columns.items():
        x = progress(run_columns, comparison.axis)
        curve = known_points(x, column_or_nans(run_columns, metric))
        if len(curve.x):
            curves[name] = curve
        else:
            problems.append(f"{name} has no {metric or 'metrics'}.")

    experiments = {name: [name] for name in curves}
    if comparison.seeds:
        experiments = _experiments({name: settings[name] for name in curves}, curves, states)
    lines = []
    for label, members in experiments.items():
        own_curves = {name: curves[name] for name in members}
        line = _line(label, own_curves, states, fit=comparison.fit)
        lines.append(line | {"states": [states[name] for name in members]})

    differences = {}
    for key in _differing_keys(settings.values()):
        differences[key] = [run_settings.get(key) for run_settings in settings.values()]
    return {
        "problems": problems,
        "metrics": metrics,
        "metric": metric,
        "axis": comparison.axis,
        "has_fits": comparison.fit,
        "lines": lines,
        "runs": list(settings),
        "differences": differences,
    }


def _metric_names(columns_of_runs: Collection[Columns]) -> list[str]:
    names: set[str] = set()
    for columns in columns_of_runs:
        names.update(columns)
    return sorted(names - {"step"})


def _chosen_metric(requested: str | None, metrics: list[str]) -> str:
    if requested:
        return requested
    if "reward" in metrics:
        return "reward"
    return next(iter(metrics), "")


def _differing_keys(settings_of_runs: Collection[FlatSettings]) -> list[str]:
    all_settings: dict[str, str] = {}
    for settings in settings_of_runs:
        all_settings.update(settings)
    keys = []
    for key in all_settings:
        values = {settings.get(key) for settings in settings_of_runs}
        if len(values) > 1:
            keys.append(key)
    return keys


def _defines_experiment(key: str) -> bool:
    if key.startswith("treadle."):
        # Of what a run records about itself, only its data tells experiments apart.
        return key == "treadle.data_sha256"
    return key not in INCIDENTAL_SETTINGS


def _experiments(
    settings: Mapping[str, FlatSettings], curves: Mapping[str, Curve], states: Mapping[str, str]
) -> dict[str, list[str]]:
    """Return each experiment's runs by its label: a lone run's name, or what sets it apart."""
    keys = [key for key in _differing_keys(settings.values()) if _defines_experiment(key)]
    keys.sort(key=lambda key: key not in LEADING_SETTINGS)
    names_by_values = defaultdict(list)
    for name, run_settings in settings.items():
        values = tuple(run_settings.get(key) for key in keys)
        names_by_values[values].append(name)

    groups = []
    for names in names_by_values.values():
        behind = _left_behind(names, curves, states)
        groups.append([name for name in names if name not in behind])
        groups.extend([name] for name in behind)

    experiments = {}
    for names in groups:
        first = names[0]
        if len(names) == 1:
            experiments[first] = names
            continue
        size = f"({len(names)} runs)"
        phrases = [f"{key} = {settings[first].get(key) or 'unset':.30}" for key in keys]
        label = f"{', '.join(phrases)} {size}"
        # Values are cut short, so two experiments can come to the same label.
        if not keys or len(keys) > MAX_SETTINGS_IN_LABEL or label in experiments:
            label = f"like {first} {size}"
        experiments[label] = names
    return experiments


def _left_behind(
    names: list[str], curves: Mapping[str, Curve], states: Mapping[str, str]
) -> list[str]:
    """Return the unfinished seeds that would cut their experiment's mean short."""
    unfinished = {"stopped", "failed", "silent"}
    if any(states[name] == "finished" for name in names):
        unfinished.add("running")
    furthest = max(curves[name].x[-1] for name in names)
    return [name for name in names if states[name] in unfinished and curves[name].x[-1] < furthest]


def _line(
    label: str, curves: Mapping[str, Curve], states: Mapping[str, str], *, fit: bool
) -> dict[str, Any]:
    """Return one experiment's line: a lone run's curve, or the mean over its seeds."""
    thinned_curves = {name: averaged(curve) for name, curve in curves.items()}
    seeds = list(thinned_curves.values())
    if len(seeds) == 1:
        curve = seeds[0]
        seed_lines = []
    else:
        curve = over_seeds(seeds, _end_of_mean(thinned_curves, states))
        seed_lines = [seed.to_json() for seed in seeds]
    fitted = None
    if fit:
        fitted = extrapolation(curve)
    return {
        "name": label,
        "runs": list(curves),
        "last": _last_point(list(curves.values()), _end_of_mean(curves, states)),
        **curve.to_json(),
        "seeds": seed_lines,
        "fit": fitted,
    }


def _end_of_mean(curves: Mapping[str, Curve], states: Mapping[str, str]) -> float:
    """Return how far the mean over seeds goes.

    Runs that stop by themselves finish at different steps, so a finished seed does not end it.
    """
    ends = {name: curve.x[-1] for name, curve in curves.items()}
    unfinished_ends = [end for name, end in ends.items() if states[name] != "finished"]
    return min(unfinished_ends, default=max(ends.values()))


def _last_point(curves: Sequence[Curve], end: float) -> dict[str, Any] | None:
    """Return the mean at its end, and where the first seed ended. These curves are not thinned."""
    if len(curves) == 1:
        return {"x": curves[0].x[-1], "mean": curves[0].y[-1], "interval": None}
    mean = over_seeds(curves, end)
    if mean.low is None or mean.high is None or not len(mean.x):
        return None
    return {
        "x": mean.x[-1],
        "earliest_end": min(curve.x[-1] for curve in curves),
        "mean": mean.y[-1],
        "interval": [mean.low[-1], mean.high[-1]],
    }
