import os
from contextlib import closing
from pathlib import Path

import httpx
import pytest
import written_runs
from browsing import CHROMIUM, chromium_with_profile
from playwright.sync_api import expect

import treadle

expect.set_options(timeout=30_000)


@pytest.fixture
def client():
    """Asks a dashboard of the folder `runs`, which the test fills."""
    Path("runs").mkdir()
    with (
        closing(treadle.ui(port=0)) as dashboard,
        httpx.Client(base_url=dashboard.url, trust_env=False) as client,
    ):
        client.ask = lambda name, /, **query: client.get(f"/api/{name}", params=query).json()
        yield client


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The runs that the page shows, unless a module has its own."""
    root = tmp_path_factory.mktemp("runs")
    written_runs.add_later_evaluation(written_runs.write_classifier(root))
    written_runs.write_classifier(root, "forgetful", keep=150)
    written_runs.write_seed(root, "fast-0", lr=2, seed=0, final=500)
    written_runs.write_seed(root, "fast-1", lr=2, seed=1, final=500)
    written_runs.write_seed(root, "fast-2", lr=2, seed=2, final=420, steps=3, state="stopped")
    written_runs.write_seed(root, "slow-0", lr=1, seed=0, final=100)
    written_runs.write_seed(root, "slow-1", lr=1, seed=1, final=400)
    return root


@pytest.fixture(scope="module")
def dashboard(runs):
    with closing(treadle.ui(runs, port=0)) as dashboard:
        yield dashboard


# Playwright holds the thread's event loop, which other modules' tests need, so it ends with each.
@pytest.fixture(scope="module")
def context(dashboard, tmp_path_factory):
    """It is shared for its cache, in which Plotly's large script stays compiled."""
    if not (CHROMIUM or os.environ.get("CI")):
        pytest.skip("Chromium is not installed")
    profile = tmp_path_factory.mktemp("profile")
    with chromium_with_profile(profile, base_url=dashboard.url) as context:
        yield context


@pytest.fixture
def browser(context):
    return context.browser


@pytest.fixture
def page(context, dashboard):
    """Whatever a test does, the page raises nothing, runs no foreign script and asks nobody else."""
    faults = []
    asked = []

    def note_refusal(message):
        if "Content Security" in message.text:
            faults.append(message.text)

    with closing(context.new_page()) as page:
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", note_refusal)
        page.on("request", lambda request: asked.append(request.url))
        yield page
        context.set_offline(False)
        assert not page.evaluate("window.hacked")
        page.evaluate("location.protocol === 'http:' && localStorage.clear()")
    assert not faults
    assert all(url.startswith((dashboard.url, "file:", "data:")) for url in asked)
