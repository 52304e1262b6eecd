"""The page's controls keep what the user is doing, and its address what the user has chosen."""

import json
import re
from contextlib import closing
from pathlib import Path

import pytest
from browsing import PHONE, card, drag_across, drawn, fits_the_screen, loaded, painted, visit
from playwright.sync_api import expect
from written_runs import LONG_REPLY

import treadle

pytestmark = pytest.mark.slow

EPISODES = "#/episodes?run=animals"


def rows_of(page):
    return page.locator(".episodes tbody tr")


def search(page, text):
    page.get_by_label("Search").fill(text)
    page.keyboard.press("Enter")
    loaded(page)


@pytest.mark.parametrize("view", ["overview", "episodes", "time"])
def test_typing_goes_on_while_the_view_changes(page, view):
    page.set_viewport_size(PHONE)
    visit(page, f"#/{view}?run=animals&first=10&last=12")
    page.get_by_label("From step").select_text()
    page.keyboard.type("40")
    page.keyboard.press("Tab")
    page.keyboard.type("4")
    expect(page).to_have_url(re.compile("first=40&last=12"))
    loaded(page)
    page.keyboard.type("4")
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile("first=40&last=44"))
    expect(page.get_by_label("To step")).to_have_value("44")
    expect(page.get_by_label("To step")).to_be_focused()


def test_a_click_right_after_typing_acts_on_what_was_typed(page):
    visit(page, EPISODES)
    page.get_by_label("From step").fill("50")
    with page.expect_download() as download:
        page.get_by_role("link", name="Export JSONL").click()
    lines = Path(download.value.path()).read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [50] * 8

    page.get_by_label("Search").fill("word")
    page.get_by_label("Order").click()
    expect(rows_of(page)).to_have_count(1)
    assert page.get_by_label("Order").evaluate("menu => menu.matches(':open')")


def test_a_search_finds_what_is_shown_marks_it_and_counts_it(page):
    visit(page, EPISODES)
    expect(page.locator(".total")).to_have_text("500 episodes in all.")
    search(page, "_")
    expect(page.locator(".foot")).to_have_text("No episode matches.")
    search(page, "two lines")
    expect(page.locator("mark")).to_have_text(["two lines"])
    search(page, "question")
    expect(page.locator(".total")).to_have_text("399 episodes in all.")
    search(page, "keyerror")
    expect(rows_of(page).first.locator("td").last).to_contain_text("error: ")
    search(page, "end")
    expect(page.locator("mark")).to_have_text(["end", "End"])
    expect(page.get_by_label("Search")).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowDown")
    expect(page.locator(".total")).to_have_text("1 episode in all.")
    rows_of(page).get_by_role("link").press("Enter")
    expect(page.locator(".chosen mark")).to_have_text("End")


def test_episodes_without_a_reward_are_listed_in_an_order_by_reward(page):
    visit(page, f"{EPISODES}&end=error&order=worst")
    expect(rows_of(page)).to_have_count(8)
    rows_of(page).first.get_by_role("link").press("Enter")
    expect(page.locator(".chosen .command")).to_contain_text("treadle check")


def test_the_worst_episode_of_a_group_opens_in_view_on_a_phone(page):
    page.set_viewport_size(PHONE)
    visit(page, EPISODES)
    first = rows_of(page).first
    first.scroll_into_view_if_needed()
    for text in ("Question 50", LONG_REPLY):
        expect(first.get_by_text(text)).to_be_in_viewport(ratio=0.99)
    first.get_by_role("link").press("Enter")
    expect(page.locator(".chosen")).to_contain_text("Reward 0.125")
    expect(page.locator(".chosen")).to_be_focused()
    expect(page.locator(".chosen")).to_be_in_viewport(ratio=0.99)
    heading = page.get_by_role("heading", name="Step 50, train 1: 8 episodes")
    assert heading.bounding_box()["height"] < 50
    assert fits_the_screen(page)
    page.get_by_role("link", name="← Episodes").press("Enter")
    expect(first.get_by_role("link")).to_be_focused()


def test_a_wide_list_clips_no_reply_and_a_narrow_page_breaks_no_tab(page):
    visit(page, EPISODES)
    reply = rows_of(page).first.get_by_text(LONG_REPLY)
    expect(reply).to_be_in_viewport(ratio=0.99)
    assert reply.evaluate("cell => cell.scrollHeight <= cell.clientHeight")
    page.set_viewport_size({"width": 320, "height": 600})
    tabs = page.get_by_label("Views").get_by_role("link")
    expect(tabs).to_have_count(5)
    for tab in tabs.all():
        expect(tab).to_be_in_viewport(ratio=0.99)
        assert tab.bounding_box()["height"] < 45
    assert fits_the_screen(page)


def test_a_long_list_keeps_its_place_and_a_failed_page_can_be_tried_again(page):
    visit(page, EPISODES)
    page.get_by_role("button", name="Show more").press("Enter")
    expect(rows_of(page).nth(40).get_by_role("link")).to_be_focused()

    # Without the polls, only the button can try again.
    page.route("**/api/{episodes,runs}?*", lambda route: route.abort())
    page.get_by_role("button", name="Show more").press("Enter")
    expect(page.locator(".foot .notice")).to_contain_text("does not answer")
    expect(page.get_by_role("button", name="Try again")).to_be_focused()
    page.route("**/api/episodes?*", lambda route: route.continue_())
    page.keyboard.press("Enter")
    expect(rows_of(page)).to_have_count(120)
    page.unroute_all()

    page.get_by_label("Switch between light and dark").press("Enter")
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    rows_of(page).nth(110).scroll_into_view_if_needed()
    page.reload()
    expect(rows_of(page)).to_have_count(120)
    expect(rows_of(page).nth(110)).to_be_in_viewport()


def test_a_zoom_is_in_the_address_keeps_folds_and_the_held_out_line_and_can_be_reset(page):
    visit(page, "#/overview?run=animals")
    page.get_by_text("All other metrics").press("Enter")
    expect(card(page, "step_seconds")).to_be_visible()
    reward = card(page, "Reward")
    drag_across(painted(reward), 0.3, 0.6)
    expect(page).to_have_url(re.compile(r"first=1\d&last=[23]\d"))
    page.reload()
    expect(card(page, "step_seconds")).to_be_visible()
    lines = drawn(reward)
    assert len(lines["training"]) < 25
    assert lines["held out"] == [0.26, 0.9]
    page.get_by_role("button", name="Whole run").press("Enter")
    expect(reward.locator(".legend")).to_contain_text("0.500 at step 50")
    expect(page.get_by_role("button", name="Whole run")).to_be_focused()
    expect(page.get_by_label("From step")).to_have_value("")


def test_hovering_near_an_evaluation_names_each_value_s_step(page):
    visit(page, "#/overview?run=animals")
    plot = painted(card(page, "Reward"))
    x = plot.evaluate("plot => plot._fullLayout.xaxis.l2p(44.4) + plot._fullLayout.xaxis._offset")
    plot.hover(position={"x": x, "y": 60})
    expect(plot.locator(".hoverlayer")).to_contain_text("0.44 at step 44")
    expect(plot.locator(".hoverlayer")).to_contain_text("0.9 at step 45")


def test_a_step_that_is_none_is_explained_and_can_be_mended(page):
    visit(page, "#/overview?run=animals")
    for text in ("-1", "2.5"):
        page.get_by_label("From step").fill(text)
        page.keyboard.press("Enter")
        expect(page.locator(".notice.error")).to_have_text(
            f"A step is a whole number, 0 or more. '{text}' will not do."
        )
        expect(page.get_by_label("From step")).to_be_focused()
    page.get_by_label("From step").fill("2")
    page.keyboard.press("Enter")
    assert len(drawn(card(page, "Reward"))["training"]) == 49


def test_a_slanted_swipe_on_a_chart_scrolls_and_does_not_zoom(browser, dashboard):
    with browser.new_context(viewport=PHONE, has_touch=True, is_mobile=True) as phone:
        page = phone.new_page()
        visit(page, f"{dashboard.url}/#/overview?run=animals")
        box = painted(card(page, "Reward")).bounding_box()
        start = page.evaluate("scrollY")
        session = phone.new_cdp_session(page)
        for move in range(11):
            point = {"x": 150 + 6 * move, "y": box["y"] + 150 - 12 * move}
            kind = "touchMove" if move else "touchStart"
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        page.wait_for_function("start => scrollY > start + 50", arg=start)
        assert "first=" not in page.url


def luminance(colour):
    """Return WCAG's relative luminance of a computed colour, in either of its notations."""
    channels = [float(number) for number in re.findall(r"[\d.]+", colour)]
    assert len(channels) == 3, "a translucent colour depends on what is behind it"
    if colour.startswith("rgb"):
        channels = [channel / 255 for channel in channels]
    red, green, blue = (
        c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels
    )
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def test_chips_have_enough_contrast_in_both_themes(page):
    visit(page, f"{EPISODES}&first=19&last=20")
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("html")).to_have_css("color-scheme", scheme)
        for selector in (".chip.odd", ".chip:not(.odd)"):
            colours = page.locator(selector).first.evaluate(
                "chip => [getComputedStyle(chip).color, getComputedStyle(chip).backgroundColor]"
            )
            darker, lighter = sorted(map(luminance, colours))
            assert (lighter + 0.05) / (darker + 0.05) >= 4.5


def test_the_page_works_behind_a_token(browser, runs, monkeypatch):
    token = "k3Vq9zLx7-Tb2mW8"
    monkeypatch.setenv("TREADLE_TOKEN", token)
    # This loopback address stands for that of another machine.
    with closing(treadle.ui(runs, host="127.0.0.2", port=0)) as far:
        with browser.new_context(http_credentials={"username": "a", "password": "no"}) as stranger:
            assert stranger.new_page().goto(far.url).status == 401
        with browser.new_context() as owner:
            page = owner.new_page()
            visit(page, far.url.replace("//", f"//anyone:{token}@"))
            page.get_by_role("link", name="animals").press("Enter")
            assert drawn(card(page, "Reward"))["held out"] == [0.26, 0.9]
            with page.expect_download() as download:
                page.get_by_role("link", name="Save report").press("Enter")
            report = Path(download.value.path()).read_text()
    assert "saved_at" in report
    assert token not in report


def test_a_step_that_the_run_lacks_is_not_shown_as_if_it_had_it(page):
    # Choosing another set can leave such a step in the address.
    visit(page, "#/replies?run=animals&after=23")
    expect(page.locator("main")).to_contain_text("At step 45, 5 of 50 rows")
    expect(page.get_by_label("After: step")).to_have_value("45")
    visit(page, "#/time?run=animals&first=51")
    expect(page.locator(".notice")).to_have_text("There are no steps in that range.")
