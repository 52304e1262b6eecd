"""Keeps what happens in one episode."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from treadle.errors import BadRequest, ContextFull, LimitReached, ProviderFailed
from treadle.lm.chat.rendering import Rendered
from treadle.lm.engine.requests import Sampling
from treadle.lm.rollout.specs import PresampledReply
from treadle.lm.trajectory import Call, Trajectory
from treadle.tasks.chat import ChatRequest, Reply
from treadle.tasks.rewards.scores import Failure, Score


class Recorder:
    def __init__(
        self,
        sampling: Sampling,
        seed: str,
        *,
        max_calls: int = 1,
        task: str = "",
        hinted: bool = False,
        draft: Sequence[int] = (),
        older_share: float = 0.0,
        group_seed: str | None = None,
        given: PresampledReply | None = None,
    ) -> None:
        """Only training has a `group_seed`, for what a row's episodes must have in common."""
        self.group_seed, self.given = group_seed, given
        self.sampling, self._seed, self._max_calls, self._task = sampling, seed, max_calls, task
        self._hinted, self._draft, self.older_share = hinted, draft, older_share
        self._attempts = 0
        self.restart()

    def restart(self) -> None:
        self._attempts += 1
        self.trajectory, self.done = Trajectory(task=self._task, hinted=self._hinted), False
        self.earlier = defaultdict[str, list[Rendered]](
            list
        )  # by policy: what a later prompt may continue
        self._requests = 0
        self._refusal: Failure | None = None
        self.hit_a_limit = False

    @property
    def has_crashed(self) -> bool:
        """The process that ran its task or reward died, and it was started again or excluded."""
        failure = self.trajectory.failure
        return self._attempts > 1 or bool(failure and failure.reason == "crash")

    def admit(self) -> str:
        """Count a call, and give it a seed of its own."""
        if self._requests >= self._max_calls:
            raise LimitReached(f"the episode has made its {self._requests} model calls (max_calls)")
        self._requests += 1
        return f"{self._seed}/{self._requests}"

    @property
    def draft(self) -> Sequence[int]:
        """For the call that was last admitted."""
        return self._draft if self._requests == 1 else ()

    def sampling_for(self, chat: ChatRequest) -> Sampling:
        """In training, a policy may have a temperature of its own."""
        if chat.policy and self.group_seed and chat.temperature is not None:
            return Sampling(chat.temperature)
        return self.sampling

    def record(self, chat: ChatRequest, call: Call, reply: Reply) -> Reply:
        episode, self._refusal = self.trajectory, None
        reply.index, reply.role, episode.messages = len(episode.calls), chat.role, reply.messages
        if chat.role or episode.conversations:
            going_on = {
                place: own
                for place, own in episode.conversations.items()
                if own != reply.messages[: len(own)]
            }
            episode.conversations = going_on | {reply.index: reply.messages}
        call = replace(
            call, role=chat.role, caller=chat.caller, policy=chat.policy, is_frozen=chat.is_frozen
        )
        episode.calls.append(call)
        return reply

    def record_refusal(self, error: BadRequest | LimitReached) -> None:
        """It is why the episode fails, if it does before another call. A first prompt is no fault of the policy."""
        self.hit_a_limit = isinstance(error, LimitReached)
        if isinstance(error, BadRequest):
            self._refusal = Failure(
                "provider" if isinstance(error, ProviderFailed) else "bad_prompt", str(error)
            )
        elif isinstance(error, ContextFull) and not self.trajectory.calls:
            remedy = "Shorten it, raise max_context or choose another model"
            self._refusal = Failure("prompt_too_long", f"{error}. {remedy}")

    def finish(self, result: Score | Failure) -> None:
        episode, self.done = self.trajectory, True
        if isinstance(result, Failure):
            episode.failure = (
                self._refusal if self._refusal and result.reason == "error" else result
            )
            return
        episode.parts, episode.logged = result.parts, result.logged
        episode.turns, episode.role_rewards = result.turns, result.roles
        if (
            self._refusal and self._refusal.reason == "provider"
        ):  # also if the agent gave up quietly
            episode.failure = self._refusal
        elif not episode.calls:
            remedy = (
                "Call episode.chat and await it in async code, or give your client episode.base_url"
            )
            episode.failure = self._refusal or Failure(
                "no_calls", f"the task made no model call. {remedy}"
            )
        elif result.value is None:
            remedy = "Return a number wherever an answer can be judged"
            episode.failure = Failure("unscorable", f"the reward was None. {remedy}")
        else:
            episode.reward = result.value
