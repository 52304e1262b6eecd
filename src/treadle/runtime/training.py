"""What happens around the loop's steps: logging, evaluation, checkpoints and stopping."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Protocol

from treadle.errors import Interrupted, RunFailed
from treadle.runtime.episodes import EpisodeRecord
from treadle.runtime.export import Exporter
from treadle.runtime.folder import RunFolder
from treadle.runtime.groups import Group, Metrics
from treadle.runtime.loop import Loop
from treadle.runtime.settings import RunSettings
from treadle.runtime.trackers import Tracker

CHECKPOINT_SECONDS = 600


@dataclass(frozen=True)
class Reporter:
    """Reads a domain's payloads."""

    figures: Callable[[list[Group]], Metrics]  # with at least `reward`
    records: Callable[[list[Group], int], list[EpisodeRecord]]  # of a step
    diagnose: Callable[[Metrics], None]  # warns about a training step's line, or raises RunFailed
    diagnose_end: Callable[[], None]  # raises RunFailed if failures used up the data


class Display(Protocol):
    def say(self, message: str) -> None: ...

    def show_step(self, line: Metrics, records: list[EpisodeRecord]) -> None: ...

    def show_evaluation(self, step: int, figures: Metrics) -> None: ...


@dataclass
class Training:
    settings: RunSettings
    total_steps: int
    loop: Loop
    folder: RunFolder
    eval_sets: Mapping[str, int]  # rows by name
    reporter: Reporter
    display: Display
    on_step: Callable[[Metrics], object] | None
    trackers: Sequence[Tracker] = ()

    def __post_init__(self) -> None:
        self.exporter = Exporter(self.folder, self.loop.learner, self.settings.keep_best, self._save)
        self._line: Metrics = {}  # the last in metrics.jsonl
        self._step_ended = self._saved_at = time.perf_counter()

    def restore(self) -> None:
        """Go to the folder's last checkpoint, if it has one. Nothing is written."""
        if checkpoint := self.folder.checkpoints.latest():
            state = self.folder.checkpoints.state(checkpoint)
            self.loop.buffer.restore(state["buffer"])
            self.loop.learner.restore(checkpoint)
            self.loop.version = state["step"]
        elif self.folder.is_run():
            self.display.say("The run was killed before its first checkpoint, so it starts again.")

    def rewind(self) -> None:
        """Forget what was logged after the checkpoint."""
        self.folder.rewind(self.loop.version if self.folder.checkpoints.latest() else -1)
        self._line = next(reversed(self.folder.metrics.read()), {})

    def run(self) -> None:
        self.loop.publish()
        try:
            if self.loop.version == 0:
                self._evaluate()
            self._step_ended = time.perf_counter()
            while self.loop.version < self.total_steps and self._step():
                pass
            self._evaluate()
        except (Exception, Interrupted):
            if not self.loop.updating:  # otherwise the weights may be half-changed, and the last checkpoint stands
                self._save_and_export()
            raise
        self._save_and_export()

    def _step(self) -> bool:
        """Train one step, and say whether to go on."""
        batch, figures = self.loop.step()
        if not batch.groups:
            self._run_out(batch.dropped)
            return False
        step, now = self.loop.version, time.perf_counter()
        seconds, self._step_ended = now - self._step_ended, now
        line = {"step": step, **self.reporter.figures(batch.ended), **figures, "step_seconds": seconds}
        line |= Counter(f"dropped/{group.dropped}" for group in batch.dropped)
        self._log(line)
        self.display.show_step(line, self._keep_episodes(batch.ended))
        self.reporter.diagnose(line)

        every = self.settings.checkpoint_every
        if step % every == 0 if every else now - self._saved_at >= CHECKPOINT_SECONDS:
            self._save()
        if step == self.total_steps or (self.settings.eval_every and step % self.settings.eval_every == 0):
            self._evaluate()
        return not (self.on_step and self.on_step(dict(self._line)))

    def _run_out(self, dropped: list[Group]) -> None:
        """Account for the rows that were dropped after the last step."""
        if not dropped:
            return
        self.reporter.diagnose_end()
        counts = Counter(group.dropped for group in dropped)
        reasons = ", ".join(f"{count} {reason}" for reason, count in counts.items())
        if self.loop.version == 0:
            raise RunFailed(f"No row gave an episode to train on ({reasons}). See the warnings above.")
        self.display.say(f"The data ran out after step {self.loop.version}: its last rows were dropped ({reasons}).")
        self._log({"step": self.loop.version} | {f"dropped_at_end/{reason}": n for reason, n in counts.items()})
        self._keep_episodes(dropped)
        self.loop.buffer.settle()

    def _evaluate(self) -> None:
        """Score the current version, unless that is done already."""
        if not self.eval_sets or "eval_reward" in self._line:
            return
        started, step = time.perf_counter(), self.loop.version
        results = {
            name: self.loop.rollouts.evaluate(name, rows, step, self.settings.group_timeout)
            for name, rows in self.eval_sets.items()
        }
        figures = _evaluation_figures({name: self.reporter.figures(groups) for name, groups in results.items()})
        figures["eval_seconds"] = time.perf_counter() - started
        self._log({"step": step, **figures})
        self._keep_episodes([group for groups in results.values() for group in groups])
        self.display.show_evaluation(step, figures)
        self.exporter.consider(self._line)
        self._step_ended += time.perf_counter() - started

    def _log(self, figures: Metrics) -> None:
        if figures["step"] == self._line.get("step"):
            self.folder.metrics.extend_last(self._line, figures)
            self._line = self._line | figures
        else:
            self.folder.metrics.append(figures)
            self._line = figures
        for tracker in self.trackers:
            tracker.log(figures["step"], {k: v for k, v in figures.items() if k != "step" and v is not None})

    def _keep_episodes(self, groups: list[Group]) -> list[EpisodeRecord]:
        records = self.reporter.records(groups, self.loop.version)
        self.folder.episodes.add(records, self.settings.keep_episodes)
        return records

    def _save(self) -> None:
        state = {"buffer": self.loop.buffer.state()}
        self.folder.checkpoints.save(self.loop.version, state, self.loop.learner.save, self.settings.keep_checkpoints)
        self._saved_at = time.perf_counter()

    def _save_and_export(self) -> None:
        self._save()
        self.exporter.finish(self._line)


def _evaluation_figures(by_set: dict[str, Metrics]) -> Metrics:
    """One set's figures are `eval_KEY`. Several sets' are `eval/NAME/KEY`, and `eval_reward` is their mean."""
    if len(by_set) == 1:
        return {f"eval_{key}": value for figures in by_set.values() for key, value in figures.items()}
    rewards = [figures["reward"] for figures in by_set.values()]
    named = {f"eval/{name}/{key}": value for name, figures in by_set.items() for key, value in figures.items()}
    return {"eval_reward": None if None in rewards else fmean(rewards), **named}
