"""Finds a controller's numbers, and lays each on an axis along which CMA-ES can move it."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.errors import UserError, did_you_mean
from treadle.launch.studies.space import Choices, Range, Space, is_number, rounded
from treadle.tasks.functions import name_of

# The search starts with a standard deviation of 1 on every axis. That is this share of a range,
SHARE_OF_RANGE = 0.25
# or, without a range, this factor.
FIRST_FACTOR = 2
# A number without a range stays within this factor of its start.
MOST_FACTOR = 10_000

HOW_TO_EXPOSE_IN_A_CLASS = """\
    class {name}:
        def __init__(self, kp=1.0, ki=0.1):  # your present values, as the defaults
            self.kp = kp
            self.ki = ki

and use self.kp and self.ki in place of the constants."""
HOW_TO_EXPOSE_IN_A_FUNCTION = """\
    def {name}(observation, kp=1.0, kd=0.1):  # your present values, as the defaults

and use kp and kd in place of the constants."""


@dataclass(frozen=True)
class Axis:
    """One number of a controller. Its position is 0 at `start`."""

    name: str
    start: float
    # One unit of position adds this to the number, or with `log` to its logarithm.
    unit: float
    log: bool
    # The bounds of the position.
    lowest: float
    highest: float
    is_whole: bool = False
    within: Range | None = None

    def number_at(self, position: float) -> float:
        """Return the number that a position stands for."""
        if self.log:
            number = self.start * math.exp(self.unit * position)
        else:
            number = self.start + self.unit * position
        number = self._rounded(number)
        if self.within:
            number = min(max(number, self.within.low), self.within.high)
        return int(number) if self.is_whole else float(number)

    def _rounded(self, number: float) -> float:
        if self.is_whole:
            return round(number)
        if self.log:
            return rounded(number)
        # A narrow range far from 0 needs more digits than `rounded` keeps.
        return round(number, 3 - math.floor(math.log10(self.unit)))


def numbers_of(controller: Callable[..., Any]) -> dict[str, float]:
    """Return a controller's keyword arguments that have numbers as defaults, or say how to."""
    numbers = {
        name: parameter.default
        for name, parameter in inspect.signature(controller).parameters.items()
        if is_number(parameter.default) and parameter.kind != parameter.POSITIONAL_ONLY
    }
    if numbers:
        return numbers
    is_class = inspect.isclass(getattr(controller, "func", controller))
    example = HOW_TO_EXPOSE_IN_A_CLASS if is_class else HOW_TO_EXPOSE_IN_A_FUNCTION
    name = name_of(controller)
    raise UserError(
        f"{name} has no numbers to tune. Make them keyword arguments, as in\n\n"
        + example.format(name=name)
    )


def axes_of(controller: Callable[..., Any], space: Space) -> tuple[list[Axis], dict[str, float]]:
    """Return an axis for each number that is tuned, and the numbers that `space` holds still."""
    numbers = numbers_of(controller)
    for name in space.keys() - numbers.keys():
        raise UserError(
            f"search: {name_of(controller)} has no number '{name}'.{did_you_mean(name, numbers)} "
            f"It has: {', '.join(numbers)}."
        )
    parameters = inspect.signature(controller).parameters
    axes = []
    held = {}
    for name, start in numbers.items():
        # A gain is often written as 3000, so only an annotation makes a number whole.
        is_whole = parameters[name].annotation in (int, "int")
        dimension = space.get(name)
        if isinstance(dimension, Choices):
            held[name] = _held_value(name, dimension.values)
        elif dimension:
            axes.append(_axis_in_range(name, start, dimension, is_whole=is_whole))
        else:
            axes.append(_free_axis(name, start, is_whole=is_whole))
    if not axes:
        raise UserError("search holds every number still. Give at least one a range.")
    return axes, held


def _held_value(name: str, values: Sequence[Any]) -> float:
    if len(values) > 1 or not is_number(values[0]):
        raise UserError(
            f"search: give {name} a range, as LOW:HIGH or LOW:HIGH:log, "
            "or one number to hold it at."
        )
    return values[0]


def _axis_in_range(name: str, start: float, within: Range, *, is_whole: bool) -> Axis:
    start = min(max(start, within.low), within.high)
    scale: Callable[[float], float] = math.log if within.log else float
    unit = SHARE_OF_RANGE * (scale(within.high) - scale(within.low))
    lowest = (scale(within.low) - scale(start)) / unit
    highest = (scale(within.high) - scale(start)) / unit
    return Axis(name, start, unit, within.log, lowest, highest, is_whole, within)


def _free_axis(name: str, start: float, *, is_whole: bool) -> Axis:
    """Return an axis on which a number keeps its sign. One that is 0 has neither sign nor size."""
    if start == 0:
        return Axis(name, start, 1.0, False, -math.inf, math.inf, is_whole)
    unit = math.log(FIRST_FACTOR)
    reach = math.log(MOST_FACTOR) / unit
    lowest = -math.log(abs(start)) / unit if is_whole else -reach
    return Axis(name, start, unit, True, lowest, reach, is_whole)
