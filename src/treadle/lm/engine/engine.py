"""Continuous batching: requests join and leave between any two tokens."""

from contextlib import ExitStack

import torch

from treadle.lm.engine.drafts import guesses
from treadle.lm.engine.requests import Constraint, Decoder, Generation, Request, are_many
from treadle.lm.engine.sampling import sample
from treadle.lm.engine.scheduler import Scheduler
from treadle.lm.engine.stock_decoder import StockDecoder
from treadle.lm.engine.stopping import StopChecker
from treadle.lm.engine.tree_decoder import TreeDecoder
from treadle.lm.engine.versioned import VersionedModel
from treadle.lm.model.kernels.linear import use_onednn
from treadle.lm.model.kernels.norm import use_fused_norms
from treadle.lm.model.kernels.prepack import prepacked
from treadle.lm.model.loading import Model, unwrapped
from treadle.lm.model.routing import Experts, Routing
from treadle.lm.model.vision import ImageEncoder
from treadle.runtime.weights import Version

MAX_RUNNING = {"cpu": 128, "cuda": 512}  # each needs a row of logits
PREEMPTED = (
    "The KV cache is full, so some replies wait and are then computed again. They come out the same, but slower. "
    "Raise cache_tokens if there is memory for it."
)


class LocalEngine:
    takes_constraints = True

    def __init__(
        self,
        model: Model,
        *,
        dtype: torch.dtype,
        tree: bool,
        stop_checker: StopChecker,
        cache_tokens: int,
        prepacks: bool = True,
        experts: Experts | None = None,
        image_encoder: ImageEncoder | None = None,
    ) -> None:
        """`prepacks` spends a second copy of the weights on speed. With `experts`, generations record their routes."""
        self._weights = VersionedModel(model, dtype)
        self._model = unwrapped(self._weights.model)
        use_onednn(self._model)
        use_fused_norms(self._model)
        routing = Routing(self._model, experts) if experts else None
        self._decoder: Decoder
        if tree:
            self._decoder = TreeDecoder(self._model, cache_tokens, routing, image_encoder)
        else:
            self._decoder = StockDecoder(self._model, routing, image_encoder)
        self._scheduler = Scheduler(
            cache_tokens, MAX_RUNNING[self._model.device.type], shares_prompts=tree
        )
        self._stop_checker, self._prepacks, self._takes_drafts = (
            stop_checker,
            prepacks,
            tree and not experts,
        )
        self._awake: ExitStack | None = None
        self.version: Version | None = None

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.waiting or self._scheduler.running)

    @property
    def saturated(self) -> bool:
        return bool(self._scheduler.waiting) or are_many(self._scheduler.running)

    def generate(self, request: Request) -> Generation:
        self._scheduler.waiting.append(generation := Generation(request))
        return generation

    def abort(self, generation: Generation) -> None:
        self._scheduler.remove(generation)
        self._decoder.release(generation)

    def load(self, version: Version) -> None:
        self.sleep()  # cached keys, graphs and prepacked weights belong to the old version
        self._weights.load(version)
        self.version = version

    def flush(self) -> None:
        self._decoder.reset()

    def sleep(self) -> None:
        self.flush()
        if self._awake:
            self._awake.close()
        self._awake = None

    def _wake(self) -> None:
        if self._awake is None:
            self._awake = ExitStack()
            if (
                self._model.device.type == "cuda"
            ):  # graphs keep a pool of their own, which the learner cannot draw on
                torch.cuda.empty_cache()
                self._awake.callback(torch.cuda.empty_cache)
            elif self._prepacks:
                self._awake.enter_context(prepacked(self._model))

    @torch.inference_mode()
    def step(self) -> list[Generation]:
        for generation in self._scheduler.preempt():
            self._decoder.release(generation)
            generation.notices.append(PREEMPTED)
        self._scheduler.admit()
        if not self._scheduler.running:
            return []
        self._wake()
        running = list(self._scheduler.running)
        guessed = (
            guesses(running, 2 * MAX_RUNNING[self._model.device.type]) if self._takes_drafts else {}
        )
        due, logits = self._decoder.advance([*running, *guessed])
        for guess in guessed:
            self._decoder.release(guess)
        if not due:
            return []
        draws = [guessed.get(each, each).draw(len(each.tokens)) for each in due]
        drawn = sample(logits, [each.request.sampling for each in due], draws)
        for row, (asked, (token, logprob, witnesses)) in enumerate(zip(due, drawn, strict=True)):
            generation = guessed.get(asked, asked)
            # A guess counts only if the generation has come to say just what it guessed.
            if asked is generation or (
                asked.tokens == generation.tokens and not generation.end_reason
            ):
                generation.drafted += asked is not generation
                if (constraint := generation.request.constraint) and not constraint.take(token):
                    token, logprob = _force(generation, constraint, logits[row]), 0.0
                generation.witnesses += [witnesses] if witnesses else []
                self._append(generation, token, logprob)
        return [generation for generation in running if generation.end_reason]

    def _append(self, generation: Generation, token: int, logprob: float) -> None:
        assert self.version is not None
        self._stop_checker.append(generation, token, logprob, self.version.step)
        if generation.end_reason:
            self.abort(generation)


def _force(generation: Generation, constraint: Constraint, logits: torch.Tensor) -> int:
    """Only after a forbidden draw, so that every other token has the log-probability that the learner computes."""
    (drawn,) = sample(
        constraint.narrowed(logits)[None],
        [generation.request.sampling],
        [generation.random.random()],
    )
    constraint.take(drawn.token)
    generation.forced.append(len(generation.tokens))
    return drawn.token
