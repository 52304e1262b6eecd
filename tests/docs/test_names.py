"""Every name that the manual shows exists, so that a program which follows it keeps working.

The names are read from the pages. A table says what it lists by the title of its column, such as
"Setting", "Metric" or "`loss`".
"""

import ast
import inspect
import re
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import pytest
from docs.manual import ROOT, USER_PAGES, blocks, inline_code, names_under, prose, tables

import treadle
from docs import product
from treadle.domains.language.exporting import DTYPES
from treadle.runtime.extensions import extensions
from treadle.tasks.commands.task import RESULT_COLUMNS

# The manual also shows a few names that belong to other programs, or to a reader's own data.
SGLANG_FLAGS = {"--config", "--enable-deterministic-inference"}
FOREIGN_NAMES = {"compute_score", "node_modules", "save_to_disk", "simple_spread", "stop_strings"}
READERS_COLUMNS = {
    *("max_score", "obs_angle", "due_date", "reported_on"),
    *("label_description", "label_id", "label_text", "target_text", "selected_text"),
}
FOREIGN_TITLES = ("In TRL", "In verl", "In Stable-Baselines3")
# In a metric's key, a word in capitals stands for any name.
PLACEHOLDER = re.compile(r"[A-Z]+")

each_page = pytest.mark.parametrize("page", USER_PAGES, ids=lambda page: page.name)


def command_lines(page):
    """Yield the page's commands, and the flags that it shows without a command."""
    lines = inline_code(prose(page))
    for language, text in blocks(page):
        if language == "sh":
            lines.extend(re.split(r"\n| && | # ", text.replace("\\\n", "")))
    for line in lines:
        if line.startswith(("treadle ", "--")):
            yield line


def python_nodes(page):
    """Yield the syntax of the page's Python blocks, and of its inline code that is Python."""
    for language, text in blocks(page):
        if language == "python":
            yield from ast.walk(ast.parse(text))
    for code in inline_code(prose(page)):
        # Inline code may also be a command, a path or a piece of a recipe.
        if not re.fullmatch(r"[\w/]+\.(py|json|onnx|c|safetensors)", code):
            with suppress(SyntaxError):
                yield from ast.walk(ast.parse(code))


def owner_of(node):
    """Return the module or class behind an attribute such as `episode.chat`, or else None."""
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        return product.VARIABLES.get(node.value.id)
    return None


def is_setting(name):
    """Return whether a name such as `lr`, `lora.alpha` or `reward_options.math.x` can be set."""
    first, *rest = name.split(".")
    if first == "reward_options" and len(rest) == 2:
        return rest[1] in product.options("reward", rest[0])
    if first == "method_options" and len(rest) == 2:
        owners = [setting for setting, table in product.METHODS.items() if rest[0] in table]
        return all(rest[1] in product.options(setting, rest[0]) for setting in owners)
    if first in product.sections() and rest:
        return f"{first}.{rest[0]}" in product.settings()
    return first in product.settings() or first in product.sections()


def tables_of_choices():
    """Yield each table whose first column lists a setting's values, with that setting."""
    for table in tables(USER_PAGES):
        title = re.fullmatch(r"`(--\w+|\w+|treadle init)`", table.header[0])
        if title and product.named_values(title[1]):
            yield title[1], table


@each_page
def test_commands_take_the_flags_that_are_shown(page):
    for line in command_lines(page):
        command = re.match(r"treadle ([a-z]+)", line)
        taken = product.flags(command[1]) if command else product.flags() | SGLANG_FLAGS
        assert set(re.findall(r"(?<!\S)--[a-z][\w-]*", line)) <= taken, line


@each_page
def test_the_values_that_are_shown_are_choices(page):
    """That covers `--algorithm dapo`, `treadle init orders` and `dtype = "auto"`."""
    shown = []
    for line in command_lines(page):
        if line.startswith("treadle export"):
            # Its --dtype is not the setting of that name.
            for dtype in re.findall(r"--dtype (\w+)", line):
                assert dtype in DTYPES["gguf" if "--format gguf" in line else "transformers"], line
            line = re.sub(r"--dtype \w+", "", line)
        shown += re.findall(r"(--[\w-]+|treadle init) ([a-z][\w,]*)(?!\S)", line)
    for code in inline_code(prose(page)):
        shown += re.findall(r'^([\w.]+) = "(\w+)"$', code)
    for name, values in shown:
        if product.named_values(name):
            assert set(values.split(",")) <= product.named_values(name), name


@each_page
def test_the_dotted_settings_that_are_shown_exist(page):
    # verl's own settings have dots too, but none begins like one of these.
    heads = "|".join([*product.sections(), "reward_options", "method_options"])
    shown = re.findall(rf"`((?:{heads})\.[a-z][\w.]*)", prose(page))
    shown += re.findall(r"--set ([a-z][\w.]*)", page.read_text())
    assert [name for name in shown if not is_setting(name)] == []


@pytest.mark.parametrize("title", ["Setting", "In Treadle"])
def test_the_settings_in_tables_exist(title):
    names = {name.strip("[]") for name in names_under(title)}
    # The guide to migrating also names an argument of `train`, and the options of a loss.
    names -= set(inspect.signature(treadle.train).parameters)
    names -= set(product.options("loss", "clip"))
    assert [name for name in names if not is_setting(name)] == []


def test_getting_started_lists_the_common_settings_of_the_reference():
    reference = next(tables([ROOT / "docs/settings.md"]))
    common = inline_code(" ".join(reference.column("Setting")))
    assert names_under("Setting", [ROOT / "docs/getting-started.md"]) == common


def test_the_choices_in_tables_exist_and_no_method_is_left_out():
    shown = {}
    for setting, table in tables_of_choices():
        names = inline_code(" ".join(table.first_column()))
        assert set(names) <= product.named_values(setting), setting
        shown.setdefault(setting, set()).update(names)
    for setting, methods in product.METHODS.items():
        assert shown[setting] == set(methods), setting


def test_just_the_experimental_methods_are_marked_so():
    for setting, table in tables_of_choices():
        experimental = {*extensions(setting)}
        if setting == "--algorithm":
            experimental = {*extensions("preset"), *extensions("control_algorithm")}
        for cell in table.first_column():
            assert ("experimental" in cell) == (inline_code(cell)[0] in experimental), cell


def test_methods_have_the_options_and_defaults_that_are_shown():
    checked = 0
    for setting, table in tables_of_choices():
        if "Options" not in table.header:
            continue
        for first_cell, cell in zip(table.first_column(), table.column("Options"), strict=True):
            name = inline_code(first_cell)[0]
            options = product.options(setting, name)
            for option, default in re.findall(r"`(\w+)`(?: \((.*?)\))?", cell):
                assert option in options, name
                if re.fullmatch(r"[\d.e-]+", default):
                    assert options[option].default == float(default), (name, option)
                checked += 1
    assert checked


def test_the_options_of_the_tests_reward_and_of_credit_exist():
    shown = names_under("Option of `reward_options.tests`")
    assert set(shown) <= set(product.options("reward", "tests"))
    for assignment in names_under("In `[credit]`"):
        assert is_setting(f"credit.{assignment.split()[0]}"), assignment


@each_page
def test_the_python_names_that_are_shown_exist(page):
    for node in python_nodes(page):
        if owner_of(node):
            assert product.has_member(owner_of(node), node.attr), ast.unparse(node)


@each_page
def test_the_python_calls_that_are_shown_fit_their_functions(page):
    for node in python_nodes(page):
        if not (isinstance(node, ast.Call) and owner_of(node.func)):
            continue
        owner = owner_of(node.func)
        function = getattr(owner, node.func.attr)
        if inspect.isclass(function) and issubclass(function, Exception):
            continue
        signature = inspect.signature(function)
        # A method's first argument is its object, and `...` stands for further arguments.
        positional = [owner] if inspect.isclass(owner) else []
        positional += [argument for argument in node.args if ast.unparse(argument) != "..."]
        keywords = {keyword.arg: keyword.value for keyword in node.keywords}
        signature.bind_partial(*positional, **keywords)
        if owner is treadle:
            others = keywords.keys() - signature.parameters.keys()
            assert [name for name in others if not is_setting(name)] == [], ast.unparse(node)


@pytest.mark.parametrize("function", ["episode.run", "treadle.Sandbox"])
def test_the_arguments_in_tables_exist(function):
    variable, name = function.split(".")
    signature = inspect.signature(getattr(product.VARIABLES[variable], name))
    assert set(names_under(f"Argument of `{function}`")) <= set(signature.parameters)


def test_a_users_method_can_ask_for_just_what_is_shown():
    (table,) = [table for table in tables(USER_PAGES) if "It can ask for" in table.header]
    shown = {setting: set() for setting in product.METHOD_INPUTS}
    for settings, inputs, *_ in table.rows:
        for setting in inline_code(settings):
            shown[setting].update(inline_code(inputs))
    shown["kl_estimator"] |= shown["correction"]
    assert shown == {setting: set(inputs) for setting, inputs in product.METHOD_INPUTS.items()}


def write_reward(name, parameters, result="1.0"):
    Path(f"{name}.py").write_text(f"def {name}({', '.join(parameters)}):\n    return {result}\n")
    return f"{name}.py:{name}"


@pytest.mark.slow
def test_a_reward_can_ask_for_all_that_is_shown(settings):
    verl = re.search(r"compute_score\((.*?)\)", prose(ROOT / "docs/rewards.md"), re.S)
    rewards = [
        write_reward("single", names_under("Reward parameter")),
        write_reward("batch", names_under("Batch parameter"), "[1.0] * len(completions)"),
        write_reward("verl", verl[1].split(",")),
    ]
    run = treadle.train(**settings | {"reward": rewards, "steps": 1})
    assert {"reward/single", "reward/batch", "reward/verl"} <= run.metrics[-1].keys()
    assert not run.metrics[-1]["excluded"]


def test_a_commands_reward_can_ask_for_all_that_is_shown():
    offered = {*RESULT_COLUMNS, "events", *names_under("Reward parameter")}
    assert set(names_under("Parameter after a command")) <= offered


def test_the_source_writes_every_metric_that_is_shown():
    """Most metrics need a run with one particular feature, so they are sought in the source."""
    missing = []
    for key in names_under("Metric"):
        for word in key.split("/"):
            if not (PLACEHOLDER.search(word) or product.is_key_in_source(word)):
                missing.append(key)
    assert missing == []


def undocumented_metrics(run):
    patterns = [PLACEHOLDER.sub(".+", key) for key in names_under("Metric")]
    documented = re.compile("|".join(["step", *patterns]))
    logged = {key for line in run.metrics for key in line}
    return sorted(key for key in logged if not documented.fullmatch(key))


@pytest.mark.slow
def test_a_language_run_stores_the_metrics_and_columns_that_are_shown(settings):
    run = treadle.train(**settings, eval_data="held-out.jsonl", kl_coef=0.1)
    assert undocumented_metrics(run) == []
    with closing(sqlite3.connect(run.path / "episodes.db")) as database:
        cursor = database.execute("SELECT * FROM episodes")
        columns = [column[0] for column in cursor.description]
    assert columns == ["id", *names_under("Column of `episodes`")]


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_a_control_run_logs_only_metrics_that_are_shown(algorithm):
    short = {"steps": 2, "rollout_steps": 8, "max_episode_steps": 4, "eval_episodes": 1}
    if algorithm == "sac":
        short["learning_starts"] = 8
    run = treadle.train(env="Pendulum-v1", algorithm=algorithm, hidden=[8], **short)
    assert undocumented_metrics(run) == []


@each_page
def test_every_other_name_in_the_prose_is_known(page):
    """This is the loosest check: the source must have each name that has an underscore."""
    shown = {code for code in inline_code(prose(page)) if re.fullmatch(r"[a-z]+(_[a-z]+)+", code)}
    for title in FOREIGN_TITLES:
        if f"| {title} |" in prose(page):
            shown -= set(names_under(title, [page]))
    shown -= FOREIGN_NAMES | READERS_COLUMNS | product.parameters_in_source()
    assert sorted(name for name in shown if not product.is_key_in_source(name)) == []
