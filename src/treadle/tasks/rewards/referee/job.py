"""What the referee is told, and what it answers."""

from typing import Literal, NamedTuple

READY = "ready"  # said before the solution runs, so that what fails earlier is not blamed on it


class Job(NamedTuple):
    word: str  # a secret, which marks the line that has the verdict
    seconds: float  # for the solution and the tests, once the referee is ready
    solution: str
    preamble: str  # a signature that the solution goes on from, with its helpers
    tests: str
    imports: str  # the tests' own, which are tried before the solution runs
    entry_point: str | None
    names: list[str]  # that the tests take from the solution without importing them
    tested_builtins: list[
        str
    ]  # if the tests call nothing else, the solution must define one of these
    modules: list[str]  # that the tests use without importing them
    helpers: list[str]  # functions that are named like tests, but that the tests call themselves
    libraries: list[str]  # the packages that the tests import or patch
    patched: list[str]  # what the tests may replace in other modules, such as "time.time"
    needs_pytest: bool


class Verdict(NamedTuple):
    outcome: Literal["passed", "failed", "unusable"]
    reason: str = ""  # why the tests are unusable
    is_certain: bool = False  # that they are unusable with any solution
