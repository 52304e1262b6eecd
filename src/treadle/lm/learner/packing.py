"""Lays model calls out as token trees, so that what they have in common is computed once."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from treadle.lm.model.attention.spans import TokenSpan, shared_length
from treadle.lm.model.routing import Experts, routed_inputs
from treadle.lm.trajectory import Call

FILLER = Call(context=[0], tokens=[0], logprobs=[0.0], versions=[(0, 0)], end_reason="finished")
SLACK = 1.2  # on an even split of the tokens, for the prefixes that splitting repeats

ByToken = dict[Call, np.ndarray]  # each [its tokens, ...]


@dataclass
class Pack:
    """The tokens of one forward pass, depth-first."""

    tokens: list[int] = field(default_factory=list)
    spans: list[TokenSpan] = field(default_factory=list)
    sources: list[Call] = field(
        default_factory=list
    )  # for each span, the first call that it is part of
    calls: list[Call] = field(default_factory=list)
    rows: list[int] = field(
        default_factory=list
    )  # for each sampled token of each call, the token that predicts it

    @property
    def temperature(self) -> float:
        """Its calls have the same."""
        return self.calls[0].temperature

    @property
    def targets(self) -> list[int]:
        return [token for call in self.calls for token in call.tokens]

    def routes(self, experts: Experts) -> list[tuple[np.ndarray, int]]:
        """Of each span, with its number of tokens."""
        return [
            (experts.routes_of(call)[-new:], new)
            for call, (_, new) in zip(self.sources, self.spans, strict=True)
        ]


def by_call(values: np.ndarray, calls: Sequence[Call]) -> ByToken:
    """`values` has a row for each of the calls' tokens, end to end."""
    return dict(
        zip(calls, np.split(values, np.cumsum([len(call.tokens) for call in calls])), strict=False)
    )


def pack_for_ranks(
    calls: Collection[Call], budget: int, ranks: int, *, branching: bool
) -> list[Pack]:
    """As many packs for each rank, since they fetch each other's weights in every pass. Fillers make up the count."""
    packs = pack_calls(calls, budget, branching=branching)
    wanted = math.ceil(len(packs) / ranks) * ranks
    if len(packs) < wanted:
        even = math.ceil(SLACK * sum(len(pack.tokens) for pack in packs) / wanted)
        smaller = pack_calls(calls, min(budget, even), branching=branching)
        packs = smaller if len(packs) <= len(smaller) <= wanted else packs
    return packs + pack_calls([FILLER], budget, branching=branching) * (wanted - len(packs))


def pack_calls(calls: Iterable[Call], budget: int, *, branching: bool) -> list[Pack]:
    """Without `branching` each pack is a plain row, which calls share only if one continues the other.

    A tree larger than `budget` tokens splits and repeats its prefix. A long prefix stretches the budget, since
    repeating it for each short answer would cost more than it saves.
    """
    packs: list[Pack] = []
    previous = path = np.empty(0, np.int64)
    # Sorted, each call shares the most with the one before it. Nothing is predicted from a call's last token.
    for inputs, call in sorted(
        ((routed_inputs(c), c) for c in calls), key=lambda pair: (pair[1].temperature, pair[0])
    ):
        shared = shared_length(previous, current := np.array(inputs))
        fits = packs and len(packs[-1].tokens) + len(inputs) - shared <= max(
            budget, len(inputs) + shared // 2
        )
        if (
            not fits
            or packs[-1].temperature != call.temperature
            or (not branching and shared < len(previous))
        ):
            packs.append(Pack())
            shared = 0
        pack, new = packs[-1], len(inputs) - shared
        path = np.concatenate([path[:shared], np.arange(len(pack.tokens), len(pack.tokens) + new)])
        if new:
            pack.tokens += (call.context + call.tokens[:-1])[shared:]
            pack.spans.append(TokenSpan(path, new))
            pack.sources.append(call)
        pack.calls.append(call)
        pack.rows += path[len(call.context) - 1 :].tolist()
        previous = current
    return packs
