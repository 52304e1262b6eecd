"""Reads the source of a row's tests, to learn what they take from the solution and how they must be run."""

import ast
import builtins
import re
import symtable
import sys
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from treadle.tasks.data.rows import unpacked

Function = ast.FunctionDef | ast.AsyncFunctionDef
# These modules' names are also usual names for a solution's variables, so their use proves no missing import.
AMBIGUOUS_MODULES = {
    "array",
    "code",
    "queue",
    "token",
    "symbol",
    "profile",
    "stat",
    "trace",
    "select",
    "this",
    "test",
}
PATCHING = re.compile(r"\b(?:patch|patch\.object|setattr)$")


class Suite(NamedTuple):
    """The fields are those of the referee's `Job`."""

    tests: str
    imports: str
    names: list[str]
    tested_builtins: list[str]
    modules: list[str]
    helpers: list[str]
    libraries: list[str]
    patched: list[str]
    needs_pytest: bool


def joined_source(*cells: Any) -> str:
    """Join cells that each hold code, a list of lines, or nothing."""
    lines = []
    for cell in map(unpacked, cells):
        if isinstance(cell, list):
            lines += cell
        elif isinstance(cell, str) and cell.strip() != "[]":
            lines.append(cell)
    return "\n".join(lines)


@lru_cache(maxsize=1024)
def read_suite(source: str, entry_point: str | None) -> Suite:
    """Raise SyntaxError if the source is not Python."""
    tree = ast.parse(source)
    if entry_point and any(
        isinstance(node, ast.FunctionDef) and node.name == "check" for node in tree.body
    ):
        source += f"\ncheck({entry_point})"
        tree = ast.parse(source)

    undefined = _undefined_names(source)
    nodes = list(ast.walk(tree))
    owners = {
        node.value.id
        for node in nodes
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)
    }
    modules = (
        (undefined & owners & {*sys.stdlib_module_names, "pytest"})
        - AMBIGUOUS_MODULES
        - {entry_point}
    )
    names = {
        name
        for name in undefined - modules
        if not hasattr(builtins, name) and not name.startswith("__")
    }
    if entry_point:
        names.add(entry_point.partition("(")[0])  # some data sets have Solution().method

    has_other_subject = bool(names) or any(_imports_from_solution(node) for node in nodes)
    builtin_names = _tested_builtins(tree, undefined - names - modules, has_other_subject)
    imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    patched = _patched_targets(nodes)
    used_modules = [
        *(module for node in nodes for module in _imported_modules(node) if module),
        *modules,
        *patched,
    ]
    return Suite(
        tests=ast.unparse(_without_calls_of_tests(tree)),
        imports="\n".join(
            ast.unparse(node) for node in imports if "solution" not in _imported_modules(node)
        ),
        names=sorted(names | builtin_names),
        tested_builtins=[] if has_other_subject else sorted(builtin_names),
        modules=sorted(modules),
        helpers=_helpers(tree),
        libraries=sorted({module.partition(".")[0] for module in used_modules}),
        patched=patched,
        needs_pytest=any(map(_may_be_collected, nodes)),
    )


def _without_calls_of_tests(tree: ast.Module) -> ast.Module:
    """A script often ends by calling its tests. pytest runs them too, and a second run may find another state."""
    functions = [
        node
        for node in tree.body
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test")
    ]
    names = [node.name for node in functions]
    calls = {
        f"{node.name}()" for node in functions if not node.args.args and names.count(node.name) == 1
    }

    def kept(statements: list[ast.stmt]) -> list[ast.stmt]:
        return [
            ast.Pass() if isinstance(node, ast.Expr) and ast.unparse(node) in calls else node
            for node in statements
        ]

    body = kept(tree.body)
    for place, node in enumerate(body):
        if isinstance(node, ast.If) and "__name__" in _names_in(node.test):
            body[place] = ast.If(node.test, kept(node.body), node.orelse)
    body.sort(key=_ends_the_script)  # or the tests below it would never be defined
    return ast.Module(body, type_ignores=[])


def _ends_the_script(node: ast.stmt) -> bool:
    is_main_block = isinstance(node, ast.If) and "__name__" in _names_in(node.test)
    return is_main_block and re.search(r"\bexit\(|\bSystemExit\b", ast.unparse(node)) is not None


def _undefined_names(source: str) -> set[str]:
    """Return the global names that the source reads and never defines."""
    top = symtable.symtable(source, "tests.py", "exec")
    defined = {
        symbol.get_name()
        for symbol in top.get_symbols()
        if symbol.is_imported() or symbol.is_assigned()
    }
    read = set()
    tables = [top]
    while tables:
        table = tables.pop()
        tables += table.get_children()
        for symbol in table.get_symbols():
            if symbol.is_referenced() and (table is top or symbol.is_global()):
                read.add(symbol.get_name())
    return read - defined


def _imported_modules(node: ast.AST) -> list[str | None]:
    if isinstance(node, ast.ImportFrom):
        return [node.module]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def _patched_targets(nodes: list[ast.AST]) -> list[str]:
    """Return names such as "time.time", from `patch("time.time")`, `patch.object(time, "time")` and their kin."""
    targets = set()
    for node in nodes:
        if isinstance(node, ast.Call) and node.args and PATCHING.search(ast.unparse(node.func)):
            first, *others = [ast.unparse(argument).strip("'") for argument in node.args[:2]]
            is_whole_name = isinstance(node.args[0], ast.Constant)
            targets.add(first if is_whole_name else ".".join([first, *others]))
        elif isinstance(node, ast.Attribute) and isinstance(
            node.ctx, ast.Store
        ):  # sys.argv = [...]
            target = ast.unparse(node)
            if target.partition(".")[0] in sys.stdlib_module_names:
                targets.add(target)
    # The solution's `time` is the module itself, and its own names are patched through `solution`.
    targets = {target.removeprefix("solution.") for target in targets}
    return sorted(target for target in targets if re.fullmatch(r"\w+(\.\w+)+", target))


def _imports_from_solution(node: ast.AST) -> bool:
    is_star = isinstance(node, ast.ImportFrom) and node.names[0].name == "*"
    return "solution" in _imported_modules(node) and not is_star


def _may_be_collected(node: ast.AST) -> bool:
    """Starting pytest takes longer than most tests do, so a script of bare assertions is run without it."""
    if isinstance(node, Function):
        return node.name.startswith("test")
    if isinstance(node, ast.ClassDef):
        return node.name.startswith("Test") or bool(node.bases)
    if isinstance(node, ast.Name):
        return node.id == "__test__" or node.id.startswith("test_")
    return bool({"pytest", "unittest"} & set(_imported_modules(node)))


def _helpers(tree: ast.Module) -> list[str]:
    """Return the functions like `test_case(given, expected)`, whose parameters pytest would take for fixtures."""
    called = {
        node.func.id
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
    }
    functions = [
        node for node in tree.body if isinstance(node, Function) and node.name.startswith("test")
    ]
    return [
        node.name
        for node in functions
        if node.name in called and node.args.args and not node.decorator_list
    ]


def _tested_builtins(tree: ast.Module, candidates: set[str], has_other_subject: bool) -> set[str]:
    """Return the names such as `sum` that the solution is asked to define, although Python has them.

    In `abs(sum(1, 2) - 3) < 1e-9` that is `sum` and not `abs`: a solution that could replace what checks its results
    would pass any test. So a name counts only where it is called on the tests' own input.
    """
    if (
        has_other_subject
    ):  # then only in an assertion that has nothing else in it, such as sum(1, 2) == 3
        assertions = [node for node in ast.walk(tree) if _is_assertion(node)]
        places = [node for node in assertions if len(_names_in(node) - {"self"}) == 1]
        results = set()
    else:
        places = [tree]
        results = _result_variables(tree)

    tested = set()
    for place in places:
        for call in _calls_outside_loop_headers(place):
            if isinstance(call.func, ast.Name) and call.func.id in candidates:
                inputs = [*call.args, *(keyword.value for keyword in call.keywords)]
                inner_calls = [
                    node
                    for given in inputs
                    for node in ast.walk(given)
                    if isinstance(node, ast.Call)
                ]
                uses_result = any(_names_in(given) & results for given in inputs)
                if not inner_calls and not uses_result:
                    tested.add(call.func.id)
    return tested - {"print", "range", "isinstance"}


def _is_assertion(node: ast.AST) -> bool:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return node.func.attr.startswith("assert")
    return isinstance(node, ast.Assert)


def _names_in(node: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def _result_variables(tree: ast.Module) -> set[str]:
    """Return the variables that may hold what a call returned, and the parameters of helper functions."""
    variables = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and any(
            isinstance(inner, ast.Call) for inner in ast.walk(node.value)
        ):
            for target in node.targets:
                variables |= _names_in(target)
        elif isinstance(node, Function) and not node.name.startswith("test"):
            variables |= {parameter.arg for parameter in node.args.args}
    return variables


def _calls_outside_loop_headers(node: ast.AST) -> Iterator[ast.Call]:
    """A solution that replaced `zip` or `enumerate` could empty the tests' loops."""
    if isinstance(node, ast.Call):
        yield node
    header = node.iter if isinstance(node, ast.For | ast.comprehension) else None
    for child in ast.iter_child_nodes(node):
        if child is not header:
            yield from _calls_outside_loop_headers(child)
