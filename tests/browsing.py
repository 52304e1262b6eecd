"""The system's Chromium, driven by Playwright, and ways to read the dashboard in it."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
LAUNCH = {"executable_path": CHROMIUM, "args": ["--disable-quic"]}
PHONE = {"width": 390, "height": 700}


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(**LAUNCH)
        yield browser
        browser.close()


@contextmanager
def chromium_with_profile(folder, **options):
    """Yield the context of a browser that keeps compiled scripts, which takes a profile on disk."""
    with sync_playwright() as playwright:
        context = playwright.chromium.launch_persistent_context(folder, **LAUNCH, **options)
        yield context
        context.close()


def poll_often(page):
    """Have a page that is yet to be opened ask for news ten times as often."""
    page.add_init_script(
        """
        const later = window.setTimeout;
        window.setTimeout = (action, delay, ...rest) =>
          later(action, action.name === "poll" ? delay / 10 : delay, ...rest);
        """
    )


def visit(page, address):
    """Go to a view, and wait until its data has come."""
    page.goto(address)
    loaded(page)


def loaded(page):
    expect(page.locator("main")).to_have_attribute("aria-busy", "false")


def card(page, title):
    return page.locator(".card", has=page.get_by_role("heading", name=title, exact=True))


def tile(page, label):
    return page.locator(".tile", has=page.locator(".label", has_text=label))


def painted(card):
    """Return a card's chart once Plotly has drawn it."""
    card.scroll_into_view_if_needed()
    expect(card.locator(".trace").first).to_be_attached()
    return card.locator(".plot")


def drawn(card):
    """Return each line's values, by name."""
    return painted(card).evaluate(
        "plot => Object.fromEntries(plot.data.map(own => [own.name, own.y]))"
    )


def drag_across(plot, start, end):
    """Drag the mouse between two shares of a chart's width."""
    width = plot.bounding_box()["width"]
    plot.hover(position={"x": start * width, "y": 60})
    plot.page.mouse.down()
    # Plotly covers the page during a drag.
    plot.hover(position={"x": end * width, "y": 60}, force=True)
    plot.page.mouse.up()


def fits_the_screen(page):
    return page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
