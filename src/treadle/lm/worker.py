"""The language-model worker: leases in, groups out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import mode

from treadle.lm.engine.requests import Engine, Sampling
from treadle.lm.recorder import Recorder
from treadle.lm.rendering import Renderer
from treadle.lm.rollouts import RewardRollout, Switchboard, TaskRollout
from treadle.lm.settings import EvalSettings, PromptSettings
from treadle.runtime.groups import TRAIN, Group, Lease
from treadle.runtime.weights import Weights
from treadle.tasks.data.examples import Example
from treadle.tasks.processes.protocol import TaskRequest
from treadle.tasks.rewards.scores import Failure
from treadle.tasks.scoring import UserCode

POLL_SECONDS = 0.1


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
    on_group: Callable[[Group], None]  # hears every group, and raises if the run should stop

    def __post_init__(self) -> None:
        self._board = Switchboard(self.engine, self.code)
        self._open: dict[Lease, list[Recorder]] = {}

    def start(self, lease: Lease) -> None:
        if (newest := self.weights.load()).step != self.engine.version:
            self.engine.load(newest)
        name, row, epoch = lease.work
        split, training = self.splits[name], name == TRAIN
        recorders = self._open[lease] = [
            Recorder(self.renderer, self.settings, split.sampling, f"{self.seed}/{name}/{epoch}/{row}/{member}")
            for member in range(split.episodes_per_row)
        ]
        if self.code.is_task:
            for recorder in recorders:
                TaskRollout(self._board, recorder, TaskRequest(split.examples[row].row, training))
        else:
            RewardRollout(self._board, recorders, split.examples[row], lease.version + training, self.total_steps)

    def poll(self) -> list[Group]:
        self._board.turn(POLL_SECONDS)
        return [self._close(lease) for lease, recorders in list(self._open.items()) if all(r.done for r in recorders)]

    def abort(self, lease: Lease) -> None:
        for recorder in self._open[lease]:
            self._board.stop(recorder)
            if not recorder.done:
                recorder.finish(
                    Failure("group_timeout", "the row's episodes outlasted group_timeout; raise it if they need to")
                )
        self._close(lease)

    def sleep(self) -> None:
        self.engine.sleep()

    def _close(self, lease: Lease) -> Group:
        episodes = [recorder.trajectory for recorder in self._open.pop(lease)]
        versions = [version for episode in episodes for call in episode.calls for _, version in call.versions]
        reasons = [episode.failure.reason for episode in episodes if episode.failure]
        dropped = mode(reasons) if len(reasons) == len(episodes) else None
        group = Group(lease, min(versions, default=lease.version), episodes, dropped)
        self.on_group(group)
        return group
