"""A method is one entry of a table, or the user's function in its place. Its parameters' names say what it gets."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from treadle.errors import RunFailed, UserError, did_you_mean
from treadle.tasks.functions import load_function, name_of, user_traceback
from treadle.tasks.settings import Function

Options = Mapping[str, Mapping[str, Any]]  # by the method's name


@dataclass(frozen=True)
class Method:
    key: str  # the setting that chose it
    name: str
    function: Callable[..., Any]  # with its options
    inputs: frozenset[str]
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
        """Each parameter that is not among the `offered` is an option."""
        is_built_in, name = isinstance(chosen, str) and chosen in table, name_of(chosen)
        if isinstance(chosen, str) and not is_built_in and ".py" not in chosen:
            own = ", or write FILE.py:FUNCTION" if offered else ""
            raise UserError(
                f"There is no {key} '{chosen}'.{did_you_mean(chosen, table)} Choose from {', '.join(table)}{own}."
            )
        if not (is_built_in or offered):
            raise UserError(f"{key} takes no function of yours. Choose from {', '.join(table)}.")
        function, given = (
            table[name] if is_built_in else load_function(chosen, key),
            dict(options.get(name, {})),
        )
        parameters = inspect.signature(function).parameters
        own_options = {
            n: p for n, p in parameters.items() if n not in offered and p.kind is not p.VAR_KEYWORD
        }
        for option in given.keys() - own_options.keys():
            known = f"It has: {', '.join(own_options)}." if own_options else "It has none."
            raise UserError(
                f"The {key} {name} has no option '{option}'.{did_you_mean(option, own_options)} {known}"
            )
        for option, parameter in own_options.items():
            if option in given and is_built_in:
                given[option] = _validated(
                    f"method_options.{name}.{option}", parameter.annotation, given[option]
                )
            elif option not in given and parameter.default is parameter.empty:
                raise UserError(
                    f"The {key} {name} has a parameter '{option}'.{did_you_mean(option, offered)} It can ask for "
                    f"{', '.join(offered)}; for a fixed value, --set method_options.{name}.{option}=VALUE."
                )
        return cls(
            key,
            name,
            partial(function, **given),
            frozenset(offered).intersection(parameters),
            is_built_in,
        )

    def __call__(self, offered: Mapping[str, Any]) -> Any:
        try:
            return self.function(**{name: offered[name] for name in self.inputs})
        except Exception as error:  # the user's may raise anything
            if self.is_built_in:
                raise
            raise self.fault(f"raised:\n{user_traceback(error)}") from None

    def fault(self, problem: str) -> RunFailed:
        return RunFailed(f"The {self.key} function {self.name} {problem}")


def _validated(key: str, annotation: Any, value: Any) -> Any:
    try:
        return TypeAdapter(annotation, config=ConfigDict(allow_inf_nan=False)).validate_python(
            value
        )
    except ValidationError as error:
        raise UserError(f"{key} cannot be {value!r}: {error.errors()[0]['msg'].lower()}.") from None
