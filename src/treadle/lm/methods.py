"""Turns a setting such as `loss` into a function: an entry of a table, or the user's own.

The names of the function's parameters say which inputs it gets. Its other parameters are options.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from treadle.errors import RunFailed, UserError, did_you_mean
from treadle.lm.settings import LearnerSettings
from treadle.runtime.extensions import extensions
from treadle.tasks.functions import load_function, name_of, user_traceback
from treadle.tasks.settings import Function

# The setting `method_options`: for each method's name, the values of its options.
Options = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Method:
    """A chosen function, with its options filled in."""

    key: str  # the setting that chose it, such as "loss"
    name: str
    function: Callable[..., Any]
    inputs: frozenset[str]  # the names of the inputs that it asks for
    is_built_in: bool

    @classmethod
    def choose(
        cls,
        key: str,
        chosen: Function,
        table: Mapping[str, Any],
        offered: Collection[str],
        options: Options,
    ) -> "Method":
        """Find the function that the setting `key` has `chosen`, and check its options.

        `offered` names the inputs that it may ask for. With none, only the table's entries serve.
        """
        name = name_of(chosen)
        is_built_in = isinstance(chosen, str) and chosen in table
        if is_built_in:
            function = table[name]
        else:
            function = _load_users_function(key, chosen, table, is_allowed=bool(offered))

        parameters = inspect.signature(function).parameters
        values = dict(options.get(name, {}))
        option_parameters = {
            parameter.name: parameter
            for parameter in parameters.values()
            if parameter.name not in offered and parameter.kind is not parameter.VAR_KEYWORD
        }
        _refuse_unknown_options(key, name, values, option_parameters)
        for option, parameter in option_parameters.items():
            setting = f"method_options.{name}.{option}"
            if option in values and is_built_in:
                values[option] = _validated(setting, parameter.annotation, values[option])
            elif option not in values and parameter.default is parameter.empty:
                raise UserError(
                    f"The {key} {name} has a parameter '{option}'.{did_you_mean(option, offered)} "
                    f"It can ask for {', '.join(offered)}; "
                    f"for a fixed value, --set {setting}=VALUE."
                )
        inputs = frozenset(offered).intersection(parameters)
        return cls(key, name, partial(function, **values), inputs, is_built_in)

    def __call__(self, offered: Mapping[str, Any]) -> Any:
        """Call the function with those of the `offered` inputs that it asks for."""
        try:
            return self.function(**{name: offered[name] for name in self.inputs})
        except Exception as error:
            if self.is_built_in:
                raise
            # A user's function may raise anything.
            raise self.fault(f"raised:\n{user_traceback(error)}") from None

    def fault(self, problem: str) -> RunFailed:
        """Return an error that names this function. `problem` is the rest of the sentence."""
        return RunFailed(f"The {self.key} function {self.name} {problem}")


def enabled_extensions(seam: str, settings: LearnerSettings) -> list[Any]:
    """Return the seam's experimental entries that the settings turn on.

    Each is named after a setting, and is built from that setting's value unless it is the default.
    """
    defaults = type(settings)()
    entries = extensions(seam)
    enabled = []
    for name in entries:
        read = attrgetter(name)
        try:
            value = read(settings)
        except AttributeError:
            # The core's own class has no experimental fields. A recipe gives a subclass that does.
            continue
        if value != read(defaults):
            enabled.append(entries[name](value))
    return enabled


def _load_users_function(
    key: str, chosen: Function, table: Mapping[str, Any], *, is_allowed: bool
) -> Callable[..., Any]:
    choices = ", ".join(table)
    if isinstance(chosen, str) and ".py" not in chosen:
        if is_allowed:
            choices += ", or write FILE.py:FUNCTION"
        raise UserError(
            f"There is no {key} '{chosen}'.{did_you_mean(chosen, table)} Choose from {choices}."
        )
    if not is_allowed:
        raise UserError(f"{key} takes no function of yours. Choose from {choices}.")
    return load_function(chosen, key)


def _refuse_unknown_options(
    key: str, name: str, given: Collection[str], known: Collection[str]
) -> None:
    unknown = [option for option in given if option not in known]
    if not unknown:
        return
    problem = f"The {key} {name} has no option '{unknown[0]}'.{did_you_mean(unknown[0], known)}"
    if not known:
        raise UserError(f"{problem} It has none.")
    raise UserError(f"{problem} It has: {', '.join(known)}.")


def _validated(setting: str, annotation: Any, value: Any) -> Any:
    adapter = TypeAdapter(annotation, config=ConfigDict(allow_inf_nan=False))
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].lower()
        raise UserError(f"{setting} cannot be {value!r}: {reason}.") from None
