"""What a run insists on once other machines can reach it. To Treadle, 127.0.0.2 is such an address."""

import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import tomli_w
import transformers

import treadle
from treadle.cli.main import main
from treadle.config.files import stored_values, write_recipe
from treadle.config.recipe import LanguageRecipe
from treadle.launch.recipes import load_recipes
from treadle.launch.remote import setup
from treadle.remote.settings import WorkerSettings

OPEN = {"listen": "127.0.0.2:7000", "plain_http": True}


@pytest.fixture(autouse=True)
def _token(monkeypatch):
    monkeypatch.setenv("TREADLE_TOKEN", "3f9c1a7be04d58267c1e90ab")


@pytest.mark.parametrize(
    "command",
    [
        "ui --host 127.0.0.2 --port 0",
        "serve MODEL --host 127.0.0.2 --port 0",
        "train --model MODEL --listen 127.0.0.2:7000 --plain-http",
        "train --model MODEL --reward exact --share-at 127.0.0.2:7000 --plain-http",
        "worker --join http://127.0.0.1:7000 --relay 127.0.0.2:7001",
    ],
)
def test_every_server_refuses_a_guessable_token(command, model_folder, monkeypatch, capsys):
    monkeypatch.setenv("TREADLE_TOKEN", "change-this-token-please")
    assert main(command.replace("MODEL", str(model_folder)).split()) == 2
    assert "could be guessed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--listen 127.0.0.2:7000", "are verified"),
        ("--listen 127.0.0.2:7000 --no-verify", "are trusted"),
        ("--listen 127.0.0.1:7000", "are not verified"),
        ("--listen 127.0.0.1:7000 --verify", "are verified"),
    ],
)
def test_check_says_whether_workers_are_verified(settings, flags, said, capsys):
    assert (
        main(f"check --data rows.jsonl --reward exact --inline --plain-http {flags}".split()) == 0
    )
    assert f"Remote workers {said}" in capsys.readouterr().out


def test_what_cannot_be_verified_needs_the_users_word(settings):
    config = transformers.AutoConfig.for_model("mixtral", **tiny.SIZES, num_local_experts=2)
    config.save_pretrained("experts")
    tiny.tokenizer().save_pretrained("experts")
    for changes, words in [
        ({"reward": [], "task": "task.py:play"}, "a task's cannot be"),
        ({"eval": {"top_k": 5}}, "top_k"),
        ({"model": "./experts"}, "mixture of experts"),
    ]:
        with pytest.raises(
            treadle.UserError, match=f"so workers are verified.*{words}.*--no-verify"
        ):
            treadle.check(**settings | OPEN | changes)


@pytest.mark.parametrize("in_stages", [False, True])
def test_trust_lasts_through_a_resume_but_an_older_runs_default_is_no_trust(settings, in_stages):
    def verifies():
        return list(load_recipes(path, {}).values())[-1].verifies

    path = Path("recipe.toml")
    values = stored_values(load_recipes(None, settings | OPEN | {"verify": False})[""])
    del values["stages"]
    write_recipe(
        path, {"model": values.pop("model"), "stages": [values]} if in_stages else values, {}
    )
    assert not verifies()
    stored = tomllib.loads(path.read_text())
    path.write_text(tomli_w.dumps(stored | {"treadle": {"format": 1}}))
    assert verifies()


def test_a_worker_is_refused_if_a_module_that_its_task_imports_differs(settings):
    for folder, points in [
        ("run", b"POINTS = 1\n"),
        ("same", b"POINTS = 1\r\n"),
        ("other", b"POINTS = 2\n"),
    ]:
        Path(folder).mkdir()
        Path(folder, "game.py").write_text(
            "import rules\ndef play(episode, row):\n    return rules.POINTS"
        )
        Path(folder, "rules.py").write_bytes(points)
    recipe = LanguageRecipe(**settings | {"reward": [], "task": "run/game.py:play"})
    sent, _ = setup.describe(recipe, {settings["model"]: settings["model"]}, {})
    offer = SimpleNamespace(settings=sent, files={})
    accepted = setup.recipe_from(offer, WorkerSettings(task=["same/game.py"]))
    assert accepted.tasks[""]["task"] == f"{Path('same/game.py').resolve()}:play"
    with pytest.raises(treadle.UserError, match="imports a module that differs"):
        setup.recipe_from(offer, WorkerSettings(task=["other/game.py"]))
