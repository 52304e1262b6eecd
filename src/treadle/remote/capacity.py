"""Works out how much sampling keeps a learner busy, and the cheapest workers that provide it.

`treadle plan` uses this with numbers from a table, and a live run with those that it measures.

Four things can set the time of a step: the learner, the workers, the network, or the cycle through
all three. Weights are published, downloaded, sampled with and learned from before newer weights
exist, and the staleness bound limits how many steps can be under way in that cycle at once.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

# A step that is longer than the shortest by this factor counts as just as good.
PACE_TOLERANCE = 1.02
# The search for the cheapest workers tries at most this many limits on their delay, this many
# numbers of workers for each limit, and then this many bisections of their total speed.
DELAYS_TRIED = 8
SIZES_TRIED = 32
BISECTIONS = 12


class Machine(NamedTuple):
    """One worker, as the numbers that matter for planning."""

    name: str
    speed: float  # rows a second
    price: float  # an hour
    delay: float = 0.0  # seconds from a version's publication until this worker has it
    uplink: float = 0.0  # Mbit/s, if it relays


class _Cycle(NamedTuple):
    """The way from one publication, through a batch sampled with it, to a later publication."""

    # The batches that are sampled with the same weights before this one.
    earlier_batches: int
    # The learner's steps from this batch, which counts too, until that later publication.
    learner_steps: int
    # The steps from the one publication to the other.
    steps: int


@dataclass(frozen=True)
class Demand:
    """What a run asks of its workers and of the network."""

    learner_seconds: float  # for a step, if it never has to wait
    rows: int  # in a step
    staleness: int
    period: int = 1  # steps from one publication to the next
    megabits: float = 0.0  # in a publication
    uplink: float = math.inf  # the coordinator's, in Mbit/s

    def delay(self, machines: Sequence[Machine]) -> float:
        """Return the seconds from a publication until the last of the machines has it.

        The coordinator has to send it once, and all uplinks together once for each machine.
        """
        total_uplink = self.uplink + sum(machine.uplink for machine in machines)
        seconds_a_megabit = max(len(machines) / total_uplink, 1 / self.uplink)
        slowest_download = max(machine.delay for machine in machines)
        return max(self.megabits * seconds_a_megabit, slowest_download)

    def pace(self, machines: Sequence[Machine], headroom: float = 0.0) -> float:
        """Return the seconds that a step takes, if the share `headroom` of the speed is spare."""
        speed = total_speed(machines) / (1 + headroom)
        if not speed:
            return math.inf
        batch_seconds = self.rows / speed
        delay = self.delay(machines)
        limits = [self.learner_seconds, batch_seconds, delay / self.period]

        # However many workers there are, no row is sampled sooner than one worker samples it.
        first_batch_seconds = max(batch_seconds, len(machines) / speed)
        for cycle in self._cycles():
            sampled_after = delay + first_batch_seconds + cycle.earlier_batches * batch_seconds
            cycle_seconds = sampled_after + cycle.learner_steps * self.learner_seconds
            limits.append(cycle_seconds / cycle.steps)
        return max(limits)

    def speed_needed(self, delay: float) -> float:
        """Return the rows a second that keep the learner busy, or infinity if no speed would."""
        if delay > self.period * self.learner_seconds:
            return math.inf
        batches_a_second = []
        for cycle in self._cycles():
            seconds_to_sample = (cycle.steps - cycle.learner_steps) * self.learner_seconds - delay
            if seconds_to_sample <= 0:
                return math.inf
            batches_a_second.append((cycle.earlier_batches + 1) / seconds_to_sample)
        return self.rows * max(1 / self.learner_seconds, *batches_a_second)

    def _cycles(self) -> list[_Cycle]:
        """Return a cycle for each of the `period` batches that a publication lets workers start."""
        cycles = []
        for earlier_batches in range(self.period):
            # The learner takes this batch so many steps after the publication.
            lag = self.staleness - self.period + 1 + earlier_batches
            # The first publication that has learned from it comes after so many steps.
            steps = self.period * (lag // self.period + 1)
            cycles.append(_Cycle(earlier_batches, learner_steps=steps - lag, steps=steps))
        return cycles


def total_speed(machines: Sequence[Machine]) -> float:
    """Return the rows a second that the machines sample together."""
    return sum(machine.speed for machine in machines)


def price_of(machines: Sequence[Machine]) -> float:
    """Return what the machines cost an hour together."""
    return sum(machine.price for machine in machines)


def cheapest(demand: Demand, machines: Sequence[Machine], headroom: float) -> list[Machine]:
    """Return a cheap set of the machines, with which steps are about as short as with any set.

    A machine that gets its weights late may only hold the others up. So the search is made
    several times, each with another limit on the delay.
    """
    usable = [machine for machine in machines if machine.speed]
    if not usable:
        return []
    usable.sort(key=_price_per_row_then_fastest)

    delays = sorted({machine.delay for machine in usable}, reverse=True)
    stride = len(delays) // DELAYS_TRIED + 1
    candidates = []
    for max_delay in delays[::stride]:
        prompt_enough = [machine for machine in usable if machine.delay <= max_delay]
        candidates.append(_smallest_sufficient(demand, prompt_enough, headroom))

    goal = PACE_TOLERANCE * min(demand.pace(candidate, headroom) for candidate in candidates)
    quick = [candidate for candidate in candidates if demand.pace(candidate, headroom) <= goal]
    return min(quick, key=price_of)


def _price_per_row_then_fastest(machine: Machine) -> tuple[float, float]:
    return machine.price / machine.speed, -machine.speed


def _smallest_sufficient(demand: Demand, machines: list[Machine], headroom: float) -> list[Machine]:
    """Return the cheapest part of the machines that is about as quick as more of them would be."""
    # All of them need not be the quickest, because each one may cost the others bandwidth.
    sizes = {math.ceil(len(machines) * part / SIZES_TRIED) for part in range(1, SIZES_TRIED + 1)}
    prefixes = [machines[:size] for size in sorted(sizes)]
    best = min(prefixes, key=lambda prefix: demand.pace(prefix, headroom))
    goal = PACE_TOLERANCE * demand.pace(best)

    too_slow = 0.0
    fast_enough = total_speed(best)
    for _ in range(BISECTIONS):
        speed = (too_slow + fast_enough) / 2
        chosen = _reach_speed(machines, speed)
        if demand.pace(chosen, headroom) <= goal:
            best = min(best, chosen, key=price_of)
            fast_enough = speed
        else:
            too_slow = speed
    return best


def _reach_speed(machines: list[Machine], speed: float) -> list[Machine]:
    """Return a cheap set with that total speed, of machines that are sorted by price per row.

    It takes them in order. One that would complete the set may be far larger than what is lacking,
    so it is only noted as a possible last one, and the search goes on with smaller ones.
    """
    taken: list[Machine] = []
    taken_price = 0.0
    lacking_speed = speed
    best = machines
    best_price = math.inf
    for machine in machines:
        if machine.speed < lacking_speed:
            taken.append(machine)
            taken_price += machine.price
            lacking_speed -= machine.speed
        elif taken_price + machine.price < best_price:
            best = [*taken, machine]
            best_price = taken_price + machine.price
    return _without_spare_machines(best, speed)


def _without_spare_machines(machines: list[Machine], speed: float) -> list[Machine]:
    """Leave out each machine, from the dearest down, without which the rest reach that speed."""
    spare_speed = total_speed(machines) - speed
    kept = []
    for machine in sorted(machines, key=lambda machine: -machine.price):
        if machine.speed <= spare_speed:
            spare_speed -= machine.speed
        else:
            kept.append(machine)
    return kept
