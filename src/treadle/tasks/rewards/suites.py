"""Reads the source of a row's tests, to learn what they need and how they must be run.

Data sets write their tests as if the solution stood above them in one file. The test runner keeps
the two apart, so it must be told which names come from the solution. Nothing is executed here.
"""

import ast
import builtins
import re
import symtable
import sys
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from treadle.tasks.data.rows import parse_list_cell

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef

# These are also usual names for a solution's variables, so their use proves no missing import.
AMBIGUOUS_MODULES = {
    "array",
    "code",
    "profile",
    "queue",
    "select",
    "stat",
    "symbol",
    "test",
    "this",
    "token",
    "trace",
}
NEVER_TESTED_BUILTINS = {"print", "range", "isinstance"}
PATCH_FUNCTION = re.compile(r"\b(?:patch|patch\.object|setattr)$")
DOTTED_NAME = re.compile(r"\w+(\.\w+)+")
EXIT = re.compile(r"\bexit\(|\bSystemExit\b")


class Suite(NamedTuple):
    """What the source of the tests reveals. The test runner's `RunRequest` explains each field."""

    tests: str
    imports: str
    solution_names: list[str]
    tested_builtins: list[str]
    missing_imports: list[str]
    helpers: list[str]
    libraries: list[str]
    patch_targets: list[str]
    needs_pytest: bool


def join_source(*cells: Any) -> str:
    """Join cells that each hold code, a list of lines, or nothing."""
    lines = []
    for cell in map(parse_list_cell, cells):
        if isinstance(cell, list):
            lines += cell
        elif isinstance(cell, str) and cell.strip() != "[]":
            lines.append(cell)
    return "\n".join(lines)


@lru_cache(maxsize=1024)
def read_suite(source: str, entry_point: str | None) -> Suite:
    """Analyse the tests. Raise SyntaxError if the source is not Python."""
    tree = ast.parse(source)
    # HumanEval's tests define `check`, and leave it to us to call it.
    if entry_point and _defines_check(tree):
        source += f"\ncheck({entry_point})"
        tree = ast.parse(source)
    nodes = list(ast.walk(tree))

    # A name that the tests never define is a module, a builtin, or one of the solution's.
    undefined = _undefined_names(source)
    missing_imports = _missing_imports(nodes, undefined, entry_point)
    solution_names = _solution_names(undefined - missing_imports, entry_point)
    used_builtins = undefined - missing_imports - solution_names

    if solution_names or any(_imports_from_solution(node) for node in nodes):
        solution_names |= _builtins_asserted_alone(nodes, used_builtins)
        tested_builtins = set()
    else:
        tested_builtins = _builtins_called_on_input(tree, used_builtins, _result_variables(nodes))
        solution_names |= tested_builtins

    patch_targets = _patch_targets(nodes)
    return Suite(
        tests=ast.unparse(_without_calls_of_tests(tree)),
        imports=_import_statements(tree),
        solution_names=sorted(solution_names),
        tested_builtins=sorted(tested_builtins),
        missing_imports=sorted(missing_imports),
        helpers=_helpers(tree),
        libraries=_libraries(nodes, also_used=[*missing_imports, *patch_targets]),
        patch_targets=patch_targets,
        needs_pytest=any(_suggests_pytest(node) for node in nodes),
    )


def _defines_check(tree: ast.Module) -> bool:
    return any(isinstance(node, ast.FunctionDef) and node.name == "check" for node in tree.body)


def _names_in(node: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def _contains_call(node: ast.AST) -> bool:
    return any(isinstance(inner, ast.Call) for inner in ast.walk(node))


# Where the tests' names come from


def _undefined_names(source: str) -> set[str]:
    """Return the global names that the source reads and never defines."""
    module_scope = symtable.symtable(source, "tests.py", "exec")
    defined_names = set()
    for symbol in module_scope.get_symbols():
        if symbol.is_imported() or symbol.is_assigned():
            defined_names.add(symbol.get_name())

    read_names = set()
    scopes = [module_scope]
    while scopes:
        scope = scopes.pop()
        scopes += scope.get_children()
        for symbol in scope.get_symbols():
            is_global = scope is module_scope or symbol.is_global()
            if is_global and symbol.is_referenced():
                read_names.add(symbol.get_name())
    return read_names - defined_names


def _missing_imports(
    nodes: list[ast.AST], undefined: set[str], entry_point: str | None
) -> set[str]:
    """Return the modules that the tests use without importing them, as `math` in `math.pi`."""
    names_before_dot = set()
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            names_before_dot.add(node.value.id)
    known_modules = {*sys.stdlib_module_names, "pytest"} - AMBIGUOUS_MODULES - {entry_point}
    return undefined & names_before_dot & known_modules


def _solution_names(undefined: set[str], entry_point: str | None) -> set[str]:
    names = set()
    for name in undefined:
        if not hasattr(builtins, name) and not name.startswith("__"):
            names.add(name)
    if entry_point:
        # Some data sets have an entry point such as `Solution().method`.
        names.add(entry_point.partition("(")[0])
    return names


def _imported_modules(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom) and node.module:
        return [node.module]
    return []


def _imports_from_solution(node: ast.AST) -> bool:
    is_star_import = isinstance(node, ast.ImportFrom) and node.names[0].name == "*"
    return "solution" in _imported_modules(node) and not is_star_import


def _import_statements(tree: ast.Module) -> str:
    """Return the top-level imports, except for those of the solution."""
    lines = []
    for node in tree.body:
        is_import = isinstance(node, ast.Import | ast.ImportFrom)
        if is_import and "solution" not in _imported_modules(node):
            lines.append(ast.unparse(node))
    return "\n".join(lines)


def _libraries(nodes: list[ast.AST], also_used: list[str]) -> list[str]:
    dotted_names = list(also_used)
    for node in nodes:
        dotted_names += _imported_modules(node)
    return sorted({name.partition(".")[0] for name in dotted_names})


def _patch_targets(nodes: list[ast.AST]) -> list[str]:
    """Return names such as "time.time", for what the tests may replace in other modules."""
    targets = set()
    for node in nodes:
        target = _patch_target(node)
        if target is None:
            continue
        # The solution's `time` is the module itself. Its own names are patched through `solution`.
        target = target.removeprefix("solution.")
        if DOTTED_NAME.fullmatch(target):
            targets.add(target)
    return sorted(targets)


def _patch_target(node: ast.AST) -> str | None:
    if isinstance(node, ast.Call) and node.args and PATCH_FUNCTION.search(ast.unparse(node.func)):
        parts = [ast.unparse(argument).strip("'") for argument in node.args[:2]]
        # This is `patch("time.time")`.
        if isinstance(node.args[0], ast.Constant):
            return parts[0]
        # This is `patch.object(time, "time")`.
        return ".".join(parts)
    # This is `sys.argv = [...]`.
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
        target = ast.unparse(node)
        if target.partition(".")[0] in sys.stdlib_module_names:
            return target
    return None


# Builtins that the solution is asked to define


def _builtins_called_on_input(
    root: ast.AST, used_builtins: set[str], result_variables: set[str]
) -> set[str]:
    """Return the names such as `sum` that the solution is to define, although Python has them.

    In `abs(sum(1, 2) - 3) < 1e-9` that is `sum` and not `abs`: a solution that could replace what
    checks its results would pass any test. So a name counts only where it is called on the tests'
    own input.
    """
    tested = set()
    for call in _calls_outside_loop_headers(root):
        if not isinstance(call.func, ast.Name) or call.func.id not in used_builtins:
            continue
        arguments = call.args + [keyword.value for keyword in call.keywords]
        has_inner_call = any(_contains_call(argument) for argument in arguments)
        takes_result = any(_names_in(argument) & result_variables for argument in arguments)
        if not has_inner_call and not takes_result:
            tested.add(call.func.id)
    return tested - NEVER_TESTED_BUILTINS


def _builtins_asserted_alone(nodes: list[ast.AST], used_builtins: set[str]) -> set[str]:
    """Return the builtins that are the only name in an assertion, as in `sum(1, 2) == 3`.

    This stricter rule is for tests that also use other names of the solution.
    """
    tested = set()
    for node in nodes:
        if _is_assertion(node) and len(_names_in(node) - {"self"}) == 1:
            tested |= _builtins_called_on_input(node, used_builtins, result_variables=set())
    return tested


def _is_assertion(node: ast.AST) -> bool:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return node.func.attr.startswith("assert")
    return isinstance(node, ast.Assert)


def _result_variables(nodes: list[ast.AST]) -> set[str]:
    """Return the variables that may hold what a call returned, and the parameters of helpers."""
    variables = set()
    for node in nodes:
        if isinstance(node, ast.Assign) and _contains_call(node.value):
            for target in node.targets:
                variables |= _names_in(target)
        elif isinstance(node, FunctionNode) and not node.name.startswith("test"):
            variables |= {parameter.arg for parameter in node.args.args}
    return variables


def _calls_outside_loop_headers(node: ast.AST) -> Iterator[ast.Call]:
    """Yield the calls, except for those that make what a loop goes through.

    A solution that replaced `zip` or `enumerate` could empty the tests' loops.
    """
    if isinstance(node, ast.Call):
        yield node
    for child in ast.iter_child_nodes(node):
        is_loop_header = isinstance(node, ast.For | ast.comprehension) and child is node.iter
        if not is_loop_header:
            yield from _calls_outside_loop_headers(child)


# How the tests are run


def _suggests_pytest(node: ast.AST) -> bool:
    """Say whether pytest may find a test here.

    Starting pytest takes longer than most tests do, so bare assertions are run without it.
    """
    if isinstance(node, FunctionNode):
        return node.name.startswith("test")
    if isinstance(node, ast.ClassDef):
        return node.name.startswith("Test") or bool(node.bases)
    if isinstance(node, ast.Name):
        return node.id == "__test__" or node.id.startswith("test_")
    return any(module in ("pytest", "unittest") for module in _imported_modules(node))


def _helpers(tree: ast.Module) -> list[str]:
    """Return functions like `test_case(given, expected)`, for which pytest would seek fixtures."""
    called_names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            called_names.add(node.func.id)

    helpers = []
    for node in tree.body:
        if not isinstance(node, FunctionNode) or not node.name.startswith("test"):
            continue
        if node.name in called_names and node.args.args and not node.decorator_list:
            helpers.append(node.name)
    return helpers


def _without_calls_of_tests(tree: ast.Module) -> ast.Module:
    """Remove the calls with which a script runs its own test functions.

    pytest runs them too, and a second run may find another state.
    """
    calls = _calls_that_pytest_makes(tree)
    statements = []
    exits = []
    for statement in _replace_with_pass(tree.body, calls):
        if not isinstance(statement, ast.If) or "__name__" not in _names_in(statement.test):
            statements.append(statement)
            continue
        body = _replace_with_pass(statement.body, calls)
        main_block = ast.If(statement.test, body, statement.orelse)
        # A block that exits goes last, or the tests below it would never be defined.
        if EXIT.search(ast.unparse(main_block)):
            exits.append(main_block)
        else:
            statements.append(main_block)
    return ast.Module([*statements, *exits], type_ignores=[])


def _calls_that_pytest_makes(tree: ast.Module) -> set[str]:
    """Return "test_it()" for each test function that has no parameters and is defined once."""
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    names = [function.name for function in functions]
    calls = set()
    for function in functions:
        is_test = function.name.startswith("test") and not function.args.args
        if is_test and names.count(function.name) == 1:
            calls.add(f"{function.name}()")
    return calls


def _replace_with_pass(statements: list[ast.stmt], calls: set[str]) -> list[ast.stmt]:
    replaced: list[ast.stmt] = []
    for statement in statements:
        if isinstance(statement, ast.Expr) and ast.unparse(statement) in calls:
            replaced.append(ast.Pass())
        else:
            replaced.append(statement)
    return replaced
