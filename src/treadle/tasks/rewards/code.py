"""The `tests` reward."""

import ast
import json
import re
import secrets
import sys
import textwrap
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from treadle.tasks.rewards.referee.job import READY, Job, Verdict
from treadle.tasks.rewards.suites import joined_source, read_suite
from treadle.tasks.rewards.thoughts import (
    USUAL_FORMAT,
    ThoughtFormat,
    after_thoughts,
    without_answer_tags,
)
from treadle.tasks.sandbox.sandbox import Isolation, Sandbox

FENCED = re.compile(r"^( *)```([^\n`]*)\n(.*?)(?:^ *```|```\s*\Z|\Z)", re.DOTALL | re.MULTILINE)
FENCE_WITHIN_A_LINE = re.compile(
    r"(?<=[.:>]) *(?=```(?:py|python3?) *\r?\n)", re.IGNORECASE
)  # Here it is: ```python
FUTURE_IMPORT = re.compile(r"^from __future__ import [\w, ]+$", re.MULTILINE)
PYTHON_TAGS = ("", "py", "python", "python3")
DEFINITION = re.compile(r"^(?:def|async def|class) +(\w*)", re.MULTILINE)
START_SECONDS = (
    30  # for Python, pytest and the tests' imports, which are not counted against the solution
)
ONLY_IMPORTS = re.compile(r"(?:(?:import |from (?!solution )\S+ import ).*\n|\s*\n)+")
# In a solution's place: it has every name, and fails as soon as one is used. Tests that pass with it check nothing.
STUB = """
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


class _Exam(NamedTuple):
    tests: str
    preamble: str  # a signature to go on from, with its helpers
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
    thought_format: ThoughtFormat = USUAL_FORMAT,
    *,
    seconds: float = 10,
    memory_mb: int = 1024,
    isolation: Isolation = "bubblewrap",
) -> float:
    """1 if the completion's Python code passes the row's tests, in a sandbox."""
    checks = joined_source(tests) or joined_source(test) or joined_source(test_list)
    if not checks.strip():
        raise ValueError("the row has no tests: it needs a column tests, test or test_list")
    reply = after_thoughts(completion, thought_format)
    if reply is None:
        return 0.0
    source = joined_source(test_imports, test_setup_code, [checks])
    preamble = prompt if entry_point and _is_code(prompt) else ""
    exam = _Exam(source, preamble, entry_point, seconds, memory_mb, isolation)

    solution = f"{preamble}\n{_code_in(reply)}"
    # Python takes these imports only at the top of a file, and the preamble or another block may stand there.
    solution = "\n".join([*FUTURE_IMPORT.findall(solution), FUTURE_IMPORT.sub("", solution)])
    verdict = _examine(exam, solution)
    if verdict.outcome == "failed":
        return 0.0
    # Tests may also be unusable through the solution's fault, as when they skip what it has not defined.
    with_stub = _examine_stub(exam)
    if with_stub.outcome == "passed":
        raise ValueError(
            "the row's tests pass without any code. See that they run: check() needs an entry_point"
        )
    if verdict.outcome == "unusable" and (with_stub.outcome == "unusable" or verdict.is_certain):
        raise ValueError(f"the row's tests cannot be used: {verdict.reason}")
    return float(verdict.outcome == "passed")


def _code_in(reply: str) -> str:
    reply = without_answer_tags(reply)
    blocks = []
    for indentation, tag, text in FENCED.findall(FENCE_WITHIN_A_LINE.sub("\n", reply)):
        if tag.strip().lower() in PYTHON_TAGS:
            blocks.append(
                textwrap.dedent(text) if indentation else text
            )  # a block within a Markdown list
    if any(map(DEFINITION.search, blocks)):  # the others then show how it is used
        blocks = [
            block for block in blocks if DEFINITION.search(block) or ONLY_IMPORTS.fullmatch(block)
        ]
    if any(DEFINITION.search(block) and not _is_own_tests(block) for block in blocks):
        blocks = [block for block in blocks if not _is_own_tests(block)]
    code = "\n".join(blocks)
    return code if code.strip() else reply.partition("```")[0]


def _is_own_tests(block: str) -> bool:
    """A reply may add a file of tests, which imports the solution under a name that it has made up."""
    names = DEFINITION.findall(block)
    return (
        bool(names)
        and all(re.match(r"test_|Test[A-Z]", name) for name in names)
        and "assert" in block
    )


@lru_cache(maxsize=4096)
def _examine_stub(exam: _Exam) -> Verdict:
    return _examine(exam, STUB.format(names=read_suite(exam.tests, exam.entry_point).names))


def _examine(exam: _Exam, solution: str) -> Verdict:
    suite = read_suite(exam.tests, exam.entry_point)
    word = secrets.token_hex(16)
    job = Job(
        word=word,
        seconds=exam.seconds,
        solution=solution,
        preamble=exam.preamble,
        entry_point=exam.entry_point,
        **suite._asdict(),
    )
    with Sandbox(
        seconds=START_SECONDS + exam.seconds, memory_mb=exam.memory_mb, isolation=exam.isolation
    ) as sandbox:
        for name, source in _referee_files().items():
            sandbox.write(f"referee/{name}", source)
        result = sandbox.run([sys.executable, "-B", "-m", "referee"], json.dumps(job._asdict()))
    lines = result.output.splitlines()
    if READY not in lines:
        raise RuntimeError(
            f"the tests could not start ({result.limit or result.exit_code}):\n{result.output[-1000:]}"
        )
    if not result.ok or not lines[-1].startswith(word):
        return Verdict("failed")
    return Verdict(*json.loads(lines[-1].removeprefix(word)))


@cache
def _referee_files() -> dict[str, str]:
    return {
        path.name: path.read_text("utf-8")
        for path in Path(__file__).with_name("referee").glob("*.py")
    }


def _is_code(prompt: Any) -> bool:
    try:
        return any(
            isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
            for node in ast.parse(prompt).body
        )
    except (SyntaxError, TypeError, ValueError):
        return False
