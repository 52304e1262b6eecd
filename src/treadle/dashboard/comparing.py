"""Several runs on one chart."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel

from treadle.dashboard.curves import Curve, averaged, extrapolation, known, over_seeds
from treadle.dashboard.metrics import history, progress
from treadle.dashboard.runs import DAMAGE, StoredRun, explained

# Runs that differ only in these are seeds of one experiment.
INCIDENTAL = {"seed", "out", "resume", "log_to", "video"}
INCIDENTAL |= {"checkpoint_every", "keep_checkpoints", "keep_episodes", "keep_best"}
NAMING_SETTINGS = 3


class Comparison(BaseModel):
    metric: str | None = None
    axis: Literal["step", "time", "tokens"] = "step"
    seeds: bool = True  # are grouped
    fit: bool = False


def compare(runs: Sequence[StoredRun], asked: Comparison) -> dict[str, Any]:
    settings, histories, problems = {}, {}, []
    for run in runs:
        try:
            settings[run.name], histories[run.name] = run.settings(), history(run)
            problems += [f"{run.name}: {problem}" for problem in histories[run.name].problems]
        except DAMAGE as error:
            problems.append(f"{run.name}: {explained(error)}")
    metrics = sorted({key for own in histories.values() for key in own.columns} - {"step"})
    metric = asked.metric or ("reward" if "reward" in metrics else next(iter(metrics), ""))
    curves = {}
    for name, (columns, _) in histories.items():
        if metric in columns and len(
            (curve := known(progress(columns, asked.axis), columns[metric])).x
        ):
            curves[name] = averaged(curve)
        else:
            problems.append(f"{name} has no {metric or 'metrics'}.")
    groups = (
        _experiments({name: settings[name] for name in curves})
        if asked.seeds
        else {own: [own] for own in curves}
    )
    return {
        "problems": problems,
        "metrics": metrics,
        "metric": metric,
        "lines": [
            _line(label, {name: curves[name] for name in names}, asked.fit)
            for label, names in groups.items()
        ],
        "runs": list(settings),
        "differences": {
            key: [own.get(key) for own in settings.values()]
            for key in _differing(settings.values())
        },
    }


def _differing(settings: Collection[Mapping[str, str]]) -> list[str]:
    keys = dict.fromkeys(key for own in settings for key in own)
    return [key for key in keys if len({own.get(key) for own in settings}) > 1]


def _experiments(settings: Mapping[str, Mapping[str, str]]) -> dict[str, list[str]]:
    """Their runs, by a label: a lone run's name, or else what sets it apart."""
    keys = [key for key in _differing(settings.values()) if key not in INCIDENTAL]
    keys = [key for key in keys if not key.startswith("treadle.") or key == "treadle.data_sha256"]
    keys.sort(key=lambda key: key not in ("env", "model", "algorithm"))
    alike = defaultdict(list)
    for name, own in settings.items():
        alike[tuple(own.get(key) for key in keys)].append(name)
    experiments = {}
    for values, names in alike.items():
        apart = [f"{key} = {value or 'unset':.30}" for key, value in zip(keys, values, strict=True)]
        label = ", ".join(apart) if 0 < len(apart) <= NAMING_SETTINGS else f"like {names[0]}"
        label = f"like {names[0]}" if f"{label} ({len(names)} runs)" in experiments else label
        experiments[f"{label} ({len(names)} runs)" if len(names) > 1 else names[0]] = names
    return experiments


def _line(label: str, curves: Mapping[str, Curve], fits: bool) -> dict[str, Any]:
    first, *others = curves.values()
    curve = over_seeds([first, *others]) if others else first
    return {
        "name": label,
        "runs": list(curves),
        **curve.to_json(),
        "seeds": [own.to_json() for own in curves.values()] if others else [],
        "fit": extrapolation(curve) if fits else None,
    }
