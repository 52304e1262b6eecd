"""The strategies, by setting and name.

They plan in the order of these tables, whatever order they are given in. A user's own functions
come last.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from treadle.errors import UserError
from treadle.lm.methods import Method, Options
from treadle.lm.settings import StrategySettings
from treadle.lm.strategies.answers import Answers
from treadle.lm.strategies.base import Strategy
from treadle.lm.strategies.filters import DropFlat, Dynamic, Filter, MaskTruncated, Overlong
from treadle.lm.strategies.guidance import ScopeRl
from treadle.lm.strategies.history import Candidates
from treadle.lm.strategies.levels import Rlve, Scaler
from treadle.lm.strategies.reuse import Replay
from treadle.lm.strategies.selection import Selector, drop_solved
from treadle.lm.strategies.supervision import Relift
from treadle.lm.strategies.trimming import Trim
from treadle.lm.strategies.widening import Widen
from treadle.runtime.extensions import with_extensions
from treadle.tasks.settings import Function

_BUILT_IN: dict[str, dict[str, Callable[..., Any]]] = {
    "select": {"drop_solved": drop_solved, "rlve": Rlve, "scaler": Scaler},
    "sampling": {"scope_rl": ScopeRl, "widen": Widen},
    "supervise": {"relift": Relift, "answers": Answers, "trim": Trim},
    "reuse": {"replay": Replay},
    "keep": {
        "dynamic": Dynamic,
        "drop_flat": DropFlat,
        "overlong": Overlong,
        "mask_truncated": MaskTruncated,
    },
}
TABLES: dict[str, Mapping[str, Callable[..., Any]]] = {
    key: with_extensions(key, table) for key, table in _BUILT_IN.items()
}


class FunctionAdapter(NamedTuple):
    """Lets a plain function stand in a setting that lists strategies."""

    make_strategy: Callable[[Method], Strategy]
    inputs: tuple[str, ...]  # what the function can ask for


FUNCTIONS = {
    "select": FunctionAdapter(Selector, Candidates.INPUTS),
    "keep": FunctionAdapter(Filter, Filter.INPUTS),
}


def choose_strategies(settings: StrategySettings, options: Options) -> list[Strategy]:
    """Build the strategies that the settings name, in the order in which they plan."""
    strategies: list[Strategy] = []
    for key in TABLES:
        for chosen in _in_table_order(key, getattr(settings, key)):
            _refuse_if_misplaced(key, chosen)
            strategy = _build(key, chosen, options)
            _refuse_same_job(strategy, strategies)
            strategies.append(strategy)
    return sorted(strategies, key=lambda strategy: not strategy.resizes_groups)


def _in_table_order(key: str, given: Sequence[Function]) -> list[Function]:
    names = list(TABLES[key])
    entries = [name for name in names if name in given]
    others = [function for function in given if function not in names]
    return [*entries, *others]


def _refuse_if_misplaced(key: str, chosen: Function) -> None:
    for other_key, table in TABLES.items():
        if other_key != key and chosen in list(table):
            raise UserError(f"{chosen} is not an entry of {key}. Write: --{other_key} {chosen}")


def _build(key: str, chosen: Function, options: Options) -> Strategy:
    table = TABLES[key]
    adapter = FUNCTIONS.get(key)
    inputs = adapter.inputs if adapter else ()
    method = Method.choose(key, chosen, table, inputs, options)

    is_class = method.is_built_in and isinstance(table[method.name], type)
    if adapter and not is_class:
        strategy = adapter.make_strategy(method)
    else:
        strategy = method({})
    strategy.name = method.name
    strategy.key = key
    strategy.memory = {}
    return strategy


def _refuse_same_job(strategy: Strategy, earlier: list[Strategy]) -> None:
    job = strategy.exclusive_job
    for other in earlier:
        if job and other.exclusive_job == job:
            raise UserError(
                f"Each of {other.name} and {strategy.name} {job} in its own way. Keep one of them."
            )
