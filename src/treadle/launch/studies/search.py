"""Searches a recipe's settings with Optuna's tree-structured Parzen estimator (TPE).

The trials are kept in `study.json`, and Optuna is told all of them anew for each proposal. So a
search that was killed goes on as one that was not, and nothing is pickled.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial, TrialState

from treadle.config.layers import overlay
from treadle.console.studies import trial_line
from treadle.console.terminal import Terminal
from treadle.errors import RunFailed, UserError
from treadle.launch.studies.budget import Budget
from treadle.launch.studies.fingerprints import file_fingerprints, refuse_another_search
from treadle.launch.studies.pools import Job, Outcome, Pool
from treadle.launch.studies.space import Choices, Dimension, Space, nested, rounded, value_at
from treadle.launch.studies.trial_setup import TrialSetup
from treadle.launch.studies.trials import COMPLETE, FAILED, PRUNED, RUNNING, by_part, run_trial
from treadle.runtime.storage import atomic
from treadle.runtime.storage.folder import RunFolder
from treadle.runtime.storage.study import StudyFolder

# This many trials are drawn at random, before the earlier ones guide the choice.
RANDOM_TRIALS = 6
# If this many trials have failed and none has worked, the fault is not in the searched settings.
HOPELESS_FAILURES = 4
# A proposal that has been tried is drawn again, at most this often.
DRAWS = 50

# One trial, as `study.json` has it. Trial 0 has no `settings`, since it is the recipe as given.
Trial = dict[str, Any]


def rank(trial: Trial) -> tuple[bool, float]:
    """Return a key by which better trials are greater. One that breaks its limit is below all."""
    if trial.get("within_limit", True):
        return True, trial["score"]
    return False, -math.inf if trial["cost"] is None else -trial["cost"]


def best_trial(trials: Sequence[Trial]) -> Trial | None:
    """Return the best of the finished trials. A tie goes to the earlier one."""
    return max((trial for trial in trials if trial["state"] == COMPLETE), key=rank, default=None)


def trial_folder(number: int) -> Path:
    """Return where a trial's run is, within the study's folder."""
    return Path("trials", f"trial-{number}")


class Search:
    """Proposes trials, has a pool run them, and keeps their results in the study's report."""

    def __init__(
        self,
        folder: StudyFolder,
        setup: TrialSetup,
        space: Space,
        budget: Budget,
        *,
        prunes: bool,
    ) -> None:
        self._folder = folder
        self._setup = setup
        self._space = space
        self._budget = budget
        self._prunes = prunes
        self._report = folder.read()
        self._trials: list[Trial] = self._report["trials"]
        self._terminal = Terminal()

    def run(self, pool: Pool) -> Trial:
        """Run trials until the budget is spent, and return the best."""
        outcome = Outcome()
        for trial, outcome in pool.run(self._jobs()):
            trial.update(outcome.value or {"state": FAILED, "error": outcome.error})
            self._save()
            best = best_trial(self._trials)
            self._terminal.say(trial_line(trial, is_best=trial is best))
            self._free_disk(best)

        best = best_trial(self._trials)
        if best is None:
            first_error = self._trials[0]["error"]
            error_type = UserError if outcome.is_user_error else RunFailed
            raise error_type(f"All {len(self._trials)} trials failed. The first: {first_error}")
        return best

    def _jobs(self) -> Iterator[tuple[Trial, Job]]:
        # These were under way when the search was stopped, and go on from their checkpoints.
        for trial in self._in_state(RUNNING):
            yield trial, self._job(trial)
        while not self._trials or self._may_go_on():
            settings = self._propose() if self._trials else {}
            if settings is None:
                self._terminal.say("Every choice has been tried.")
                return
            number = len(self._trials)
            trial = {"number": number, "state": RUNNING, "settings": settings}
            self._trials.append(trial)
            self._save()
            yield trial, self._job(trial)

    def _may_go_on(self) -> bool:
        has_only_failures = not self._in_state(COMPLETE)
        if has_only_failures and len(self._in_state(FAILED)) >= HOPELESS_FAILURES:
            return False
        return self._budget.allows_more(len(self._trials))

    def _in_state(self, state: str) -> list[Trial]:
        return [trial for trial in self._trials if trial["state"] == state]

    def _job(self, trial: Trial) -> Job:
        # Each trial reads the files anew, so they must not change while the search runs either.
        files = file_fingerprints(self._setup.values)
        refuse_another_search(self._folder, self._report["fingerprints"] | files)
        values = overlay(self._setup.trial_values, nested(trial["settings"]))
        values |= {"out": str(self._folder.path / trial_folder(trial["number"])), "resume": True}
        rivals = []
        # The user's own recipe is always trained to its end, to be compared with the others.
        if self._prunes and trial["number"]:
            # A score that was bought by breaking the limit is no mark for others to reach.
            finished = self._in_state(COMPLETE)
            rivals = [other["curve"] for other in finished if other.get("within_limit", True)]
        return partial(run_trial, values, self._setup.rows, rivals)

    def _save(self) -> None:
        self._folder.write(self._report | {"seconds": self._budget.seconds})

    def _free_disk(self, best: Trial | None) -> None:
        """Remove the checkpoints and models of the trials that have ended, but for the best."""
        for trial in self._trials:
            if trial is best or trial["state"] == RUNNING:
                continue
            run = RunFolder(self._folder.path / trial_folder(trial["number"]))
            for path in (run.checkpoints.path, run.model, run.adapter, run.start):
                if path.exists():
                    atomic.remove_folder(path)

    # What Optuna sees. A choice is given to it as its position, since it may be a list.

    def _propose(self) -> dict[str, Any] | None:
        """Return settings that have not been tried, or None if there seem to be none left."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        distributions = {name: _distribution(dimension) for name, dimension in self._space.items()}
        tried = [self._settings_of(trial) for trial in self._trials]
        seeds = np.random.SeedSequence([self._setup.defaults.seed, len(self._trials)])
        seed = int(seeds.generate_state(1)[0])
        sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=seed)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for trial, settings in zip(self._trials, tried, strict=True):
            # The recipe as it was given may lie outside the space.
            if all(value in self._space[name] for name, value in settings.items()):
                study.add_trial(self._as_optuna_trial(trial, distributions))

        for _ in range(DRAWS):
            drawn = study.ask(distributions).params
            settings = {name: _from_optuna(self._space[name], drawn[name]) for name in self._space}
            if settings not in tried:
                return settings
            # TPE would keep to the choices that did well.
            if study.sampler is sampler:
                study.sampler = optuna.samplers.RandomSampler(seed)
        return None

    def _settings_of(self, trial: Trial) -> dict[str, Any]:
        own = {name: value_at(self._setup.defaults, name) for name in self._space}
        return own | trial["settings"]

    def _as_optuna_trial(
        self, trial: Trial, distributions: Mapping[str, BaseDistribution]
    ) -> FrozenTrial:
        params = self._settings_of(trial)
        for name, dimension in self._space.items():
            if isinstance(dimension, Choices):
                params[name] = dimension.values.index(params[name])
        create = partial(optuna.create_trial, params=params, distributions=dict(distributions))
        if trial["state"] == RUNNING:
            return create(state=TrialState.RUNNING)
        if trial["state"] in (PRUNED, FAILED):
            # TPE ignores a failed trial, but keeps away from one that was pruned without a score.
            return create(
                state=TrialState.PRUNED, intermediate_values=by_part(trial.get("curve", []))
            )
        # Above 0 means that the limit was broken, and more is worse.
        violation = 0.0 if trial.get("within_limit", True) else 1 + (trial["cost"] or 0)
        return create(value=trial["score"], constraints={"cost": violation})


def _distribution(dimension: Dimension) -> BaseDistribution:
    if isinstance(dimension, Choices):
        return CategoricalDistribution(range(len(dimension.values)))
    if dimension.is_whole:
        return IntDistribution(int(dimension.low), int(dimension.high), log=dimension.log)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.log)


def _from_optuna(dimension: Dimension, drawn: Any) -> Any:
    if isinstance(dimension, Choices):
        return dimension.values[drawn]
    if dimension.is_whole:
        return drawn
    return float(min(max(rounded(drawn), dimension.low), dimension.high))
