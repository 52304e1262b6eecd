"""Continuous batching: requests join and leave between any two tokens."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Sequence

import torch

from treadle.lm.engine import prepack
from treadle.lm.engine.requests import Constraint, Decoder, Generation, Request
from treadle.lm.engine.sampling import sample
from treadle.lm.engine.stock_decoder import StockDecoder
from treadle.lm.engine.tree_decoder import TreeDecoder
from treadle.lm.models import Model, clone, trainable, unwrapped
from treadle.runtime.weights import Version

MAX_RUNNING = {"cpu": 128, "cuda": 512}  # each needs a row of logits
STRAGGLERS = 16  # so few generations leave most of the device idle
LAST_TOKENS = 16  # so few cost less to finish than to compute again under new weights


class LocalEngine:
    def __init__(
        self,
        model: Model,
        *,
        dtype: torch.dtype,
        tree: bool,
        end_tokens: Collection[int],
        spell: Callable[[Sequence[int]], str],
        cache_tokens: int,
    ) -> None:
        """Takes the model's structure and shares its frozen tensors. The trainable ones come with `load`."""
        copy = clone(model, lambda p: p.new_empty(0, dtype=dtype) if p.requires_grad else p)
        self._loaded = {name: copy.get_parameter(name) for name in trainable(model)}
        self._model = unwrapped(copy)
        self._decoder: Decoder = TreeDecoder(self._model) if tree else StockDecoder(self._model)
        self._shares_prompts = tree
        self._end_tokens, self._spell, self._cache_tokens = end_tokens, spell, cache_tokens
        self._waiting: deque[Generation] = deque()
        self._running: dict[Generation, None] = {}  # an ordered set
        self._awake = False
        self.version: Version | None = None

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    @property
    def saturated(self) -> bool:
        left = [generation.request.max_tokens - len(generation.tokens) for generation in self._running]
        return bool(self._waiting) or len(left) > STRAGGLERS or 0 < max(left, default=0) <= LAST_TOKENS

    def generate(self, request: Request) -> Generation:
        self._waiting.append(generation := Generation(request))
        return generation

    def abort(self, generation: Generation) -> None:
        if generation in self._running:
            self._release(generation)
        elif generation in self._waiting:
            self._waiting.remove(generation)

    def load(self, version: Version) -> None:
        if differing := version.tensors.keys() ^ self._loaded.keys():
            raise KeyError(f"version {version.step} and the model differ in these tensors: {sorted(differing)}")
        self.sleep()  # cached keys and prepacked weights belong to the old version
        for name, parameter in self._loaded.items():
            parameter.data = version.tensors[name].to(parameter)  # versions are immutable, so this need not copy
        self.version = version

    def flush(self) -> None:
        self._decoder.reset()

    def sleep(self) -> None:
        self.flush()
        prepack.unpack(self._model)
        self._awake = False

    def wake(self) -> None:
        if not self._awake:
            prepack.prepack(self._model)
            self._awake = True

    @torch.inference_mode()
    def step(self) -> list[Generation]:
        self._admit()
        if not self._running:
            return []
        self.wake()
        due, logits = self._decoder.advance(list(self._running))
        rows_by_sampling = defaultdict(list)
        for row, generation in enumerate(due):
            rows_by_sampling[generation.request.sampling].append(row)
        for sampling, rows in rows_by_sampling.items():
            draws = [due[row].random.random() for row in rows]
            tokens, logprobs = sample(logits if len(rows) == len(due) else logits[rows], sampling, draws)
            for row, token, logprob in zip(rows, tokens, logprobs, strict=True):
                if (constraint := due[row].request.constraint) and not constraint.take(token):
                    token, logprob = _force(due[row], constraint, logits[row]), 0.0
                self._append(due[row], token, logprob)
        return [generation for generation in due if generation.end_reason]

    def _admit(self) -> None:
        """Start what fits the cache even if every generation runs to its limit. One always may."""
        if not self._waiting or len(self._running) >= (limit := MAX_RUNNING[self._model.device.type]):
            return
        reserved, previous = 0, None
        for generation in [*self._running, *self._waiting]:
            request = generation.request
            repeats = self._shares_prompts and request.context == previous  # a group's members are neighbours
            reserved += request.max_tokens + (0 if repeats else len(request.context))
            previous = request.context
            if generation not in self._running:
                if self._running and (reserved > self._cache_tokens or len(self._running) == limit):
                    return
                self._running[self._waiting.popleft()] = None

    def _append(self, generation: Generation, token: int, logprob: float) -> None:
        assert self.version is not None
        if not generation.versions or generation.versions[-1][1] != self.version.step:
            generation.versions.append((len(generation.tokens), self.version.step))
        generation.tokens.append(token)
        generation.logprobs.append(logprob)
        if token in self._end_tokens:
            generation.end_reason = "finished"
        elif any(self._ends_in(generation, string) for string in generation.request.stop):
            generation.end_reason = "stop"
        elif len(generation.tokens) >= generation.request.max_tokens:
            generation.end_reason = "truncated"
        if generation.end_reason:
            self._release(generation)

    def _ends_in(self, generation: Generation, string: str) -> bool:
        return string in self._spell(generation.tokens[-len(string.encode()) - 1 :])  # a token is at least a byte

    def _release(self, generation: Generation) -> None:
        del self._running[generation]
        self._decoder.release(generation)


def _force(generation: Generation, constraint: Constraint, logits: torch.Tensor) -> int:
    """Only after a forbidden draw, so that every other token has the log-probability that the learner computes."""
    draw = generation.random.random()
    (token,), _ = sample(constraint.narrowed(logits)[None], generation.request.sampling, [draw])
    constraint.take(token)
    generation.forced.append(len(generation.tokens))
    return token
