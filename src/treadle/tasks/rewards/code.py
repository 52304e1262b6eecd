"""The `tests` reward: finds the code in a reply, and runs the row's tests on it in a sandbox."""

import ast
import json
import re
import secrets
import sys
import textwrap
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from treadle.tasks.rewards.suites import join_source, read_suite
from treadle.tasks.rewards.test_runner.protocol import READY, RunRequest, Verdict
from treadle.tasks.rewards.thoughts import (
    DEFAULT_THOUGHT_FORMAT,
    ThoughtFormat,
    after_thoughts,
    without_answer_tags,
)
from treadle.tasks.sandbox.sandbox import Isolation, Sandbox

RUNNER_PACKAGE = "test_runner"
# This is allowed for starting Python, pytest and the tests' imports, beside the solution's time.
STARTUP_SECONDS = 30

CODE_BLOCK = re.compile(
    r"""
    ^(?P<indentation>\ *) ``` (?P<language>[^\n`]*) \n
    (?P<code>.*?)
    (?: ^\ *``` | ```\s*\Z | \Z )  # the closing fence may end the last line, or be missing
    """,
    re.DOTALL | re.MULTILINE | re.VERBOSE,
)
PYTHON_LANGUAGES = ("", "py", "python", "python3")
# It matches just before the fence in "Here it is: ```python".
BEFORE_INLINE_FENCE = re.compile(r"(?<=[.:>]) *(?=```(?:py|python3?) *\r?\n)", re.IGNORECASE)
FUTURE_IMPORT = re.compile(r"^from __future__ import [\w, ]+$", re.MULTILINE)
DEFINITION = re.compile(r"^(?:def|async def|class) +(\w*)", re.MULTILINE)
# It matches lines that are blank, or that import anything but the solution.
ONLY_IMPORTS = re.compile(r"(?:(?:import |from (?!solution )\S+ import ).*\n|\s*\n)+")
TEST_NAME = re.compile(r"test_|Test[A-Z]")

# This takes a solution's place. It has every name, and fails as soon as one is used, so tests that
# pass with it check nothing.
STUB_SOLUTION = """
class Stub:
    def __call__(self, /, *_, **__):
        raise BaseException
    __eq__ = __bool__ = __iter__ = __len__ = __call__
    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return self
def __getattr__(name):
    return Stub()
globals().update((name, Stub()) for name in {names})
"""


class _CodingProblem(NamedTuple):
    """All that a run of the tests needs, except for the solution."""

    tests: str
    preamble: str  # the prompt's code: a signature to complete, and its helpers
    entry_point: str | None
    seconds: float
    memory_mb: int
    isolation: Isolation


def tests(
    completion: str,
    prompt: Any = "",
    tests: str | list[str] | None = None,
    test: str | None = None,
    test_list: list[str] | None = None,
    entry_point: str | None = None,
    test_imports: list[str] | None = None,
    test_setup_code: str | None = None,
    thought_format: ThoughtFormat = DEFAULT_THOUGHT_FORMAT,
    *,
    seconds: float = 10,
    memory_mb: int = 1024,
    isolation: Isolation = "bubblewrap",
) -> float:
    """Return 1 if the completion's Python code passes the row's tests, in a sandbox."""
    test_source = _first_source(tests, test, test_list)
    if not test_source.strip():
        raise ValueError("the row has no tests: it needs a column tests, test or test_list")
    reply = after_thoughts(completion, thought_format)
    if reply is None:
        return 0.0

    preamble = ""
    if entry_point and _defines_function(prompt):
        preamble = prompt
    problem = _CodingProblem(
        tests=join_source(test_imports, test_setup_code, [test_source]),
        preamble=preamble,
        entry_point=entry_point,
        seconds=seconds,
        memory_mb=memory_mb,
        isolation=isolation,
    )
    solution = _hoist_future_imports(f"{preamble}\n{_extract_code(reply)}")

    verdict = _run_tests(problem, solution)
    if verdict.outcome == "failed":
        return 0.0
    _check_tests_are_usable(problem, verdict)
    return float(verdict.outcome == "passed")


def _first_source(*cells: Any) -> str:
    """Return the code of the first cell that has any."""
    for cell in cells:
        source = join_source(cell)
        if source:
            return source
    return ""


def _defines_function(prompt: Any) -> bool:
    """Say whether the prompt is Python code with a function in it, as HumanEval's are."""
    try:
        statements = ast.parse(prompt).body
    except (SyntaxError, TypeError, ValueError):
        return False
    return any(isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) for node in statements)


def _extract_code(reply: str) -> str:
    """Return the code blocks that make up the solution, or else the text before any fence."""
    reply = without_answer_tags(reply)
    blocks = _python_blocks(reply)
    # If some blocks define things, the others only show how those are used.
    if any(DEFINITION.search(block) for block in blocks):
        blocks = [
            block for block in blocks if DEFINITION.search(block) or ONLY_IMPORTS.fullmatch(block)
        ]
    # A reply may add a file of tests, which imports the solution under a name that it has made up.
    blocks_without_tests = [block for block in blocks if not _is_test_file(block)]
    if any(DEFINITION.search(block) for block in blocks_without_tests):
        blocks = blocks_without_tests

    code = "\n".join(blocks)
    if code.strip():
        return code
    return reply.partition("```")[0]


def _python_blocks(reply: str) -> list[str]:
    blocks = []
    for block in CODE_BLOCK.finditer(BEFORE_INLINE_FENCE.sub("\n", reply)):
        if block["language"].strip().lower() not in PYTHON_LANGUAGES:
            continue
        code = block["code"]
        # A block within a Markdown list is indented as a whole.
        if block["indentation"]:
            code = textwrap.dedent(code)
        blocks.append(code)
    return blocks


def _is_test_file(block: str) -> bool:
    names = DEFINITION.findall(block)
    if not names or "assert" not in block:
        return False
    return all(TEST_NAME.match(name) for name in names)


def _hoist_future_imports(source: str) -> str:
    """Move `from __future__` imports above the preamble and other blocks, as Python demands."""
    future_imports = FUTURE_IMPORT.findall(source)
    return "\n".join([*future_imports, FUTURE_IMPORT.sub("", source)])


def _check_tests_are_usable(problem: _CodingProblem, verdict: Verdict) -> None:
    """Raise ValueError if the tests pass whatever the solution is, or can never pass."""
    stub_verdict = _run_tests_on_stub(problem)
    if stub_verdict.outcome == "passed":
        raise ValueError(
            "the row's tests pass without any code. See that they run: check() needs an entry_point"
        )
    # Tests may be unusable through the solution's fault, as when they skip what it has not defined.
    tests_are_at_fault = verdict.is_certain or stub_verdict.outcome == "unusable"
    if verdict.outcome == "unusable" and tests_are_at_fault:
        raise ValueError(f"the row's tests cannot be used: {verdict.reason}")


@lru_cache(maxsize=4096)
def _run_tests_on_stub(problem: _CodingProblem) -> Verdict:
    suite = read_suite(problem.tests, problem.entry_point)
    return _run_tests(problem, STUB_SOLUTION.format(names=suite.solution_names))


def _run_tests(problem: _CodingProblem, solution: str) -> Verdict:
    """Copy the test runner into a new sandbox, run it, and read its verdict."""
    suite = read_suite(problem.tests, problem.entry_point)
    request = RunRequest(
        secret=secrets.token_hex(16),
        seconds=problem.seconds,
        solution=solution,
        preamble=problem.preamble,
        entry_point=problem.entry_point,
        **suite._asdict(),
    )
    with Sandbox(
        seconds=STARTUP_SECONDS + problem.seconds,
        memory_mb=problem.memory_mb,
        isolation=problem.isolation,
    ) as sandbox:
        for name, source in _runner_files().items():
            sandbox.write(f"{RUNNER_PACKAGE}/{name}", source)
        command = [sys.executable, "-B", "-m", RUNNER_PACKAGE]
        result = sandbox.run(command, stdin=json.dumps(request._asdict()))

    lines = result.output.splitlines()
    if READY not in lines:
        cause = result.limit or result.exit_code
        raise RuntimeError(f"the tests could not start ({cause}):\n{result.output[-1000:]}")
    last_line = lines[-1]
    if not result.ok or not last_line.startswith(request.secret):
        return Verdict("failed")
    return Verdict(*json.loads(last_line.removeprefix(request.secret)))


@cache
def _runner_files() -> dict[str, str]:
    """Return the source of each of the test runner's files, by file name."""
    folder = Path(__file__).with_name(RUNNER_PACKAGE)
    return {path.name: path.read_text("utf-8") for path in folder.glob("*.py")}
