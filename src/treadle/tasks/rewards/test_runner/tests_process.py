"""The tests' process. It trusts nothing that the solution's process sends."""

import builtins
import importlib
import socket
import sys
import types
import warnings
from functools import partial
from pathlib import Path
from typing import Any

from . import comparisons
from .containers import plain_classes
from .global_state import EnvironmentWatcher, PatchWatcher
from .pickling import LibraryPickler
from .protocol import RunRequest, Verdict
from .proxies import CannotSubclass, RemoteCall
from .rpc import RpcEndpoint

# The solution may use these attributes of the tests' objects, although they have an underscore.
OPEN_ATTRIBUTES = {"__name__", "__qualname__", "__doc__", "_fields", "_asdict", "_replace"}
# From an object of these types, all of this process can be reached.
INTERPRETER_TYPES = (types.FrameType, types.CodeType, types.TracebackType)
# These are the names of pytest's and unittest's exceptions for a skipped test.
SKIP_EXCEPTIONS = ("Skipped", "SkipTest")


class TestsProcess(RpcEndpoint):
    """Runs the tests against proxies of the solution's functions and classes.

    The constructor does all that can fail through the tests' own fault, and `run` does the rest.
    """

    def __init__(self, connection: socket.socket, request: RunRequest) -> None:
        super().__init__(connection, id_sign=1)
        self._request = request
        self._environment = EnvironmentWatcher()
        self._solution_exits: list[SystemExit] = []
        # The warnings that the solution has given during the present call.
        self._pending_warnings: list[Warning] = []

        # The tests become `__main__`. The module that they replace must stay alive.
        self._replaced_main = sys.modules["__main__"]
        self._tests = types.ModuleType("__main__")
        sys.modules["__main__"] = self._tests
        # Tests and pytest ask for this path, but no file is there.
        self._tests.__file__ = str(Path("tests.py").absolute())

        exec(request.preamble, vars(self._tests))
        exec(request.imports, {})
        self.codec.preamble_classes = plain_classes(vars(self._tests))
        if request.entry_point:
            self.codec.preamble_classes.pop(request.entry_point, None)
        if request.needs_pytest:
            # pytest is slow to import.
            from .pytest_plugin import run_pytest

            self._run_pytest = run_pytest
        self.codec.pickler = LibraryPickler(request.libraries)
        self._patches = PatchWatcher(request.patch_targets)

    def run(self) -> Verdict:
        """Load the solution, run the tests as a script, and then run what pytest collects."""
        try:
            self._load_solution()
            self._run_script()
            if self._request.needs_pytest:
                return self._run_pytest(self._tests, self._request.helpers, self._is_proxy)
        except CannotSubclass as error:
            return error.verdict
        except BaseException as error:
            if type(error).__name__ in SKIP_EXCEPTIONS and not self._is_proxy(error):
                return Verdict("unusable", "all of them are skipped")
            return Verdict("failed")
        return Verdict("passed")

    def _load_solution(self) -> None:
        """Have the other process run the solution, and give the tests the names that they need."""
        request = self._request
        class_names = tuple(self.codec.preamble_classes)
        self.call("use_libraries", None, tuple(request.libraries))
        self.call("load", None, request.solution, class_names, _input, _read_stdin)

        defined_names = set(self.call("list_names", None))
        if request.tested_builtins and defined_names.isdisjoint(request.tested_builtins):
            raise NameError(request.tested_builtins[0])

        namespace = vars(self._tests)
        imported_names = []
        for name in request.solution_names:
            # The preamble's helpers are never the solution's to replace.
            is_helper = name in namespace and name != request.entry_point
            if name in defined_names and not is_helper:
                namespace[name] = self.call("read_name", None, name)
                imported_names.append(name)
        # Nor are the standard library's modules, so they are imported here.
        for name in request.missing_imports:
            namespace.setdefault(name, importlib.import_module(name))
        sys.modules["solution"] = _solution_module(self.call, star_names=imported_names)

    def _run_script(self) -> None:
        # A file of tests often ends by starting its own runner. Here pytest runs them afterwards.
        for runner in ("unittest", "pytest"):
            if runner in sys.modules:
                vars(sys.modules[runner])["main"] = _do_not_run
        try:
            exec(compile(self._request.tests, "tests.py", "exec"), vars(self._tests))
        except SystemExit as error:
            # The tests may end themselves with status 0, but the solution may not end them.
            if error.code or self._is_proxy(error) or error in self._solution_exits:
                raise

    def _is_proxy(self, value: Any) -> bool:
        return self.codec.proxies.remote_id(value) is not None

    def forward(self, operation: str, proxy: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """Pass an operation to the solution's object, and cross-check it if it is a comparison."""
        if operation == "__eq__":
            return self._equals(proxy, *arguments)
        method = partial(self.call, operation, proxy)
        if operation == "__contains__" and not self._is_proxy(arguments[0]):
            return comparisons.checked_contains(method, *arguments)
        if operation in comparisons.IMPOSSIBLE_BOUNDS:
            return comparisons.checked_order(method, operation, *arguments)
        if operation in comparisons.SUBTRACTIONS:
            return comparisons.checked_difference(method, *arguments)
        return method(*arguments, **keywords)

    def _equals(self, proxy: Any, other: Any) -> Any:
        method = partial(self.call, "__eq__", proxy)
        if other is proxy:
            return method(other)
        if self._is_proxy(other):
            wrong_values = [comparisons.WRONG_TEXT]
            blank = self.call("make_blank", other)
            if blank is not None:
                wrong_values.append(blank)
            return comparisons.checked_equals(method, other, wrong_values)
        if self.codec.is_copied(other):
            return comparisons.checked_equals(method, other, comparisons.near_misses(other))
        # One of the tests' own objects, such as `pytest.approx`, decides for itself.
        return NotImplemented

    def execute(self, operation: str, target: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """Let the solution use what the tests have passed to it, but reach nothing else from it."""
        if not self.codec.is_exported(target):
            raise TypeError("the tests did not hand this over")
        is_library_class = isinstance(target, type) and target.__module__ != "__main__"
        if is_library_class and not issubclass(target, BaseException):
            raise AttributeError("only the tests' own classes can be used")
        is_attribute_access = operation in ("getattr", "setattr", "delattr")
        if is_attribute_access and not _may_access(operation, target, name=arguments[0]):
            raise AttributeError("this attribute of the tests' object is private")

        result = super().execute(operation, target, *arguments, **keywords)
        if type(result) in INTERPRETER_TYPES:
            raise AttributeError("this attribute of the tests' object is private")
        return result

    def take_side_effects(self) -> Any:
        """Return the changes that the tests have made to the environment and to other modules."""
        return self._environment.take_change(), self._patches.take_events()

    def apply_side_effects(self, side_effects: Any) -> None:
        """Print what the solution has printed, and keep its warnings until the call ends."""
        stdout_text, stderr_text, new_warnings = side_effects
        if stdout_text:
            sys.stdout.write(stdout_text)
        if stderr_text:
            sys.stderr.write(stderr_text)
        self._pending_warnings += new_warnings

    def on_call_ended(self) -> None:
        """Give the solution's warnings.

        The tests may have turned warnings into errors, which must not interrupt an exchange.
        """
        while self._pending_warnings:
            warnings.warn(self._pending_warnings.pop(0), stacklevel=1)

    def on_remote_error(self, error: BaseException) -> None:
        """Remember an exit that came from the solution, to tell it from the tests' own."""
        if isinstance(error, SystemExit):
            self._solution_exits.append(error)


def _may_access(operation: str, target: Any, name: Any) -> bool:
    """Say whether the solution may get, set or delete this attribute of an object of the tests."""
    if type(name) is not str:
        return False
    if isinstance(target, type) and operation != "getattr":
        return False
    return name in OPEN_ATTRIBUTES or not name.startswith("_")


def _solution_module(call: RemoteCall, star_names: list[str]) -> types.ModuleType:
    """Return what `import solution` gives. Patching one of its names changes the real module."""

    class SolutionModule(types.ModuleType):
        """Forwards each use of an attribute to the solution's process."""

        def __getattr__(self, name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)
            return call("read_name", None, name)

        def __setattr__(self, name: str, value: Any) -> None:
            call("write_name", None, name, value)

        def __delattr__(self, name: str) -> None:
            call("delete_name", None, name)

        def __dir__(self) -> list[str]:
            return list(call("list_names", None))

    module = SolutionModule("solution")
    vars(module)["__all__"] = star_names
    return module


def _do_not_run(*_: Any, **__: Any) -> int:
    """Stand in for `unittest.main` and `pytest.main`, and return the status of a success."""
    return 0


def _input(prompt: Any = "") -> str:
    # It is looked up at each call, since the tests may have patched it.
    return builtins.input(prompt)


def _read_stdin(method: str, size: int) -> str:
    if method == "readline":
        return sys.stdin.readline(size)
    return sys.stdin.read(size)
