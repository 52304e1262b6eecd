"""How a run tells what it does: to the terminal, to its folder's logs, and to trackers."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from treadle.runtime.groups import TRAIN, Codec, Group, Metrics
from treadle.runtime.loop import Loop
from treadle.runtime.metrics.health import Condition
from treadle.runtime.storage.episodes import EpisodeRecord
from treadle.runtime.storage.folder import RunFolder
from treadle.runtime.trackers import Tracker

# The keys of scores on held-out rows begin with one of these.
HELD_OUT_PREFIXES = ("eval", "validation_")


@dataclass(frozen=True)
class Reporter:
    """A domain's functions that read its payloads, which the runtime cannot."""

    # Summarises some groups. The result has at least `reward`.
    metrics: Callable[[list[Group]], Metrics]
    # Makes the records of the episode log, from the groups of a step.
    records: Callable[[list[Group], int], list[EpisodeRecord]]
    codec: Codec
    # Looks at a training step's metrics, and warns or raises RunFailed.
    diagnose: Callable[[Metrics], None]
    # Does the same for each group as it ends.
    diagnose_group: Callable[[Group], None] = lambda group: None
    # Raises RunFailed if it was failures that used up the data.
    diagnose_end: Callable[[], None] = lambda: None
    # Returns the conditions that those warn of and that can end, by their kind.
    conditions: Callable[[], Mapping[str, Condition]] = dict
    # Returns a GIF of an evaluation's episode, if it was filmed.
    clip: Callable[[Group], bytes] = lambda group: b""
    # Says whether a training step's metrics end the run early.
    is_over: Callable[[Metrics], bool] = lambda line: False


class Display(Protocol):
    """Shows a run's progress to its user."""

    def say(self, message: str) -> None:
        """Show a message."""

    def warn(self, message: str) -> None:
        """Show a warning."""

    def show_step(self, line: Metrics, records: list[EpisodeRecord]) -> None:
        """Show a training step's metrics, and perhaps some of its episodes."""

    def show_evaluation(self, step: int, metrics: Metrics) -> None:
        """Show the held-out scores of a step."""


class RunLog:
    """Writes `metrics.jsonl`, which has one line for each step, and `episodes.db`."""

    def __init__(
        self, folder: RunFolder, loop: Loop, reporter: Reporter, *, keep_episodes: int
    ) -> None:
        self._folder = folder
        self._loop = loop
        self._reporter = reporter
        self._keep_episodes = keep_episodes
        self._trackers: Sequence[Tracker] = ()
        # The last line of metrics.jsonl.
        self.last_line: Metrics = {}
        # The last line of changes.jsonl, where a resume notes that the scoring has changed.
        self.last_change: Metrics = {}
        # The latest evaluation that later ones can be compared with.
        self.last_evaluation: Metrics = {}
        # The steps whose model is delivered, or may be. Their evaluations' episodes stay.
        self.best_steps: Collection[int] = ()
        # The last step at which each held-out set was scored.
        self._latest_evaluations: dict[str, int] = {}
        self._conditions: Mapping[str, Condition] = {}

    def copy_to(self, trackers: Sequence[Tracker]) -> None:
        """Send all further metrics to these trackers too."""
        self._trackers = trackers

    def rewind(self) -> None:
        """Forget what was logged after the loop's present version."""
        if self._loop.version == 0:
            # A run that has trained nothing forgets the evaluation of its start too.
            self._folder.rewind(-1)
        else:
            self._folder.rewind(self._loop.version)
        self.last_line = next(reversed(self._folder.metrics.read()), {})
        self.last_change = self._folder.last_change()
        self.last_evaluation = next(reversed(self._folder.evaluations()), {})
        self._latest_evaluations = self._folder.episodes.latest_evaluations()
        self._conditions = {}

    def add_metrics(self, metrics: Metrics) -> None:
        """Write a step's metrics, and send them to the trackers."""
        self.write_metrics(metrics)
        self._send_to_trackers(metrics)

    def _send_to_trackers(self, metrics: Metrics) -> None:
        values = {key: value for key, value in metrics.items() if value is not None}
        step = values.pop("step")
        for tracker in self._trackers:
            tracker.log(step, dict(values))

    def write_metrics(self, metrics: Metrics) -> None:
        """Write metrics as a new line, or into the last line if that is of the same step."""
        if metrics["step"] == self.last_line.get("step"):
            self._folder.metrics.extend_last(self.last_line, metrics)
            self.last_line = self.last_line | metrics
        else:
            self._folder.metrics.append(metrics)
            self.last_line = metrics

    def add_evaluation(self, metrics: Metrics, step: int) -> None:
        """Write the scores of a step's weights on held-out rows."""
        if "eval_reward" in metrics:
            self.last_evaluation = metrics
        if self.last_change.get("step") == step:
            # The step's own line may hold an evaluation from before the change, which stays.
            self._folder.changes.extend_last(self.last_change, metrics)
            self.last_change = self.last_change | metrics
        elif step == self._loop.version:
            self.add_metrics({"step": step, **metrics})
        else:
            lines = self._folder.metrics.read()
            for line in lines:
                if line["step"] == step:
                    line.update(metrics)
            self._folder.metrics.replace(lines)
            # Trackers cannot go back, so they get the delivered model's scores at the last step.
            self._send_to_trackers({"step": self._loop.version, **metrics})

    def add_episodes(self, groups: list[Group], step: int | None = None) -> list[EpisodeRecord]:
        """Write the groups' episodes, and the timeline so far. Return the episodes' records.

        They belong to the loop's present step, unless `step` names an earlier one.
        """
        if step is None:
            step = self._loop.version
        records = self._reporter.records(groups, step)
        for split in {group.lease.work.split for group in groups} - {TRAIN}:
            self._folder.episodes.forget_evaluation(step, split)
            self._latest_evaluations[split] = max(step, self._latest_evaluations.get(split, 0))
        self._folder.episodes.add(records, self._keep_episodes, self._protected_steps())
        self.add_timeline()
        return records

    def _protected_steps(self) -> set[int]:
        """Return the steps of the first evaluation, the latest, and that of the best model."""
        # A change of scoring has a first evaluation of its own.
        first_steps = (0, self.last_change.get("step", 0))
        return {*first_steps, *self._latest_evaluations.values(), *self.best_steps}

    def add_timeline(self) -> None:
        """Write what each process has done since this was last called."""
        spans = [*self._loop.timeline.drain(), *self._loop.placement.worker_spans()]
        self._folder.episodes.add_spans(self._loop.version, spans)

    def note_conditions(self) -> None:
        """Write down which of the run's warnings no longer apply, if that has changed."""
        conditions = self._reporter.conditions()
        if conditions != self._conditions:
            self._folder.warnings.note_conditions(self._loop.version, conditions)
            self._conditions = conditions

    def current_line(self) -> Metrics:
        """Return the last step's metrics, with its evaluation under the present scoring."""
        return self._with_present_scoring(self.last_line or {"step": 0}, self._loop.version)

    def line_at(self, step: int) -> Metrics:
        """Return any step's metrics, with its evaluation under the present scoring."""
        lines = [line for line in self._folder.metrics.read() if line["step"] == step]
        return self._with_present_scoring(next(iter(lines), {"step": step}), step)

    def _with_present_scoring(self, logged: Metrics, step: int) -> Metrics:
        if self.last_change.get("step") != step:
            return logged
        line = {key: logged[key] for key in logged if not key.startswith(HELD_OUT_PREFIXES)}
        for key, value in self.last_change.items():
            if key.startswith(HELD_OUT_PREFIXES):
                line[key] = value
        return line
