"""Answers many prompts at once with an engine.

A trained model first replies freely, just as it did when it was scored. Only a reply that lacks the
demanded form is made again: as the likeliest of the labels, or under the schema's grammar.
"""

import bisect
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace

from treadle.errors import BadRequest, ContextFull, UserError
from treadle.lm.chat.grammars import Grammars
from treadle.lm.chat.rendering import RenderedPrompt
from treadle.lm.engine.requests import Generation, Request, Sampling
from treadle.lm.prediction.constraints import FixedTokens, MeasuredConstraint, model_logprobs
from treadle.lm.prediction.forms import Form, JsonForm, LabelSet, Prediction
from treadle.lm.rollout.replies import read_reply
from treadle.lm.rollout.sampler import EngineSampler
from treadle.tasks.chat import ChatRequest
from treadle.tasks.rewards.thoughts import ThoughtFormat, after_thoughts, without_answer_tags

# So many prompts are with the engine at once.
PROMPTS_AT_ONCE = 128
# No prompt starts this far after one that is unfinished, which bounds what waits to be sorted.
FURTHEST_AHEAD = 4096

GREEDY = Sampling(temperature=0)
CUT_OFF = "the reply was cut off; raise max_tokens"
NO_LABEL = "the reply is none of the labels"
NO_FIT = "the reply does not fit the schema"

# The work on one prompt. It yields requests, and is sent their generations when all have ended.
Steps = Generator[list[Request], list[Generation], Prediction]


@dataclass(eq=False)
class _Job:
    """A prompt that is being answered."""

    number: int
    steps: Steps
    generations: list[Generation]


class Predictor:
    """Turns prompts into predictions."""

    def __init__(
        self,
        sampler: EngineSampler,
        sampling: Sampling,
        seed: int,
        *,
        is_trained: bool,
        json_tokens: int,
    ) -> None:
        """Take a sampler that has its weights, for its engine, its renderer and its settings.

        `is_trained` says that the model has learned how to reply. `json_tokens` limits a reply
        that is held to a schema.
        """
        self._engine = sampler.engine
        self._renderer = sampler.renderer
        self._settings = sampler.settings
        self._grammars = Grammars(sampler.renderer)
        self._sampling = sampling if sampling.temperature else GREEDY
        self._json_tokens = json_tokens
        self._seed = seed
        self._newest_number = 0
        # An untrained model puts little probability on any bare label, so only their shares say
        # anything. One that thinks first has to reply freely all the same.
        thoughts = self._renderer.writer.thoughts
        replies_freely = is_trained or thoughts.is_named or thoughts.field
        self._only_compares_labels = self._engine.takes_constraints and not replies_freely

    def check(self, form: Form | None) -> None:
        """Refuse a schema that cannot be enforced."""
        if isinstance(form, JsonForm):
            try:
                self._grammars.constraint(ChatRequest("", json_schema=form.schema_to_generate))
            except BadRequest as error:
                raise UserError(str(error).replace("response_format", "json_schema")) from None

    def answer(
        self,
        chats: Iterable[tuple[int, ChatRequest]],
        form: Form | None,
        on_text: Callable[[str], None] | None = None,
    ) -> Iterator[tuple[int, Prediction]]:
        """Take prompts with ascending numbers, and yield each one's prediction as soon as it ends.

        A prompt's number seeds its reply. After each token, `on_text` gets the oldest reply so far.
        """
        waiting = iter(chats)
        jobs: list[_Job] = []
        try:
            while True:
                ended = self._start_more(waiting, jobs, form)
                if not jobs and not ended:
                    return
                self._engine.step()
                oldest = jobs[0].generations[0] if jobs else None
                yield from ended + self._advance_ready(jobs)
                if on_text and oldest:
                    on_text(self._text_so_far(oldest))
        finally:
            for generation in (each for job in jobs for each in job.generations):
                if not generation.end_reason:
                    self._engine.abort(generation)

    def _start_more(
        self, waiting: Iterator[tuple[int, ChatRequest]], jobs: list[_Job], form: Form | None
    ) -> list[tuple[int, Prediction]]:
        """Add jobs as far as there is room, and return the results of those that end at once."""
        ended: list[tuple[int, Prediction]] = []
        while len(jobs) + len(ended) < PROMPTS_AT_ONCE:
            if jobs and self._newest_number - jobs[0].number >= FURTHEST_AHEAD:
                break
            numbered = next(waiting, None)
            if numbered is None:
                break
            number, chat = numbered
            self._newest_number = number
            job = _Job(number, self._steps(chat, form, f"{self._seed}/{number}"), [])
            prediction = self._advance(job)
            if prediction is None:
                jobs.append(job)
            else:
                ended.append((number, prediction))
        return ended

    def _advance_ready(self, jobs: list[_Job]) -> list[tuple[int, Prediction]]:
        """Go on with each job whose generations have ended, and take out those that are done."""
        ended = []
        for job in list(jobs):
            if not all(generation.end_reason for generation in job.generations):
                continue
            prediction = self._advance(job)
            if prediction is not None:
                jobs.remove(job)
                ended.append((job.number, prediction))
        return ended

    def _advance(self, job: _Job) -> Prediction | None:
        """Give the engine a job's next requests, or return its prediction if it has no more."""
        try:
            requests = job.steps.send(job.generations) if job.generations else next(job.steps)
        except StopIteration as end:
            prediction: Prediction = end.value
            return prediction
        except (BadRequest, ContextFull) as error:
            return Prediction("", None, f"the prompt {error}")
        job.generations = [self._engine.generate(request) for request in requests]
        return None

    # The work on one prompt

    def _steps(self, chat: ChatRequest, form: Form | None, seed: str) -> Steps:
        if isinstance(form, LabelSet) and self._only_compares_labels:
            return (yield from self._likeliest_label(chat, form))
        prompt = self._renderer.render(chat)
        (generation,) = yield [self._free_request(prompt, seed)]
        free = self._read(chat, prompt, generation)
        if form is None:
            return free
        in_form = None if free.problem else form.read(free.text)
        if in_form is not None:
            return free._replace(text=in_form)

        if not self._engine.takes_constraints:
            return free._replace(problem=NO_LABEL if isinstance(form, LabelSet) else NO_FIT)
        if isinstance(form, LabelSet):
            return (yield from self._likeliest_label(chat, form))
        return (yield from self._json_by_grammar(prompt, form, seed))

    def _likeliest_label(self, chat: ChatRequest, form: LabelSet) -> Steps:
        """Score every label as a whole reply. The engine computes their common prompt once."""
        requests = []
        for label in form.labels:
            reply = {"role": "assistant", "content": label}
            prompt, tokens = self._renderer.supervised_tokens(chat, reply)
            self._room_after(prompt, needed=len(tokens))
            constraint = MeasuredConstraint(FixedTokens(tokens))
            request = Request(prompt.tokens, len(tokens), 0, GREEDY, constraint=constraint)
            requests.append(replace(request, images=prompt.images))
        generations = yield requests
        logprobs = [sum(model_logprobs(generation)) for generation in generations]
        best = logprobs.index(max(logprobs))
        confidence = math.exp(logprobs[best])
        if self._only_compares_labels:
            confidence = 1 / sum(math.exp(logprob - logprobs[best]) for logprob in logprobs)
        return Prediction(form.labels[best], confidence)

    def _json_by_grammar(self, prompt: RenderedPrompt, form: JsonForm, seed: str) -> Steps:
        grammar = self._grammars.constraint(ChatRequest("", json_schema=form.schema_to_generate))
        assert grammar is not None
        max_tokens = min(self._json_tokens, self._room_after(prompt, needed=1))
        # It has no stop strings, since one may stand within the JSON.
        request = Request(prompt.tokens, max_tokens, seed, self._sampling, images=prompt.images)
        (generation,) = yield [replace(request, constraint=MeasuredConstraint(grammar))]
        text = self._renderer.reply_text(prompt.tokens, generation.tokens, ()).strip()
        confidence = math.exp(sum(model_logprobs(generation)))
        in_form = form.read(text)
        if in_form is not None:
            return Prediction(in_form, confidence)
        was_cut_off = generation.end_reason == "truncated"
        return Prediction(text, confidence, CUT_OFF if was_cut_off else NO_FIT)

    def _free_request(self, prompt: RenderedPrompt, seed: str) -> Request:
        constraint = None
        # Otherwise the engine's log-probabilities are the model's own already.
        if self._sampling not in (GREEDY, Sampling()) and self._engine.takes_constraints:
            constraint = MeasuredConstraint(None)
        max_tokens = min(self._settings.max_tokens, self._room_after(prompt, needed=1))
        stop = tuple(self._settings.stop)
        return Request(
            prompt.tokens, max_tokens, seed, self._sampling, stop, constraint, prompt.images
        )

    def _room_after(self, prompt: RenderedPrompt, needed: int) -> int:
        """Return how many tokens a reply can have, unless those are fewer than are needed."""
        context = self._renderer.context
        room = context - len(prompt.tokens)
        if room < needed:
            raise ContextFull(f"has {len(prompt.tokens)} tokens, and the context holds {context}")
        return room

    def _read(
        self, chat: ChatRequest, prompt: RenderedPrompt, generation: Generation
    ) -> Prediction:
        """Return a free reply's answer, and the probability of that after any thoughts."""
        reply, _ = read_reply(self._renderer, chat, prompt, generation)
        thought_format = ThoughtFormat(reply.starts_in_thoughts, reply.thought_marks)
        whole = reply.text_with_calls or reply.text
        answer = after_thoughts(whole, thought_format)
        if answer is None:
            return Prediction("", None, CUT_OFF)
        first = 0
        if answer != whole:
            first = self._first_token_of(answer, generation)
        confidence = math.exp(sum(model_logprobs(generation)[first:]))
        problem = CUT_OFF if generation.end_reason == "truncated" else ""
        return Prediction(without_answer_tags(answer).strip(), confidence, problem)

    def _first_token_of(self, answer: str, generation: Generation) -> int:
        """Return the position of the last token from which on the reply holds all of the answer."""
        tokens = generation.tokens

        def is_too_late(position: int) -> bool:
            return answer.strip() not in self._renderer.decode(tokens[position:])

        return max(0, bisect.bisect_left(range(len(tokens)), True, key=is_too_late) - 1)

    def _text_so_far(self, generation: Generation) -> str:
        request = generation.request
        if generation.end_reason:
            return self._renderer.reply_text(request.context, generation.tokens, request.stop)
        return self._renderer.text_so_far(request.context, generation.tokens, request.stop)
