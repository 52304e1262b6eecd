"""The language-model worker: leases in, groups out."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from treadle.lm.engine.requests import Sampling
from treadle.lm.rollout.episodes import (
    ChainRollout,
    RequestRouter,
    RewardRollout,
    TaskRollout,
    start_probe,
)
from treadle.lm.rollout.recorder import Recorder
from treadle.lm.rollout.sampler import Sampler
from treadle.lm.rollout.specs import EpisodeSpec, GroupSpec
from treadle.lm.settings import EvalSettings
from treadle.lm.trajectory import Trajectory, group_of
from treadle.runtime.groups import LOST, PROBE, STALE, TIMED_OUT, TRAIN, Group, Lease
from treadle.runtime.rollouts import Activity
from treadle.tasks.data.examples import Example
from treadle.tasks.data.rows import Row
from treadle.tasks.messages import as_messages
from treadle.tasks.rewards.calling import RewardRequest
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
    demonstrate: Callable[[Example, int], Trajectory] | None = (
        None  # makes an episode of a transcript, at a version
    )
    imitates: bool = False  # its rows are transcripts

    @classmethod
    def for_evaluation(cls, examples: Sequence[Example], settings: EvalSettings) -> "Split":
        temperature = (
            float(settings.samples > 1) if settings.temperature is None else settings.temperature
        )
        return cls(
            examples, settings.samples, Sampling(temperature, settings.top_p, settings.top_k)
        )


@dataclass
class LanguageWorker:
    sampler: Sampler
    code: UserCode
    splits: Mapping[str, Split]
    seed: int
    total_steps: int
    max_calls: int
    probed_roles: Sequence[str] = ("",)  # one for each policy that is trained

    def __post_init__(self) -> None:
        self._board = RequestRouter(self.sampler, self.code)
        self._open: dict[Lease, list[Recorder]] = {}
        self._ended: list[Group] = []

    def split_of(self, lease: Lease) -> Split:
        return self.splits[TRAIN if lease.work.split == PROBE else lease.work.split]

    def brief_of(self, lease: Lease) -> GroupSpec:
        least = len(self.probed_roles) * (lease.work.split == PROBE)
        return lease.note or GroupSpec.of(max(self.split_of(lease).episodes_per_row, least))

    def start(self, lease: Lease) -> None:
        self.start_on(lease, self.split_of(lease).examples[lease.work.row], self.brief_of(lease))

    def start_on(self, lease: Lease, example: Example, brief: GroupSpec) -> None:
        name, row, epoch = lease.work
        split, training = self.split_of(lease), name == TRAIN
        step = lease.version + training
        if split.imitates or brief.solution is not None:
            assert split.demonstrate
            episode = split.demonstrate(_transcript(example, brief.solution), lease.version)
            self._ended.append(group_of(lease, [episode]))
            return
        seed = f"{self.seed}/{name}/{epoch if brief.seed_epoch is None else brief.seed_epoch}/{row}"
        members = {
            self._recorder(lease, brief, own, seed, example.task): own for own in brief.members
        }
        self._open[lease], judging = (
            list(members),
            RewardRequest(example, [], step, self.total_steps),
        )
        if name == PROBE:
            for recorder, role in zip(members, itertools.cycle(self.probed_roles)):
                start_probe(self._board, recorder, role)
        elif brief.chain:
            for recorder in members:
                ChainRollout(self._board, recorder, judging, brief)
        elif self.code.scorers[example.task].task is None:
            RewardRollout(self._board, members, judging)
        else:
            for recorder, member in members.items():
                own = (
                    replace(example, row=Row(example.row | {"hint": member.hint}))
                    if member.hint
                    else example
                )
                TaskRollout(
                    self._board,
                    recorder,
                    self.code.task_request(own, training, step, self.total_steps),
                )

    def _recorder(
        self, lease: Lease, brief: GroupSpec, member: EpisodeSpec, seed: str, task: str
    ) -> Recorder:
        sampling, given = self.split_of(lease).sampling, member.given
        return Recorder(
            replace(sampling, temperature=brief.temperature) if brief.temperature else sampling,
            f"{seed}/{member.number}",
            max_calls=self.max_calls,
            task=task,
            hinted=bool(member.hint or member.lead or brief.chain),
            draft=member.draft,
            older_share=brief.older_share,
            group_seed=seed if lease.work.split in (TRAIN, PROBE) else None,
            given=given and replace(given, versions=given.versions or [(0, lease.version)]),
        )

    def poll(self) -> list[Group]:
        self._pace()
        self._board.turn(0 if self._ended else POLL_SECONDS)
        if self.sampler.is_exact:
            self._repeat_after_crashes()
        self._pace()
        for lease in [
            lease for lease, recorders in self._open.items() if all(r.done for r in recorders)
        ]:
            self._ended.append(
                group_of(lease, [recorder.trajectory for recorder in self._open.pop(lease)])
            )
        ended, self._ended = self._ended, []
        return ended

    def _repeat_after_crashes(self) -> None:
        """An episode that is left out, or runs again beside its siblings' later turns, would change the result."""
        for lease, recorders in list(self._open.items()):
            if lease.work.split == TRAIN and any(recorder.has_crashed for recorder in recorders):
                self.abort(lease, LOST)

    def _pace(self) -> None:
        if self._open:
            self.sampler.pace(self._open)

    def abort(self, lease: Lease, reason: str) -> None:
        if recorders := self._open.pop(lease, None):
            unfinished = sum(self._board.stop(recorder) for recorder in recorders)
            for recorder in recorders:
                if not recorder.done:
                    recorder.finish(Failure(reason, WHY_ABORTED[reason]))
            self._ended.append(
                group_of(lease, [recorder.trajectory for recorder in recorders], reason, unfinished)
            )

    @property
    def activity(self) -> Activity:
        return (
            Activity.SAMPLE
            if self.sampler.busy
            else Activity.REWARD
            if self._board.jobs
            else Activity.WAIT
        )

    @property
    def saturated(self) -> bool:
        self._pace()
        return self.sampler.saturated

    def sleep(self) -> None:
        self.sampler.sleep()


def _transcript(example: Example, solution: str | None) -> Example:
    if solution is None:
        return example
    reply = example.with_answer(solution).right_reply()  # a tool call, if the solution spells one
    context = as_messages(example.prompt)
    lead = ""
    if context[-1]["role"] == "assistant" and not context[-1].get(
        "tool_calls"
    ):  # which the model goes on from
        lead = context[-1]["content"]
        context = context[:-1]
        reply["content"] = lead + reply["content"].removeprefix(lead)
    return replace(
        example, prompt=[*context, reply], unlearned=frozenset(range(len(context))), lead=lead
    )
