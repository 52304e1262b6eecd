"""Runs inside a sandbox, with the standard library alone. The tests and the solution are two processes.

Only the tests' process knows the word that means success, and it is sent only plain values, so the solution can neither
say that word nor pass off an object that equals everything.
"""

import builtins
import contextlib
import ctypes
import importlib
import io
import json
import numbers
import operator
import os
import pickle
import sys
import types
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

PR_SET_DUMPABLE = 4
READY = "ready"  # said before the solution runs, so that what fails earlier is not blamed on it
PLAIN = (int, float, complex, str, bytes, bytearray, list, tuple, dict, set, frozenset, range, bool, type(None))
OPERATIONS: dict[str, Callable[..., Any]] = {"getattr": getattr, "setattr": setattr, "call": operator.call}
OPERATIONS |= {function.__name__: function for function in (len, iter, next, bool, str, repr, isinstance)}
OPERATIONS |= {name: getattr(operator, name) for name in ("getitem", "setitem", "contains", "add", "sub", "mul", "lt")}


def send(connection: Connection, value: Any, stand_in: Callable[[Any], Any]) -> None:
    class Plain(pickle.Pickler):
        def persistent_id(self, own: Any) -> Any:
            return None if type(own) in PLAIN or own is complex or own is range else stand_in(own)

    Plain(buffer := io.BytesIO()).dump(value)
    connection.send_bytes(buffer.getvalue())


def receive(connection: Connection, restore: Callable[[Any], Any]) -> Any:
    class Plain(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return {"complex": complex, "range": range}[name]

        def persistent_load(self, stand_in: Any) -> Any:
            return restore(stand_in)

    return Plain(io.BytesIO(connection.recv_bytes())).load()


def solve(connection: Connection) -> None:
    """The solution's side. What is not plain stays here, and the tests get its number."""
    kept: dict[int, Any] = {}

    def stand_in(value: Any) -> tuple[str, Any]:
        for kind, convert in ((numbers.Integral, int), (numbers.Real, float), *((own, own) for own in PLAIN[3:11])):
            if isinstance(value, kind):
                return "plain", convert(value)
        kept[id(value)] = value
        return ("module", value.__name__) if isinstance(value, types.ModuleType) else ("kept", id(value))

    def restore(given: int | bytes) -> Any:
        return kept[given] if isinstance(given, int) else pickle.loads(given)

    module = sys.modules["solution"] = types.ModuleType("solution")
    exec(receive(connection, restore), vars(module))
    send(connection, {name: value for name, value in vars(module).items() if not name.startswith("__")}, stand_in)
    while True:
        operation, arguments, keywords = receive(connection, restore)
        try:
            send(connection, (None, OPERATIONS[operation](*arguments, **keywords), arguments), stand_in)
        except Exception as error:
            kind = next(own.__name__ for own in type(error).__mro__ if own.__module__ == "builtins")
            send(connection, (kind, str(error), arguments), stand_in)


def judge(connection: Connection, job: dict[str, Any]) -> None:
    proxies: dict[int, Any] = {}

    def restore(stand_in: tuple[str, Any]) -> Any:
        kind, value = stand_in
        if kind == "module":
            return importlib.import_module(value) if value in sys.stdlib_module_names else None
        return value if kind == "plain" else proxies.setdefault(value, Proxy())

    def stand_in(value: Any) -> int | bytes:
        return next((number for number, own in proxies.items() if own is value), None) or pickle.dumps(value)

    def ask(operation: str, *arguments: Any, **keywords: Any) -> Any:
        send(connection, (operation, arguments, keywords), stand_in)
        try:
            error, result, changed = receive(connection, restore)
        except BaseException:  # a test that expects an exception must not take this for one
            os._exit(1)
        for argument, now in zip(arguments, changed, strict=True):
            if type(argument) in (list, dict, set) and argument != now:
                argument.clear()
                (argument.extend if isinstance(argument, list) else argument.update)(now)
        if error:
            kind = getattr(builtins, error)
            raise (kind if issubclass(kind, Exception) else RuntimeError)(result)
        return result

    def forwarded(name: str) -> Callable[..., Any]:
        return lambda self, *arguments, **keywords: ask(name, self, *arguments, **keywords)

    methods = {f"__{name}__": forwarded(name) for name in OPERATIONS}
    Proxy = type("Proxy", (), methods | {"__instancecheck__": lambda self, other: ask("isinstance", other, self)})

    tests = sys.modules["__main__"] = types.ModuleType("__main__")
    exec(job["preamble"], given := vars(tests))
    exec(job["imports"], {})
    print(READY, flush=True)
    send(connection, job["solution"], stand_in)
    solution = sys.modules["solution"] = types.ModuleType("solution")
    for name, value in receive(connection, restore).items():
        setattr(solution, name, value)
        if name in job["modules"]:
            given[name] = importlib.import_module(name)
        elif name == job["entry_point"] or not (name in given or hasattr(builtins, name)):
            given[name] = value
    run_tests(job["tests"], tests)


def run_tests(source: str, tests: types.ModuleType) -> None:
    if unittest := sys.modules.get("unittest"):
        unittest.main = lambda *_, **__: None  # type: ignore[attr-defined]
    exec(source, vars(tests))
    if unittest:
        assert unittest.defaultTestLoader.loadTestsFromModule(tests).run(unittest.TestResult()).wasSuccessful()


def main() -> None:
    sys.path[:] = [place for place in sys.path if place not in ("", os.getcwd())]  # noqa: PTH109 (a slow import)
    ours, theirs = Pipe()
    if not os.fork():  # before the job is read, so that the solution's memory never holds it
        ours.close()
        for descriptor in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        with contextlib.suppress(BaseException):
            solve(theirs)
        os._exit(0)
    theirs.close()
    if sys.platform == "linux":  # keeps the solution out of this process's memory
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
    judge(ours, job := json.load(sys.stdin))
    print(job["word"], flush=True)


if __name__ == "__main__":
    main()
