"""The language-model worker: it starts an episode for each sample of a row, and returns groups."""

import itertools
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from treadle.lm.engine.requests import Sampling
from treadle.lm.rollout.chains import chain_episode
from treadle.lm.rollout.episodes import (
    GroupRewards,
    probe_episode,
    reward_episode,
    task_episode,
    written_episode,
)
from treadle.lm.rollout.extras import SPEC_EXTRAS
from treadle.lm.rollout.recorder import Recorder
from treadle.lm.rollout.router import RequestRouter, run
from treadle.lm.rollout.sampler import Sampler
from treadle.lm.rollout.specs import EpisodeSetup, EpisodeSpec, GroupSpec
from treadle.lm.settings import EvalSettings
from treadle.lm.trajectory import Trajectory, group_of
from treadle.runtime.groups import LOST, PROBE, STALE, TIMED_OUT, TRAIN, Group, Lease
from treadle.runtime.rollouts import Activity
from treadle.tasks.data.examples import Example
from treadle.tasks.messages import as_messages
from treadle.tasks.rewards.calling import RewardRequest
from treadle.tasks.rewards.scores import Failure, Score
from treadle.tasks.scoring import UserCode

POLL_SECONDS = 0.05
CANCELLED = "cancelled"
WHY_ABORTED = {
    CANCELLED: "whoever asked for the row has cancelled it",
    LOST: "the process of one of the row's episodes crashed",
    STALE: "it was still running when its weights became too old to train on",
    TIMED_OUT: "the row's episodes outlasted group_timeout; raise it if they need to",
}


@dataclass(frozen=True)
class Split:
    """How the rows of one set are sampled: the training rows, or a held-out set."""

    episodes_per_row: int
    sampling: Sampling
    # Makes an episode of a transcript, as if that version of the weights had sampled it.
    demonstrate: Callable[[Example, int], Trajectory] | None = None
    # True if the rows are transcripts for supervised learning, so that nothing is sampled.
    imitates: bool = False

    @classmethod
    def for_evaluation(cls, settings: EvalSettings) -> "Split":
        """Return how held-out rows are sampled. A single sample is greedy by default."""
        sampling = Sampling(settings.temperature_in_effect, settings.top_p, settings.top_k)
        return cls(settings.samples, sampling)


class LanguageWorker:
    """Rolls out many leases at once. Its episodes are coroutines, which `poll` moves along."""

    recorder_class = Recorder

    def __init__(
        self,
        sampler: Sampler,
        code: UserCode,
        splits: Mapping[str, Split],
        *,
        seed: int,
        total_steps: int,
        max_calls: int,
        probed_roles: Sequence[str] = ("",),
    ) -> None:
        """Take what answers model calls, the user's rewards or tasks, and the splits by name.

        `probed_roles` has one role for each policy that is trained.
        """
        self.sampler = sampler
        self.code = code
        self._splits = splits
        self._seed = seed
        self._total_steps = total_steps
        self._max_calls = max_calls
        self._probed_roles = probed_roles
        self._router = RequestRouter(sampler, code)
        # Each lease that is being rolled out, with a recorder for each of its episodes.
        self._open: dict[Lease, list[Recorder]] = {}
        self._coroutines: dict[Lease, list[Coroutine[Any, None, None]]] = {}
        self._ended: list[Group] = []

    def start(self, lease: Lease) -> None:
        """Start the lease's episodes. Each runs until it has to wait for the model."""
        split = self._split_of(lease)
        spec = self.spec_of(lease)
        if split.imitates or spec.solution is not None:
            assert split.demonstrate
            trajectory = split.demonstrate(_transcript(lease.example, spec.solution), lease.version)
            self._ended.append(group_of(lease, [trajectory]))
            return
        if spec.written:
            self._start_written(lease, spec.written)
            return
        setups: dict[Recorder, EpisodeSetup] = {}
        for episode_spec in spec.episodes:
            setup = self._setup(lease, spec, episode_spec)
            setups[self._recorder(lease, episode_spec, setup)] = setup
        self._run(lease, list(setups), self._episodes(lease, spec, setups))

    def _start_written(self, lease: Lease, replies: Sequence[str]) -> None:
        """Make an episode of each reply, as if it were a transcript, and have it scored."""
        split = self._split_of(lease)
        assert split.demonstrate
        recorders = []
        for reply in replies:
            recorder = Recorder(split.sampling, seed="")
            trajectory = split.demonstrate(_transcript(lease.example, reply), lease.version)
            recorder.trajectory = replace(trajectory, task=lease.example.task)
            recorders.append(recorder)
        rewards = GroupRewards(self._router, self._reward_request(lease), recorders)
        self._run(lease, recorders, [written_episode(recorder, rewards) for recorder in recorders])

    def _run(
        self, lease: Lease, recorders: list[Recorder], episodes: list[Awaitable[Score | Failure]]
    ) -> None:
        self._open[lease] = recorders
        self._coroutines[lease] = [
            _record_score(recorder, episode)
            for recorder, episode in zip(recorders, episodes, strict=True)
        ]
        for coroutine in self._coroutines[lease]:
            run(coroutine)

    def poll(self) -> list[Group]:
        """Generate a token for each episode, and return the groups whose episodes all ended."""
        self._advance()
        for lease, recorders in list(self._open.items()):
            if all(recorder.done for recorder in recorders):
                del self._open[lease]
                del self._coroutines[lease]
                trajectories = [recorder.trajectory for recorder in recorders]
                self._ended.append(group_of(lease, trajectories))
        ended = self._ended
        self._ended = []
        return ended

    def _advance(self) -> None:
        """Step the router once. `LockstepWorker` overrides this."""
        self._router.step(wait_seconds=0 if self._ended else POLL_SECONDS)

    def refresh_weights(self) -> None:
        """Load the newest weights into the engine. Unfinished replies go on under them."""
        self.sampler.refresh_weights()

    def abort(self, lease: Lease, reason: str) -> None:
        """Stop the lease's episodes. The next poll returns its group, as dropped."""
        recorders = self._open.pop(lease, None)
        if recorders is None:
            return
        unfinished_tokens = sum(self._router.cancel(recorder) for recorder in recorders)
        for coroutine in self._coroutines.pop(lease):
            coroutine.close()
        for recorder in recorders:
            if not recorder.done:
                recorder.finish(Failure(reason, WHY_ABORTED[reason]))
        trajectories = [recorder.trajectory for recorder in recorders]
        self._ended.append(group_of(lease, trajectories, reason, unfinished_tokens))

    @property
    def activity(self) -> Activity:
        """Say whether the next poll will sample, wait for rewards, or find nothing to do."""
        if self.sampler.busy:
            return Activity.SAMPLE
        if self._router.jobs:
            return Activity.REWARD
        return Activity.WAIT

    @property
    def saturated(self) -> bool:
        """Say whether the engine has more to do than a few long replies."""
        return self.sampler.saturated

    def sleep(self) -> None:
        """Free the engine's cache, for a learner on the same device."""
        self.sampler.sleep()

    def spec_of(self, lease: Lease) -> GroupSpec:
        """Return how a lease is rolled out: as a strategy has planned it, or in the usual way."""
        if lease.note is not None:
            return lease.note
        episodes = self._split_of(lease).episodes_per_row
        if lease.work.split == PROBE:
            episodes = max(episodes, len(self._probed_roles))
        return GroupSpec.of(episodes)

    def _split_of(self, lease: Lease) -> Split:
        if lease.work.split == PROBE:
            return self._splits[TRAIN]
        return self._splits[lease.work.split]

    def _episodes(
        self, lease: Lease, spec: GroupSpec, setups: Mapping[Recorder, EpisodeSetup]
    ) -> list[Awaitable[Score | Failure]]:
        """Return a coroutine for each of the lease's episodes. None of them has started."""
        router = self._router
        recorders = list(setups)
        if lease.work.split == PROBE:
            roles = itertools.cycle(self._probed_roles)
            return [probe_episode(router, recorder, next(roles)) for recorder in recorders]

        example: Example = lease.example
        is_training = lease.work.split == TRAIN
        request = self._reward_request(lease)
        step = request.step
        if spec.chain:
            return [chain_episode(router, recorder, request, spec) for recorder in recorders]

        episodes: list[Awaitable[Score | Failure]] = []
        if self.code.reward_specs[example.task].task is None:
            rewards = GroupRewards(router, request, recorders)
            for recorder, setup in setups.items():
                episodes.append(reward_episode(router, recorder, setup.chat, rewards))
        else:
            for recorder, setup in setups.items():
                task = self.code.task_request(setup.example, is_training, step, self._total_steps)
                episodes.append(task_episode(router, recorder, task))
        return episodes

    def _reward_request(self, lease: Lease) -> RewardRequest:
        # Rewards and tasks can ask for the step. A training group is meant for the next one.
        step = lease.version + 1 if lease.work.split == TRAIN else lease.version
        return RewardRequest(lease.example, [], step, self._total_steps)

    def _setup(self, lease: Lease, spec: GroupSpec, episode: EpisodeSpec) -> EpisodeSetup:
        """Return how an episode starts: as its row and split say, unless an extra changes it."""
        setup = EpisodeSetup(
            example=lease.example,
            chat=lease.example.chat(),
            epoch=lease.work.epoch,
            sampling=self._split_of(lease).sampling,
            hinted=bool(spec.chain),
        )
        for name, value in (spec.extras | episode.extras).items():
            SPEC_EXTRAS[name].apply(setup, value)
        return setup

    def _recorder(self, lease: Lease, episode: EpisodeSpec, setup: EpisodeSetup) -> Recorder:
        """Return an episode's recorder. Its seed follows from its place in the run alone."""
        split = lease.work.split
        group_seed = f"{self._seed}/{split}/{setup.epoch}/{lease.work.row}"
        presampled = episode.presampled
        if presampled and not presampled.versions:
            presampled = replace(presampled, versions=[(0, lease.version)])
        return self.recorder_class(
            setup.sampling,
            f"{group_seed}/{episode.number}",
            max_calls=self._max_calls,
            task=lease.example.task,
            hinted=setup.hinted,
            group_seed=group_seed if split in (TRAIN, PROBE) else None,
            presampled=presampled,
            repeated=episode.repeated,
            request_hooks=setup.request_hooks,
        )


async def _record_score(recorder: Recorder, episode: Awaitable[Score | Failure]) -> None:
    recorder.finish(await episode)


def _transcript(example: Example, solution: str | None) -> Example:
    """Return the example as a transcript to imitate, which ends with any solution given."""
    if solution is None:
        return example
    # The reply is a tool call if the solution is written as one.
    reply = example.with_answer(solution).reference_message()
    context = as_messages(example.prompt)
    lead = ""
    # A prompt may end with the beginning of the reply, which the model goes on from.
    if context[-1]["role"] == "assistant" and not context[-1].get("tool_calls"):
        lead = context[-1]["content"]
        context = context[:-1]
        reply["content"] = lead + reply["content"].removeprefix(lead)
    unlearned = frozenset(range(len(context)))
    return replace(example, prompt=[*context, reply], unlearned=unlearned, lead=lead)
