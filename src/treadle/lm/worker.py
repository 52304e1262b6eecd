"""The language-model worker: leases in, groups out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import mode

from treadle.lm.engine.requests import Engine, Sampling
from treadle.lm.pacing import Pacing
from treadle.lm.recorder import Recorder
from treadle.lm.rendering import Renderer
from treadle.lm.rollouts import RewardRollout, Switchboard, TaskRollout, start_probe
from treadle.lm.settings import EvalSettings, PromptSettings
from treadle.runtime.groups import LOST, PROBE, STALE, TIMED_OUT, TRAIN, Group, Lease
from treadle.runtime.rollouts import Activity
from treadle.runtime.weights import Weights
from treadle.tasks.data.examples import Example
from treadle.tasks.processes.protocol import TaskRequest
from treadle.tasks.rewards.scores import Failure
from treadle.tasks.scoring import UserCode

POLL_SECONDS = 0.05
WHY_ABORTED = {
    LOST: "the process of one of the row's episodes crashed",
    STALE: "it was still running when its weights became too old to train on",
    TIMED_OUT: "the row's episodes outlasted group_timeout; raise it if they need to",
}


@dataclass(frozen=True)
class Split:
    """A set of rows, and how it is sampled."""

    examples: Sequence[Example]
    episodes_per_row: int
    sampling: Sampling

    @classmethod
    def for_evaluation(cls, examples: Sequence[Example], settings: EvalSettings) -> "Split":
        temperature = float(settings.samples > 1) if settings.temperature is None else settings.temperature
        return cls(examples, settings.samples, Sampling(temperature, settings.top_p, settings.top_k))


@dataclass
class LanguageWorker:
    engine: Engine
    weights: Weights
    code: UserCode
    renderer: Renderer
    settings: PromptSettings
    splits: Mapping[str, Split]
    seed: int
    total_steps: int
    pacing: Pacing

    def __post_init__(self) -> None:
        self._board = Switchboard(self.engine, self.code)
        self._open: dict[Lease, list[Recorder]] = {}
        self._ended: list[Group] = []

    def start(self, lease: Lease) -> None:
        name, row, epoch = lease.work
        split, training = self.splits[TRAIN if name == PROBE else name], name == TRAIN
        recorders = self._open[lease] = [
            Recorder(self.renderer, self.settings, split.sampling, f"{self.seed}/{name}/{epoch}/{row}/{member}")
            for member in range(split.episodes_per_row)
        ]
        if name == PROBE:
            for recorder in recorders:
                start_probe(self._board, recorder)
        elif self.code.is_task:
            for recorder in recorders:
                TaskRollout(self._board, recorder, TaskRequest(split.examples[row].row, training))
        else:
            RewardRollout(self._board, recorders, split.examples[row], lease.version + training, self.total_steps)

    def poll(self) -> list[Group]:
        self._pace()
        self._board.turn(0 if self._ended else POLL_SECONDS)
        if not self.pacing.interruptible:
            self._repeat_after_crashes()
        self._pace()
        for lease in [lease for lease, recorders in self._open.items() if all(r.done for r in recorders)]:
            self._close(lease)
        ended, self._ended = self._ended, []
        return ended

    def _repeat_after_crashes(self) -> None:
        """An episode that is left out, or runs again beside its siblings' later turns, would change the result."""
        for lease, recorders in list(self._open.items()):
            if lease.work.split == TRAIN and any(recorder.has_crashed for recorder in recorders):
                self.abort(lease, LOST)

    def _pace(self) -> None:
        if self._open:
            self.pacing.release(self._board, self._open, self.weights)

    def abort(self, lease: Lease, reason: str) -> None:
        if lease not in self._open:
            return
        unfinished = sum(len(g.tokens) for recorder in self._open[lease] for g in self._board.unfinished(recorder))
        for recorder in self._open[lease]:
            self._board.stop(recorder)
            if not recorder.done:
                recorder.finish(Failure(reason, WHY_ABORTED[reason]))
        self._close(lease, reason, unfinished)

    @property
    def activity(self) -> Activity:
        return Activity.SAMPLE if self.engine.busy else Activity.REWARD if self._board.jobs else Activity.WAIT

    @property
    def saturated(self) -> bool:
        self._pace()
        return self.engine.saturated if self.pacing.interruptible else self.engine.busy

    def sleep(self) -> None:
        if self.pacing.interruptible or not self.engine.busy:
            self.engine.sleep()

    def _close(self, lease: Lease, dropped: str | None = None, unfinished_tokens: int = 0) -> None:
        episodes = [recorder.trajectory for recorder in self._open.pop(lease)]
        versions = [version for episode in episodes for call in episode.calls for _, version in call.versions]
        reasons = [episode.failure.reason for episode in episodes if episode.failure]
        dropped = dropped or (mode(reasons) if len(reasons) == len(episodes) else None)
        length = (sum(episode.tokens for episode in episodes) + unfinished_tokens) / len(episodes)
        self._ended.append(Group(lease, min(versions, default=lease.version), episodes, dropped, length))
