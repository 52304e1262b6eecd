"""Trace one training step, and count the source that it runs.

    python benchmarks/trace_step.py [--model NAME] [--algorithm auto] [--functions]

It trains on the `orders` example's rows, by default with GRPO, and records each function of Treadle
that the second step enters in the command's process. Rewards run in other processes.
"""

import argparse
import ast
import contextlib
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import treadle

PACKAGE = Path(treadle.__file__).parent


class StepTracer:
    """An `on_step` function that traces from the end of the first step to the end of the second."""

    def __init__(self) -> None:
        self.entered: dict[Path, set[str]] = defaultdict(set)

    def __call__(self, line: dict) -> bool:
        if line["step"] == 1:
            sys.setprofile(self._record)
            return False
        sys.setprofile(None)
        return True

    def _record(self, frame, event, argument) -> None:
        code = frame.f_code
        if event == "call" and code.co_filename.startswith(str(PACKAGE)):
            # A nested function counts as part of the one that holds it.
            self.entered[Path(code.co_filename)].add(code.co_qualname.partition(".<locals>")[0])


def function_lengths(node: ast.AST, prefix: str = "") -> dict[str, int]:
    """Return the lines of each function in a module, with its docstring and comments, by name."""
    lengths = {}
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ClassDef):
            lengths |= function_lengths(child, f"{prefix}{child.name}.")
        elif isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            lengths[prefix + child.name] = child.end_lineno - child.lineno + 1
    return lengths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--algorithm", default="grpo")
    parser.add_argument("--functions", action="store_true", help="list them for each file")
    arguments = parser.parse_args()

    tracer = StepTracer()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        treadle.init("orders", "orders")
        treadle.train(
            model=arguments.model,
            data="orders/train.jsonl",
            reward="f1",
            algorithm=arguments.algorithm,
            holdout=0,
            max_tokens=12,
            on_step=tracer,
        )

    rows = []
    for file, names in tracer.entered.items():
        text = file.read_text()
        lengths = function_lengths(ast.parse(text))
        entered_lines = sum(lengths.get(name, 0) for name in names)
        rows.append((entered_lines, len(text.splitlines()), file))
    print("entered  whole  file")
    for entered_lines, all_lines, file in sorted(rows, reverse=True):
        print(f"{entered_lines:7}{all_lines:7}  {file.relative_to(PACKAGE)}")
        if arguments.functions:
            print(f"{'':16}{', '.join(sorted(tracer.entered[file]))}")
    print(f"{sum(row[0] for row in rows):7}{sum(row[1] for row in rows):7}  in {len(rows)} files")


if __name__ == "__main__":
    main()
