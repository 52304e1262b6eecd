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

from . import decoys
from .job import Job, Verdict
from .libraries import Libraries
from .patches import PatchWatcher
from .peer import Peer
from .proxies import CannotSubclass
from .surroundings import Surroundings, common_classes

# What the solution may read of the tests' objects, besides attributes that do not begin with an underscore.
OPEN_ATTRIBUTES = {"__name__", "__qualname__", "__doc__", "_fields", "_asdict", "_replace"}
INTERNALS = (
    types.FrameType,
    types.CodeType,
    types.TracebackType,
)  # from which all of this process can be reached


class Examiner(Peer):
    def __init__(self, connection: socket.socket, job: Job) -> None:
        """Do all that can fail through the tests' own fault."""
        super().__init__(connection, sign=1)
        self._job = job
        self._surroundings = Surroundings()
        self._solution_exits: list[SystemExit] = []
        self._warnings: list[Warning] = []  # that the solution gave during the present call
        self._referee = sys.modules["__main__"]  # keeps the module that is replaced alive
        self._tests = sys.modules["__main__"] = types.ModuleType("__main__")
        self._tests.__file__ = str(
            Path("tests.py").absolute()
        )  # tests and pytest ask for it; no file is there
        exec(job.preamble, vars(self._tests))
        exec(job.imports, {})
        self.wire.common_classes = common_classes(vars(self._tests))
        self.wire.common_classes.pop(job.entry_point or "", None)
        if job.needs_pytest:
            from .pytest_run import run_pytest

            self._run_pytest = run_pytest
        self.wire.libraries = Libraries(job.libraries)
        self._patches = PatchWatcher(job.patched)

    def examine(self) -> Verdict:
        try:
            self._load_solution()
            self._run_top_level()
            if self._job.needs_pytest:
                return self._run_pytest(self._tests, self._job.helpers, self._is_proxy)
        except CannotSubclass as error:
            return error.verdict
        except BaseException as error:
            if type(error).__name__ in ("Skipped", "SkipTest") and not self._is_proxy(error):
                return Verdict("unusable", "all of them are skipped")
            return Verdict("failed")
        return Verdict("passed")

    def _load_solution(self) -> None:
        job = self._job
        super().ask("use_libraries", None, tuple(job.libraries))
        super().ask(
            "load", None, job.solution, tuple(self.wire.common_classes), _ask_input, _read_input
        )
        defined = set(super().ask("list_names", None))
        if job.tested_builtins and defined.isdisjoint(job.tested_builtins):
            raise NameError(job.tested_builtins[0])

        namespace = vars(self._tests)
        # The preamble's helpers and the standard library's modules are never the solution's to replace.
        wanted = [name for name in job.names if name == job.entry_point or name not in namespace]
        names = [name for name in wanted if name in defined]
        for name in names:
            namespace[name] = super().ask("read_name", None, name)
        for name in job.modules:
            namespace.setdefault(name, importlib.import_module(name))
        sys.modules["solution"] = self._solution_module(names)

    def _solution_module(self, star_names: list[str]) -> types.ModuleType:
        """Return what `import solution` gives. Patching one of its names changes what the solution sees."""
        ask = super().ask

        class Solution(types.ModuleType):
            def __getattr__(self, name: str) -> Any:
                if name.startswith("__"):
                    raise AttributeError(name)
                return ask("read_name", None, name)

            def __setattr__(self, name: str, value: Any) -> None:
                ask("write_name", None, name, value)

            def __delattr__(self, name: str) -> None:
                ask("delete_name", None, name)

            def __dir__(self) -> list[str]:
                return list(ask("list_names", None))

        module = Solution("solution")
        vars(module)["__all__"] = star_names
        return module

    def _run_top_level(self) -> None:
        # A file of tests often ends by starting its own runner. Here they are run afterwards.
        for runner in ("unittest", "pytest"):
            if runner in sys.modules:
                setattr(sys.modules[runner], "main", lambda *_, **__: 0)  # noqa: B010
        try:
            exec(compile(self._job.tests, "tests.py", "exec"), vars(self._tests))
        except SystemExit as error:
            if error.code or self._is_proxy(error) or error in self._solution_exits:
                raise

    def _is_proxy(self, value: Any) -> bool:
        return self.wire.proxies.number_of(value) is not None

    def ask(self, operation: str, target: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """Comparisons are checked with decoys."""
        question = partial(super().ask, operation, target)
        if operation == "__eq__":
            return self._equals(target, *arguments)
        if operation == "__contains__" and not self._is_proxy(arguments[0]):
            return decoys.contains(question, *arguments)
        if operation in decoys.IMPOSSIBLE:
            return decoys.is_ordered(question, operation, *arguments)
        if operation in decoys.DIFFERENCES:
            return decoys.difference(question, *arguments)
        return question(*arguments, **keywords)

    def _equals(self, proxy: Any, other: Any) -> Any:
        question = partial(super().ask, "__eq__", proxy)
        if other is proxy:
            return question(other)
        if self._is_proxy(other):
            blank = super().ask("blank", other)
            return decoys.equals(question, other, ["decoy"] if blank is None else ["decoy", blank])
        if self.wire.is_copied(other):
            return decoys.equals(question, other, decoys.near(other))
        return NotImplemented  # one of the tests' own objects, such as `approx`, decides for itself

    def perform(self, operation: str, target: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """The solution may use what the tests have handed to it, but not find its way from there to anything else."""
        if not self.wire.is_lent(target):
            raise TypeError("the tests did not hand this over")
        if (
            isinstance(target, type)
            and target.__module__ != "__main__"
            and not issubclass(target, BaseException)
        ):
            raise AttributeError("only the tests' own classes can be used")
        if operation in ("getattr", "setattr", "delattr"):
            name = arguments[0]
            is_open = type(name) is str and (name in OPEN_ATTRIBUTES or not name.startswith("_"))
            if not is_open or (operation != "getattr" and isinstance(target, type)):
                raise AttributeError("this attribute of the tests' object is private")
        result = super().perform(operation, target, *arguments, **keywords)
        if type(result) in INTERNALS:
            raise AttributeError("this attribute of the tests' object is private")
        return result

    def error_to_raise(self, error: BaseException) -> BaseException:
        if isinstance(error, SystemExit):
            self._solution_exits.append(error)
        return error

    def news(self) -> Any:
        return self._surroundings.change(), self._patches.take_events()

    def take_news(self, news: Any) -> None:
        output, errors, raised = news
        if output:
            sys.stdout.write(output)
        if errors:
            sys.stderr.write(errors)
        self._warnings += raised

    def after_call(self) -> None:
        """The tests may have turned warnings into errors, which must not interrupt an exchange of messages."""
        while self._warnings:
            warnings.warn(self._warnings.pop(0), stacklevel=1)


def _ask_input(prompt: Any = "") -> str:
    return builtins.input(prompt)  # looked up now, since the tests may have patched it


def _read_input(method: str, size: int) -> str:
    return sys.stdin.readline(size) if method == "readline" else sys.stdin.read(size)
