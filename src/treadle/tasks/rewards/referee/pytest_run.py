"""Has pytest collect and run the tests of a module that is already in memory.

The tests are never written to a file, where the solution could read the expected values.
"""

import asyncio
import functools
import inspect
import os
import tempfile
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

from .job import Verdict
from .proxies import CannotSubclass

_main = pytest.main  # the tests get a stand-in
# The solution can write files, so pytest must read no configuration and no plugin.
OPTIONS = [
    "-c",
    os.devnull,
    "--noconftest",
    "--assert=plain",
    "--capture=sys",
    "--tb=no",
    "--exitfirst",
]
UNUSED_PLUGINS = ("cacheprovider", "stepwise", "faulthandler", "doctest", "junitxml", "pastebin")


def run_pytest(
    tests: types.ModuleType, helpers: list[str], is_from_solution: Callable[[Any], bool]
) -> Verdict:
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    with tempfile.TemporaryDirectory() as folder, asyncio.Runner() as runner:
        placeholder = Path(folder, "test_solution.py")
        placeholder.touch()
        plugin = Plugin(tests, helpers, is_from_solution, runner)
        disabled = [f"-pno:{name}" for name in UNUSED_PLUGINS]
        status = _main(
            [*OPTIONS, *disabled, "--rootdir", folder, str(placeholder)], plugins=[plugin]
        )

    if plugin.defect:
        return plugin.defect
    if status == pytest.ExitCode.NO_TESTS_COLLECTED and plugin.was_collected:
        return Verdict(
            "passed"
        )  # as a script; the reward sees to it that a script checks something
    if status != pytest.ExitCode.OK or plugin.unfinished:
        return Verdict("failed")
    if not plugin.passed:
        return Verdict("unusable", "all of them are skipped or expected to fail")
    return Verdict("passed")


def _failing_on_false(test: Callable[..., Any]) -> Callable[..., None]:
    """pytest only warns of a test that returns its comparison and does not assert it."""

    def run(**arguments: Any) -> None:
        assert test(**arguments) is not False

    return run


class Plugin:
    """Hands pytest the module, runs `async` tests and fixtures, and counts the results."""

    def __init__(
        self,
        tests: types.ModuleType,
        helpers: list[str],
        is_from_solution: Callable[[Any], bool],
        runner: asyncio.Runner,
    ) -> None:
        self._tests = tests
        self._helpers = helpers
        self._is_from_solution = is_from_solution
        self._runner = runner
        self.was_collected = False
        self.passed = 0
        self.unfinished = 0
        self.defect: Verdict | None = None  # of the tests themselves

    def pytest_pycollect_makemodule(
        self, module_path: Path, parent: pytest.Collector
    ) -> pytest.Module:
        # pytest inspects every name in the module, and the solution's objects must not pass for tests or fixtures.
        visible = types.ModuleType(self._tests.__name__)
        for name, value in vars(self._tests).items():
            if name not in self._helpers and not self._is_from_solution(value):
                setattr(visible, name, value)
        module = pytest.Module.from_parent(parent, path=module_path)
        module.obj = visible
        self.was_collected = True
        return module

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.unfinished = len(session.items)

    def pytest_runtest_logfinish(self) -> None:
        self.unfinished -= 1

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and report.passed and not hasattr(report, "wasxfail"):
            self.passed += 1

    def pytest_exception_interact(self, call: pytest.CallInfo[Any]) -> None:
        error = call.excinfo.value if call.excinfo else None
        if isinstance(error, pytest.FixtureLookupError):
            self.defect = Verdict(
                "unusable", f"there is no fixture '{error.argname}'", is_certain=True
            )
        elif isinstance(error, CannotSubclass):
            self.defect = error.verdict
        elif call.when == "collect":
            self.defect = Verdict("unusable", f"pytest cannot collect them: {error}")

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> None:
        if inspect.iscoroutinefunction(pyfuncitem.obj):
            pyfuncitem.obj = self._blocking(pyfuncitem.obj)
        pyfuncitem.obj = _failing_on_false(pyfuncitem.obj)

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> None:
        if inspect.iscoroutinefunction(fixturedef.func):
            fixturedef.func = self._blocking(fixturedef.func)
        elif inspect.isasyncgenfunction(fixturedef.func):
            fixturedef.func = self._blocking_generator(fixturedef.func)

    def _blocking(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*_: Any, **arguments: Any) -> Any:
            return self._runner.run(function(**arguments))

        return functools.wraps(function)(run)

    def _blocking_generator(self, function: Callable[..., Any]) -> Callable[..., Any]:
        async def advance(generator: Any) -> Any:
            return await anext(generator, None)

        def run(*_: Any, **arguments: Any) -> Iterator[Any]:
            generator = function(**arguments)
            yield self._runner.run(advance(generator))
            self._runner.run(advance(generator))

        return functools.wraps(function)(run)
