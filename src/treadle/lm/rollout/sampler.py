"""Answers an episode's model calls: a chat becomes token ids, and the engine's tokens a reply.

Every sampled token is recorded with its log-probability and its version of the weights. The
learner trains on these very ids, and text is never tokenised a second time.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Protocol

from treadle.errors import BadRequest, ContextFull
from treadle.lm.chat.grammars import Grammars
from treadle.lm.chat.rendering import RenderedPrompt, Renderer
from treadle.lm.engine.requests import Engine, Generation, Request
from treadle.lm.model.routing import encode_routes
from treadle.lm.rollout.presampled import presampled_generation
from treadle.lm.rollout.recorder import Recorder
from treadle.lm.rollout.replies import read_reply
from treadle.lm.rollout.tidied_calls import with_own_calls
from treadle.lm.settings import PromptSettings
from treadle.lm.trajectory import Call
from treadle.runtime.weights import Weights
from treadle.tasks.chat import ChatRequest, Reply
from treadle.tasks.processes.protocol import Outcome

TEXT_FORMAT_NOTICE = (
    "This model's chat template ignores tools, or writes calls in a way that cannot be read. So "
    "tools are described in the system message, and called as <tool_call>JSON</tool_call>. A small "
    "model may need an sft stage to learn that."
)

OnReply = Callable[[Outcome], None]


class Sampler(Protocol):
    """Answers model calls: with an engine, with several policies' engines, or by a provider."""

    def ask(self, recorder: Recorder, chat: ChatRequest, on_reply: OnReply) -> None:
        """Start a call. A bad request raises here, or goes to `on_reply` if it is found later."""

    def step(self) -> None:
        """Do a little work, and call `on_reply` for each call that has ended."""

    def refresh_weights(self) -> None:
        """Sample with the newest published weights from now on."""

    @property
    def busy(self) -> bool:
        """Say whether `step` has anything to do."""

    @property
    def saturated(self) -> bool:
        """Say whether it has more to do than a few long replies."""

    def stop(self, recorder: Recorder) -> int:
        """End an episode's calls without an answer, and return how many tokens they had."""

    def sleep(self) -> None:
        """Give back the memory that the next step can rebuild."""


class ModelCall(NamedTuple):
    """A call that has been rendered, and waits for its reply."""

    recorder: Recorder
    chat: ChatRequest
    prompt: RenderedPrompt
    request: Request
    on_reply: OnReply


class EngineSampler:
    """Gives each call to the engine at once, where it joins the running batch."""

    def __init__(
        self, engine: Engine, weights: Weights, renderer: Renderer, settings: PromptSettings
    ) -> None:
        self.engine = engine
        self.weights = weights
        self.renderer = renderer
        self.settings = settings
        self._translator = CallTranslator(renderer, settings, constrains=engine.takes_constraints)
        self._running: dict[Generation, ModelCall] = {}

    def ask(self, recorder: Recorder, chat: ChatRequest, on_reply: OnReply) -> None:
        """Render the chat, and submit a request for the reply."""
        call = self._translator.prepare(recorder, chat, on_reply)
        if call is not None:
            self.submit(call)

    def submit(self, call: ModelCall) -> None:
        """Give a call to the engine. A subclass may hold it back instead."""
        generation = self.engine.generate(call.request)
        self._running[generation] = call

    def step(self) -> None:
        """Let the engine generate a token for each call, and answer the calls that have ended."""
        self._translator.expire_cached_prompt()
        for generation in self.engine.step():
            # An earlier answer in this step may have stopped the call.
            if generation in self._running:
                self._translator.answer(self._running.pop(generation), generation)

    def refresh_weights(self) -> None:
        """Load the newest weights. Replies that are under way go on with them."""
        self.load_version(None)

    def load_version(self, step: int | None) -> None:
        """Load the weights of that step into the engine, or the newest, unless it has them."""
        version = self.weights.get(step)
        if self.engine.version is not version:
            self.engine.load(version)

    @property
    def busy(self) -> bool:
        """Say whether any call waits for its answer."""
        return self.engine.busy

    @property
    def saturated(self) -> bool:
        """Say whether the engine has more to do than a few long replies."""
        return self.engine.saturated

    def unfinished(self) -> list[tuple[Recorder, Generation]]:
        """Return the replies that are under way, each with its episode's recorder."""
        return [(call.recorder, generation) for generation, call in self._running.items()]

    def stop(self, recorder: Recorder) -> int:
        """End an episode's calls without an answer, and return how many tokens they had."""
        tokens = 0
        for owner, generation in self.unfinished():
            if owner is recorder:
                del self._running[generation]
                self.engine.abort(generation)
                tokens += len(generation.tokens)
        return tokens

    def sleep(self) -> None:
        """Free the engine's cache."""
        self.engine.sleep()


class CallTranslator:
    """Translates between episodes and an engine: chats to requests, generations to replies."""

    def __init__(self, renderer: Renderer, settings: PromptSettings, *, constrains: bool) -> None:
        """`constrains` says whether the engine has the logits, for grammars and `top_logprobs`."""
        self._renderer = renderer
        self._settings = settings
        self._constrains = constrains
        self._grammars = Grammars(renderer)
        # A group's episodes all begin with the same chat, so the latest such is rendered only once.
        self._first_chat: ChatRequest | None = None
        self._first_prompt: RenderedPrompt | None = None

    def prepare(self, recorder: Recorder, chat: ChatRequest, on_reply: OnReply) -> ModelCall | None:
        """Return the call for an engine. One that needs no engine is answered at once instead."""
        if chat.id and recorder.tool_calls:
            chat = with_own_calls(chat, recorder.tool_calls)
        prompt = self._render(recorder, chat)
        if chat.max_tokens == 0:
            # The caller only wants the prompt's tokens counted.
            on_reply(Reply("", [], "finished", prompt_tokens=len(prompt.tokens)))
            return None
        call = ModelCall(recorder, chat, prompt, self._request(recorder, chat, prompt), on_reply)
        if chat.on_accepted:
            chat.on_accepted(len(prompt.tokens))
        reply = recorder.presampled_for(chat, call.request)
        if reply is None:
            return call
        recorder.trajectory.origin = reply.origin
        generation = presampled_generation(reply, call.request, self._renderer)
        if not generation.end_reason:
            return call._replace(request=replace(call.request, beginning=generation))
        self.answer(call, generation)
        return None

    def expire_cached_prompt(self) -> None:
        """Render the next chat anew if it names a file or an address, whose picture may change."""
        if self._first_prompt and self._first_prompt.sources != self._first_prompt.images:
            self._first_chat = None

    def _render(self, recorder: Recorder, chat: ChatRequest) -> RenderedPrompt:
        """Return the chat's token ids, which go on from the episode's earlier calls if they can."""
        recorder.add_notices(chat.notices)
        if chat.tools and not self._renderer.tool_format.is_native:
            recorder.add_notices([TEXT_FORMAT_NOTICE])
        earlier = recorder.earlier[chat.policy]
        try:
            if earlier:
                return self._renderer.render(chat, earlier)
            if self._first_prompt is None or chat != self._first_chat:
                self._first_prompt = self._renderer.render(chat)
                self._first_chat = chat
            return self._first_prompt
        except (BadRequest, ContextFull) as error:
            raise type(error)(f"the prompt {error}") from None

    def _request(self, recorder: Recorder, chat: ChatRequest, prompt: RenderedPrompt) -> Request:
        """Return the engine's request for a call, which now counts towards the episode's limit."""
        context = self._renderer.context
        room = context - len(prompt.tokens)
        if room < 1:
            raise ContextFull(
                f"the prompt has {len(prompt.tokens)} tokens, and the context holds {context}"
            )
        max_tokens = min(self._settings.max_tokens, room)
        if chat.max_tokens is not None:
            max_tokens = min(max_tokens, chat.max_tokens)
        constraint = None
        if chat.must_call or chat.json_schema is not None:
            constraint = self._grammars.constraint(chat)
            if not self._constrains:
                raise BadRequest(
                    "tool_choice and response_format are enforced only with --engine builtin"
                )
        if chat.top_logprobs and not self._constrains:
            raise BadRequest("top_logprobs are served only with --engine builtin")
        seed = recorder.admit(chat)
        request = Request(
            prompt.tokens,
            max_tokens,
            seed,
            sampling=recorder.sampling_for(chat),
            stop=(*self._settings.stop, *chat.stop),
            constraint=constraint,
            top_logprobs=chat.top_logprobs,
            images=prompt.images,
        )
        recorder.add_extras(request)
        return request

    def answer(self, call: ModelCall, generation: Generation) -> None:
        """Record a finished generation for the learner, and give the episode its reply."""
        assert generation.end_reason
        recorder = call.recorder
        routes = ""
        if len(generation.routes):
            routes = encode_routes(generation.routes)
        recorded = Call(
            context=call.prompt.tokens,
            tokens=generation.tokens,
            logprobs=generation.logprobs,
            versions=generation.versions,
            end_reason=generation.end_reason,
            forced=generation.forced,
            routes=routes,
            temperature=call.request.sampling.temperature,
            images=call.prompt.images,
            seed=str(call.request.seed),
            extras=generation.extras,
        )
        recorder.trajectory.notices += generation.notices
        reply, continuations = read_reply(self._renderer, call.chat, call.prompt, generation)
        recorder.earlier[call.chat.policy] += continuations
        call.on_reply(recorder.record(call.chat, recorded, reply))
