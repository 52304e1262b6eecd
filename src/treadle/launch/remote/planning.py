"""`plan`: what a learner needs of its workers, and the cheapest of them that give it."""

import math
from collections import Counter
from statistics import fmean, median
from typing import Annotated, Any

from pydantic import Field

from treadle.config.files import StrPath, read_recipe
from treadle.config.recipe import is_control
from treadle.config.validation import validate
from treadle.errors import UserError
from treadle.remote.capacity import NEARLY, Demand, Machine, cheapest, price_of
from treadle.remote.settings import Price
from treadle.runtime.folder import RunFolder
from treadle.runtime.settings import Settings, user_path
from treadle.tasks.data.load import load_rows
from treadle.tasks.data.rows import column_key
from treadle.tasks.settings import Data, DataSettings

MOST_MACHINES, MOST_PERIODS = 10_000, 16
DIRECT, RELAYED = (
    0.85,
    0.7,
)  # the share of a link's nominal speed at which a version was measured to arrive


class PlanSettings(Settings):
    """The plan"""

    pool: Data = None
    """A table of workers, with `name`, `speed` in rollouts a second and `price` an hour; by default the run's own."""
    learner_seconds: float | None = Field(None, gt=0)
    """What the learner takes for a step, when it need not wait."""
    prompts_per_step: int = Field(8, ge=1)
    """Rows in each step."""
    group_size: int = Field(8, ge=1)
    """Rollouts for each row."""
    staleness: int = Field(0, ge=0)
    """The bound."""
    publish_every: Annotated[int, Field(ge=1, le=1000)] | None = None
    """Steps between publications; by default the best."""
    update_mb: float = Field(0.0, ge=0)
    """What one step's update takes, in millions of bytes."""
    weights_mb: float | None = Field(None, ge=0)
    """What all trained weights take, which no update exceeds; by default `update_mb`, or with a run what it wrote."""
    uplink_mbit: float | None = Field(None, gt=0)
    """The coordinator's upload speed, in Mbit/s; by default no limit."""
    learner_price: Price = 0.0
    """What the learner costs an hour."""
    headroom: float = Field(0.1, ge=0, le=4)
    """The share of capacity to have beyond what is needed: 0.1 is 10%."""


class Offering(Settings):
    """A line of the table."""

    name: str
    speed: float = Field(ge=0)
    price: Price
    count: int = Field(1, ge=0, le=MOST_MACHINES)
    mbit: float | None = Field(None, gt=0)
    relay: bool = False
    delay: float = Field(0.0, ge=0)


def plan(run: StrPath | None = None, **settings: Any) -> dict[str, Any]:
    """From a run's measured times, or from figures given here, which override them."""
    own = validate(PlanSettings, (_measured(RunFolder(user_path(run))) if run else {}) | settings)
    if own.learner_seconds is None:
        raise UserError(
            "The learner's time for a step is not known. Name a run, or give --learner-seconds."
        )
    if (own.publish_every or 1) > own.staleness + 1:
        raise UserError(
            f"With a staleness of {own.staleness}, publish_every can be at most {own.staleness + 1}."
        )
    offerings, ignored = _offerings(own.pool) if own.pool is not None else ([], [])
    periods = (
        [own.publish_every]
        if own.publish_every
        else range(1, min(own.staleness + 1, MOST_PERIODS) + 1)
    )
    plans = [_plan(own, own.learner_seconds, period, offerings) for period in periods]
    if not offerings:
        return min(plans, key=lambda plan: plan["rollouts_needed"] or math.inf)
    shortest = min(plan["step_seconds"] for plan in plans)
    best = min(
        (plan for plan in plans if plan["step_seconds"] <= NEARLY * shortest),
        key=lambda plan: plan["price"],
    )
    return best | {"ignored_columns": ignored}


def _plan(
    own: PlanSettings, seconds: float, period: int, offerings: list[Offering]
) -> dict[str, Any]:
    megabits = 8 * min(period * own.update_mb, max(own.update_mb, own.weights_mb or 0))
    megabits /= RELAYED if any(each.relay for each in offerings) else DIRECT
    demand = Demand(
        seconds, own.prompts_per_step, own.staleness, period, megabits, own.uplink_mbit or math.inf
    )
    machines = [
        Machine(
            each.name,
            each.speed / own.group_size,
            each.price,
            max(each.delay, megabits / (each.mbit or math.inf)),
            (each.mbit or math.inf) if each.relay else 0,
        )
        for each in offerings
        for _ in range(each.count)
    ]
    chosen = cheapest(demand, machines, own.headroom)
    delay = demand.delay(chosen) if chosen else megabits / demand.uplink
    needed = own.group_size * demand.speed_needed(delay)
    result: dict[str, Any] = {
        "learner_seconds": seconds,
        "staleness": own.staleness,
        "publish_every": period,
    }
    result |= {"delay": delay, "rollouts_needed": needed if needed < math.inf else None}
    if chosen:
        pace = demand.pace(chosen)
        result |= {
            "workers": dict(Counter(machine.name for machine in chosen)),
            "rollouts": own.group_size * sum(machine.speed for machine in chosen),
            "price": price_of(chosen),
            "price_of_all": price_of(machines),
            "step_seconds": pace,
            "utilisation": seconds / pace,
            "cost_a_step": (price_of(chosen) + own.learner_price) * pace / 3600,
        }
    return result


def _offerings(table: Any) -> tuple[list[Offering], list[str]]:
    """And the columns that are not read, which may be misspelt."""
    offerings, ignored = [], set[str]()
    for place, row in load_rows(table, DataSettings(), key="pool"):
        values = {column_key(key): value for key, value in row.items() if value not in (None, "")}
        for column in ("name", "speed", "price"):
            if column not in values:
                raise UserError(
                    f"{place}: there is no {column}. Each worker needs a name, a speed and a price."
                )
        if column_key(str(values["name"])) in ("total", "totals", "sum") and "state" not in values:
            raise UserError(
                f"{place}: '{values['name']}' looks like a sum of the others. Remove it, or rename it."
            )
        known = {key: value for key, value in values.items() if key in Offering.model_fields}
        ignored |= values.keys() - {
            *known,
            "state",
            "rows",
            "spent",
        }  # those are in a run's own table
        if values.get("state") != "barred":
            offerings.append(validate(Offering, known, dict.fromkeys(known, place)))
    if not 0 < sum(each.count for each in offerings if each.speed) <= MOST_MACHINES:
        raise UserError(f"pool must have from 1 to {MOST_MACHINES:,} workers with a speed above 0.")
    return offerings, sorted(ignored)


def _measured(folder: RunFolder) -> dict[str, Any]:
    if not folder.path.exists():
        raise UserError(f"There is no run at {folder.path}. Check the path.")
    steps = [line for line in folder.metrics.read() if line["step"]] if folder.is_run() else []
    if not steps or is_control(recipe := read_recipe(folder.recipe)):
        raise UserError(
            f"{folder.path} is not a language model's run with at least one step. A table needs --pool."
        )
    written = (folder.adapter if folder.adapter.exists() else folder.model).rglob("*.safetensors")
    whole = sum(path.stat().st_size for path in written)
    sent = [
        line["weight_bytes"] / recipe.get("publish_every", 1)
        for line in steps
        if line.get("weight_bytes")
    ]
    warm = steps[1:] or steps
    return {key: recipe[key] for key in ("prompts_per_step", "group_size", "staleness")} | {
        "learner_seconds": fmean(
            line.get("learner_seconds", line["learn_seconds"]) for line in warm
        ),
        "update_mb": (median(sent) if sent else whole) / 1e6,
        "weights_mb": whole / 1e6,
        "pool": folder.workers if folder.workers.exists() else None,
    }
