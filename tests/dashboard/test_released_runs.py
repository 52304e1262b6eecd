"""The runs of release 1.0 open in every view, which says what they did not store."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import httpx
import pytest
from browsing import card, drawn, visit
from playwright.sync_api import expect

RELEASED = Path(__file__).parents[1] / "released/format-1/runs"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("released") / "runs"
    shutil.copytree(RELEASED, root, ignore=shutil.ignore_patterns("*.safetensors"))
    # Release 1.0 removed its oldest episodes one by one: here an evaluation and half a group.
    shutil.copytree(root / "language", root / "trimmed")
    with closing(sqlite3.connect(root / "trimmed/episodes.db")) as database, database:
        database.execute("DELETE FROM episodes WHERE id <= 10")
    return root


def test_every_route_answers_for_every_run(dashboard):
    routes = ("outcome", "overview", "metrics", "time", "replies", "evaluations", "episodes")
    with httpx.Client(base_url=dashboard.url, trust_env=False) as client:
        listed = client.get("/api/runs").json()
        assert {run["name"] for run in listed} >= {path.name for path in RELEASED.iterdir()}
        for run in listed:
            query = {"run": run["name"]}
            for route in routes:
                answer = client.get(f"/api/{route}", params=query)
                assert answer.status_code == 200, (run["name"], route, answer.text)
            for episode in answer.json()["episodes"][:1]:
                client.get("/api/group", params=query | {"id": episode["id"]}).raise_for_status()


@pytest.mark.slow
def test_a_language_run_has_intervals_and_replies_but_no_answers(page):
    visit(page, "#/overview?run=language")
    expect(page.get_by_label("Verdict")).to_contain_text("on 8 held-out rows, with 95% intervals")
    page.get_by_role("link", name="Replies").press("Enter")
    expect(page.locator(".replies tbody tr")).to_have_count(8)
    expect(page.locator("main")).to_contain_text("The expected answers were not stored")
    page.locator(".replies a").first.press("Enter")
    expect(card(page, "Expected answer")).to_contain_text("Not stored")
    page.get_by_role("link", name="Evaluations").press("Enter")
    expect(page.locator(".notice")).to_contain_text("There are none yet")


@pytest.mark.slow
def test_a_control_run_has_no_trajectories_and_its_time_limit_is_no_warning(page):
    visit(page, "#/episodes?run=on-policy&order=best")
    expect(page.locator(".episodes .chip:not(.odd)").first).to_have_text("time limit")
    page.locator(".episodes a").first.press("Enter")
    expect(page.locator(".notice")).to_contain_text("The run is from before Treadle kept them.")


@pytest.mark.slow
def test_half_a_group_and_a_removed_evaluation_are_named(page):
    visit(page, "#/group?run=trimmed&id=11")
    expect(page.locator(".notice")).to_contain_text("removed 2 episodes of this group")
    visit(page, "#/replies?run=trimmed")
    expect(page.locator("main")).to_contain_text(
        "No other step's replies are stored. The run has removed 10 episodes, up to step 1"
    )


@pytest.mark.slow
def test_a_remote_worker_has_a_lane_and_a_line_in_a_table(page):
    visit(page, "#/time?run=verified")
    timeline = card(page, "Timeline")
    drawn(timeline)
    expect(timeline.locator(".ytick")).to_have_text(["learner", "remote first"])
    expect(page.get_by_label("Remote workers").locator("td")).to_contain_text(["first", "active"])
