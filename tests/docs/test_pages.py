"""The manual hangs together."""

import ast
import re

import pytest
from docs.manual import PAGES, ROOT, prose


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
        for title in re.findall(r"^#+ (.*)", prose(page), re.M)
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            assert anchor in anchors(target), (name, anchor)


def test_the_readme_lists_every_page():
    assert {page.name for page in PAGES[1:]} == set(
        re.findall(r"^\| \[.*\]\(docs/(.*?)\)", PAGES[0].read_text(), re.M)
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_projects_files_that_are_named_exist(page):
    homes = "|".join(
        [*(path.name for path in (ROOT / "src/treadle").iterdir()), "benchmarks", "tests"]
    )
    for name in re.findall(rf"[` ]((?:{homes})/[\w/]*\.py)", page.read_text()):
        assert (ROOT / name).exists() or (ROOT / "src/treadle" / name).exists(), name


@pytest.mark.parametrize("page", ["reading-guide.md", "architecture.md", "contributing.md"])
def test_the_classes_and_methods_that_a_guide_names_exist(page):
    defined = set()
    for file in (ROOT / "src/treadle").rglob("*.py"):
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.ClassDef):
                methods = [child.name for child in node.body if hasattr(child, "name")]
                defined |= {node.name, *(f"{node.name}.{method}" for method in methods)}
            elif isinstance(node, ast.Assign):
                defined |= {target.id for target in node.targets if isinstance(target, ast.Name)}
    named = re.findall(r"`([A-Z][a-z]\w*(?:\.\w+)?)`", (ROOT / "docs" / page).read_text())
    assert named
    assert set(named) - defined == set()
