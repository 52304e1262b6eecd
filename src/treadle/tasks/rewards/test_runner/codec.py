"""Turns values into JSON and back.

Numbers, strings and None stand for themselves. Anything else is a list that begins with a tag, and
`MessageCodec._decode` shows all of them. What cannot be copied is exported: it stays where it is,
and the other process gets a proxy.
"""

import itertools
import types
from dataclasses import dataclass
from typing import Any

from . import allowlist
from .containers import CONTAINERS, FROM_ATTRIBUTES, ContainerCopier
from .event_loops import as_coroutine
from .pickling import LibraryPickler
from .proxies import ProxyTable, RemoteCall, builtin_value_of, special_methods_of
from .values import EXCEPTION, NUMPY_SCALAR, VALUES, ValueCopier

SCALARS = {int, float, str, bool, type(None)}
# Between calls, both processes go on watching the latest containers for changes, as
# `node.children.append(...)` needs. These limits are for all of them together.
MAX_WATCHED_CONTAINERS = 64
MAX_WATCHED_ITEMS = 5000


@dataclass
class SharedContainer:
    """A container of which the other process has a copy."""

    container_id: int  # the same in both processes
    value: Any
    copier: ContainerCopier
    snapshot: list[Any] | None = None  # the state that the other process last knew

    def has_changed(self) -> bool:
        """Say whether the other process's copy is out of date."""
        return self.snapshot is None or self.copier.has_changed(self.value, self.snapshot)

    def item_count(self) -> int:
        """Return a measure of what it costs to look for a change."""
        if self.copier.fingerprint is not None:
            return getattr(self.value, "size", 0)
        if self.snapshot is None:
            return 0
        return len(self.snapshot)


class MessageCodec:
    """Encodes and decodes one process's messages, and remembers the objects that they refer to.

    One process has the `id_sign` 1 and the other -1, so that their containers' ids never clash.
    """

    def __init__(self, forward: RemoteCall, id_sign: int) -> None:
        self.proxies = ProxyTable(forward)
        self.pickler = LibraryPickler([])
        # Both processes run the preamble, so its classes exist twice and instances can be copied.
        self.preamble_classes: dict[str, type] = {}
        # The objects for which the other process has proxies, by `id()`.
        self._exported: dict[int, Any] = {}
        # The watched containers by container id, with the most recently used last, and by `id()`.
        self._watched: dict[int, SharedContainer] = {}
        self._watched_by_object_id: dict[int, SharedContainer] = {}
        self._container_ids = itertools.count(start=id_sign, step=id_sign)
        self._ids_in_message: set[int] = set()

    def encode_message(self, parts: list[Any]) -> list[Any]:
        """Encode the parts, and with them each watched container that has changed."""
        self._ids_in_message = set()
        changed = [shared.value for shared in self._watched.values() if shared.has_changed()]
        return [self._encode_all(changed), self._encode_all(parts)]

    def decode_message(self, message: list[Any]) -> list[Any]:
        """Update the containers that have changed, and return the message's parts."""
        changed, parts = message
        self._decode_all(changed)
        return self._decode_all(parts)

    def forget_old_containers(self) -> None:
        """Stop watching all but the latest containers. No call may be under way.

        Looking at every container for every message would take quadratic time.
        """
        kept_items = 0
        newest_first = list(reversed(self._watched.values()))
        for rank, shared in enumerate(newest_first):
            item_count = shared.item_count()
            if rank < MAX_WATCHED_CONTAINERS and kept_items + item_count <= MAX_WATCHED_ITEMS:
                kept_items += item_count
            else:
                del self._watched[shared.container_id]
                del self._watched_by_object_id[id(shared.value)]

    def is_exported(self, value: Any) -> bool:
        """Say whether the other process has been given a proxy of this object."""
        return id(value) in self._exported

    def is_copied(self, value: Any) -> bool:
        """Say whether the value is a scalar, or of a type that has a copier."""
        cls = type(value)
        if cls in SCALARS:
            return True
        return self._container_copier(cls) is not None or _value_copier(cls) is not None

    def _is_preamble_class(self, cls: type) -> bool:
        return self.preamble_classes.get(cls.__name__) is cls

    def _container_copier(self, cls: type) -> ContainerCopier | None:
        if self._is_preamble_class(cls):
            return FROM_ATTRIBUTES
        return CONTAINERS.get(allowlist.public_name(cls))

    def _watch(self, shared: SharedContainer) -> None:
        """Watch a container, as the most recently used one."""
        self._watched.pop(shared.container_id, None)
        self._watched[shared.container_id] = shared
        self._watched_by_object_id[id(shared.value)] = shared

    def _encode_all(self, items: list[Any]) -> list[Any]:
        if _are_scalars(items):
            return items
        return [self._encode(item) for item in items]

    def _encode(self, value: Any) -> Any:
        cls = type(value)
        if cls in SCALARS:
            return value

        remote_id = self.proxies.remote_id(value)
        if remote_id is not None:
            return ["original", remote_id]

        container_copier = self._container_copier(cls)
        if container_copier is not None:
            return self._encode_container(value, container_copier)

        value_copier = _value_copier(cls)
        if value_copier is not None:
            return ["value", self._encode_class(cls), self._encode_all(value_copier.parts(value))]

        if issubclass(cls, type):
            return self._encode_class(value)
        if cls is types.ModuleType:
            return ["module", value.__name__]

        constant_name = allowlist.constant_name(value)
        if constant_name is not None:
            return ["constant", constant_name]

        pickled = self.pickler.dumps(value)
        if pickled is not None:
            return ["pickled", pickled]

        return self._export(value)

    def _export(self, value: Any) -> Any:
        self._exported[id(value)] = value
        cls = type(value)
        proxy = ["proxy", id(value), self._encode_class(cls), self._encode(builtin_value_of(value))]
        if cls is types.CoroutineType:
            return ["coroutine", proxy]
        return proxy

    def _encode_class(self, cls: type) -> Any:
        remote_id = self.proxies.remote_id(cls)
        if remote_id is not None:
            return ["original", remote_id]
        if self._is_preamble_class(cls):
            return ["preamble class", cls.__name__]
        if allowlist.is_allowed_class(cls):
            return ["allowed class", allowlist.public_name(cls)]
        if self.is_exported(cls):
            return ["known proxy class", id(cls)]

        self._exported[id(cls)] = cls
        bases = [self._encode_class(base) for base in cls.__bases__]
        module = str(cls.__module__)
        return ["proxy class", id(cls), module, cls.__name__, bases, special_methods_of(cls)]

    def _encode_container(self, value: Any, copier: ContainerCopier) -> Any:
        shared = self._watched_by_object_id.get(id(value))
        if shared is None:
            shared = SharedContainer(next(self._container_ids), value, copier)
        if shared.container_id in self._ids_in_message:
            return ["repeated container", shared.container_id]
        self._ids_in_message.add(shared.container_id)
        self._watch(shared)
        has_changed = shared.has_changed()
        shared.snapshot = copier.snapshot(value)

        cls = self._encode_class(type(value))
        arguments = self._encode_all(copier.constructor_arguments(value))
        # The contents are sent even if unchanged, since the other process may have forgotten them.
        contents = self._encode_all(copier.contents(value))
        return ["container", shared.container_id, cls, arguments, has_changed, contents]

    def _decode_all(self, items: list[Any]) -> list[Any]:
        if _are_scalars(items):
            return items
        return [self._decode(item) for item in items]

    def _decode(self, encoded: Any) -> Any:
        if type(encoded) in SCALARS:
            return encoded
        match encoded:
            # These are copies.
            case ["container", container_id, cls, arguments, has_changed, contents]:
                return self._decode_container(container_id, cls, arguments, has_changed, contents)
            case ["repeated container", container_id]:
                return self._watched[container_id].value
            case ["value", cls, parts]:
                return self._decode_value(cls, parts)
            case ["pickled", text]:
                return self.pickler.loads(text)

            # This process has these already.
            case ["allowed class", name]:
                return allowlist.resolve_class(name)
            case ["original", object_id]:
                return self._exported[object_id]
            case ["preamble class", name]:
                return self.preamble_classes[name]
            case ["module", name]:
                return allowlist.resolve_module(name, self.pickler.packages)
            case ["constant", name]:
                return allowlist.resolve_constant(name)

            # These stay in the other process.
            case ["proxy", remote_id, cls, builtin_value]:
                return self.proxies.proxy(remote_id, self._decode(cls), self._decode(builtin_value))
            case ["coroutine", proxy]:
                return as_coroutine(self._decode(proxy))
            case ["known proxy class", remote_id]:
                return self.proxies.get(remote_id)
            case ["proxy class", remote_id, module, name, bases, special_methods]:
                local_class = allowlist.local_class(module, name)
                bases = self._decode_all(bases)
                return self.proxies.add_class(remote_id, name, bases, special_methods, local_class)
        raise ValueError("the message cannot be read")

    def _decode_value(self, encoded_class: Any, parts: list[Any]) -> Any:
        cls = self._decode(encoded_class)
        copier = _value_copier(cls)
        assert copier is not None
        return copier.build(cls, *self._decode_all(parts))

    def _decode_container(
        self,
        container_id: int,
        encoded_class: Any,
        arguments: list[Any],
        has_changed: bool,
        contents: list[Any],
    ) -> Any:
        cls = self._decode(encoded_class)
        arguments = self._decode_all(arguments)
        shared = self._watched.get(container_id)
        if shared is None:
            copier = self._container_copier(cls)
            assert copier is not None
            shared = SharedContainer(container_id, copier.make_empty(cls, *arguments), copier)
            has_changed = True

        # It is watched before its contents are decoded, since they may refer to it.
        self._watch(shared)
        items = self._decode_all(contents)
        if has_changed:
            shared.copier.fill(shared.value, items)
            shared.snapshot = shared.copier.snapshot(shared.value)
        return shared.value


def _are_scalars(items: list[Any]) -> bool:
    return set(map(type, items)) <= SCALARS


def _value_copier(cls: type) -> ValueCopier | None:
    """Return how to copy a value that cannot change, or None if its type is not copied."""
    if issubclass(cls, BaseException) and allowlist.is_allowed_class(cls):
        return EXCEPTION
    if allowlist.is_numpy_scalar(cls):
        return NUMPY_SCALAR
    return VALUES.get(allowlist.public_name(cls))
