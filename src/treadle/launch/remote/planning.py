"""The public function `plan`: what a learner needs of its workers, and the cheapest that do."""

import math
from collections import Counter
from statistics import fmean, median
from typing import Annotated, Any

from pydantic import Field

from treadle.config.files import StrPath, read_recipe
from treadle.config.recipe import is_control
from treadle.config.validation import validate
from treadle.errors import UserError
from treadle.remote.capacity import PACE_TOLERANCE, Demand, Machine, cheapest, price_of
from treadle.remote.settings import Price
from treadle.runtime.settings import Settings, pick, user_path
from treadle.runtime.storage.folder import RunFolder
from treadle.tasks.data.load import load_rows
from treadle.tasks.data.rows import column_key
from treadle.tasks.settings import Data, DataSettings

MAX_MACHINES = 10_000
# The most steps between publications that are tried.
MAX_PERIOD = 16
# The share of a link's nominal speed at which a version was measured to arrive.
DIRECT_EFFICIENCY = 0.85
RELAYED_EFFICIENCY = 0.7
# A run's own table of workers has these columns too, which a plan has no use for.
LEDGER_COLUMNS = ("state", "rows", "spent")


class PlanSettings(Settings):
    """The plan"""

    pool: Data = None
    """A table of workers, with `name`, `speed` in rollouts a second and `price` an hour; by default
    the run's own."""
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
    """What all trained weights take, which no update exceeds; by default `update_mb`, or with a run
    what it wrote."""
    uplink_mbit: float | None = Field(None, gt=0)
    """The coordinator's upload speed, in Mbit/s; by default no limit."""
    learner_price: Price = 0.0
    """What the learner costs an hour."""
    headroom: float = Field(0.1, ge=0, le=4)
    """The share of capacity to have beyond what is needed: 0.1 is 10%."""


class WorkerOffer(Settings):
    """A kind of worker that can be hired. It is one line of the table `pool`."""

    name: str
    speed: float = Field(ge=0)  # rollouts a second
    price: Price  # an hour
    count: int = Field(1, ge=0, le=MAX_MACHINES)
    mbit: float | None = Field(None, gt=0)  # the speed of its link
    relay: bool = False
    delay: float = Field(0.0, ge=0)  # seconds until it has a new version


def plan(run: StrPath | None = None, **settings: Any) -> dict[str, Any]:
    """Choose workers for a learner, from a run's measured times or from numbers given here."""
    measured = _measured(RunFolder(user_path(run))) if run else {}
    plan_settings = validate(PlanSettings, measured | settings)
    learner_seconds = plan_settings.learner_seconds
    if learner_seconds is None:
        raise UserError(
            "The learner's time for a step is not known. Name a run, or give --learner-seconds."
        )
    periods = _periods_to_try(plan_settings)
    if plan_settings.pool is None:
        plans = [_plan(plan_settings, learner_seconds, period, []) for period in periods]
        return min(plans, key=lambda candidate: candidate["rollouts_needed"] or math.inf)

    offers, ignored_columns = _read_offers(plan_settings.pool)
    plans = [_plan(plan_settings, learner_seconds, period, offers) for period in periods]
    shortest = min(candidate["step_seconds"] for candidate in plans)
    fast = [
        candidate for candidate in plans if candidate["step_seconds"] <= PACE_TOLERANCE * shortest
    ]
    best = min(fast, key=lambda candidate: candidate["price"])
    return best | {"ignored_columns": ignored_columns}


def _periods_to_try(settings: PlanSettings) -> list[int]:
    """Return the values of `publish_every` to choose from."""
    longest = settings.staleness + 1
    if settings.publish_every is None:
        return list(range(1, min(longest, MAX_PERIOD) + 1))
    if settings.publish_every > longest:
        raise UserError(
            f"With a staleness of {settings.staleness}, publish_every can be at most {longest}."
        )
    return [settings.publish_every]


def _plan(
    settings: PlanSettings, learner_seconds: float, period: int, offers: list[WorkerOffer]
) -> dict[str, Any]:
    """Return the cheapest workers for a run that publishes every `period` steps."""
    # The updates of several steps add up, but never to more than all the weights.
    all_weights_mb = max(settings.update_mb, settings.weights_mb or 0)
    megabits = 8 * min(period * settings.update_mb, all_weights_mb)
    if any(offer.relay for offer in offers):
        megabits /= RELAYED_EFFICIENCY
    else:
        megabits /= DIRECT_EFFICIENCY
    uplink = settings.uplink_mbit or math.inf
    demand = Demand(
        learner_seconds, settings.prompts_per_step, settings.staleness, period, megabits, uplink
    )

    machines = []
    for offer in offers:
        machines += [_machine(offer, settings.group_size, megabits) for _ in range(offer.count)]
    chosen = cheapest(demand, machines, settings.headroom)
    delay = demand.delay(chosen) if chosen else megabits / uplink
    rollouts_needed = settings.group_size * demand.speed_needed(delay)
    result: dict[str, Any] = {
        "learner_seconds": learner_seconds,
        "staleness": settings.staleness,
        "publish_every": period,
        "delay": delay,
        "rollouts_needed": rollouts_needed if rollouts_needed < math.inf else None,
    }
    if not chosen:
        return result

    step_seconds = demand.pace(chosen)
    return result | {
        "workers": dict(Counter(machine.name for machine in chosen)),
        "rollouts": settings.group_size * sum(machine.speed for machine in chosen),
        "price": price_of(chosen),
        "price_of_all": price_of(machines),
        "step_seconds": step_seconds,
        "utilisation": learner_seconds / step_seconds,
        "cost_a_step": (price_of(chosen) + settings.learner_price) * step_seconds / 3600,
    }


def _machine(offer: WorkerOffer, group_size: int, megabits: float) -> Machine:
    groups_a_second = offer.speed / group_size
    link_mbit = offer.mbit or math.inf
    delay = max(offer.delay, megabits / link_mbit)
    relayed_mbit = link_mbit if offer.relay else 0
    return Machine(offer.name, groups_a_second, offer.price, delay, relayed_mbit)


def _read_offers(table: Any) -> tuple[list[WorkerOffer], list[str]]:
    """Return the table's workers, and the columns that are not read, which may be misspelt."""
    offers = []
    ignored_columns: set[str] = set()
    for place, row in load_rows(table, DataSettings(), key="pool"):
        values = {column_key(key): value for key, value in row.items() if value not in (None, "")}
        for column in ("name", "speed", "price"):
            if column not in values:
                raise UserError(
                    f"{place}: there is no {column}. Each worker needs a name, a speed and a price."
                )
        if column_key(str(values["name"])) in ("total", "totals", "sum") and "state" not in values:
            raise UserError(
                f"{place}: '{values['name']}' looks like a sum of the others. "
                "Remove it, or rename it."
            )
        known = pick(values, WorkerOffer.model_fields)
        ignored_columns |= values.keys() - {*known, *LEDGER_COLUMNS}
        if values.get("state") != "barred":
            offers.append(validate(WorkerOffer, known, dict.fromkeys(known, place)))

    if not 0 < sum(offer.count for offer in offers if offer.speed) <= MAX_MACHINES:
        raise UserError(f"pool must have from 1 to {MAX_MACHINES:,} workers with a speed above 0.")
    return offers, sorted(ignored_columns)


def _measured(folder: RunFolder) -> dict[str, Any]:
    """Return the plan's settings as a run has measured them."""
    if not folder.path.exists():
        raise UserError(f"There is no run at {folder.path}. Check the path.")
    steps = []
    if folder.is_run():
        steps = [line for line in folder.metrics.read() if line["step"]]
    if not steps or is_control(read_recipe(folder.recipe)):
        raise UserError(
            f"{folder.path} is not a language model's run with at least one step. "
            "A table needs --pool."
        )
    recipe = read_recipe(folder.recipe)

    trained = folder.adapter if folder.adapter.exists() else folder.model
    weights_bytes = sum(path.stat().st_size for path in trained.rglob("*.safetensors"))
    period = recipe.get("publish_every", 1)
    sent_bytes = [line["weight_bytes"] / period for line in steps if line.get("weight_bytes")]
    update_bytes = median(sent_bytes) if sent_bytes else weights_bytes

    # The first step is slower than the rest.
    if len(steps) > 1:
        steps = steps[1:]
    seconds: list[Any] = [line.get("learner_seconds", line["learn_seconds"]) for line in steps]
    measured = {key: recipe[key] for key in ("prompts_per_step", "group_size", "staleness")}
    measured["learner_seconds"] = fmean(seconds)
    measured["update_mb"] = update_bytes / 1e6
    measured["weights_mb"] = weights_bytes / 1e6
    if folder.workers.exists():
        measured["pool"] = folder.workers
    return measured
