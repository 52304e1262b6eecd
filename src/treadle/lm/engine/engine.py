"""The built-in engine. It batches continuously: requests join and leave between any two tokens.

The engine is given a KV cache and a model runner that belong together. The cache lays out each
forward pass as a batch, and the runner computes it. The engine never looks inside a batch.
"""

import bisect
import itertools
from collections import deque
from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

import torch

from treadle.errors import RunFailed
from treadle.lm.candidates import record_candidates
from treadle.lm.engine.requests import Generation, Request, StopChecker, is_saturating
from treadle.lm.engine.sampling import SampledToken, sample_next_tokens
from treadle.runtime.weights import Version

# A request starts only if every running one has room for this many more tokens, so that few
# are preempted.
HEADROOM = 64
PREEMPTED = (
    "The KV cache is full, so some replies wait and are then computed again. They come out the "
    "same, but slower. Raise cache_tokens if there is memory for it."
)
# When the device's memory runs out, the cache keeps this share of its budget, down to some tokens.
SHRINKING = 0.75
LEAST_BUDGET = 256
SHRUNK = "The device ran out of memory while sampling, so the KV cache is now smaller."

Batch = TypeVar("Batch")
BatchOut = TypeVar("BatchOut", covariant=True)
BatchIn = TypeVar("BatchIn", contravariant=True)


class KVCache(Protocol[BatchOut]):
    """Knows which tokens of each generation the model has read, and where their keys are."""

    def can_allocate(self, generations: Sequence[Generation], ahead: int) -> bool:
        """Return whether these generations fit at once, each with `ahead` more tokens."""

    def extend(self, generations: Sequence[Generation]) -> tuple[list[Generation], BatchOut]:
        """Make room for the tokens that the model has not read yet, and lay them out as a batch.

        Also return the generations that are due a token, in the order of the batch's logits.
        One with a long prompt may need several passes before it is due.
        """

    def fork(self, parent: Generation, child: Generation) -> None:
        """Let a child that begins with its parent's tokens share what is cached for them.

        Ordinary sampling does not need this. Speculative decoding does.
        """

    def free(self, generation: Generation) -> None:
        """Give up a generation's room. If it runs again, its tokens are read again."""

    def clear(self) -> None:
        """Forget every token, and give the memory back."""

    def shrink(self) -> bool:
        """Forget every token after a pass has failed, and do with less memory if that can be."""


class ModelRunner(Protocol[BatchIn]):
    """Holds the weights, and runs the model on a batch of plain arrays."""

    def run(self, batch: BatchIn) -> torch.Tensor:
        """Write the batch's keys and values to the cache, and return logits [due, vocabulary]."""

    def load(self, version: Version) -> None:
        """Switch to new weights."""

    def sleep(self) -> None:
        """Free whatever the next pass can rebuild."""

    def take_notices(self) -> list[str]:
        """Return what the user should be told, once."""


class Scheduler:
    """Decides which generations run: first come, first served, as far as the cache has room.

    The oldest always runs, even if it alone is too large for the cache.
    """

    def __init__(self, cache: KVCache[object], max_running: int) -> None:
        self._cache = cache
        self.max_running = max_running
        self.waiting: deque[Generation] = deque()
        self.running: list[Generation] = []  # oldest first

    def schedule(self) -> list[Generation]:
        """Return the generations that run in the next forward pass."""
        self._preempt()
        self._admit()
        return list(self.running)

    def remove(self, generation: Generation) -> None:
        """Drop a generation, and free its room in the cache."""
        if generation in self.running:
            self.running.remove(generation)
        elif generation in self.waiting:
            self.waiting.remove(generation)
        self._cache.free(generation)

    def _preempt(self) -> None:
        """Send the youngest back to wait, until the rest have room for one more token each."""
        while len(self.running) > 1 and not self._cache.can_allocate(self.running, ahead=1):
            youngest = self.running.pop()
            self._cache.free(youngest)
            youngest.notices.append(PREEMPTED)
            self.waiting.appendleft(youngest)

    def _admit(self) -> None:
        """Start as many waiting generations as the cache has room for."""
        places = min(len(self.waiting), self.max_running - len(self.running))
        candidates = list(itertools.islice(self.waiting, places))

        def is_too_many(count: int) -> bool:
            return not self._cache.can_allocate(self.running + candidates[:count], ahead=HEADROOM)

        # Each question to the cache costs a pass over all that run, so a binary search asks few.
        fitting = bisect.bisect_left(range(1, places + 1), True, key=is_too_many)
        if candidates and not self.running:
            fitting = max(1, fitting)
        for _ in range(fitting):
            self.running.append(self.waiting.popleft())


class LocalEngine(Generic[Batch]):
    """The `Engine` that samples in this process. `build.build_local_engine` makes one."""

    takes_constraints = True

    def __init__(
        self,
        runner: ModelRunner[Batch],
        cache: KVCache[Batch],
        stop_checker: StopChecker,
        max_running: int,
    ) -> None:
        self.runner = runner
        self.cache = cache
        self.scheduler = Scheduler(cache, max_running)
        self.stop_checker = stop_checker
        self.version: Version | None = None

    @property
    def busy(self) -> bool:
        """Return whether any generation is unfinished."""
        return bool(self.scheduler.waiting or self.scheduler.running)

    @property
    def saturated(self) -> bool:
        """Return whether there is more to do than a few long stragglers."""
        return bool(self.scheduler.waiting) or is_saturating(self.scheduler.running)

    def generate(self, request: Request) -> Generation:
        """Queue a request. Its result fills as the engine steps."""
        generation = Generation(request)
        self.scheduler.waiting.append(generation)
        return generation

    @torch.inference_mode()
    def step(self) -> list[Generation]:
        """Schedule, run the model once, sample and append. Return the generations that ended."""
        running = self.scheduler.schedule()
        if not running:
            return []
        due, batch = self.cache.extend(running)
        try:
            samples = self._next_tokens(due, batch)
        except torch.OutOfMemoryError:
            samples = None
        if samples is None:
            # This waits until the exception is gone, since that holds on to the pass's tensors.
            self._use_less_memory(running)
            return []
        for generation, sampled in zip(due, samples, strict=True):
            self.append(generation, sampled)
        return [generation for generation in running if generation.end_reason]

    def _next_tokens(self, due: list[Generation], batch: Batch) -> list[SampledToken]:
        logits = self.runner.run(batch)  # [due, vocabulary]
        return sample_next_tokens(due, logits)

    def _use_less_memory(self, running: list[Generation]) -> None:
        """Make the next pass smaller. No token is lost, and no draw changes."""
        if not self.cache.shrink():
            raise RunFailed(
                "Out of memory while sampling, however small the cache. "
                "To see what fits, run treadle check with the same settings."
            )
        self.runner.sleep()
        running[0].notices.append(SHRUNK)

    def append(self, generation: Generation, sampled: SampledToken) -> None:
        """Add a token to a generation, and retire the generation if that was its last."""
        assert self.version is not None
        self.stop_checker.append(generation, sampled.token, sampled.logprob, self.version.step)
        if sampled.check_logprobs:
            generation.extras.setdefault("check_logprobs", []).append(sampled.check_logprobs)
        if sampled.candidates is not None:
            renormalised = generation.request.sampling.draws_from_candidates
            record_candidates(generation.extras, sampled.candidates, renormalised=renormalised)
        if sampled.ranking is not None:
            generation.rankings.append(sampled.ranking)
        if generation.end_reason:
            generation.notices += self.runner.take_notices()
            self.scheduler.remove(generation)

    def abort(self, generation: Generation) -> None:
        """Stop working on a generation."""
        self.scheduler.remove(generation)

    def load(self, version: Version) -> None:
        """Switch to new weights. Running generations are read again under them, and go on."""
        # Cached keys and prepacked weights belong to the old version.
        self.sleep()
        self.runner.load(version)
        self.version = version

    def flush(self) -> None:
        """Empty the KV cache."""
        self.cache.clear()

    def sleep(self) -> None:
        """Make room for a learner on the same device: free what the next step can rebuild."""
        self.cache.clear()
        self.runner.sleep()
