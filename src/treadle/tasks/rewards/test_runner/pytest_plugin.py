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

# It is imported by name, because the tests get a stand-in for `pytest.main`.
from pytest import main as pytest_main

from .protocol import Verdict
from .proxies import CannotSubclass

# The solution can write files, so pytest must read no configuration and no plugin.
ISOLATION_OPTIONS = ("-c", os.devnull, "--noconftest")
RUN_OPTIONS = ("--assert=plain", "--capture=sys", "--tb=no", "--exitfirst")
UNUSED_PLUGINS = ("cacheprovider", "stepwise", "faulthandler", "doctest", "junitxml", "pastebin")


def run_pytest(
    tests: types.ModuleType, helpers: list[str], is_proxy: Callable[[Any], bool]
) -> Verdict:
    """Run the module's tests, except for the `helpers`, which are only named like tests."""
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    options = [*ISOLATION_OPTIONS, *RUN_OPTIONS]
    options += [f"-pno:{name}" for name in UNUSED_PLUGINS]

    with tempfile.TemporaryDirectory() as folder, asyncio.Runner() as runner:
        # pytest needs a file to collect. The plugin puts the module in its place.
        placeholder = Path(folder, "test_solution.py")
        placeholder.touch()
        plugin = InMemoryModulePlugin(tests, helpers, is_proxy, runner)
        status = pytest_main([*options, "--rootdir", folder, str(placeholder)], plugins=[plugin])
    return plugin.verdict(status)


class InMemoryModulePlugin:
    """Gives pytest the module, runs `async` tests and fixtures, and counts the results."""

    def __init__(
        self,
        tests: types.ModuleType,
        helpers: list[str],
        is_proxy: Callable[[Any], bool],
        runner: asyncio.Runner,
    ) -> None:
        self._tests = tests
        self._helpers = helpers
        self._is_proxy = is_proxy
        self._runner = runner
        self._was_collected = False
        self._passed_count = 0
        self._unfinished_count = 0
        # It is set if the tests themselves are at fault.
        self._unusable: Verdict | None = None

    def verdict(self, status: int) -> Verdict:
        """Return the verdict of a session that has ended with this exit status."""
        if self._unusable is not None:
            return self._unusable
        if status == pytest.ExitCode.NO_TESTS_COLLECTED and self._was_collected:
            # The tests have passed as a script. The reward makes sure that it checks something.
            return Verdict("passed")
        if status != pytest.ExitCode.OK or self._unfinished_count:
            return Verdict("failed")
        if not self._passed_count:
            return Verdict("unusable", "all of them are skipped or expected to fail")
        return Verdict("passed")

    def pytest_pycollect_makemodule(
        self, module_path: Path, parent: pytest.Collector
    ) -> pytest.Module:
        """Collect the tests' module in place of the empty file."""
        # pytest inspects every name, and must not take the solution's for tests or fixtures.
        visible = types.ModuleType(self._tests.__name__)
        for name, value in vars(self._tests).items():
            if name not in self._helpers and not self._is_proxy(value):
                setattr(visible, name, value)
        module = pytest.Module.from_parent(parent, path=module_path)
        module.obj = visible
        self._was_collected = True
        return module

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Count the tests, so that a session which ends early does not pass."""
        self._unfinished_count = len(session.items)

    def pytest_runtest_logfinish(self) -> None:
        """Count a test that has ended in any way."""
        self._unfinished_count -= 1

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Count a test that has passed, unless it was expected to fail."""
        if report.when == "call" and report.passed and not hasattr(report, "wasxfail"):
            self._passed_count += 1

    def pytest_exception_interact(self, call: pytest.CallInfo[Any]) -> None:
        """Notice the errors that are the tests' own fault."""
        error = None
        if call.excinfo:
            error = call.excinfo.value
        if isinstance(error, pytest.FixtureLookupError):
            reason = f"there is no fixture '{error.argname}'"
            self._unusable = Verdict("unusable", reason, is_certain=True)
        elif isinstance(error, CannotSubclass):
            self._unusable = error.verdict
        elif call.when == "collect":
            self._unusable = Verdict("unusable", f"pytest cannot collect them: {error}")

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> None:
        """Wrap a test function just before pytest calls it."""
        if inspect.iscoroutinefunction(pyfuncitem.obj):
            pyfuncitem.obj = self._make_blocking(pyfuncitem.obj)
        pyfuncitem.obj = _fail_on_false(pyfuncitem.obj)

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> None:
        """Turn an `async` fixture into a plain one just before pytest calls it."""
        if inspect.iscoroutinefunction(fixturedef.func):
            fixturedef.func = self._make_blocking(fixturedef.func)
        elif inspect.isasyncgenfunction(fixturedef.func):
            fixturedef.func = self._make_blocking_generator(fixturedef.func)

    def _make_blocking(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def _blocking(*_: Any, **arguments: Any) -> Any:
            return self._runner.run(function(**arguments))

        return _blocking

    def _make_blocking_generator(self, fixture: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(fixture)
        def _blocking(*_: Any, **arguments: Any) -> Iterator[Any]:
            generator = fixture(**arguments)
            yield self._runner.run(_advance(generator))
            # This runs the fixture's teardown.
            self._runner.run(_advance(generator))

        return _blocking


async def _advance(generator: Any) -> Any:
    return await anext(generator, None)


def _fail_on_false(test: Callable[..., Any]) -> Callable[..., None]:
    """Make a test fail if it returns False instead of asserting. pytest only warns of that."""

    def _checked(**arguments: Any) -> None:
        assert test(**arguments) is not False

    return _checked
