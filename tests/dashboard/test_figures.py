"""The page's figures say what they are and from which step, on runs whose figures are known."""

import re
import shutil
from datetime import datetime
from pathlib import Path

import pytest
from browsing import PHONE, card, drag_across, drawn, fits_the_screen, painted, tile, visit
from playwright.sync_api import expect
from written_runs import SPELT, TRACEBACK, set_status, write_run, write_seed

from treadle.algorithms.classification import Prediction, label_report

pytestmark = pytest.mark.slow


def save_report(page):
    """Save the page's report by keyboard, and open it without a network."""
    with page.expect_download() as download:
        page.get_by_role("link", name="Save report").press("Enter")
    download.value.save_as("report.html")
    page.context.set_offline(True)
    visit(page, Path("report.html").resolve().as_uri())


def test_a_run_opens_on_its_scores_its_kept_step_and_what_to_do(page, runs):
    page.set_viewport_size(PHONE)
    visit(page, "#/?run=animals")
    verdict = page.get_by_label("Verdict")
    expect(verdict.get_by_role("heading").first).to_have_text("Better")
    expect(verdict.get_by_role("heading").first).to_be_in_viewport()
    expect(verdict.locator("caption")).to_have_text(
        "Reward on 50 held-out rows, with 95% intervals"
    )
    # These are Wilson's intervals of 13 and of 45 in 50.
    expect(verdict.locator("tr")).to_contain_text(
        ["Before, step 00.260 0.159 to 0.396", "After, step 450.900 0.786 to 0.957", "Gain+0.640"]
    )
    expect(verdict).to_contain_text("kept is from step 45, of 50 that were trained")
    expect(verdict.locator(".command").last).to_contain_text(str(runs / "animals"))
    expect(tile(page, "Training reward")).to_contain_text("steps 46 to 500.480")
    assert fits_the_screen(page)


def test_a_stopped_run_says_why_how_to_resume_and_that_only_its_start_was_scored(page, runs):
    visit(page, "#/overview?run=fast-2")
    expect(page.locator(".notice")).to_have_text("The run was stopped after step 3, by Ctrl-C.")
    verdict = page.get_by_label("Verdict")
    expect(verdict).to_contain_text("has scored only step 0")
    expect(verdict.locator("tr")).to_contain_text(["Before, step 094"])
    expect(verdict.get_by_role("link")).to_have_text("See the worst episodes of step 0 →")
    expect(verdict.locator(".advice").first).to_have_text(
        f"Let the run go on from step 3.treadle resume {runs / 'fast-2'}"
    )
    expect(card(page, "Return").locator(".legend li")).to_have_text(
        ["training42 at step 3", "held out94 at step 0"]
    )


def test_a_traceback_comes_with_advice_and_an_ended_warning_says_so(page, runs):
    visit(page, "#/overview?run=animals")
    expect(page.locator(".notice .command")).to_have_text(
        f"treadle check {runs / 'animals/recipe.toml'}"
    )
    expect(page.get_by_text("Raise max_tokens")).to_have_count(0)
    page.get_by_text("1 warning that stopped applying").press("Enter")
    expect(page.locator(".notice.info")).to_contain_text(
        "not applied since step 6.Raise max_tokens"
    )

    set_status(write_run("broken", root=runs), "failed", why=TRACEBACK, saved_step=4)
    visit(page, "#/overview?run=broken")
    page.reload()
    expect(page.locator(".notice.error")).to_contain_text("failed after step 5")
    expect(page.locator(".next .command")).to_contain_text(["treadle check", "treadle resume"])
    shutil.rmtree(runs / "broken")


def test_the_list_has_a_table_for_each_task_that_sorts_by_keyboard(page):
    visit(page, "")
    expect(page.get_by_role("heading", level=2)).to_have_text(
        ["pets/train.csv, scored by exact", "Pole-v0"]
    )
    pole = card(page, "Pole-v0")
    expect(pole.locator("tr", has_text="fast-0")).to_contain_text("500step 30, 3 held-out episodes")
    expect(pole.locator("tr", has_text="fast-2")).to_contain_text("94step 0not scored")
    page.set_viewport_size(PHONE)
    pole.get_by_role("button", name="After").press("Enter")
    expect(pole.locator(".name")).to_have_text(["fast-1", "fast-0", "slow-1", "slow-0", "fast-2"])
    page.keyboard.press("Enter")
    page.reload()
    expect(pole.locator(".name")).to_have_text(["slow-0", "slow-1", "fast-0", "fast-1", "fast-2"])
    expect(pole.locator("[aria-sort=ascending]")).to_have_text("After")
    expect(pole.locator("tr", has_text="fast-2")).to_contain_text("Not known", use_inner_text=True)
    assert fits_the_screen(page)


def test_a_stopped_seed_does_not_cut_its_experiment_short_nor_a_band_stretch_the_axis(page, runs):
    visit(page, "#/compare?run=slow-0")
    expect(page.get_by_role("heading", level=1)).to_have_text("Comparison of 5 runs")
    expect(page.locator(".legend li")).to_have_text(
        [
            "lr = 2 (2 runs)500 (500 to 500) at step 30",
            "fast-2 (stopped)42 at step 3",
            "lr = 1 (2 runs)250 (-1,656 to 2,156) at step 30",
        ]
    )
    low, high = painted(page.locator(".tall")).evaluate("plot => plot.layout.yaxis.range")
    assert -50 < low < 3
    assert 500 < high < 550

    # Three seeds have a band, which here reaches from -184 to 850.
    write_seed(runs, "slow-2", lr=1, seed=2, final=500)
    visit(page, "#/compare?with=slow-0&with=slow-1&with=slow-2")
    page.reload()
    plot = painted(page.locator(".tall"))
    assert plot.evaluate("plot => Math.max(...plot.data[0].y)") == pytest.approx(850, abs=1)
    assert plot.evaluate("plot => plot.layout.yaxis.range[1]") < 550
    shutil.rmtree(runs / "slow-2")


def test_ticks_outlast_other_views_and_a_missing_run_is_named(page):
    visit(page, "#/runs?with=gone")
    page.get_by_label("Compare slow-0").press("Space")
    expect(page.get_by_label("Compare slow-0")).to_be_focused()
    page.get_by_role("link", name="animals").press("Enter")
    page.get_by_role("link", name="Time", exact=True).press("Enter")
    page.get_by_role("link", name="Compare", exact=True).press("Enter")
    expect(page.locator(".legend li")).to_contain_text(["slow-0"])
    expect(page.locator(".notice")).to_have_text("There is no run called 'gone' here.")
    expect(page.locator(".runs input:checked")).to_have_count(1)


def test_all_of_many_runs_are_compared_each_in_its_own_colour(page, runs):
    for number in range(10):
        write_seed(runs / "many", str(number), lr=3 + number, seed=0, final=number)
    visit(page, "#/compare?run=fast-0&seeds=false")
    expect(page.locator(".runs input:checked")).to_have_count(15)
    painted(page.locator(".tall"))
    lines = page.locator(".js-line")
    expect(lines).to_have_count(15)
    assert len(set(lines.evaluate_all("lines => lines.map(line => line.style.stroke)"))) == 15
    shutil.rmtree(runs / "many")


def test_a_comparison_is_zoomed_in_the_address_and_saved_as_a_report(page):
    visit(page, "#/compare?with=fast-0&with=slow-0")
    drag_across(painted(page.locator(".tall")), 0.3, 0.6)
    expect(page).to_have_url(re.compile("from=.*&to="))
    page.get_by_role("button", name="Reset zoom").press("Enter")
    page.wait_for_function("() => document.querySelector('.plot').layout.xaxis.range[1] >= 30")
    save_report(page)
    expect(page.get_by_role("heading", level=1)).to_have_text("Comparison of 2 runs")
    lines = drawn(page.locator(".tall"))
    assert {name: values[-1] for name, values in lines.items()} == {"fast-0": 500, "slow-0": 100}


def test_a_report_of_a_live_run_is_a_dated_snapshot(page, runs):
    write_seed(runs, "going", lr=1, seed=5, final=500, steps=20, state="running")
    visit(page, "#/overview?run=going")
    expect(page.get_by_label("Verdict")).to_contain_text("Not known yet")
    expect(tile(page, re.compile("^Step$"))).to_contain_text("20 s left")
    save_report(page)
    expect(page.locator(".notice")).to_have_text(
        re.compile(rf"This is a snapshot of \d+ \w+ {datetime.now().year}, \d\d:\d\d")
    )
    expect(page.locator(".title .chip")).to_have_text("running when saved")
    expect(tile(page, re.compile("^Step$"))).to_have_text("Step20of 30")
    expect(page.get_by_label("Verdict").locator("tr")).to_contain_text(["Before, step 094"])
    shutil.rmtree(runs / "going")


def test_evaluation_is_named_when_it_takes_most_of_the_time(page):
    visit(page, "#/time?run=animals")
    # It took 140 seconds, and the steps 100.
    expect(tile(page, "Held up most by")).to_contain_text("evaluating58% of the time")
    expect(tile(page, "Rows dropped")).to_be_visible()
    visit(page, "#/time?run=fast-0")
    expect(page.locator(".tile .label")).to_have_text(["Time in all", "Held up most by"])


def test_replies_stand_side_by_side_with_each_class_and_confusion(page):
    page.set_viewport_size(PHONE)
    visit(page, "#/overview?run=animals")
    page.get_by_role("link", name="See which rows are wrong").press("Enter")
    expect(page.locator("main")).to_contain_text(
        "At step 45, 5 of 50 rows got a wrong reply. Against step 0: 35 fixed, 3 broke."
    )
    dog = page.get_by_label("Classes").locator("tr", has_text="dog").locator("td")
    # 18 of the 21 replies "dog" are right, and so are 18 of its 20 rows.
    expect(dog).to_have_text(["dog", "20", "86%", "90%", "88%", "0%"])
    expect(page.get_by_label("Classes")).to_contain_text("<b>owl</b>")
    confusions = page.get_by_label("Confusions").locator("tbody tr")
    expect(confusions).to_have_text(["catdog3 rows", "dogno label2 rows"])

    rows = page.locator(".replies tbody tr")
    page.get_by_role("button", name="Show more").press("Enter")
    expect(rows).to_have_count(50)
    expect(rows.nth(40)).to_be_focused()
    for name, count in (("Broke", 3), ("Fixed", 35), ("Still wrong", 2)):
        page.get_by_role("link", name=f"{name} {count}").press("Enter")
        expect(rows).to_have_count(count)
        expect(page.get_by_role("link", name=f"{name} {count}")).to_be_focused()
    expect(rows.first).to_contain_text(SPELT)
    assert fits_the_screen(page)

    confusions.first.get_by_role("link").press("Enter")
    expect(rows).to_have_count(3)
    expect(rows.first).to_be_focused()
    expect(rows.first).to_be_in_viewport()
    expect(rows.first.locator("td")).to_have_text(
        ["18 broke", "Animal 17", "cat", "✓ catreward 1", "✗ dogreward 0"]
    )
    rows.first.get_by_role("link", name="reward 0").press("Enter")
    expect(card(page, "Expected answer")).to_have_text("Expected answercatsource<i>page 17</i>")


def test_an_evaluation_by_the_command_appears_also_in_a_report(page):
    page.set_viewport_size(PHONE)
    visit(page, "#/evaluations?run=forgetful")
    expect(page.locator(".notice")).to_contain_text("There are none yet")

    def check():
        listed = page.get_by_label("Evaluations").locator("tbody td")
        expect(listed).to_contain_text(
            ["0.900 (0.786 to 0.957)", "step 45", "<i>new.csv</i>, 50 rows"]
        )
        expect(page.get_by_label("Confusions").locator("tbody tr")).to_have_count(2)
        expect(page.get_by_label("By <u>kind</u>").locator("tbody")).to_have_text("empty500.900")
        expect(page.get_by_label("Against another model").locator("tbody tr")).to_contain_text(
            ["<b>older</b>0.260", "This model0.900", "Gain+0.640 (+0.450 to +0.780)"]
        )
        expect(card(page, "Broke")).to_contain_text("Animal 17catcatreward 1dogreward 0")
        expect(page.locator(".replies tbody tr")).to_have_count(5)
        expect(page.locator(".replies tbody tr").last).to_contain_text(SPELT)
        assert fits_the_screen(page)

    visit(page, "#/overview?run=animals")
    expect(page.get_by_label("Verdict")).to_contain_text("gave step 45 a reward of 0.900")
    page.get_by_role("link", name="On <i>new.csv</i>").press("Enter")
    check()
    page.get_by_role("link", name="Right 45").press("Enter")
    expect(page.locator(".foot")).to_contain_text("40 of 45 rows")
    save_report(page)
    page.get_by_role("link", name="Evaluations").press("Enter")
    check()
    page.get_by_role("link", name="Replies").press("Enter")
    expect(page.locator(".replies tbody tr")).to_have_count(50)


def test_removed_episodes_are_owned_up_to_and_the_first_evaluation_stays(page):
    visit(page, "#/episodes?run=forgetful&split=train&order=oldest")
    removal = re.compile(r"The run has removed \d+ episodes, up to step \d+, as keep_episodes says")
    expect(page.locator("main")).to_contain_text(removal)
    page.locator(".episodes a").first.press("Enter")
    history = card(page, "This row across training")
    expect(history).to_contain_text("No other time is stored")
    expect(history).to_contain_text(removal)
    page.get_by_role("link", name="Replies").press("Enter")
    expect(page.locator("main")).to_contain_text("Against step 0: 35 fixed, 3 broke.")


def test_of_many_classes_the_worst_are_shown_first(page, runs):
    labels = "abcdefghijkl"
    predictions = [Prediction(label, label, is_right=label != "k") for label in labels]
    result = {"rows": 12, "reward": 11 / 12, "labels": label_report(predictions)}
    write_run("letters", root=runs).later_evaluations.add(result, [], step=5, scored_on="x")
    visit(page, "#/evaluations?run=letters")
    names = page.get_by_role("group", name="Classes").locator("td:first-child")
    expect(names).to_have_text(list("kabcdefghi"))
    page.get_by_label("All 12 classes").press("Space")
    expect(names).to_have_count(12)
    shutil.rmtree(runs / "letters")


def test_seeds_that_finished_at_different_steps_say_so(page, runs):
    write_seed(runs, "sooner", lr=2, seed=3, final=440, steps=12)
    visit(page, "#/compare?with=fast-0&with=sooner&metric=eval_reward")
    expect(page.locator(".legend li")).to_have_text(
        re.compile(r"470 \(.*\) at their ends, from step 12 to step 30$")
    )
    shutil.rmtree(runs / "sooner")


def test_an_evaluation_says_what_it_scored_and_its_figures_fit_a_phone(page, runs):
    first = "SearchScreeningEvent"
    second = "SearchCreativeWorkOfArt"
    predictions = [Prediction(first, first, is_right=True)] * 999
    predictions += [Prediction(first, second, is_right=False), Prediction(second, second, True)]
    result = {"rows": 1001, "trained_rows": 1001, "reward": 0.999, "reward/f1": 0.999}
    result |= {"samples": 2, "labels": label_report(predictions)}
    wrong = {"row": 31, "place": "a.csv, line 34", "reward": 0, "end_reason": "finished"}
    folder = write_run("seen", root=runs)
    set_status(folder, "finished", kept_step=5)
    folder.later_evaluations.add(result, [wrong], step=5, scored_on="a.csv")

    page.set_viewport_size(PHONE)
    visit(page, "#/evaluations?run=seen")
    expect(page.get_by_label("Evaluations")).to_contain_text("1,001 training rows, scored by f1")
    expect(page.locator(".notice")).to_contain_text("not a held-out score")
    expect(page.locator("main")).to_contain_text("Each row was sampled 2 times")
    expect(page.locator(".replies td").first).to_have_text("line 34")
    classes = page.get_by_role("group", name="Classes")
    expect(classes.locator("tr").last).to_have_text(f"{first}1,000100%>99%>99%")
    for table in (classes, page.get_by_label("Confusions")):
        assert table.evaluate("table => table.scrollWidth <= table.clientWidth")

    page.get_by_role("link", name="Overview").press("Enter")
    expect(page.get_by_label("Verdict")).to_contain_text("has no held-out score")
    expect(page.get_by_label("Verdict")).not_to_contain_text("0.999")
    shutil.rmtree(runs / "seen")
