"""Swarms: runs that learn from each other's replies to the same prompts (SAPO).

A peer's replies are scored again here, and no peer's reward is used.
"""

import hashlib
import json
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from treadle.config.recipe import LanguageRecipe
from treadle.domains.base import Warn
from treadle.domains.language.model_names import model_files, model_name
from treadle.experimental.origins import FOREIGN
from treadle.experimental.swarm_exchange import Exchange, SharedGroup, SharedReply
from treadle.lm.chat.rendering import LONGEST_TOKEN
from treadle.lm.rollout.specs import EpisodeSpec, PresampledReply
from treadle.lm.strategies.base import Assignment, GroupOutcome, Strategy
from treadle.lm.strategies.reuse import shared_places
from treadle.lm.trajectory import Trajectory
from treadle.tasks.data.examples import Example


def join_swarm(recipe: LanguageRecipe, warn: Warn, stack: ExitStack) -> "Swarm":
    """Start to exchange groups with the recipe's peers, until `stack` closes."""
    exchange = stack.enter_context(closing(Exchange(recipe, warn)))
    tokenizer = model_files(model_name(recipe.model)).tokenizer
    uses_logprobs = recipe.correction == "f_tis"
    return Swarm(exchange, tokenizer, recipe.foreign_share, uses_logprobs=uses_logprobs)


class _PeerGroup(NamedTuple):
    """A peer's group that waits for a place in a step."""

    row: int  # the row of this run that has the same prompt
    group: SharedGroup


@dataclass
class Swarm(Strategy):
    """Shares the run's informative groups, and fills part of each step with its peers'."""

    exchange: Exchange
    tokenizer: Any
    share: float  # of a step's rows
    # True if a peer's tokens and log-probabilities are used, where the vocabulary is the same.
    uses_logprobs: bool

    def __post_init__(self) -> None:
        self.name = "swarm"
        self.key = "reuse"
        self.memory = {}
        vocabulary = self.tokenizer.get_vocab()
        self._vocabulary_digest = _digest(vocabulary)
        self._vocabulary_size = len(vocabulary)
        self._waiting: list[_PeerGroup] = []

    @cached_property
    def _rows_by_digest(self) -> dict[str, int]:
        examples = enumerate(self.run_context.examples)
        return {_prompt_digest(example): row for row, example in examples if example.prompt}

    def supply(self, places: int) -> list[Assignment]:
        """Take peers' groups once a step, so that any which teach nothing make way for its own."""
        if not self.memory.pop("is_due", False):
            return []
        waiting = self._waiting[-places:]
        for group in self.exchange.take():
            if group.prompt in self._rows_by_digest:
                waiting.append(_PeerGroup(self._rows_by_digest[group.prompt], group))
        self.run_context.random(self.name).shuffle(waiting)
        count = shared_places(self.share, places)
        self._waiting = waiting[count:]
        return [self._assignment(row, group) for row, group in waiting[:count]]

    def _assignment(self, row: int, group: SharedGroup) -> Assignment:
        assignment = self.run_context.assign(row)
        replies = group.replies[: self.run_context.group_size]
        assignment.spec.episodes = [
            EpisodeSpec(number, presampled=self._presampled(reply, group.vocabulary))
            for number, reply in enumerate(replies)
        ]
        return assignment

    def _presampled(self, reply: SharedReply, vocabulary_digest: str) -> PresampledReply:
        """Return a peer's own tokens if they can be used, or else its text in this vocabulary."""
        limit = self.run_context.max_tokens
        has_same_vocabulary = vocabulary_digest == self._vocabulary_digest
        if self.uses_logprobs and has_same_vocabulary and self._has_sound_tokens(reply):
            return PresampledReply(reply.tokens[:limit], reply.logprobs[:limit], origin=FOREIGN)

        text = reply.text[: LONGEST_TOKEN * limit]
        tokens = self.tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        if reply.is_finished or not tokens:
            tokens = [*tokens, self.tokenizer.eos_token_id or 0]
        return PresampledReply(tokens[:limit], origin=FOREIGN)

    def _has_sound_tokens(self, reply: SharedReply) -> bool:
        if not reply.tokens or len(reply.tokens) != len(reply.logprobs):
            return False
        return max(reply.tokens) < self._vocabulary_size

    def keep(self, assignment: Assignment, episodes: list[Trajectory]) -> list[Trajectory]:
        """Leave out a peer's group whose rewards are all equal here."""
        if episodes[0].origin == FOREIGN and not _rewards_differ(episodes):
            for episode in episodes:
                episode.left_out = True
        return []

    def observe(self, outcomes: list[GroupOutcome]) -> None:
        """Share each group whose episodes without help have different rewards."""
        self.memory["is_due"] = True
        for outcome in outcomes:
            example = self.run_context.examples[outcome.assignment.row]
            episodes = outcome.unhinted().episodes
            if not (example.prompt and _rewards_differ(episodes)):
                continue
            group = SharedGroup(
                prompt=_prompt_digest(example),
                vocabulary=self._vocabulary_digest,
                replies=[self._shared_reply(episode) for episode in episodes],
            )
            self.exchange.share(group)

    def _shared_reply(self, episode: Trajectory) -> SharedReply:
        call = episode.calls[0]
        message = episode.messages[-1]
        text = message["content"]
        if message.get("tool_calls"):
            # The content lacks the tool calls.
            text = self.tokenizer.decode(call.tokens, skip_special_tokens=True)
        return SharedReply(
            text=text,
            is_finished=call.end_reason != "truncated",
            tokens=call.tokens,
            logprobs=[min(0.0, logprob) for logprob in call.logprobs],
        )


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def _prompt_digest(example: Example) -> str:
    """Identify a question. Rows with the same prompt differ if what goes with it does."""
    beside_prompt = [example.system, example.tools, example.template_kwargs]
    if any(beside_prompt):
        return _digest([example.prompt, *beside_prompt])
    return _digest(example.prompt)


def _rewards_differ(episodes: Sequence[Trajectory]) -> bool:
    return len({episode.reward for episode in episodes}) > 1
