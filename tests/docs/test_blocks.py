"""Follows each page as its reader would, with tiny models and runs of a few steps."""

import csv
import io
import json
import os
import re
import secrets
import shlex
import shutil
import sqlite3
import subprocess
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, chdir, closing, suppress
from pathlib import Path

import gguf
import httpx
import pytest
import tomli_w
import warm
from docs.manual import PAGES, blocks
from gguf_servers import free_port
from pools import without_processes

import treadle
from docs import project
from treadle.cli.main import load_command, main
from treadle.config.recipe import ControlRecipe
from treadle.control.settings import OFFLINE
from treadle.launch import training
from treadle.launch.first_checks import check_run_settings
from treadle.launch.recipes import load_recipes
from treadle.launch.single_run import train_run
from treadle.launch.studies import seeds, trials
from treadle.tasks.catalogues.table import is_catalogue_task

pytestmark = pytest.mark.slow

INSTALLING = ("pip", "make", "source", "openssl")
# These need other machines or programs, so only their settings are checked.
# tests/cluster and tests/remote run the like.
ELSEWHERE = re.compile(
    r"--workers|--ray|vllm|sglang|0\.0\.0\.0|--join https|\[cluster]|reward_options\.judge"
)
# What a snippet defines, and the settings under which it is then used.
USES = {
    "solve": ("task", project.RECIPE | {"reward": None}),
    "play": ("task", project.RECIPE | {"reward": None}),
    "reward": ("reward", project.RECIPE),
    "shortest": ("reward", project.RECIPE),
    "Encoder": ("encoder", {"env": "Pendulum-v1"}),
    "act": ("guide", {"env": "Pendulum-v1", "algorithm": "sac"}),
    "PID": ("guide", {"env": "Pendulum-v1", "algorithm": "sac"}),
}
REST_OF_A_RECIPE = {  # by a key of the part that is shown
    "env": {},
    "columns": {},
    "stages": {},
    "tasks": {"model": project.SMALL},
    "policies": {"model": project.SMALL, "data": "train.jsonl", "task": "task.py:play"},
}
SEEING = {"model": "HuggingFaceTB/SmolVLM-256M-Instruct"}
SEEING["data"] = [{"prompt": "What is this?", "image": "pictures/1.png", "answer": "red"}] * 4


def shortened(recipe):
    steps = recipe.steps or 2
    small = {"steps": steps if steps < 5 else 2 + steps // 40}  # a longer run stays longer
    if isinstance(recipe, ControlRecipe):
        small |= {"env_steps": None, "eval_episodes": 1, "hidden": [8]}
        small["validation_episodes"] = min(1, recipe.validation_episodes)
        if recipe.algorithm in OFFLINE:
            # This also shortens the cloning that comes before step 1.
            small["updates_per_step"] = 2
        else:
            small["rollout_steps"] = 8
    else:
        small |= {
            "epochs": None,
            "prompts_per_step": 2,
            "group_size": 4,
            "max_tokens": 6,
            "dtype": "float32",
        }
        small |= {"processes": 1, "processor_kwargs": {}}
        if recipe.eval_data == "seeds:100":
            small["eval_data"] = "seeds:4"
        if is_catalogue_task(recipe.task):
            small |= {"holdout": 6, "inline": True}
    return recipe.model_copy(update=small)


class Reader(ExitStack):
    """Has a method for each language of block."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.monkeypatch, self.listening = monkeypatch, None
        self.ports = {port: str(free_port()) for port in ("7000", "7010", "7011", "8000")}
        self.server, self.background = (
            self.enter_context(ExitStack()),
            self.enter_context(ThreadPoolExecutor()),
        )

    def follow(self, language, text):
        text = text.replace("https://example.com", "http://127.0.0.1:8000")
        text = re.sub(
            rf"(?<=127.0.0.1:)({'|'.join(self.ports)})", lambda port: self.ports[port[0]], text
        )
        # The others are output, files of the project, and a manifest for Kubernetes.
        if language not in ("", "csv", "yaml"):
            getattr(self, language)(text)

    def sh(self, text):
        lines = re.split(r"\n| && ", text.replace("\\\n", ""))
        if "#SBATCH" in text:
            lines = [line.removeprefix("exec ") for line in lines if "treadle" in line]
        for line in lines:
            name, *words = shlex.split(re.sub(r"^\w+=\S+ ", "", line), comments=True) or ["pip"]
            if name not in INSTALLING:
                getattr(self, name)(*words)

    def export(self, assignment, *_):
        self.monkeypatch.setenv(assignment.partition("=")[0], secrets.token_hex(24))

    def cd(self, folder):
        for name in (*project.CODE, "demonstrations"):
            Path(folder, name).symlink_to(Path(name).resolve())
        self.monkeypatch.chdir(folder)

    def sqlite3(self, path, query):
        with closing(sqlite3.connect(path)) as database:
            assert database.execute(query).fetchall()

    def curl(self, url, _, body):
        if "chatcmpl-..." in body:
            chat = {"messages": [{"role": "user", "content": "Hello"}]}
            answer = httpx.post(url.replace("rewards", "chat/completions"), json=chat, timeout=120)
            body = body.replace("chatcmpl-...", answer.json()["id"])
        httpx.post(url, content=body, timeout=120).raise_for_status()

    def treadle(self, *words):
        if ELSEWHERE.search(" ".join(words)):
            # This raises a UserError for a word that the command does not take.
            load_command(words[0]).make_context(words[0], list(words[1:]))
        elif words[0] == "serve":
            self.start(*words, "--max-tokens", "4", page="/v1/models")
        elif "--serve" in words:
            self.start(*words, page="/status")
        elif words[0] == "ui" and "--report" not in words:
            self.start(*words, page="/api/runs")
        elif "--listen" in words:
            self.listening = self.background.submit(main, words)
        elif words[0] == "chat":
            self.monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
            assert main(words) == 0
        elif words[0] == "worker":
            warm.run(["-m", "treadle", *words], check=True, timeout=300)
            assert self.listening.result(300) == 0
        else:
            assert main([*words, *["--max-tokens", "4"] * ("--base-url" in words)]) == 0, words
        if words[0] == "init":
            project.cut_short(words[1])

    def start(self, *words, page):
        self.server.close()
        command = ["-m", "treadle", *words, "--port", self.ports["8000"]]
        self.server.callback((process := self.server.enter_context(warm.Popen(command))).kill)
        deadline = time.monotonic() + 300
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                return httpx.get(f"http://127.0.0.1:{self.ports['8000']}{page}").raise_for_status()
            time.sleep(0.2)
        pytest.fail(f"{words} did not answer")

    def python(self, text):
        if named := re.match(r"# (\w+\.py)", text):
            return Path(named[1]).write_text(text)
        exec(project.GIVEN + text, names := {"__name__": "__main__"})
        if "Sandbox" in text and not (shutil.which("bwrap") or os.environ.get("CI")):
            pytest.skip("bubblewrap is not installed")
        for name in USES.keys() & names.keys() if "treadle.train" not in text else ():
            key, settings = USES[name]
            treadle.train(**settings | {key: names[name]} | (SEEING if '"image"' in text else {}))
        return None

    def c(self, text):
        Path("shown.c").write_text(text)
        subprocess.run(["gcc", "-std=c99", "-Wall", "-Werror", "-c", "shown.c"], check=True)

    def toml(self, text):
        shown = tomllib.loads(text)
        rest = next(
            (rest for key, rest in REST_OF_A_RECIPE.items() if key in shown), project.RECIPE
        )
        Path("shown.toml").write_text(tomli_w.dumps(rest | shown))
        if ELSEWHERE.search(text):
            check_run_settings(*load_recipes("shown.toml", {}).values())
        else:
            treadle.train("shown.toml")

    def json(self, text):
        treadle.train(**project.RECIPE | SEEING | {"data": [json.loads(text)] * 4})


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("project")):
        project.make()
    return folder


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page) and page.stem != "benchmarks"],
    ids=lambda page: page.name,
)
def test_what_a_page_shows_works(page, files, monkeypatch):
    """No episode of any of the page's runs may fail either."""
    shutil.copytree(files, ".", dirs_exist_ok=True)
    home = Path.cwd()
    monkeypatch.setattr(
        training,
        "load_recipes",
        lambda *given: {name: shortened(own) for name, own in load_recipes(*given).items()},
    )
    if page.stem == "tuning":
        shorten_studies(monkeypatch)
    project.catch_up("".join(text for _, text in blocks(page)))
    if page.stem == "table-to-model":
        tables = [text for language, text in blocks(page) if language == "csv"]
        for name, text in zip(("tickets", "checked", "new"), tables, strict=True):
            Path(f"{name}.csv").write_text(text)
    with Reader(monkeypatch) as reader:
        for language, text in blocks(page):
            reader.follow(language, text)
    for run in (treadle.Run(path.parent) for path in home.rglob("metrics.jsonl")):
        for line in run.metrics:
            assert not line.get("excluded"), run.warnings
            assert not line.get("eval_excluded"), run.warnings
    if page.stem == "table-to-model":
        assert_labelled_and_exported()


def shorten_studies(monkeypatch):
    without_processes(monkeypatch)
    for module in (seeds, trials):
        monkeypatch.setattr(
            module,
            "train_run",
            lambda stages, on_step: train_run({"": shortened(stages[""])}, on_step),
        )


def assert_labelled_and_exported():
    with Path("labelled.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["id"] for row in rows] == ["101", "102"]
    assert {row["prediction"] for row in rows} <= {"billing", "delivery"}
    (model,) = Path("tickets-gguf").glob("*.gguf")
    template = gguf.GGUFReader(model).get_field("tokenizer.chat_template").contents()
    assert "billing, delivery" in template
