"""Turns an episode's chat requests into engine requests, and keeps what was sampled."""

from treadle.errors import LimitReached
from treadle.lm.engine.requests import Generation, Request, Sampling
from treadle.lm.episodes import Call, Trajectory
from treadle.lm.rendering import Rendered, Renderer
from treadle.lm.settings import PromptSettings
from treadle.tasks.episode import ChatRequest, Reply
from treadle.tasks.messages import Prompt
from treadle.tasks.rewards.scores import Failure, Score


class PromptTooLong(Exception):
    """An episode's first prompt does not fit, which is no fault of the policy."""


class Recorder:
    """One episode's."""

    def __init__(self, renderer: Renderer, settings: PromptSettings, sampling: Sampling, seed: str) -> None:
        self._renderer, self._settings, self._sampling, self._seed = renderer, settings, sampling, seed
        self._attempts = 0
        self.restart()

    def restart(self) -> None:
        self._attempts += 1
        self.trajectory = Trajectory()
        self._finished: list[Rendered] = []
        self._requests = 0

    @property
    def done(self) -> bool:
        return self.trajectory.reward is not None or self.trajectory.failure is not None

    @property
    def has_crashed(self) -> bool:
        """The process that ran its task or reward died, and it was started again or excluded."""
        failure = self.trajectory.failure
        return self._attempts > 1 or bool(failure and failure.reason == "crash")

    def render(self, prompt: Prompt) -> Rendered:
        rendered = self._renderer.render(prompt, self._finished)
        if len(rendered.tokens) >= self._renderer.context:
            problem = f"has {len(rendered.tokens)} tokens, and the context holds {self._renderer.context}"
            raise LimitReached(f"the conversation {problem}") if self.trajectory.calls else PromptTooLong(problem)
        return rendered

    def request(self, chat: ChatRequest, prompt: Rendered) -> Request:
        if self._requests >= self._settings.max_calls:
            raise LimitReached(f"the episode has made its {self._requests} model calls (max_calls)")
        self._requests += 1
        room = self._renderer.context - len(prompt.tokens)
        max_tokens = min(self._settings.max_tokens, chat.max_tokens or room, room)
        stop = (*self._settings.stop, *chat.stop)
        return Request(prompt.tokens, max_tokens, f"{self._seed}/{self._requests}", self._sampling, stop)

    def record(self, chat: ChatRequest, prompt: Rendered, done: Generation) -> Reply:
        assert done.end_reason
        self.trajectory.calls.append(Call(prompt.tokens, done.tokens, done.logprobs, done.versions, done.end_reason))
        self._finished.append(self._renderer.continued(prompt, done.tokens))
        text = self._renderer.reply_text(prompt.tokens, done.tokens, done.request.stop)
        self.trajectory.messages = self._renderer.conversation(chat.prompt, text)
        return Reply(text, self.trajectory.messages, done.end_reason)

    def finish(self, result: Score | Failure) -> None:
        episode = self.trajectory
        if isinstance(result, Failure):
            episode.failure = result
            return
        episode.parts, episode.logged = result.parts, result.logged
        if not episode.calls:
            episode.failure = Failure(
                "no_calls", "the task made no model call. Call episode.chat, and await it in async code"
            )
        elif result.value is None:
            episode.failure = Failure(
                "unscorable", "the reward was None. Return a number wherever an answer can be judged"
            )
        else:
            episode.reward = result.value
