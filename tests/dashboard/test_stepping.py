"""An episode's events, from the task that made them to the page that steps through them."""

from contextlib import closing

import pytest
from browsing import PHONE, card, fits_the_screen, visit
from playwright.sync_api import expect
from scripted import call, play, sampler
from written_runs import HOSTILE, SPELT, write_run

import treadle
from treadle.lm.chat.detokenize import Detokenizer
from treadle.lm.metrics.records import records
from treadle.lm.trajectory import group_of
from treadle.runtime.groups import Lease, Work

pytestmark = pytest.mark.slow

SECRET = "Zq8vX2mK9pL4wR7tY3nB6cD1"


def search(query: str):
    return f"{HOSTILE} {SECRET}"


def team(episode, row):
    episode.before_tool(lambda call: {"query": call.arguments["query"].lower()})
    episode.events.check(one_search=treadle.events.at_most(1, "search"))
    planner = episode.role("planner")
    planner.notes.write("plan", planner.chat("Plan.").text)
    planner.role("worker").run("Look.", [search])
    return 1


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    model = sampler(["a plan", call("search", query="a"), call("search", query="B"), "done"])
    group = group_of(Lease(0, Work("train", 0, 0), 0, 0), [play(model, task=team, inline=True)])
    stored = records(lambda _: Detokenizer(model.engine.tokenizer.decode, 100), [group], step=1)
    with (
        closing(write_run("team", root=root).episodes) as log,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("SEARCH_API_KEY", SECRET)
        log.add(stored, keep=9)
    assert SECRET.encode() not in log.path.read_bytes()
    return root


def test_the_events_open_at_the_broken_step_and_are_stepped_through(page):
    visit(page, "#/group?run=team&id=1")
    events = card(page, "Events")
    title = events.locator("h3")
    details = events.locator(".event-details")
    rows = events.locator(".event")
    expect(rows).to_have_count(11)
    expect(title).to_have_text("Step 7: tool call")
    expect(events.locator(".event.broken")).to_contain_text("rewritten")
    expect(details).to_contain_text("The first step that broke one_search.")
    expect(details.locator("dd")).to_have_text(
        ["worker", "2", "search", '{"query":"B"}', '{"query":"b"}', f"{SPELT} <secret>"]
    )

    events.get_by_role("button", name="Next").click()
    expect(title).to_have_text("Step 8: message")
    for key, expected in [("ArrowUp", "Step 7"), ("End", "Step 10"), ("ArrowDown", "Step 10")]:
        page.keyboard.press(key)
        expect(title).to_contain_text(expected)

    events.get_by_label("Role").select_option("planner")
    expect(rows.locator(".label")).to_have_text(["0", "1", "2", "3"])
    rows.last.click()
    page.keyboard.press("ArrowLeft")
    page.reload()
    expect(title).to_have_text("Step 2: note write")
    events.get_by_role("button", name="Previous").click()
    expect(title).to_have_text("Step 1: message")
    events.get_by_role("button", name="First broken step").click()
    expect(title).to_have_text("Step 7: tool call")
    page.set_viewport_size(PHONE)
    assert fits_the_screen(page)
