"""Learning from other runs' replies to the same prompts (SAPO). They are scored here, and no peer's reward is used."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from treadle.lm.chat.rendering import LONGEST_TOKEN
from treadle.lm.rollout.specs import EpisodeSpec, PresampledReply
from treadle.lm.strategies.base import Assignment, GroupOutcome, Strategy
from treadle.lm.trajectory import Origin, Trajectory
from treadle.tasks.data.examples import Example

Shared = dict[str, Any]  # a group: the digests of its `prompt` and `vocabulary`, and its `replies`


class Exchange(Protocol):
    def share(self, group: Shared) -> None: ...

    def take(self) -> list[Shared]: ...


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def _asked(example: Example) -> str:
    """Rows that share a prompt, and differ in what goes with it, are different questions."""
    beside = [example.system, example.tools, example.template_kwargs]
    return _digest([example.prompt, *beside] if any(beside) else example.prompt)


@dataclass
class Swarm(Strategy):
    exchange: Exchange
    tokenizer: Any
    share: float  # of a step's rows
    uses_logprobs: bool  # a peer's, with its tokens, where the vocabulary is the same

    def __post_init__(self) -> None:
        self.name, self.key, self.memory = "swarm", "reuse", {}
        self._vocabulary, self._size = (
            _digest(vocabulary := self.tokenizer.get_vocab()),
            len(vocabulary),
        )
        self._waiting: list[tuple[int, Shared]] = []  # with their rows here

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {
            _asked(example): row
            for row, example in enumerate(self.run_context.examples)
            if example.prompt
        }

    def supply(self, places: int) -> list[Assignment]:
        """Once a step, so that groups which teach nothing here make way for the run's own."""
        if not self.memory.pop("is_due", False):
            return []
        news = [
            (self._rows[own["prompt"]], own)
            for own in self.exchange.take()
            if own["prompt"] in self._rows
        ]
        self._waiting = [*self._waiting[-places:], *news]
        self.run_context.random(self.name).shuffle(self._waiting)
        count = min(max(1, int(self.share * places)), places - 1)
        chosen, self._waiting = self._waiting[:count], self._waiting[count:]
        assignments = [self.run_context.assign(row) for row, _ in chosen]
        for assignment, (_, group) in zip(assignments, chosen, strict=True):
            replies = [
                self._given(group, own) for own in group["replies"][: self.run_context.group_size]
            ]
            assignment.brief.members = [
                EpisodeSpec(place, given=own) for place, own in enumerate(replies)
            ]
        return assignments

    def _given(self, group: Shared, reply: dict[str, Any]) -> PresampledReply:
        tokens, logprobs, limit = reply["tokens"], reply["logprobs"], self.run_context.max_tokens
        is_whole = len(tokens) == len(logprobs) > 0 and max(tokens) < self._size
        if self.uses_logprobs and group["vocabulary"] == self._vocabulary and is_whole:
            return PresampledReply(tokens[:limit], logprobs[:limit], origin=Origin.FOREIGN)
        text = reply["text"][: LONGEST_TOKEN * limit]
        tokens = self.tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        ending = [self.tokenizer.eos_token_id or 0] if reply["is_finished"] or not tokens else []
        return PresampledReply([*tokens, *ending][:limit], origin=Origin.FOREIGN)

    def keep(self, assignment: Assignment, episodes: list[Trajectory]) -> list[Trajectory]:
        for episode in (
            episodes if episodes[0].origin == Origin.FOREIGN and not _differ(episodes) else ()
        ):
            episode.left_out = True
        return []

    def observe(self, outcomes: list[GroupOutcome]) -> None:
        self.memory["is_due"] = True
        for assignment, episodes in outcomes:
            unaided = [episode for episode in episodes if not episode.hinted]
            example = self.run_context.examples[assignment.row]
            if example.prompt and _differ(unaided):
                replies = [_reply(episode, self.tokenizer) for episode in unaided]
                self.exchange.share(
                    {"prompt": _asked(example), "vocabulary": self._vocabulary, "replies": replies}
                )


def _differ(episodes: Sequence[Trajectory]) -> bool:
    return len({episode.reward for episode in episodes}) > 1


def _reply(episode: Trajectory, tokenizer: Any) -> dict[str, Any]:
    call, text = episode.calls[0], episode.messages[-1]["content"]
    if episode.messages[-1].get("tool_calls"):  # which the content lacks
        text = tokenizer.decode(call.tokens, skip_special_tokens=True)
    logprobs = [min(0.0, own) for own in call.logprobs]
    return {
        "text": text,
        "is_finished": call.end_reason != "truncated",
        "tokens": call.tokens,
        "logprobs": logprobs,
    }
