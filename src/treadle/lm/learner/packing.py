"""Lays model calls out as token trees, so that what they have in common is computed once.

Take two calls with the context A B, which sampled X Y and Z W. Their pack has the tokens A B X Z,
where X and Z each attend to A B and not to each other. B predicts both X and Z, X predicts Y, and
Z predicts W. So the pack's `targets` are X Y Z W, and its `rows` are 1 2 1 3.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from treadle.lm.model.attention.spans import TokenSpan, shared_length
from treadle.lm.model.routing import Experts, routed_inputs
from treadle.lm.trajectory import Call

# What a rank runs when it has no pack of its own.
FILLER = Call(context=[0], tokens=[0], logprobs=[0.0], versions=[(0, 0)], end_reason="finished")
# A pack may exceed an even share of the tokens by this factor, since splitting repeats prefixes.
SLACK = 1.2

# For each call, an array with a row for each of its sampled tokens.
ByToken = dict[Call, np.ndarray]


@dataclass
class Pack:
    """The tokens of one forward pass: a tree, or several, in depth-first order."""

    tokens: list[int] = field(default_factory=list)
    # The stretch of `tokens` that each call added, with the path from the root to its end.
    spans: list[TokenSpan] = field(default_factory=list)
    # For each span, the call that added it.
    span_calls: list[Call] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    # For each sampled token of each call, the index in `tokens` of the token that predicts it.
    rows: list[int] = field(default_factory=list)

    @property
    def temperature(self) -> float:
        """Return the sampling temperature, which all its calls share."""
        return self.calls[0].temperature

    @property
    def targets(self) -> list[int]:
        """Return the calls' sampled tokens, end to end."""
        return [token for call in self.calls for token in call.tokens]

    def routes(self, experts: Experts) -> list[tuple[np.ndarray, int]]:
        """Return for each span the experts that the sampler chose, and its number of tokens."""
        return [
            (experts.routes_of(call)[-length:], length)
            for call, (_, length) in zip(self.span_calls, self.spans, strict=True)
        ]


def by_call(values: np.ndarray, calls: Sequence[Call]) -> ByToken:
    """Split `values`, which has a row for each of the calls' sampled tokens, end to end."""
    ends = np.cumsum([len(call.tokens) for call in calls])
    # The split has one more part, after the last end, which is empty.
    return dict(zip(calls, np.split(values, ends), strict=False))


def pack_for_ranks(
    calls: Collection[Call], budget: int, ranks: int, *, branching: bool
) -> list[Pack]:
    """Return packs whose number is a multiple of `ranks`.

    Ranks fetch each other's weights in every pass, so all must run the same number of passes.
    """
    packs = pack_calls(calls, budget, branching=branching)
    wanted = math.ceil(len(packs) / ranks) * ranks
    if len(packs) < wanted:
        # Smaller packs give the idle ranks a share of the work.
        total_tokens = sum(len(pack.tokens) for pack in packs)
        even_budget = math.ceil(SLACK * total_tokens / wanted)
        smaller_packs = pack_calls(calls, min(budget, even_budget), branching=branching)
        if len(packs) <= len(smaller_packs) <= wanted:
            packs = smaller_packs
    while len(packs) < wanted:
        packs += pack_calls([FILLER], budget, branching=branching)
    return packs


def pack_calls(calls: Iterable[Call], budget: int, *, branching: bool) -> list[Pack]:
    """Return packs of about `budget` tokens. A larger tree is split, and repeats its prefix.

    Without `branching` each pack is a plain row, which calls share only if one continues the other.
    """
    calls_with_inputs = [(call, _inputs_of(call)) for call in calls]
    packs: list[Pack] = []
    previous_inputs = np.empty(0, np.int64)
    # The index in the pack of each token that the latest call read.
    path = np.empty(0, np.int64)
    for call, input_list in sorted(calls_with_inputs, key=_sort_key):
        inputs = np.array(input_list)
        shared = shared_length(previous_inputs, inputs)
        needs_branch = shared < len(previous_inputs)
        joins_last_pack = (
            bool(packs)
            and packs[-1].temperature == call.temperature
            and _fits(packs[-1], len(inputs), shared, budget)
            and (branching or not needs_branch)
        )
        if not joins_last_pack:
            packs.append(Pack())
            shared = 0
        path = _append_call(packs[-1], call, shared_path=path[:shared])
        previous_inputs = inputs
    return packs


def _inputs_of(call: Call) -> list[int]:
    """Return what the model reads in a call. Equal tokens differ if they went to other experts."""
    if call.routes:
        return routed_inputs(call)
    return call.context + call.tokens[:-1]


def _sort_key(call_with_inputs: tuple[Call, list[int]]) -> tuple[float, list[int]]:
    """In this order, each call shares the longest prefix with the one just before it."""
    call, inputs = call_with_inputs
    return call.temperature, inputs


def _fits(pack: Pack, length: int, shared: int, budget: int) -> bool:
    """Return whether a pack has room for `length` tokens, of which it has the first `shared`."""
    # A long prefix stretches the budget: repeating it for each short answer would cost more.
    limit = max(budget, length + shared // 2)
    return len(pack.tokens) + length - shared <= limit


def _append_call(pack: Pack, call: Call, shared_path: np.ndarray) -> np.ndarray:
    """Add what the pack lacks of a call, and return the index in the pack of each of its inputs."""
    # Nothing is predicted from a call's last token, so the model does not read it.
    inputs = call.context + call.tokens[:-1]
    new_tokens = inputs[len(shared_path) :]
    start = len(pack.tokens)
    path = np.concatenate([shared_path, np.arange(start, start + len(new_tokens))])
    if new_tokens:
        pack.tokens += new_tokens
        pack.spans.append(TokenSpan(path, len(new_tokens)))
        pack.span_calls.append(call)
    pack.calls.append(call)
    pack.rows += path[len(call.context) - 1 :].tolist()
    return path
