"""The manual against the product."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest
import tiny

import treadle
from treadle.cli import main
from treadle.cli.commands import COMMANDS
from treadle.launch.recipe import ControlRecipe, LanguageRecipe

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"^#+ (.*)", prose, re.M)}


@each_page
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (name, anchor)


def test_the_readme_lists_every_page():
    assert {page.name for page in PAGES[1:]} == set(re.findall(r"^\| \[.*\]\(docs/(.*?)\)", PAGES[0].read_text(), re.M))


@each_page
def test_commands_have_the_flags_that_are_shown(page):
    lines = "\n".join(blocks(page, "sh")).replace("\\\n", "")
    for line in re.findall(r"(?:^|&& )treadle (\w+ [^&\n]*)", lines, re.M):
        name, *words = shlex.split(line, comments=True)
        COMMANDS[name][0](parser := main.Parser(f"treadle {name}", allow_abbrev=False))
        parser.add_argument("--json", action="store_true")
        assert not parser.parse_known_args(words)[1], line


@each_page
def test_recipes_have_the_settings_that_are_shown(page):
    known = {*LanguageRecipe.model_fields, *ControlRecipe.model_fields, "name"}
    for recipe in map(tomllib.loads, blocks(page, "toml")):
        assert {key for own in (recipe, *recipe.get("stages", ())) for key in own} <= known


@pytest.mark.parametrize("name", ["README.md", "docs/coming-from.md"])
def test_a_newcomers_snippets_run(name, monkeypatch):
    """On a tiny model, and for two short steps."""
    Path("train.jsonl").write_text('{"prompt": "say a", "answer": "a"}\n{"prompt": "say b", "answer": "b"}')
    train, runs = treadle.train, []

    def briefly(**settings):
        small = {"model": tiny.save("model"), "max_tokens": 4, "dtype": "float32"} if "model" in settings else {}
        runs.append(train(**settings | small | {"steps": 2} | ({} if small else {"env_steps": None})))
        return runs[-1]

    monkeypatch.setattr(treadle, "train", briefly)
    for snippet in (snippets := blocks(ROOT / name, "python")):
        exec(snippet, {"__name__": "__main__"})
    assert snippets and [run.metrics[-1]["step"] for run in runs] == [2] * len(snippets)
