"""Turns values into JSON and back. What cannot be copied stays where it is, and the other process gets a proxy.

Numbers, texts and None stand for themselves. Anything else is a list that begins with a tag.
"""

import itertools
import types
from dataclasses import dataclass
from typing import Any

from . import values
from .containers import ATTRIBUTES, CONTAINERS, Container
from .libraries import Libraries
from .proxies import Ask, Proxies, plain_value_of, special_methods_of

SCALARS = {int, float, str, bool, type(None)}
# Between calls, both processes go on watching the latest containers for changes, as `node.children.append(...)` needs.
WATCHED_CONTAINERS = 64
WATCHED_ITEMS = 5000


@dataclass
class Shared:
    """A container of which the other process has a copy."""

    number: int
    value: Any
    container: Container
    snapshot: list[Any] | None = None  # as the other process last knew it


async def _as_coroutine(awaitable: Any) -> Any:
    """`asyncio.run` takes nothing but a real coroutine."""
    return await awaitable


class Wire:
    """One process's half. The two differ in `sign`, so that the numbers they give to containers never clash."""

    def __init__(self, ask: Ask, sign: int) -> None:
        self.proxies = Proxies(ask)
        self.common_classes: dict[str, type] = {}  # that both processes have defined, by name
        self.libraries = Libraries([])
        self._lent: dict[
            int, Any
        ] = {}  # the objects for which the other process has proxies, by id
        self._shared: dict[int, Shared] = {}  # by number, the most recently used last
        self._shared_by_id: dict[int, Shared] = {}
        self._numbers = itertools.count(sign, sign)
        self._written: set[int] = set()  # the containers that are already in this message

    def encode_message(self, parts: list[Any]) -> list[Any]:
        """A message also carries each watched container that has changed."""
        self._written = set()
        changed = [shared.value for shared in self._shared.values() if self._has_changed(shared)]
        return [self._encode_all(changed), self._encode_all(parts)]

    def decode_message(self, message: list[Any]) -> list[Any]:
        changed, parts = message
        self._decode_all(changed)
        return self._decode_all(parts)

    def forget_old_containers(self) -> None:
        """Call it when no call is under way. Looking at every container at every call would take quadratic time."""
        items = 0
        for count, shared in enumerate(reversed(list(self._shared.values()))):
            size = (
                getattr(shared.value, "size", 0)
                if shared.container.state
                else len(shared.snapshot or ())
            )
            if count < WATCHED_CONTAINERS and items + size <= WATCHED_ITEMS:
                items += size
            else:
                del self._shared[shared.number]
                del self._shared_by_id[id(shared.value)]

    def is_lent(self, value: Any) -> bool:
        return id(value) in self._lent

    def is_copied(self, value: Any) -> bool:
        kind = type(value)
        return (
            kind in SCALARS
            or self._container_for(kind) is not None
            or values.copier_for(kind) is not None
        )

    def _container_for(self, kind: type) -> Container | None:
        if self.common_classes.get(kind.__name__) is kind:
            return ATTRIBUTES
        return CONTAINERS.get(values.class_name(kind))

    def _has_changed(self, shared: Shared) -> bool:
        return shared.snapshot is None or shared.container.has_changed(
            shared.value, shared.snapshot
        )

    def _watch(self, shared: Shared) -> None:
        self._shared.pop(shared.number, None)
        self._shared[shared.number] = shared
        self._shared_by_id[id(shared.value)] = shared

    def _encode_all(self, items: list[Any]) -> list[Any]:
        if set(map(type, items)) <= SCALARS:
            return items
        return [self._encode(item) for item in items]

    def _encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in SCALARS:
            return value
        number = self.proxies.number_of(value)
        if number is not None:
            return ["yours", number]
        container = self._container_for(kind)
        if container:
            return self._encode_container(value, container)
        copier = values.copier_for(kind)
        if copier:
            return ["copy", self._encode_class(kind), self._encode_all(copier.parts(value))]
        if issubclass(kind, type):
            return self._encode_class(value)
        if kind is types.ModuleType:
            return ["module", value.__name__]
        constant = values.constant_name(value)
        if constant:
            return ["constant", *constant]
        pickled = self.libraries.pickled(value)
        if pickled:
            return ["pickled", pickled]
        self._lent[id(value)] = value
        proxy = ["mine", id(value), self._encode_class(kind), self._encode(plain_value_of(value))]
        return ["coroutine", proxy] if kind is types.CoroutineType else proxy

    def _encode_class(self, kind: type) -> Any:
        number = self.proxies.number_of(kind)
        if number is not None:
            return ["yours", number]
        if self.common_classes.get(kind.__name__) is kind:
            return ["common", kind.__name__]
        if values.is_nameable(kind):
            return ["named", values.class_name(kind)]
        if self.is_lent(kind):
            return ["class", id(kind)]
        self._lent[id(kind)] = kind
        bases = [self._encode_class(base) for base in kind.__bases__]
        return [
            "class",
            id(kind),
            str(kind.__module__),
            kind.__name__,
            bases,
            special_methods_of(kind),
        ]

    def _encode_container(self, value: Any, container: Container) -> Any:
        shared = self._shared_by_id.get(id(value)) or Shared(next(self._numbers), value, container)
        if shared.number in self._written:
            return ["again", shared.number]
        self._written.add(shared.number)
        self._watch(shared)
        has_changed = self._has_changed(shared)
        shared.snapshot = container.snapshot(value)
        # The contents go in any case, since the other process may have forgotten its copy.
        kind = self._encode_class(type(value))
        shape = self._encode_all(container.shape(value))
        return [
            "container",
            shared.number,
            kind,
            shape,
            has_changed,
            self._encode_all(container.contents(value)),
        ]

    def _decode_all(self, items: list[Any]) -> list[Any]:
        if set(map(type, items)) <= SCALARS:
            return items
        return [self._decode(item) for item in items]

    def _decode(self, encoded: Any) -> Any:
        if type(encoded) in SCALARS:
            return encoded
        match encoded:
            case ["container", number, kind, shape, has_changed, contents]:
                return self._decode_container(
                    number, self._decode(kind), shape, has_changed, contents
                )
            case ["again", number]:
                return self._shared[number].value
            case ["named", name]:
                return values.named_class(name)
            case ["copy", kind, parts]:
                kind = self._decode(kind)
                copier = values.copier_for(kind)
                assert copier
                return copier.build(kind, *self._decode_all(parts))
            case ["yours", number]:
                return self._lent[number]
            case ["mine", number, kind, plain_value]:
                return self.proxies.instance(number, self._decode(kind), self._decode(plain_value))
            case ["coroutine", proxy]:
                return _as_coroutine(self._decode(proxy))
            case ["class", number]:
                return self.proxies.known(number)
            case ["class", number, module, name, bases, special_methods]:
                own_class = values.library_class(module, name)
                return self.proxies.mirror(
                    number, name, self._decode_all(bases), special_methods, own_class
                )
            case ["pickled", text]:
                return self.libraries.unpickled(text)
            case ["common", name]:
                return self.common_classes[name]
            case ["module", name]:
                return values.named_module(name, self.libraries.packages)
            case ["constant", module, name]:
                return values.named_constant(module, name)
        raise ValueError("the message cannot be read")

    def _decode_container(
        self, number: int, kind: type, shape: Any, has_changed: bool, contents: Any
    ) -> Any:
        shape = self._decode_all(shape)
        shared = self._shared.get(number)
        if shared is None:
            container = self._container_for(kind)
            assert container
            shared = Shared(number, container.empty(kind, *shape), container)
            has_changed = True
        self._watch(shared)
        items = self._decode_all(contents)
        if has_changed:
            shared.container.fill(shared.value, items)
            shared.snapshot = shared.container.snapshot(shared.value)
        return shared.value
