"""How much sampling a learner needs, and the cheapest workers that give it. For plans and live runs alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

NEARLY = 1.02  # a step this much longer than the shortest is as good
DELAYS_TRIED, HALVINGS = 8, 12


class Machine(NamedTuple):
    name: str
    speed: float  # rows a second
    price: float  # an hour
    delay: float = 0.0  # seconds from a version's publication until it has it
    uplink: float = 0.0  # Mbit/s, if it relays


@dataclass(frozen=True)
class Demand:
    learner_seconds: float  # a step, without waiting
    rows: int  # a step
    staleness: int
    period: int = 1  # steps between publications
    megabits: float = 0.0  # of a publication
    uplink: float = math.inf  # the coordinator's

    def delay(self, machines: Sequence[Machine]) -> float:
        """The slowest one's. The coordinator sends a version at least once, and all uplinks together once for each."""
        shared = len(machines) / (self.uplink + sum(machine.uplink for machine in machines))
        return max(
            self.megabits * max(shared, 1 / self.uplink), *(machine.delay for machine in machines)
        )

    def pace(self, machines: Sequence[Machine], headroom: float = 0.0) -> float:
        """Seconds a step: the learner's, the workers', the network's, or those of a loop through all three."""
        if not (speed := sum(machine.speed for machine in machines) / (1 + headroom)):
            return math.inf
        batch, delay = self.rows / speed, self.delay(machines)
        first = max(
            batch, len(machines) / speed
        )  # no row is sampled quicker than one worker does it
        loops = [
            (delay + first + earlier * batch + learned * self.learner_seconds) / steps
            for earlier, learned, steps in self._loops()
        ]
        return max(self.learner_seconds, batch, delay / self.period, *loops)

    def _loops(self) -> list[tuple[int, int, int]]:
        """A publication opens `period` batches, and each leads through the learner to a later publication.

        For each: the batches sampled before it, the steps from it to that publication, and those between the two.
        """
        loops = []
        for earlier in range(self.period):
            due = self.staleness - self.period + 1 + earlier  # steps after the publication
            steps = self.period * (due // self.period + 1)
            loops.append((earlier, steps - due, steps))
        return loops

    def speed_needed(self, delay: float) -> float:
        """Rows a second that keep the learner busy; infinite if no number of workers would."""
        slack = [
            (steps - learned) * self.learner_seconds - delay for _, learned, steps in self._loops()
        ]
        if min(slack) <= 0 or delay > self.period * self.learner_seconds:
            return math.inf
        return self.rows * max(
            1 / self.learner_seconds, *((place + 1) / own for place, own in enumerate(slack))
        )


def price_of(machines: Sequence[Machine]) -> float:
    return sum(machine.price for machine in machines)


def cheapest(demand: Demand, machines: Sequence[Machine], headroom: float) -> list[Machine]:
    """With steps as short as the machines allow. Those that get their weights late may only hold the others up."""
    useful = sorted(
        (own for own in machines if own.speed), key=lambda own: (own.price / own.speed, -own.speed)
    )
    delays = sorted({machine.delay for machine in useful}, reverse=True)
    pools = [
        [own for own in useful if own.delay <= most]
        for most in delays[:: len(delays) // DELAYS_TRIED + 1]
    ]
    choices = [_enough(demand, pool, headroom) for pool in pools]
    goal = NEARLY * min((demand.pace(own, headroom) for own in choices), default=0)
    return min(
        (own for own in choices if demand.pace(own, headroom) <= goal), key=price_of, default=[]
    )


def _enough(demand: Demand, pool: list[Machine], headroom: float) -> list[Machine]:
    """The least of a pool that is as quick as more would be. Each further worker may cost the others bandwidth."""
    sizes = sorted({math.ceil(len(pool) * share / 32) for share in range(1, 33)})
    best = min((pool[:size] for size in sizes), key=lambda own: demand.pace(own, headroom))
    low, high, goal = 0.0, sum(machine.speed for machine in best), NEARLY * demand.pace(best)
    for _ in range(HALVINGS):
        chosen = _cover(pool, middle := (low + high) / 2)
        if demand.pace(chosen, headroom) <= goal:
            best, high = min(best, chosen, key=price_of), middle
        else:
            low = middle
    return best


def _cover(pool: list[Machine], speed: float) -> list[Machine]:
    """In order of cost per row. Each that would complete the set is tried as its last, and passed over."""
    taken, lacking, price, best = list[Machine](), speed, 0.0, (math.inf, 0, pool)
    for machine in pool:
        if machine.speed < lacking:
            taken.append(machine)
            lacking, price = lacking - machine.speed, price + machine.price
        elif price + machine.price < best[0]:
            best = price + machine.price, len(taken), [machine]
    chosen = taken[: best[1]] + best[2]
    spare, kept = sum(machine.speed for machine in chosen) - speed, []
    for machine in sorted(chosen, key=lambda own: -own.price):
        if machine.speed <= spare:
            spare -= machine.speed
        else:
            kept.append(machine)
    return kept
