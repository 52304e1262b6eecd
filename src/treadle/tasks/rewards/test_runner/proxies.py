"""Proxies, which stand for the other process's objects and forward each use of them.

Each remote class gets a proxy class here, with the same name, bases and special methods, so that
operators, `isinstance` and `except` work. A proxy is an instance of such a class.
"""

import types
from collections.abc import Callable, Generator
from typing import Any

from .allowlist import is_allowed_class
from .protocol import Verdict

# It takes (operation, target, *arguments, **keywords), and runs where the target is.
RemoteCall = Callable[..., Any]

BINARY_OPERATORS = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor"
OTHER_METHODS = (
    "eq ne lt le gt ge hash "
    "bool str repr format bytes int float complex index round trunc floor ceil fspath "
    "neg pos abs invert divmod rdivmod "
    "len iter next reversed contains getitem setitem delitem "
    "call enter exit await aiter anext aenter aexit copy deepcopy"
)
SPECIAL_METHODS = [
    *(f"__{name}__" for name in BINARY_OPERATORS.split()),
    *(f"__r{name}__" for name in BINARY_OPERATORS.split()),
    *(f"__i{name}__" for name in BINARY_OPERATORS.split()),
    *(f"__{name}__" for name in OTHER_METHODS.split()),
]
# No other attribute of this form is fetched from the other process. NumPy, for one, would take an
# `__array_interface__` for an address in this process.
FORWARDED_DUNDERS = {
    *SPECIAL_METHODS,
    "__name__",
    "__qualname__",
    "__doc__",
    "__dict__",
    "__slots__",
    "__wrapped__",
    "__annotations__",
    "__members__",
    "__array__",
    "__dataclass_fields__",
    "__dataclass_params__",
    "__match_args__",
}
# A proxy class answers for these itself.
LOCAL_CLASS_ATTRIBUTES = {"__name__", "__qualname__", "__dict__", *SPECIAL_METHODS}

# The proxy of a named tuple or an IntEnum is a real tuple or integer, as functions written in C
# demand. For each such base, this reads an instance's value without running the subclass's code.
BUILTIN_BASES: dict[type, Callable[[Any], Any]] = {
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
        """Return the verdict on tests that do this."""
        reason = (
            f"their class {self} inherits from one of the solution's, which is in another process"
        )
        return Verdict("unusable", reason, is_certain=True)


def builtin_value_of(value: Any) -> Any:
    """Return the integer, string or tuple that an instance of a subclass holds, or None."""
    for base, read_value in BUILTIN_BASES.items():
        if issubclass(type(value), base):
            return read_value(value)
    return None


def special_methods_of(cls: type) -> list[str]:
    """Return the special methods to forward, without those that a proxy inherits itself."""
    defined_names: set[str] = set()
    for ancestor in cls.__mro__:
        if ancestor is not object and ancestor not in BUILTIN_BASES:
            defined_names.update(vars(ancestor))
    methods = [name for name in SPECIAL_METHODS if name in defined_names]
    if cls is types.FunctionType:
        methods.append("__get__")
    return methods


class ProxyTable:
    """Makes one process's proxies, and finds each by the `id()` of the object it stands for."""

    def __init__(self, forward: RemoteCall) -> None:
        self._forward = forward
        self._by_remote_id: dict[int, Any] = {}
        # The keys are the proxies' own `id()`, since hashing a proxy would be a remote call.
        self._remote_ids: dict[int, int] = {}
        # These two say what a proxy reports as its `__class__`, by proxy class. A local class is
        # this process's version of the very same class, such as `io.StringIO`. A reported base is
        # one that the proxy class cannot really inherit from, such as `dict`.
        self._local_classes: dict[type, type] = {}
        self._reported_bases: dict[type, type] = {}
        self._metaclass = self._make_metaclass()

    def remote_id(self, value: Any) -> int | None:
        """Return the id of what a proxy or a proxy class stands for, and None for other values."""
        return self._remote_ids.get(id(value))

    def get(self, remote_id: int) -> Any:
        """Return a proxy or a proxy class that was made earlier."""
        return self._by_remote_id[remote_id]

    def proxy(self, remote_id: int, cls: Any, builtin_value: Any) -> Any:
        """Return the proxy of a remote object, and make it if it is new."""
        if remote_id in self._by_remote_id:
            return self._by_remote_id[remote_id]
        if self.remote_id(cls) is None:
            # The object is a bare `object()`, or an instance of another allowed class.
            cls = self._make_class(cls.__name__, [cls], special_methods_of(cls))

        real_base = next(base for base in cls.__mro__ if not self._is_proxy_class(base))
        if builtin_value is None:
            proxy = real_base.__new__(cls)
        else:
            proxy = real_base.__new__(cls, builtin_value)
        self._register(remote_id, proxy)
        return proxy

    def add_class(
        self,
        remote_id: int,
        name: str,
        bases: list[type],
        special_methods: list[str],
        local_class: type | None,
    ) -> type:
        """Make the proxy class of a remote class. `local_class` is this process's version of it."""
        proxy_class = self._make_class(name, bases, special_methods, local_class)
        self._register(remote_id, proxy_class)
        if local_class is not None:
            self._local_classes[proxy_class] = local_class
        return proxy_class

    def _register(self, remote_id: int, proxy: Any) -> None:
        if remote_id in self._by_remote_id:
            raise ValueError("a number was given twice")
        self._by_remote_id[remote_id] = proxy
        self._remote_ids[id(proxy)] = remote_id

    def _is_proxy_class(self, cls: type) -> bool:
        return isinstance(cls, self._metaclass)

    def _make_class(
        self,
        name: str,
        bases: list[type],
        special_methods: list[str],
        local_class: type | None = None,
    ) -> type:
        proxy_bases = []
        allowed_bases = []
        for base in bases:
            if self._is_proxy_class(base):
                proxy_bases.append(base)
            elif base is not object and is_allowed_class(base):
                allowed_bases.append(base)
        real_bases = _real_bases(allowed_bases, local_class)

        # `type.__new__` goes around the metaclass, which refuses to make classes.
        namespace = self._instance_methods(special_methods)
        cls: type = type.__new__(self._metaclass, name, (*proxy_bases, *real_bases), namespace)

        reportable_bases = [base for base in allowed_bases if base not in real_bases]
        for base in proxy_bases:
            if base in self._reported_bases:
                reportable_bases.append(self._reported_bases[base])
        if reportable_bases:
            self._reported_bases[cls] = reportable_bases[0]
        return cls

    def _instance_methods(self, special_methods: list[str]) -> dict[str, Any]:
        """Return the namespace of a proxy class."""

        def _getattribute(proxy: Any, name: str) -> Any:
            # `isinstance` consults this as well as the real type.
            if name == "__class__":
                return self._reported_class(type(proxy))
            if name in SPECIAL_METHODS or not _is_forwarded(name):
                return object.__getattribute__(proxy, name)
            return self._forward("getattr", proxy, name)

        namespace: dict[str, Any] = {
            "__getattribute__": _getattribute,
            "__setattr__": self._attribute_writer("setattr"),
            "__delattr__": self._attribute_writer("delattr"),
        }
        for method in special_methods:
            if method == "__get__":
                namespace[method] = _bind_as_method
            elif method in SPECIAL_METHODS:
                namespace[method] = self._forwarding_method(method)
        return namespace

    def _reported_class(self, proxy_class: type) -> type:
        if proxy_class in self._local_classes:
            return self._local_classes[proxy_class]
        return self._reported_bases.get(proxy_class, proxy_class)

    def _forwarding_method(self, method: str) -> Callable[..., Any]:
        def _call(proxy: Any, /, *arguments: Any, **keywords: Any) -> Any:
            return self._forward(method, proxy, *arguments, **keywords)

        def _await(proxy: Any) -> Generator[Any, Any, Any]:
            # `__await__` must be a generator. This one never suspends, because the other process
            # runs the coroutine to its end.
            yield from ()
            return self._forward(method, proxy)

        if method == "__await__":
            return _await
        return _call

    def _attribute_writer(self, operation: str) -> Callable[..., None]:
        """Return a proxy's `__setattr__` or `__delattr__`, for "setattr" or "delattr"."""

        def _write(proxy: Any, name: str, *value: Any) -> None:
            if isinstance(proxy, BaseException) and not _is_forwarded(name):
                # An attribute such as `__traceback__` belongs to this process.
                getattr(BaseException, f"__{operation}__")(proxy, name, *value)
            else:
                self._forward(operation, proxy, name, *value)

        return _write

    def _make_metaclass(self) -> type:
        """Return the class of proxy classes.

        A proxy class is itself a proxy: calling it makes a remote instance, and that of an
        enumeration can be listed.
        """

        def _refuse_subclass(metaclass: type, name: str, *_: Any, **__: Any) -> None:
            raise CannotSubclass(name)

        def _getattribute(proxy_class: type, name: str) -> Any:
            if name in LOCAL_CLASS_ATTRIBUTES or not _is_forwarded(name):
                return type.__getattribute__(proxy_class, name)
            return self._forward("getattr", proxy_class, name)

        namespace: dict[str, Any] = {
            "__new__": _refuse_subclass,
            "__getattribute__": _getattribute,
            "__setattr__": self._attribute_writer("setattr"),
            # Without this, Python would ask `__len__`.
            "__bool__": lambda proxy_class: True,
        }
        for method in ("__call__", "__iter__", "__len__", "__getitem__", "__contains__"):
            namespace[method] = self._forwarding_method(method)
        return type("ProxyMetaclass", (type,), namespace)


def _real_bases(allowed_bases: list[type], local_class: type | None) -> list[type]:
    """Return the ordinary classes from which a proxy class must really inherit."""
    # `except` heeds nothing but real inheritance.
    if local_class is not None and _is_simple_exception(local_class):
        return [local_class]
    real_bases = [
        base for base in allowed_bases if base in BUILTIN_BASES or issubclass(base, BaseException)
    ]
    # A built-in type may also be further up, as `int` is above `IntEnum`.
    for builtin in BUILTIN_BASES:
        for base in allowed_bases:
            if builtin in base.__mro__[1:]:
                real_bases.append(builtin)
    return real_bases


def _is_simple_exception(cls: type) -> bool:
    """Say whether this is an exception that can be made without arguments, as a proxy is."""
    owner_of_new = getattr(cls.__new__, "__self__", None)
    return issubclass(cls, BaseException) and getattr(owner_of_new, "__module__", "") == "builtins"


def _is_forwarded(attribute: str) -> bool:
    is_dunder = attribute.startswith("__") and attribute.endswith("__")
    return attribute in FORWARDED_DUNDERS or not is_dunder


def _bind_as_method(function: Any, instance: Any, owner: Any = None) -> Any:
    """Serve as `__get__`, so that a function's proxy becomes a method when it is put in a class."""
    if instance is None:
        return function
    return types.MethodType(function, instance)
