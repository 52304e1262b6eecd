"""What the reward sends to the test runner, and what the test runner answers."""

from typing import Literal, NamedTuple

# This line is printed before the solution runs, so that an earlier failure is not blamed on it.
READY = "ready"


class RunRequest(NamedTuple):
    """A solution and its tests. The fields from `tests` on are what `read_suite` found out."""

    # It marks the line that has the verdict.
    secret: str
    # The time limit of the solution and the tests, counted from READY.
    seconds: float
    solution: str
    # The prompt's code, if it has any: a signature that the solution completes, and its helpers.
    preamble: str
    entry_point: str | None

    tests: str
    # The tests' import statements, which are tried before the solution runs.
    imports: str
    # The names that the tests take from the solution without importing them.
    solution_names: list[str]
    # If the tests call nothing but builtins, the solution must define one of these.
    tested_builtins: list[str]
    # The modules that the tests use without importing them.
    missing_imports: list[str]
    # The functions that are named like tests, but that the tests call themselves.
    helpers: list[str]
    # The packages that the tests import or patch.
    libraries: list[str]
    # What the tests may replace in other modules, such as "time.time".
    patch_targets: list[str]
    needs_pytest: bool


class Verdict(NamedTuple):
    """How the tests ended. Unusable tests say nothing about the solution."""

    outcome: Literal["passed", "failed", "unusable"]
    # Why the tests are unusable.
    reason: str = ""
    # True if they would be unusable with any solution.
    is_certain: bool = False
