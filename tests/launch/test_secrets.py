"""A secret reaches the function that needs it, and nothing that a run stores, shows or sends."""

import json
import sqlite3
import threading
import tomllib
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import tomli_w

import treadle
from treadle.cli.main import main
from treadle.config.recipe import LanguageRecipe
from treadle.errors import ProviderFailed
from treadle.launch.remote import setup
from treadle.runtime.security import redaction
from treadle.tasks.provider import Provider

pytestmark = pytest.mark.slow

KEY = "q7Zr2mWx91LbT4vc"
OTHER_KEY = "Hn5c0Vd83kPw6yAe"
# It quotes its key in what it logs and in what it raises, as careless clients do.
REWARD = """
import itertools, os
calls = itertools.count()
def grade(completion, api_key):
    open("keys.txt", "a").write(api_key + " ")
    if next(calls) % 8 == 1:
        raise ConnectionError(f"401 for {api_key} and {os.getenv('SHOP_PASSWORD')}")
    return {"score": len(set(completion)), "request": f"GET /grade/{api_key}"}
"""


@pytest.fixture
def forget():
    """Call it to go on as a new process would."""
    redaction.forget()
    return redaction.forget


@pytest.fixture
def graded(settings, forget):
    Path("grade.py").write_text(REWARD)
    options = {"grade": {"api_key": KEY}}
    return settings | {
        "reward": "grade.py:grade",
        "reward_options": options,
        "steps": 1,
        "inline": True,
    }


def holders(secret):
    files = [*Path("run").rglob("*"), *Path().glob("*.html")]
    return [str(file) for file in files if file.is_file() and secret.encode() in file.read_bytes()]


def keys_used():
    keys = set(Path("keys.txt").read_text().split())
    Path("keys.txt").unlink()
    return keys


def test_a_secret_is_nowhere_in_a_run_and_a_resume_asks_for_it(graded, forget, monkeypatch, capsys):
    monkeypatch.setenv("SHOP_PASSWORD", OTHER_KEY)
    run = treadle.train(**graded, eval_data="rows.jsonl")
    treadle.report(run, "report.html")
    assert keys_used() == {KEY}
    assert any("401 for <secret> and <secret>" in warning for warning in run.warnings)
    assert holders(KEY) == holders(OTHER_KEY) == []
    assert KEY not in capsys.readouterr().err
    assert treadle.evaluate(run)["rows"] == 8  # this process still knows it
    assert keys_used() == {KEY}

    forget()
    (variable,) = redaction.REFERENCE.findall(Path("run/recipe.toml").read_text())
    for use in (treadle.resume, treadle.evaluate):
        with pytest.raises(
            treadle.UserError, match=rf"{variable}.*--set reward_options\.grade\.api_key"
        ):
            use("run")
    assert not Path("keys.txt").exists()

    monkeypatch.setenv(variable, KEY)
    treadle.resume("run", steps=2)
    assert keys_used() == {KEY}
    monkeypatch.delenv(variable)
    forget()
    run = treadle.resume("run", steps=3, reward_options={"grade": {"api_key": OTHER_KEY}})
    assert keys_used() == {OTHER_KEY}
    assert not any(
        "reward_options" in warning and "holds a secret" not in warning for warning in run.warnings
    )
    assert holders(KEY) == holders(OTHER_KEY) == []


def test_an_older_run_that_stored_its_secret_shows_it_nowhere_and_resumes(graded, forget):
    treadle.train(**graded)
    recipe = tomllib.loads(Path("run/recipe.toml").read_text())
    Path("run/recipe.toml").write_text(
        tomli_w.dumps(recipe | {"reward_options": graded["reward_options"]})
    )
    Path("run/warnings.jsonl").write_text(
        json.dumps({"step": 1, "message": f"401 for {KEY}"}) + "\n"
    )
    with closing(sqlite3.connect("run/episodes.db")) as database, database:
        database.execute(
            "UPDATE episodes SET completion = ?1, detail = replace(detail, '<secret>', ?1)", [KEY]
        )
    Path("keys.txt").unlink()

    forget()
    assert KEY not in treadle.report("run", "report.html").read_text()
    forget()
    with closing(treadle.ui("run", port=0)) as dashboard:
        for route in ("overview", "episodes", "export"):
            shown = httpx.get(f"{dashboard.url}/api/{route}?run=run", trust_env=False).text
            assert KEY not in shown
            assert "<secret>" in shown
    forget()
    treadle.resume("run", steps=2)
    assert keys_used() == {KEY}
    assert holders(KEY) == []


def test_the_message_of_a_failed_check_has_no_secret(graded, capsys):
    Path("grade.py").write_text("def grade(completion, api_key):\n    raise ValueError(api_key)")
    with pytest.raises(treadle.UserError, match="ValueError: <secret>"):
        treadle.check(**graded | {"model": None, "inline": False})
    assert (
        main(["check", "--data", "rows.jsonl", "--set", f"reward_options=api_key={OTHER_KEY}"]) == 2
    )
    assert OTHER_KEY not in capsys.readouterr().err


def test_a_remote_worker_gets_no_secret_of_the_rewards_and_gives_none_of_its_own(
    graded, monkeypatch
):
    recipe = LanguageRecipe(**graded, processor_kwargs={"token": KEY, "size": 3})
    sent, _ = setup.describe(recipe, {graded["model"]: graded["model"]}, {})
    assert KEY not in json.dumps(sent)
    assert sent["recipe"]["processor_kwargs"] == {"size": 3}

    monkeypatch.setenv("WORKERS_OWN", OTHER_KEY)
    sent["recipe"]["tasks"][""] = {"task_options": {"send": "<secret:WORKERS_OWN>"}}
    with pytest.raises(treadle.UserError, match="may not read"):
        setup.recipe_from(SimpleNamespace(settings=sent, files={}), SimpleNamespace(task=[]))


class Refusing(BaseHTTPRequestHandler):
    """It tells the key that it got."""

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(401)
        self.end_headers()
        self.wfile.write(f"got {self.headers['authorization']}".encode())


@pytest.mark.parametrize(
    ("host", "key", "is_named", "words"),
    [
        ("127.0.0.2", f"sk-proj-{KEY}", False, "(?s)got None.*name it in OPENAI_BASE_URL"),
        ("127.0.0.2", f"sk-{KEY}T3BlbkFJ{KEY}", False, "got None"),
        ("127.0.0.2", f"sk-proj-{KEY}", True, f"got Bearer sk-proj-{KEY}$"),
        ("127.0.0.1", f"sk-proj-{KEY}", False, f"got Bearer sk-proj-{KEY}$"),
        ("127.0.0.2", f"sk-or-{KEY}", False, f"got Bearer sk-or-{KEY}$"),
    ],
)
def test_a_key_from_openai_goes_to_no_other_machine_unasked(
    host, key, is_named, words, monkeypatch
):
    with HTTPServer((host, 0), Refusing) as server:  # to Treadle, 127.0.0.2 is another machine
        url = f"http://{host}:{server.server_port}/v1"
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setenv("OPENAI_API_KEY", key)
        monkeypatch.setenv("OPENAI_BASE_URL", url if is_named else "")
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(ProviderFailed, match=words):
            Provider(url, key).complete({})
