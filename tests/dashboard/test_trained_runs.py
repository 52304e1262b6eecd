"""The page in Chromium, on runs that are trained here."""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import tiny
from browsing import (
    PHONE,
    card,
    drag_across,
    drawn,
    fits_the_screen,
    painted,
    poll_often,
    tile,
    visit,
)
from PIL import Image
from playwright.sync_api import expect
from runs import episodes
from written_runs import HOSTILE, SPELT

import treadle
from treadle.cli.main import main
from treadle.runtime.storage.folder import RunFolder

pytestmark = pytest.mark.slow

PART = '<a href="https://example.invalid">%{x}</a>'
SMALL = {
    "prompts_per_step": 2,
    "group_size": 4,
    "max_tokens": 6,
    "lr": 1e-2,
    "dtype": "float32",
    "inline": True,
}


def spread(completion, number):
    return {"score": sum(completion.encode()) % 17 if number else 1, PART: 1}


async def team(episode, row):
    picture = [
        {"type": "image", "image": Image.new("RGB", (30, 20), "red")},
        {"type": "text", "text": "what?"},
    ]
    call = {"id": "1", "function": {"name": "look", "arguments": {"at": "<i>it</i>"}}}
    earlier = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "seen"},
    ]
    boss = episode.role("boss")
    await boss.chat([{"role": "user", "content": picture}, *earlier])
    return sum((await boss.role("aide").chat("help")).text.encode()) % 17


@pytest.fixture(scope="module")
def runs(tmp_path_factory, byte_model):
    root, rows = (
        tmp_path_factory.mktemp("runs"),
        [{"prompt": f"{n} {HOSTILE}", "number": n} for n in range(4)],
    )
    held_out = [row | {"prompt": row["prompt"] + "?"} for row in rows]
    for seed in range(2):
        given = {
            "algorithm": "grpo",  # with whole groups, the episodes fill more than a page
            "steps": 6,
            "seed": seed,
            "staleness": 1,
            "data": rows,
            "eval_data": held_out,
            "reward": spread,
        }
        treadle.train(model=byte_model, out=root / f"language{seed}", **SMALL, **given)
    seeing = tiny.save_seeing(tmp_path_factory.mktemp("seeing"))
    treadle.train(model=seeing, out=root / "agent", task=team, data="seeds:4", steps=2, **SMALL)
    treadle.train(
        env="CartPole-v1",
        steps=2,
        eval_episodes=2,
        max_episode_steps=12,
        video=True,
        out=root / "control",
    )
    log = {"obs": [[0.0], [1.0], [2.0]], "action": [3, 5, 3]}
    treadle.train(data=log, algorithm="bc", steps=2, updates_per_step=7, out=root / "offline")
    tasks = {
        "sums": {"data": rows, "eval_data": held_out, "reward": spread},
        "words": {"data": rows[:2], "eval_data": held_out[:2], "reward": spread},
    }
    treadle.train(model=byte_model, out=root / "mix", tasks=tasks, steps=2, **SMALL)
    shutil.copytree(root / "offline", root / "newer")
    (root / "newer/recipe.toml").write_text("[treadle]\nformat = 3")
    RunFolder(root / "language0").warnings.append({"step": 6, "message": HOSTILE})
    return root


def test_the_overview_draws_the_metrics_and_zooms_by_dragging(page, runs):
    page.goto("#/overview?run=language0")
    metrics = treadle.Run(runs / "language0").metrics
    assert drawn(card(page, "Reward"))["training"] == pytest.approx(
        [line["reward"] for line in metrics[1:]]
    )
    assert drawn(card(page, "Staleness"))["max"] == [line["staleness_max"] for line in metrics[1:]]
    expect(page.locator(".notice.warning")).to_contain_text([SPELT])
    drawn(parts := card(page, "Reward parts"))
    parts.locator(".plot").hover()
    expect(parts.locator(".hoverlayer")).to_contain_text(PART)
    assert parts.locator("a").count() == 0

    drag_across(painted(card(page, "Reward")), 0.37, 0.8)
    expect(page).to_have_url(re.compile("first=2&last=5"))
    page.get_by_text("All other metrics").click()
    assert len(drawn(card(page, "lr"))["training"]) == 4


def test_a_live_run_appears_and_its_curve_grows_without_a_reload(page, runs, byte_model):
    poll_often(page)
    page.goto("#/overview?run=live")

    def look(line):
        expect(page.locator(".tile", has_text="of 2").locator("strong")).to_have_text(
            str(line["step"])
        )
        expect(page.locator(".title .chip")).to_have_text("running")
        expect(card(page, "Reward").locator(".point")).to_have_count(line["step"])

    data = [{"prompt": "a", "number": 1}]
    treadle.train(
        model=byte_model,
        out=runs / "live",
        data=data,
        reward=spread,
        steps=2,
        on_step=look,
        **SMALL,
    )
    expect(page.locator(".title .chip")).to_have_text("finished")
    shutil.rmtree(runs / "live")


def test_episodes_are_found_opened_and_exported_with_the_keyboard_alone(page, runs):
    page.goto("#/episodes?run=language0")
    rows, stored = page.locator("tbody tr"), episodes(runs / "language0")
    expect(rows).to_have_count(40)
    page.get_by_role("button", name="Show more").press("Enter")
    expect(rows).to_have_count(48 + 8)
    page.get_by_label("Search").fill("2 </SCRIPT>")
    page.keyboard.press("Tab")
    expect(rows).to_have_count(sum(own["row"] == 2 for own in stored) + 2)
    expect(page.get_by_label("In", exact=True)).to_be_focused()
    page.get_by_label("Set").select_option("train")
    expect(rows).to_have_count(len(wanted := [own for own in stored if own["row"] == 2]))
    with page.expect_download() as download:
        page.get_by_role("link", name="Export JSONL").press("Enter")
    lines = [json.loads(line) for line in Path(download.value.path()).read_text().splitlines()]
    assert [line["detail"]["messages"] for line in lines] == [
        own["messages"] for own in reversed(wanted)
    ]

    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(card(page, "Prompt")).to_contain_text(f"2 {SPELT}")
    group = [wanted[-1], *sorted(wanted[-4:-1], key=lambda own: -own["reward"])]
    shown = page.locator(".member header strong span").all_inner_texts()
    assert list(map(float, shown)) == pytest.approx([own["advantage"] for own in group], abs=1e-3)
    assert len(drawn(card(page, "This row across training"))["mean reward"]) == len(
        {own["step"] for own in wanted}
    )
    page.locator("#earlier").press("Enter")
    expect(page.get_by_role("heading", name=f"Step {wanted[-5]['step']}, train 3")).to_be_visible()
    expect(card(page, "Expected answer").locator(".columns > *")).to_have_text(["number", "2"])


@pytest.mark.parametrize(
    ("row", "use"), [(0, "no loss"), (1, "trained")]
)  # the first row's rewards are all equal
def test_a_link_shows_each_token_s_log_probability_version_and_use(page, runs, row, use):
    *_, episode = (
        e
        for e in episodes(runs / "language0")
        if e["row"] == row and e["advantage"] * row >= row / 9
    )
    page.goto(f"#/group?run=language0&id={episode['id']}&shade=logprob")
    expect((tokens := page.locator(".chosen .token")).first).to_be_visible()
    (call,), titles = (
        episode["calls"],
        tokens.evaluate_all("all => all.map(token => token.title.split(', '))"),
    )
    assert sum(float(title[0].split()[1]) for title in titles) == pytest.approx(
        sum(call["logprobs"]), abs=0.01
    )
    assert titles[-1][1:] == [f"version {call['versions'][-1][1]}", use]
    before = tokens.first.get_attribute("style")
    page.get_by_role("link", name="Trained").click()
    expect(tokens.first).not_to_have_attribute("style", before)


def test_an_agent_s_episode_has_its_tree_tool_calls_and_image_also_in_a_report(page, runs):
    assert main(["ui", str(runs / "agent"), "--report", "out/agent.html"]) == 0
    for address in (
        "#/episodes?run=agent&role=aide",
        Path("out/agent.html").resolve().as_uri() + "#/episodes",
    ):
        page.goto(address)
        page.locator("tbody tr").first.click()
        expect(page.locator(".chosen .thread .thread > summary")).to_contain_text("aide reward")
        expect(page.locator(".chosen .tool-call")).to_have_text('look({"at": "<i>it</i>"})')
        expect(page.locator(".chosen img")).to_have_js_property("naturalWidth", 30)


def test_a_report_needs_no_server_and_its_text_stays_text(page, runs):
    page.goto("#/overview?run=language0")
    with page.expect_download() as download:
        page.get_by_role("link", name="Save report").click()
    download.value.save_as("report.html")
    page.context.set_offline(True)
    page.goto(Path("report.html").resolve().as_uri())
    assert len(drawn(card(page, "Reward"))["held out"]) == 2
    expect(page.locator(".notice.warning")).to_contain_text([SPELT])
    page.get_by_role("link", name="Time", exact=True).click()
    assert drawn(card(page, "Timeline"))


def test_a_control_run_shows_returns_and_clips_and_where_its_time_went(page, runs):
    page.goto("#/overview?run=control")
    metrics = treadle.Run(runs / "control").metrics
    assert drawn(card(page, "Return"))["held out"] == [
        metrics[0]["eval_reward"],
        metrics[-1]["eval_reward"],
    ]
    (clip := page.get_by_alt_text("An episode: Step 2")).scroll_into_view_if_needed()
    expect(clip).to_have_js_property("naturalWidth", 600)
    page.get_by_role("link", name="Time", exact=True).click()
    learning = [line.get("learn_seconds", 0) for line in metrics]
    assert drawn(card(page, "Where each step's time went"))["learning"] == pytest.approx(learning)
    drawn(timeline := card(page, "Timeline"))
    expect(timeline.locator(".ytick")).to_have_text(["learner", "worker"])
    spans = timeline.locator(".plot").evaluate(
        "plot => plot.data.find(own => /^learning/.test(own.hovertext[0])).x"
    )
    assert sum(spans) == pytest.approx(sum(learning), abs=0.1)


def test_a_newer_run_is_refused_and_one_from_logs_counts_updates_in_place_of_episodes(page):
    page.goto("#/overview?run=newer")
    expect(page.locator(".notice.error")).to_contain_text("Upgrade Treadle")
    page.get_by_role("link", name="Runs").click()
    page.get_by_role("link", name="offline").click()
    expect(page.locator(".tile .label")).to_have_text(["Step", "Training time", "Updates"])
    expect(page.locator(".tile strong").last).to_have_text("14")


def test_runs_are_compared_as_seeds_with_a_fit_that_is_marked(page):
    page.goto("#/compare?run=language0")
    expect(page.locator(".legend li")).to_have_text([re.compile(r"\(2 runs\)")])
    expect(card(page, "Settings that differ").locator("td")).to_have_text(["seed", "0", "1"])
    page.get_by_label("Fit and extrapolate").check()
    painted(page.locator(".tall"))
    expect(page.locator(".annotation")).to_have_text("extrapolated")
    page.get_by_role("checkbox", name="Compare control").check()
    page.get_by_label("By", exact=True).select_option("time")
    painted(page.locator(".tall"))
    expect(page.locator(".xtitle")).to_have_text("Seconds of training")
    page.reload()
    expect(page.locator(".legend li")).to_have_count(2)


def test_going_back_to_the_list_keeps_the_place_in_it(page):
    page.goto("#/episodes?run=language0")
    page.get_by_role("button", name="Show more").click()
    expect(rows := page.locator(".episodes tbody tr")).to_have_count(
        56
    )  # 6 steps of 8, and 4 held out twice
    rows.nth(50).locator("td").last.click()
    expect(page.locator(".member").first).to_be_visible()
    page.go_back()
    expect(rows.nth(50).locator("a")).to_be_focused()
    expect(rows.nth(50)).to_be_in_viewport()


def test_a_verdict_is_shown_as_it_was_stored(page, runs):
    verdict = treadle.Run(runs / "language0").verdict
    visit(page, "#/overview?run=language0")
    shown = page.get_by_label("Verdict")
    expect(shown).to_contain_text(verdict["message"])
    means = [float(text) for text in shown.locator(".scores strong").all_inner_texts()]
    stored = [verdict[key]["mean"] for key in ("before", "after", "gain")]
    assert means == pytest.approx(stored, abs=0.006)
    expect(shown).to_contain_text(f"The model that was kept is {kept_words(verdict['step'])}")


def kept_words(step):
    return f"from step {step}" if step else "the one that the run started with"


def test_what_the_eval_command_measures_appears_while_the_page_is_open(page, runs):
    poll_often(page)
    visit(page, "#/evaluations?run=language1")
    expect(page.locator(".notice")).to_contain_text("There are none yet")
    result = treadle.evaluate(
        runs / "language1", reward=spread, inline=True, by=["number"], pass_threshold=99
    )
    mean = page.get_by_label("Evaluations").locator("tbody b")
    assert float(mean.inner_text()) == pytest.approx(result["reward"], abs=0.006)
    expect(page.get_by_label("By number").locator("td:first-child")).to_have_text(list("0123"))
    expect(page.locator(".replies tbody tr")).to_contain_text([SPELT] * 4)


def test_a_cut_off_reply_of_a_first_role_is_marked_and_found(page, runs):
    stored = [
        own for own in episodes(runs / "agent") if own["calls"][0]["end_reason"] == "truncated"
    ]
    visit(page, "#/episodes?run=agent&end=truncated")
    expect(page.locator(f"#episode-{stored[0]['id']}")).to_be_visible()
    page.locator(f"#episode-{stored[0]['id']}").press("Enter")
    own_messages = page.locator(".chosen > .thread > .messages")
    expect(own_messages.get_by_text("cut off at max_tokens")).to_have_count(1)


def test_a_mix_has_its_tasks_in_the_list_the_charts_the_filters_and_the_replies(page, runs):
    visit(page, "#/runs")
    card(page, "A mix of sums, words").get_by_role("link", name="mix").press("Enter")
    expect(page.get_by_label("Verdict")).to_contain_text("on 6 held-out rows")
    assert drawn(card(page, "Reward by task")).keys() == {"sums", "words"}
    page.get_by_role("link", name="Replies").press("Enter")
    expect(page.locator(".replies tbody tr")).to_have_count(4)
    page.get_by_label("Set", exact=True).select_option("words")
    expect(page.locator(".replies tbody tr")).to_have_count(2)
    visit(page, "#/episodes?run=mix&split=train")
    page.get_by_label("Task").select_option("words")
    wanted = [own for own in episodes(runs / "mix") if own["task"] == "words"]
    expect(page.locator(".episodes tbody tr")).to_have_count(len(wanted))


def test_a_control_episode_has_its_observations_actions_and_clip(page, runs):
    stored = [own for own in episodes(runs / "control", "eval") if own["row"] == 0][-1]
    (agent,) = stored["trajectory"]["agents"]
    page.set_viewport_size(PHONE)
    visit(page, "#/episodes?run=control&split=eval")
    page.locator(f"#episode-{stored['id']}").press("Enter")
    expect(tile(page, "Return").locator("strong")).to_have_text(f"{stored['reward']:g}")
    card(page, "Clip").scroll_into_view_if_needed()
    expect(card(page, "Clip").locator("img")).to_have_js_property("naturalWidth", 600)
    for series in (agent["observations"][2], agent["actions"][0]):
        assert drawn(card(page, series["name"])) == {series["name"]: series["values"]}
    assert drawn(card(page, "return so far"))["return so far"][-1] == stored["reward"]
    assert fits_the_screen(page)

    training = episodes(runs / "control")
    lasting = next(own for own in training if own["end_reason"] == "time_limit")
    visit(page, f"#/group?run=control&id={lasting['id']}")
    expect(tile(page, "End").locator(".chip:not(.odd)")).to_have_text("time limit")
    expect(page.locator(".notice")).to_contain_text("were not stored. Only evaluations keep some.")


def test_the_timeline_of_a_resumed_run_has_the_steps_of_both_sittings(page, runs):
    resumed = shutil.copytree(runs / "control", runs / "resumed")
    # The first sitting is moved an hour back, so that the pause does not depend on the machine.
    with closing(sqlite3.connect(resumed / "episodes.db")) as database, database:
        database.execute("UPDATE timeline SET start = start - 3600, end = end - 3600")
    treadle.resume(resumed, steps=3, video=False)
    visit(page, "#/time?run=resumed")
    timeline = card(page, "Timeline")
    expect(timeline).to_contain_text("to 3. A dotted line marks a resume")
    texts = painted(timeline).evaluate("plot => plot.data.flatMap(own => own.hovertext)")
    learned = {text.split()[-1] for text in texts if text.startswith("learning")}
    assert learned == {"1", "2", "3"}
    assert painted(timeline).evaluate("plot => plot.layout.xaxis.range[1]") < 3600
    shutil.rmtree(resumed)


def test_every_view_fits_a_narrow_screen_in_both_themes(page):
    page.set_viewport_size({"width": 375, "height": 700})
    for view in ("runs", "overview", "replies", "episodes", "group", "time", "compare"):
        visit(page, f"#/{view}?run=language0&id=9")
        page.locator(".plot, .listing, .runs").first.scroll_into_view_if_needed()
        expect(page.locator(".trace, .listing td, .runs td").first).to_be_attached()
        for scheme in ("dark", "light"):
            page.emulate_media(color_scheme=scheme)
            expect(page.locator("html")).to_have_css("color-scheme", scheme)
            assert fits_the_screen(page), view
