"""Builds an episode's trajectory while the episode runs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from treadle.errors import BadRequest, ContextFull, LimitReached, ProviderFailed
from treadle.lm.chat.rendering import RenderedPrompt
from treadle.lm.engine.requests import Request, Sampling
from treadle.lm.rollout.specs import PresampledReply, RequestHook, call_key
from treadle.lm.trajectory import Call, Trajectory
from treadle.tasks.chat import ChatRequest, Reply, ToolCall
from treadle.tasks.messages import Message
from treadle.tasks.rewards.scores import Failure, Score

NO_CALLS = Failure(
    "no_calls",
    "the task made no model call. Call episode.chat and await it in async code, or give your "
    "client episode.base_url",
)
UNSCORABLE = Failure(
    "unscorable", "the reward was None. Return a number wherever an answer can be judged"
)


class Recorder:
    """Seeds and counts one episode's model calls, and records them with the episode's score."""

    def __init__(
        self,
        sampling: Sampling,
        seed: str,
        *,
        max_calls: int = 1,
        task: str = "",
        hinted: bool = False,
        group_seed: str | None = None,
        presampled: PresampledReply | None = None,
        repeated: Sequence[PresampledReply] = (),
        request_hooks: Sequence[RequestHook] = (),
    ) -> None:
        """Only training has a `group_seed`, for the choices that a row's episodes must share."""
        self.sampling = sampling
        self.group_seed = group_seed
        self._presampled = presampled
        self._repeated = repeated
        self._seed = seed
        self._max_calls = max_calls
        self._task = task
        self._hinted = hinted
        self._request_hooks = request_hooks
        self._attempts = 0
        self.restart()

    def restart(self) -> None:
        """Forget all that has happened, because the episode starts again."""
        self._attempts += 1
        self.trajectory = Trajectory(task=self._task, hinted=self._hinted)
        self.done = False
        self.hit_a_limit = False
        # For each policy, the token sequences that a later prompt may continue.
        self.earlier: dict[str, list[RenderedPrompt]] = defaultdict(list)
        # The tool calls that HTTP clients were given, by their ids.
        self.tool_calls: dict[str, ToolCall] = {}
        self._calls_admitted = 0
        self._unused_replies = [reply for reply in (*self._repeated, self._presampled) if reply]
        # Why the latest call was refused, if that is no fault of the policy.
        self._refusal: Failure | None = None

    @property
    def has_crashed(self) -> bool:
        """Say whether the process of its task or reward died, so that it restarted or failed."""
        failure = self.trajectory.failure
        return self._attempts > 1 or (failure is not None and failure.reason == "crash")

    def admit(self, chat: ChatRequest) -> str:
        """Count a call, and return a seed of its own."""
        if self._calls_admitted >= self._max_calls:
            limit = f"the episode asked for more than its {self._max_calls} model calls (max_calls)"
            is_from_gateway = bool(chat.id)
            if is_from_gateway:
                limit += ", where each of a request's n choices is a call"
            raise LimitReached(limit)
        self._calls_admitted += 1
        return f"{self._seed}/{self._calls_admitted}"

    def add_notices(self, notices: Iterable[str]) -> None:
        """Keep messages for the user, each once."""
        for notice in notices:
            if notice not in self.trajectory.notices:
                self.trajectory.notices.append(notice)

    def presampled_for(self, chat: ChatRequest, request: Request) -> PresampledReply | None:
        """Return the reply that was planned for a call, if there is one."""
        if self._presampled is None or not self._presampled.call_key:
            return self._presampled
        # Only the engine can follow a grammar, or rank each token for a client.
        if request.constraint is not None or request.top_logprobs is not None:
            return None
        key = call_key(chat.role, request.context)
        for index, reply in enumerate(self._unused_replies):
            if reply.call_key == key:
                return self._unused_replies.pop(index)
        return None

    def add_extras(self, request: Request) -> None:
        """Let optional methods add to the request of the call that was admitted last."""
        for hook in self._request_hooks:
            hook(request, self._calls_admitted)

    def sampling_for(self, chat: ChatRequest) -> Sampling:
        """Return how a call is sampled. In training, each of several policies has a temperature."""
        sampling = self.sampling
        if chat.is_frozen:
            sampling = replace(sampling, candidates=0)
        if chat.policy and self.group_seed and chat.temperature is not None:
            sampling = replace(sampling, temperature=chat.temperature)
        return sampling

    def record(self, chat: ChatRequest, call: Call, reply: Reply) -> Reply:
        """Add a call to the trajectory, and return its reply with the call's index and role."""
        self._refusal = None
        trajectory = self.trajectory
        reply.index = len(trajectory.calls)
        reply.role = chat.role
        if chat.id:
            self.tool_calls |= {tool_call.id: tool_call for tool_call in reply.tool_calls}
        if chat.is_frozen and trajectory.calls and not trajectory.calls[-1].is_frozen:
            trajectory.reply_before_frozen = trajectory.messages[-1]
        trajectory.messages = reply.messages
        if chat.role or trajectory.conversations:
            self._add_conversation(reply.index, reply.messages)
        call = replace(
            call, role=chat.role, caller=chat.caller, policy=chat.policy, is_frozen=chat.is_frozen
        )
        trajectory.calls.append(call)
        return reply

    def _add_conversation(self, index: int, messages: list[Message]) -> None:
        """Keep a call's conversation, in place of any that it continues."""
        conversations = self.trajectory.conversations
        for earlier_index, earlier in list(conversations.items()):
            if earlier == messages[: len(earlier)]:
                del conversations[earlier_index]
        conversations[index] = messages

    def record_refusal(self, error: BadRequest | LimitReached) -> None:
        """Note why a call was refused. If the episode fails before its next call, that is why."""
        self.hit_a_limit = isinstance(error, LimitReached)
        if isinstance(error, ProviderFailed):
            self._refusal = Failure("provider", str(error))
        elif isinstance(error, BadRequest):
            self._refusal = Failure("bad_prompt", str(error))
        elif isinstance(error, ContextFull) and not self.trajectory.calls:
            # The policy has written no part of a first prompt.
            remedy = "Shorten it, raise max_context or choose another model"
            self._refusal = Failure("prompt_too_long", f"{error}. {remedy}")

    def finish(self, result: Score | Failure) -> None:
        """End the episode with a reward, or with the failure that excludes it."""
        self.done = True
        trajectory = self.trajectory
        trajectory.events = result.events
        trajectory.failure = self._failure_of(result)
        if isinstance(result, Failure):
            return
        self.add_notices(result.notices)
        trajectory.parts = result.parts
        trajectory.logged = result.logged
        trajectory.turns = result.turns
        trajectory.role_rewards = result.roles
        if trajectory.failure is None:
            trajectory.reward = result.value

    def _failure_of(self, result: Score | Failure) -> Failure | None:
        if isinstance(result, Failure):
            if self._refusal and result.reason == "error":
                return self._refusal
            return replace(result, events=[])
        # An agent may give up quietly when its provider fails. That is no score either.
        if self._refusal and self._refusal.reason == "provider":
            return self._refusal
        if not self.trajectory.calls:
            return self._refusal or NO_CALLS
        if result.value is None:
            return UNSCORABLE
        return None
