"""Speculative decoding from a draft of the reply, for `spec_rl`.

A request may carry a guess at its reply in `extras["draft"]`. One forward pass then also computes
the logits after the next few tokens of the draft. Each token is still drawn with the number that
would have decided it anyway, so a draft saves passes and never changes a reply.
`generation.extras["drafted"]` counts the tokens that came without a pass of their own.
"""

import copy

import torch

from treadle.lm.engine.engine import Batch, LocalEngine
from treadle.lm.engine.requests import Generation
from treadle.lm.engine.sampling import sample_next_tokens
from treadle.lm.engine.tree_cache import TreeCache

MAX_TOKENS_AHEAD = 8  # of one generation in one pass


class DraftingEngine(LocalEngine[Batch]):
    """A built-in engine that follows requests' drafts, for as long as they prove right."""

    @torch.inference_mode()
    def step(self) -> list[Generation]:
        """Run the generations together with guesses at their futures, and keep the right ones."""
        running = self.scheduler.schedule()
        if not running:
            return []
        parents = self._guesses(running)
        for guess, parent in parents.items():
            self.cache.fork(parent, guess)
        due, batch = self.cache.extend([*running, *parents])
        logits = self.runner.run(batch)
        for guess in parents:
            self.cache.free(guess)

        samples = sample_next_tokens(due, logits)
        for generation, sampled in zip(due, samples, strict=True):
            if generation not in parents:
                self.append(generation, sampled)
                continue
            parent = parents[generation]
            if generation.tokens == parent.tokens and not parent.end_reason:
                # Every token of this guess has come true, so the token after it counts.
                parent.extras["drafted"] = parent.extras.get("drafted", 0) + 1
                self.append(parent, sampled)
        return [generation for generation in running if generation.end_reason]

    def _guesses(self, running: list[Generation]) -> dict[Generation, Generation]:
        """Return copies that are one, two and more tokens further along their drafts.

        Each maps to the generation that it is a copy of.
        """
        # Only a tree without recurrent states makes a guess cost one token. Recorded routes would
        # be lost with the guess.
        if type(self.cache) is not TreeCache or self.cache.records_routes:
            return {}
        on_draft = [generation for generation in running if _keeps_to_draft(generation)]
        if not on_draft:
            return {}
        max_guesses = 2 * self.scheduler.max_running
        ahead = min(MAX_TOKENS_AHEAD, max_guesses // len(on_draft))

        parents = {}
        for generation in on_draft:
            draft = generation.request.extras["draft"]
            shortest = len(generation.tokens) + 1
            end = min(shortest + ahead, len(draft), generation.request.max_tokens)
            for length in range(shortest, end):
                # A shallow copy shares the generation's random draws.
                guess = copy.copy(generation)
                guess.tokens = list(draft[:length])
                parents[guess] = generation
        return parents


def _keeps_to_draft(generation: Generation) -> bool:
    draft = generation.request.extras.get("draft")
    if not draft or generation.request.constraint:
        return False
    return list(draft[: len(generation.tokens)]) == generation.tokens
