"""Proxies for the other process's objects. Each of its classes has a mirror here, so `isinstance` and `except` work."""

import types
from collections.abc import Callable
from typing import Any

from .job import Verdict
from .values import is_nameable

Ask = Callable[
    ..., Any
]  # (operation, object, *arguments, **keywords), carried out where the object is

ARITHMETIC = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor"
OTHER_METHODS = (
    "eq ne lt le gt ge hash bool str repr format bytes int float complex index round trunc floor ceil fspath "
    "neg pos abs invert divmod rdivmod len iter next reversed contains getitem setitem delitem "
    "call enter exit await aiter anext aenter aexit copy deepcopy"
)
SPECIAL_METHODS = [
    f"__{prefix}{name}__" for name in ARITHMETIC.split() for prefix in ("", "r", "i")
]
SPECIAL_METHODS += [f"__{name}__" for name in OTHER_METHODS.split()]
# No other attribute of this form is fetched. NumPy would take an `__array_interface__` for an address in this process.
SPECIAL_ATTRIBUTES = {
    *SPECIAL_METHODS,
    *(
        f"__{name}__"
        for name in (
            "name",
            "qualname",
            "doc",
            "dict",
            "slots",
            "wrapped",
            "annotations",
            "members",
        )
    ),
    *("__array__", "__dataclass_fields__", "__dataclass_params__", "__match_args__"),
}
# The proxy of a named tuple or an IntEnum is a real tuple or integer, as functions written in C demand.
PLAIN_VALUES: dict[type, Callable[[Any], Any]] = {
    int: int.__int__,
    float: float.__float__,
    str: str.__str__,
    bytes: bytes.__bytes__,
    tuple: lambda value: tuple(tuple.__iter__(value)),
    frozenset: lambda value: frozenset(frozenset.__iter__(value)),
}


class CannotSubclass(BaseException):
    """A class statement in the tests has a base class that lives in the solution's process."""

    @property
    def verdict(self) -> Verdict:
        reason = (
            f"their class {self} inherits from one of the solution's, which is in another process"
        )
        return Verdict("unusable", reason, is_certain=True)


def plain_value_of(value: Any) -> Any:
    """Return the integer, text or tuple that an instance of a subclass holds, or None."""
    for kind, plain in PLAIN_VALUES.items():
        if issubclass(type(value), kind):
            return plain(value)
    return None


def special_methods_of(kind: type) -> list[str]:
    """Return those that a proxy must forward, which excludes what it inherits from a plain type itself."""
    ancestors = [
        ancestor
        for ancestor in kind.__mro__
        if ancestor is not object and ancestor not in PLAIN_VALUES
    ]
    methods = [
        name for name in SPECIAL_METHODS if any(name in vars(ancestor) for ancestor in ancestors)
    ]
    if kind is types.FunctionType:
        methods.append("__get__")
    return methods


def _is_plain_exception(kind: type) -> bool:
    """Say whether an exception can be made without arguments, as a proxy is."""
    maker = getattr(kind.__new__, "__self__", None)
    return issubclass(kind, BaseException) and getattr(maker, "__module__", "") == "builtins"


def _is_forwarded(attribute: str) -> bool:
    return attribute in SPECIAL_ATTRIBUTES or not (
        attribute.startswith("__") and attribute.endswith("__")
    )


class Proxies:
    """All of one process's proxies. Each has the number that its object has in the other process."""

    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        self._by_number: dict[int, Any] = {}
        self._numbers: dict[int, int] = {}  # by the proxy's id
        self._claimed_classes: dict[
            type, type
        ] = {}  # such as dict, for the mirror of a subclass of dict
        self._library_classes: dict[
            type, type
        ] = {}  # such as io.StringIO, for the mirror of that very class
        self._metaclass = self._make_metaclass()

    def number_of(self, value: Any) -> int | None:
        """Return None unless the value is a proxy or a mirror."""
        return self._numbers.get(id(value))

    def known(self, number: int) -> Any:
        return self._by_number[number]

    def instance(self, number: int, mirror: Any, plain_value: Any) -> Any:
        if number not in self._by_number:
            if (
                self.number_of(mirror) is None
            ):  # a bare `object()`, or an instance of a library's class
                mirror = self._make_mirror(mirror.__name__, [mirror], special_methods_of(mirror))
            real_base = next(
                base for base in mirror.__mro__ if not isinstance(base, self._metaclass)
            )
            arguments = [] if plain_value is None else [plain_value]
            self._add(number, real_base.__new__(mirror, *arguments))
        return self._by_number[number]

    def mirror(
        self,
        number: int,
        name: str,
        bases: list[type],
        special_methods: list[str],
        own_class: type | None,
    ) -> type:
        """`own_class` is the same class of a library, as this process has it."""
        mirror = self._make_mirror(name, bases, special_methods, own_class)
        self._add(number, mirror)
        if own_class:
            self._library_classes[mirror] = own_class
        return mirror

    def _add(self, number: int, proxy: Any) -> None:
        if number in self._by_number:
            raise ValueError("a number was given twice")
        self._by_number[number] = proxy
        self._numbers[id(proxy)] = number

    def _make_mirror(
        self,
        name: str,
        bases: list[type],
        special_methods: list[str],
        own_class: type | None = None,
    ) -> type:
        mirrored = [base for base in bases if isinstance(base, self._metaclass)]
        named = [
            base
            for base in bases
            if base not in mirrored and base is not object and is_nameable(base)
        ]
        inherited = [
            base for base in named if base in PLAIN_VALUES or issubclass(base, BaseException)
        ]
        inherited += [
            plain for plain in PLAIN_VALUES for base in named if plain in base.__mro__[1:]
        ]  # IntEnum's int
        if own_class and _is_plain_exception(
            own_class
        ):  # `except` heeds nothing but real inheritance
            inherited = [own_class]

        namespace: dict[str, Any] = {"__getattribute__": self._attribute_getter()}
        for method in ("__setattr__", "__delattr__"):
            namespace[method] = self._attribute_setter(method)
        for method in special_methods:
            if method == "__get__":  # a function that is put into a class becomes a method there
                namespace[method] = _bound
            elif method in SPECIAL_METHODS:
                namespace[method] = self._forwarder(method)
        mirror: type = type.__new__(self._metaclass, name, (*mirrored, *inherited), namespace)

        claimed = [base for base in named if base not in inherited]
        claimed += [
            self._claimed_classes[base] for base in mirrored if base in self._claimed_classes
        ]
        if claimed:
            self._claimed_classes[mirror] = claimed[0]
        return mirror

    def _forwarder(self, method: str) -> Callable[..., Any]:
        def forward(proxy: Any, /, *arguments: Any, **keywords: Any) -> Any:
            return self._ask(method, proxy, *arguments, **keywords)

        def forward_await(proxy: Any) -> Any:
            yield from ()  # an awaitable must be a generator; the other process runs the coroutine to its end
            return self._ask(method, proxy)

        return forward_await if method == "__await__" else forward

    def _attribute_getter(self) -> Callable[[Any, str], Any]:
        def get(proxy: Any, name: str) -> Any:
            if name == "__class__":  # which `isinstance` consults as well as the real type
                mirror = type(proxy)
                return self._library_classes.get(mirror) or self._claimed_classes.get(
                    mirror, mirror
                )
            if name in SPECIAL_METHODS or not _is_forwarded(name):
                return object.__getattribute__(proxy, name)
            return self._ask("getattr", proxy, name)

        return get

    def _attribute_setter(self, method: str) -> Callable[..., None]:
        def change(proxy: Any, name: str, *value: Any) -> None:
            if isinstance(proxy, BaseException) and not _is_forwarded(
                name
            ):  # such as its traceback
                getattr(BaseException, method)(proxy, name, *value)
            else:
                self._ask(method.strip("_"), proxy, name, *value)

        return change

    def _make_metaclass(self) -> type:
        """A mirror stands for its class too: calling it makes an instance, and an enumeration can be listed."""
        ask = self._ask

        def refuse_subclass(metaclass: type, name: str, *_: Any, **__: Any) -> None:
            raise CannotSubclass(name)

        def get(mirror: type, name: str) -> Any:
            is_local = name in (
                "__name__",
                "__qualname__",
                "__dict__",
                *SPECIAL_METHODS,
            ) or not _is_forwarded(name)
            return type.__getattribute__(mirror, name) if is_local else ask("getattr", mirror, name)

        namespace: dict[str, Any] = {
            "__new__": refuse_subclass,
            "__getattribute__": get,
            "__setattr__": self._attribute_setter("__setattr__"),
            "__bool__": lambda mirror: True,
        }
        for method in ("__call__", "__iter__", "__len__", "__getitem__", "__contains__"):
            namespace[method] = self._forwarder(method)
        return type("Mirror", (type,), namespace)


def _bound(function: Any, instance: Any, owner: Any = None) -> Any:
    return function if instance is None else types.MethodType(function, instance)
