"""The strategies by setting and name. They plan in the order of these tables, whatever order they are given in."""

from collections.abc import Callable
from typing import Any

from treadle.errors import UserError
from treadle.lm.methods import Method, Options
from treadle.lm.settings import StrategySettings
from treadle.lm.strategies.base import Strategy
from treadle.lm.strategies.budgets import E3, Ar3po, Coba, CrossPolicy, E3Temperature
from treadle.lm.strategies.filters import DropFlat, Dynamic, Filter, MaskTruncated, Overlong, Roc
from treadle.lm.strategies.guidance import G2rpoA, Ruscarl, ScopeRl
from treadle.lm.strategies.history import Candidates
from treadle.lm.strategies.levels import Rlve, Scaler
from treadle.lm.strategies.reuse import Replay, SpecRl, Successes
from treadle.lm.strategies.selection import Selector, dots, drop_solved, hard_focus
from treadle.lm.strategies.supervision import Entropulse, Relift

TABLES: dict[str, dict[str, Callable[..., Any]]] = {
    "select": {
        "dots": dots,
        "hard_focus": hard_focus,
        "drop_solved": drop_solved,
        "rlve": Rlve,
        "scaler": Scaler,
    },
    "sampling": {
        "coba": Coba,
        "e3": E3,
        "e3_temperature": E3Temperature,
        "ar3po": Ar3po,
        "ruscarl": Ruscarl,
        "g2rpo_a": G2rpoA,
        "scope_rl": ScopeRl,
        "cross_policy": CrossPolicy,
    },
    "supervise": {"relift": Relift, "entropulse": Entropulse},
    "reuse": {"replay": Replay, "successes": Successes, "spec_rl": SpecRl},
    "keep": {
        "roc": Roc,
        "dynamic": Dynamic,
        "drop_flat": DropFlat,
        "overlong": Overlong,
        "mask_truncated": MaskTruncated,
    },
}
FIRST = (Coba, E3, Roc)  # they decide how many members there are
# Where a plain function can stand: what makes a strategy of it, and what it can ask for.
FUNCTIONS: dict[str, tuple[Callable[[Method], Strategy], tuple[str, ...]]] = {
    "select": (Selector, Candidates.INPUTS),
    "keep": (Filter, Filter.INPUTS),
}


def choose_strategies(settings: StrategySettings, options: Options) -> list[Strategy]:
    strategies, by_duty = list[Strategy](), dict[str, str]()
    for key, table in TABLES.items():
        wrap, offered = FUNCTIONS.get(key, (None, ()))
        given = getattr(settings, key)
        for chosen in [
            *(name for name in table if name in given),
            *(own for own in given if own not in list(table)),
        ]:
            for home in (home for home in TABLES if home != key and chosen in list(TABLES[home])):
                raise UserError(f"{chosen} is not an entry of {key}. Write: --{home} {chosen}")
            method = Method.choose(key, chosen, table, offered, options)
            is_class = method.is_built_in and isinstance(table[method.name], type)
            strategy = wrap(method) if wrap and not is_class else method({})
            strategy.name, strategy.key, strategy.memory = method.name, key, {}
            if (
                strategy.duty
                and (other := by_duty.setdefault(strategy.duty, method.name)) != method.name
            ):
                raise UserError(
                    f"Each of {other} and {method.name} {strategy.duty} in its own way. Keep one of them."
                )
            strategies.append(strategy)
    return sorted(strategies, key=lambda strategy: not isinstance(strategy, FIRST))
