"""Count how densely the source is written: `python benchmarks/style.py [PATH...]`.

With `--list`, print each place that is counted, and each class or public function without a docstring.
"""

import argparse
import ast
import statistics
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src" / "treadle"
LONG_LINE = 100  # columns
RATES = ("a, b = x, y", ":=", "conditional expression", "line over 100 columns")
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def packed_places(text: str) -> Iterator[tuple[int, str]]:
    """Yield the line and the kind of each construct that puts several thoughts on a line."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Assign):
            if isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple):
                yield node.lineno, "a, b = x, y"
        elif isinstance(node, ast.NamedExpr):
            yield node.lineno, ":="
        elif isinstance(node, ast.IfExp):
            yield node.lineno, "conditional expression"
    for number, line in enumerate(text.splitlines(), 1):
        if len(line) > LONG_LINE:
            yield number, "line over 100 columns"


def definitions(text: str) -> Iterator[tuple[int, str, bool]]:
    """Yield the line and the kind of each class and public function, and whether it has a docstring."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ClassDef):
            yield node.lineno, "class", bool(ast.get_docstring(node))
        elif isinstance(node, FUNCTIONS) and not node.name.startswith("_"):
            yield node.lineno, "public function", bool(ast.get_docstring(node))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, default=[SOURCE])
    parser.add_argument("--list", action="store_true")
    arguments = parser.parse_args()

    lengths = []
    counts: Counter[str] = Counter()
    documented: Counter[str] = Counter()
    for path in arguments.paths:
        for file in [path] if path.is_file() else sorted(path.rglob("*.py")):
            text = file.read_text()
            lengths.append(len(text.splitlines()))
            for line, kind in sorted(packed_places(text)):
                counts[kind] += 1
                if arguments.list:
                    print(f"{file}:{line}: {kind}")
            for line, kind, has_docstring in definitions(text):
                counts[kind] += 1
                documented[kind] += has_docstring
                if arguments.list and not has_docstring:
                    print(f"{file}:{line}: {kind} without a docstring")

    print(
        f"{sum(lengths):,} lines in {len(lengths)} files; the median has {statistics.median(lengths):.0f}"
    )
    for kind in RATES:
        print(f"{kind}: {1000 * counts[kind] / sum(lengths):.1f} in 1,000 lines")
    for kind in ("class", "public function"):
        print(f"{kind}: {documented[kind] / max(1, counts[kind]):.0%} with a docstring")


if __name__ == "__main__":
    main()
