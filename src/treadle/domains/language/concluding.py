"""Gathers what a finished language run has measured, and makes its verdict from that."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from treadle.algorithms.estimates import (
    RewardsBySet,
    differences,
    estimate,
    paired_estimate,
)
from treadle.config.recipe import LanguageRecipe
from treadle.config.tasks import tasks_of
from treadle.domains.language.commonest_answers import CommonestAnswer
from treadle.domains.language.held_out import Splits
from treadle.domains.language.length_limit import length_limit
from treadle.domains.language.reward_traits import GARBAGE_MESSAGE, RewardTrial, lowest
from treadle.domains.language.trials import CodeTrial
from treadle.lm.metrics.reporting import truncated_episodes
from treadle.lm.metrics.verdict import Circumstances, Evidence, Kind, judge, remedy
from treadle.lm.strategies.base import FullMarks
from treadle.runtime.evaluation import EXCLUDED_ROWS
from treadle.runtime.groups import TRAIN, VALIDATION, Metrics
from treadle.runtime.metrics.held_out import key_prefix
from treadle.runtime.metrics.ranking import LAST
from treadle.runtime.metrics.stopping import StopReason
from treadle.runtime.storage.folder import RunFolder
from treadle.tasks.data.examples import Example
from treadle.tasks.picking.columns import sample_indices
from treadle.tasks.rewards.scores import Score
from treadle.tasks.scoring import UserCode

# The commonest answer is tried on so many rows of a set.
BASELINE_ROWS = 500

# The rows' rewards in each evaluation, by its step.
RewardsByStep = dict[int, dict[str, Sequence[float]]]


class _Baseline(NamedTuple):
    """How always giving the commonest training answer scores. It has the sets that it fits."""

    answers: list[str]
    rewards: RewardsBySet
    # What the delivered model gains over it on each of those rows.
    model_gains: RewardsBySet


class Conclusion:
    """Makes the verdict of a run whose last step is done, and whose model is delivered."""

    def __init__(
        self,
        recipe: LanguageRecipe,
        examples: Splits,
        code: UserCode,
        folder: RunFolder,
        full_marks: Mapping[str, FullMarks],
        commonest: Mapping[str, CommonestAnswer],
    ) -> None:
        self._full_marks = full_marks
        self._commonest = commonest
        self._recipe = recipe
        self._examples = examples
        self._code = code
        self._folder = folder
        self._steps = [line for line in folder.metrics.read() if line["step"]]
        self._record = folder.model_metrics()

        # As in `eval_reward`, a set of training rows counts only if there is no other.
        all_sets = [name for name in examples if name not in (TRAIN, VALIDATION)]
        self._set_count = len(all_sets)
        self._sets = [name for name in all_sets if name not in examples.not_held_out] or all_sets

    def verdict(self, stopped: str | None, *, validation_chose: bool) -> dict[str, Any] | None:
        """Return the verdict as JSON, or None if nothing can be said.

        `stopped` says why a run that was to stop by itself has ended.
        """
        if not self._steps:
            return None
        tests = self._rewards_by_step(self._sets)
        first_step = self._folder.last_change().get("step", 0)
        step = self._record.get("step")
        if first_step not in tests or step not in tests or first_step == self._steps[-1]["step"]:
            return self._verdict_without_test()

        baseline = self._baseline(tests[step])
        choosing = self._rewards_by_step([VALIDATION]) if validation_chose else tests
        last_gain = None
        if step == first_step and first_step in choosing:
            last_gain = paired_estimate(differences(choosing[step], choosing[max(choosing)]))
        evidence = Evidence(
            before=tests[first_step],
            after=tests[step],
            over_baseline=baseline.model_gains,
            same_reply={name: self._same_reply(name) for name in self._sets},
            full_marks=lowest(self._full_marks),
            has_several_answers=any(answer.share_of_others for answer in self._commonest.values()),
            last_gain=last_gain,
            excluded=self._excluded_rows([first_step, step]),
            kept_step=step if first_step < step < self._steps[-1]["step"] else None,
        )
        kind, message = judge(evidence)

        # Keeping the only trained step that was scored is no choice among several.
        had_a_choice = len(tests) > 2 or step == first_step
        tests_chose = not validation_chose and self._recipe.keep_best != LAST and had_a_choice
        verdict = {
            "kind": kind,
            "message": message,
            "remedy": remedy(kind, self._circumstances(stopped)),
            "stopped": stopped,
            "assumed_full_marks": self._assumed_full_marks(tests[step]),
            "step": step,
            "rows": sum(map(len, evidence.after.values())),
            "are_training_rows": self._sets[0] in self._examples.not_held_out,
            "rows_chose_model": tests_chose,
            "before": estimate(evidence.before)._asdict(),
            "after": estimate(evidence.after)._asdict(),
            "gain": paired_estimate(differences(evidence.before, evidence.after))._asdict(),
            "baseline": None,
        }
        if len(baseline.rewards) == len(self._sets):
            answers = list(dict.fromkeys(baseline.answers))
            verdict["baseline"] = estimate(baseline.rewards)._asdict() | {"answers": answers}
        return verdict

    def _verdict_without_test(self) -> dict[str, Any] | None:
        """Without scores to compare, only a run that never had a gradient can be judged."""
        circumstances = self._circumstances(stopped=None)
        if circumstances.had_signal:
            return None
        return {
            "kind": Kind.NO_GAIN,
            "message": "The run learned nothing: no step changed the model.",
            "remedy": remedy(Kind.NO_GAIN, circumstances),
            "stopped": None,
            "step": self._record.get("step"),
        }

    def _rewards_by_step(self, sets: Sequence[str]) -> RewardsByStep:
        by_step: RewardsByStep = {}
        for name in sets:
            for line in self._folder.scores_by_row(name):
                by_step.setdefault(line["step"], {})[name] = line["rewards"]
        return {step: rewards for step, rewards in by_step.items() if len(rewards) == len(sets)}

    def _excluded_rows(self, steps: Sequence[int]) -> dict[str, set[int]]:
        """Return for each set the rows that had an episode without a reward at one of the steps."""
        excluded: dict[str, set[int]] = {name: set() for name in self._sets}
        for name, rows in excluded.items():
            for line in self._folder.scores_by_row(name):
                if line["step"] in steps:
                    rows.update(line.get(EXCLUDED_ROWS, []))
        return excluded

    def _assumed_full_marks(self, after: RewardsBySet) -> float | None:
        """Return the best reward that the run knows of, if a higher one may be possible."""
        if all(marks.is_certain for marks in self._full_marks.values()):
            return None
        return max(lowest(self._full_marks), *(max(rewards) for rewards in after.values()))

    def _same_reply(self, name: str) -> float:
        return self._record.get(key_prefix(name, self._set_count) + "same_reply") or 0.0

    def _circumstances(self, stopped: str | None) -> Circumstances:
        recipe = self._recipe
        most_are_cut_off = (truncated_episodes(self._steps[-1]) or 0) > 0.5
        return Circumstances(
            algorithm=recipe.algorithm,
            has_answers=self._examples[TRAIN][0].answer is not None and not self._code.is_task,
            has_fixed_rate=has_fixed_rate(recipe),
            stopped_by_itself=stopped in list(StopReason),
            had_signal=any(_had_signal(line) for line in self._steps),
            has_rare_answers=any(answer.are_others_rare for answer in self._commonest.values()),
            is_cut_off=most_are_cut_off and not limit_fits_answers(recipe, self._examples),
        )

    def _baseline(self, after: RewardsBySet) -> _Baseline:
        """Score the commonest training answer of each set's task, with the run's own reward."""
        tasks = tasks_of(self._recipe)
        trial = CodeTrial(self._code, self._recipe.max_calls)
        answers = []
        rewards = {}
        model_rewards = {}
        for name in self._sets:
            rows = self._examples[name]
            task = rows[0].task
            # An agent's command line needs the gateway, and is too slow for a side figure.
            if task not in self._commonest or tasks[task].command:
                continue
            answered = self._commonest[task].example
            if not self._pays_for_a_bare_answer(answered, rows):
                continue
            indices = sample_indices(len(rows), BASELINE_ROWS)
            scores = _rewards_of_reply(trial, (rows[index] for index in indices), answered)
            if scores is not None:
                answers.append(answered.reference_text())
                rewards[name] = scores
                model_rewards[name] = [after[name][index] for index in indices]
        return _Baseline(answers, rewards, differences(rewards, model_rewards))

    def _pays_for_a_bare_answer(self, answered: Example, rows: Sequence[Example]) -> bool:
        """Say whether a right answer alone earns anything, so that guessing one could pay."""
        trial = RewardTrial(self._recipe, rows, self._code, answered.task)
        # A row of supervised learning may lack the columns that the reward needs.
        example = next(iter(trial.answered), answered)
        of_answer = trial.reward(example, example.reference_message())
        of_garbage = trial.reward(example, GARBAGE_MESSAGE)
        if of_answer is None:
            return False
        has_full_marks = of_answer >= self._full_marks[answered.task].reward
        return has_full_marks or of_garbage is None or of_answer > of_garbage


def has_fixed_rate(recipe: LanguageRecipe) -> bool:
    """Say whether `lr` decides the size of the run's steps, so that lowering it is a remedy."""
    return str(recipe.lr) != "auto"


def limit_fits_answers(recipe: LanguageRecipe, examples: Splits) -> bool:
    """Say whether every right reply fits `max_tokens`, so that raising it is no remedy."""
    without_limit = recipe.model_copy()
    without_limit.model_fields_set.discard("max_tokens")
    needed = length_limit(without_limit, examples)
    return needed is not None and needed <= recipe.max_tokens


def _had_signal(line: Metrics) -> bool:
    return line.get("grad_norm") != 0


def _rewards_of_reply(
    trial: CodeTrial, rows: Iterable[Example], answered: Example
) -> list[float] | None:
    """Score one row's answer as the reply to each of the rows, or return None if that fails."""
    rewards = []
    for example in rows:
        result = trial.score(example, answered.reference_message(), training=False)
        if not isinstance(result, Score) or result.value is None:
            return None
        rewards.append(result.value)
    return rewards
