"""What answers an episode's model calls: here, an engine, whose every token is recorded."""

import hashlib
import itertools
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from treadle.errors import BadRequest, ContextFull
from treadle.lm.chat.grammars import Grammars
from treadle.lm.chat.rendering import Rendered, Renderer
from treadle.lm.chat.templates.writing import is_prefilled
from treadle.lm.chat.tool_formats import Parsed
from treadle.lm.engine.requests import Engine, Generation, Request
from treadle.lm.engine.stopping import StopChecker
from treadle.lm.model.routing import encode_routes
from treadle.lm.rollout.admission import AdmissionPolicy
from treadle.lm.rollout.recorder import Recorder
from treadle.lm.settings import PromptSettings
from treadle.lm.trajectory import Call, Origin
from treadle.runtime.groups import Lease
from treadle.runtime.weights import Weights
from treadle.tasks.chat import ChatRequest, Reply, ToolCall
from treadle.tasks.messages import Message, as_messages
from treadle.tasks.processes.protocol import Outcome

TEXT_FORMAT_NOTICE = (
    "This model's chat template ignores tools, or writes calls in a way that cannot be read. So tools are described in "
    "the system message, and called as <tool_call>JSON</tool_call>. A small model may need an sft stage to learn that."
)

CUT_SHORT = "cut_short"  # the end reason of a given reply that would have gone on

Callback = Callable[[Outcome], None]


class Sampler(Protocol):
    @property
    def is_exact(self) -> bool:
        """Its results must not depend on timing or crashes."""

    @property
    def busy(self) -> bool: ...

    @property
    def saturated(self) -> bool: ...

    def ask(self, recorder: Recorder, chat: ChatRequest, then: Callback) -> None:
        """Raises BadRequest or LimitReached, unless only the answer shows that."""

    def pace(self, leases: Mapping[Lease, list[Recorder]]) -> None:
        """Start on some of what was asked."""

    def step(self) -> None: ...

    def stop(self, recorder: Recorder) -> int:
        """End an episode's calls without an answer, and say how many tokens they had."""

    def sleep(self) -> None: ...


class _Asked(NamedTuple):
    recorder: Recorder
    chat: ChatRequest
    prompt: Rendered
    request: Request
    then: Callback
    wants_older: bool  # weights


@dataclass
class EngineSampler:
    engine: Engine
    weights: Weights
    renderer: Renderer
    settings: PromptSettings
    admission: AdmissionPolicy

    def __post_init__(self) -> None:
        self.is_exact, self._grammars = self.admission.is_exact, Grammars(self.renderer)
        self.held: dict[Recorder, list[_Asked]] = {}
        self._running: dict[Generation, _Asked] = {}
        self._given: list[_Asked] = []
        self._opening: tuple[ChatRequest, Rendered] | None = (
            None  # the latest, which a group's members share
        )

    @property
    def busy(self) -> bool:
        return self.engine.busy or bool(self._given)

    @property
    def saturated(self) -> bool:
        return self.engine.busy if self.is_exact else self.engine.saturated

    def ask(self, recorder: Recorder, chat: ChatRequest, then: Callback) -> None:
        notices = recorder.trajectory.notices
        if chat.tools and not (
            self.renderer.tool_format.is_native or TEXT_FORMAT_NOTICE in notices
        ):
            notices.append(TEXT_FORMAT_NOTICE)
        try:
            prompt = self._render(recorder, chat)
        except (BadRequest, ContextFull) as error:
            raise type(error)(f"the prompt {error}") from None
        if chat.max_tokens == 0:
            then(Reply("", [], "finished", prompt_tokens=len(prompt.tokens)))
            return
        context = self.renderer.context
        if (room := context - len(prompt.tokens)) < 1:
            raise ContextFull(
                f"the prompt has {len(prompt.tokens)} tokens, and the context holds {context}"
            )
        max_tokens = min(self.settings.max_tokens, chat.max_tokens or room, room)
        stop, constraint = (*self.settings.stop, *chat.stop), self._grammars.constraint(chat)
        if constraint and not self.engine.takes_constraints:
            raise BadRequest(
                "tool_choice and response_format are enforced only with --engine builtin"
            )
        seed, sampling = recorder.admit(), recorder.sampling_for(chat)
        request = Request(
            prompt.tokens,
            max_tokens,
            seed,
            sampling,
            stop,
            constraint,
            recorder.draft,
            prompt.images,
        )
        wants_older = random.Random(f"{seed}/older").random() < recorder.older_share
        waiting = self._given if recorder.given else self.held.setdefault(recorder, [])
        waiting.append(_Asked(recorder, chat, prompt, request, then, wants_older))

    def _render(self, recorder: Recorder, chat: ChatRequest) -> Rendered:
        if earlier := recorder.earlier[chat.policy]:
            return self.renderer.render(chat, earlier)
        if not self._opening or self._opening[0] != chat:
            self._opening = chat, self.renderer.render(chat)
        return self._opening[1]

    def pace(self, leases: Mapping[Lease, list[Recorder]]) -> None:
        self.admission.release(self, leases)

    def use(self, step: int | None = None) -> None:
        """That version of the weights, or the newest."""
        if self.engine.version is not (version := self.weights.load(step)):
            self.engine.load(version)

    def release(self, recorder: Recorder) -> None:
        """Give an episode's oldest held request to the engine."""
        asked = self.held[recorder].pop(0)
        if not self.held[recorder]:
            del self.held[recorder]
        if asked.wants_older and self.engine.version is not self.weights.load():
            recorder.trajectory.origin = Origin.OLDER
        self._running[self.engine.generate(asked.request)] = asked

    @property
    def runs_older(self) -> bool:
        return any(asked.wants_older for asked in itertools.islice(self._running.values(), 1))

    def step(self) -> None:
        if self._opening and self._opening[1].sources != self._opening[1].images:
            self._opening = None  # a file or an address may show another picture next time
        while self._given:
            self._finish(given := self._given.pop(0), self._as_given(given))
        for done in self.engine.step():
            if asked := self._running.pop(done, None):
                self._finish(asked, done)

    def _as_given(self, asked: _Asked) -> Generation:
        """Up to where it would have ended here."""
        given, done = asked.recorder.given, Generation(asked.request)
        assert given
        stop_checker, asked.recorder.trajectory.origin = (
            StopChecker(self.renderer.end_tokens, self.renderer.decode),
            given.origin,
        )
        for token in itertools.takewhile(lambda _: not done.end_reason, given.tokens):
            stop_checker.append(done, token, 0.0, 0)
        done.logprobs, done.versions = given.logprobs[: len(done.tokens)], given.versions
        done.end_reason = done.end_reason or (
            "truncated" if given.origin == Origin.FOREIGN else CUT_SHORT
        )
        return done

    def _finish(self, asked: _Asked, done: Generation) -> None:
        assert done.end_reason
        episode = asked.recorder.trajectory
        call = Call(
            asked.prompt.tokens,
            done.tokens,
            done.logprobs,
            done.versions,
            done.end_reason,
            done.forced,
            encode_routes(done.routes),
            asked.request.sampling.temperature,
            images=asked.prompt.images,
            seed=str(asked.request.seed),
            witnesses=done.witnesses,
            is_foreign=episode.origin == Origin.FOREIGN,
        )
        episode.drafted += done.drafted
        episode.notices += done.notices
        asked.then(asked.recorder.record(asked.chat, call, self._reply(asked, done)))

    def _reply(self, asked: _Asked, done: Generation) -> Reply:
        chat, context, stop, renderer = (
            asked.chat,
            asked.prompt.tokens,
            asked.request.stop,
            self.renderer,
        )
        end_reason, plain = (
            done.end_reason or "",
            Parsed(renderer.reply_text(context, done.tokens, stop), []),
        )
        parsed = renderer.read_calls(chat, context, done.tokens, stop) if chat.tools else plain
        if parsed is None or not (parsed.calls or parsed.reasoning):
            end_reason = (
                "bad_tool_call" if parsed is None and end_reason != "truncated" else end_reason
            )
            parsed = plain
        calls = [
            # Some templates show the id, so it must repeat with the run; and Mistral's insist on nine characters.
            ToolCall(
                hashlib.sha256(f"{asked.request.seed}/{number}".encode()).hexdigest()[:9],
                name,
                arguments,
            )
            for number, (name, arguments) in enumerate(parsed.calls[: 1 if chat.one_call else None])
        ]
        message = assistant_message(parsed.text, calls, parsed.reasoning)
        asked.recorder.earlier[chat.policy] += renderer.continuations(
            chat, asked.prompt, done.tokens, message
        )
        thoughts = renderer.writer.thoughts
        # The tokenizer's own parser takes the thoughts out of the text.
        has_thoughts_in_text = parsed is plain or not renderer.uses_parser
        return Reply(
            parsed.text,
            conversation(chat, message),
            end_reason,
            calls,
            id=chat.id,
            prompt_tokens=len(context),
            completion_tokens=len(done.tokens),
            stop_string=renderer.stop_string(context, done.tokens, stop)
            if end_reason == "stop"
            else None,
            starts_in_thoughts=has_thoughts_in_text
            and renderer.starts_in_thoughts(chat, asked.prompt),
            thought_marks=(thoughts.opening, thoughts.closing),
            text_with_calls=plain.text if calls else "",
        )

    def unfinished(self) -> list[tuple[Recorder, Generation]]:
        return [(asked.recorder, generation) for generation, asked in self._running.items()]

    def stop(self, recorder: Recorder) -> int:
        self.held.pop(recorder, None)
        self._given = [asked for asked in self._given if asked.recorder is not recorder]
        own = [generation for owner, generation in self.unfinished() if owner is recorder]
        for generation in own:
            del self._running[generation]
            self.engine.abort(generation)
        return sum(len(generation.tokens) for generation in own)

    def sleep(self) -> None:
        if not (self.is_exact and self.engine.busy):
            self.engine.sleep()


def assistant_message(text: str, calls: list[ToolCall], reasoning: str | None = None) -> Message:
    more = {"tool_calls": [call.in_message() for call in calls], "reasoning_content": reasoning}
    return {"role": "assistant", "content": text} | {
        key: value for key, value in more.items() if value
    }


def conversation(chat: ChatRequest, reply: Message) -> list[Message]:
    *before, last = as_messages(chat.prompt)
    if is_prefilled(chat):
        return [*before, last | reply | {"content": last["content"] + reply["content"]}]
    return [*before, last, reply]
