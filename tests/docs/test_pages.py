"""The manual hangs together."""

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
