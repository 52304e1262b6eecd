"""The `tests` reward."""

import ast
import json
import re
import secrets
import sys
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from treadle.tasks.data.rows import unpacked
from treadle.tasks.sandbox import referee
from treadle.tasks.sandbox.sandbox import Isolation, Sandbox

FENCED = re.compile(r"^ *```([^\n`]*)\n(.*?)(?:^ *```|\Z)", re.DOTALL | re.MULTILINE)
PYTHON_TAGS = ("", "py", "python", "python3")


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
    *,
    seconds: float = 10,
    memory_mb: int = 1024,
    isolation: Isolation = "bubblewrap",
) -> float:
    """1 if the completion's Python code passes the row's tests, in a sandbox."""
    if not (given := unpacked(tests or test or test_list)):
        raise ValueError("the row has no tests: it needs a column tests, test or test_list")
    source = given if isinstance(given, str) else "\n".join(given)
    preamble = prompt if entry_point and _is_code(prompt) else ""
    exam = _Exam(source, preamble, entry_point, seconds, memory_mb, isolation)
    if (passed := _passes(exam, _code_in(completion))) and _needs_no_code(exam):
        raise ValueError("the row's tests pass without any code. See that they run: check() needs an entry_point")
    return float(passed)


def _code_in(completion: str) -> str:
    blocks = [text for tag, text in FENCED.findall(completion) if tag.strip().lower() in PYTHON_TAGS]
    code = "\n".join([block for block in blocks if re.search(r"^(def|class) ", block, re.MULTILINE)] or blocks)
    return code if code.strip() else completion.partition("```")[0]


@lru_cache(maxsize=4096)
def _needs_no_code(exam: _Exam) -> bool:
    return _passes(exam, "")


def _passes(exam: _Exam, code: str) -> bool:
    tree, word = ast.parse(exam.tests), secrets.token_hex(16)
    defined = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    calls = [f"check({exam.entry_point})"] if exam.entry_point and "check" in defined else []
    imports = [ast.unparse(node) for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    nodes = list(ast.walk(tree))
    owners = {n.value.id for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.value, ast.Name)}
    job = {
        "preamble": exam.preamble,
        "imports": "\n".join(line for line in imports if line.split()[1] != "solution"),
        "modules": sorted(owners & sys.stdlib_module_names),  # as in math.isclose, which the code must not supply
        "solution": f"{exam.preamble}\n{code}",
        "tests": "\n".join([exam.tests, *calls, *(f"{name}()" for name in defined if name.startswith("test_"))]),
        "entry_point": exam.entry_point,
        "word": word,
    }
    with Sandbox(seconds=exam.seconds, memory_mb=exam.memory_mb, isolation=exam.isolation) as sandbox:
        result = sandbox.run([sys.executable, "-c", Path(referee.__file__).read_text()], json.dumps(job))
    if referee.READY not in result.output.splitlines():
        raise RuntimeError(f"the tests could not start ({result.limit or result.exit_code}):\n{result.output[-1000:]}")
    return result.ok and word in result.output


def _is_code(prompt: Any) -> bool:
    try:
        return any(isinstance(node, ast.FunctionDef) for node in ast.parse(prompt).body)
    except (SyntaxError, TypeError, ValueError):
        return False
