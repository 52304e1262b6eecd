"""`treadle serve`, as a real process, and `treadle eval --base-url`."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import scripted
import warm
from nodes import eventually
from runs import same_weights

import treadle
from treadle.runtime.storage.folder import RunFolder

pytestmark = pytest.mark.slow

RUN = treadle.Run(Path("run"))


class Client:
    def __init__(self, url, process):
        self.url, self.process, self.http = url, process, httpx.Client(base_url=url, timeout=60)

    def ask(self, **options):
        body = {
            "messages": [{"role": "user", "content": "private words"}],
            "max_tokens": 4,
            **options,
        }
        completion = self.http.post("chat/completions", json=body).raise_for_status().json()
        return completion["id"], completion["choices"][0]["message"]["content"]

    def reward(self, identity, reward):
        return self.http.post("rewards", json={"id": identity, "reward": reward}).status_code

    def teach(self, score):
        """One step's worth, and the share of digits in it."""
        steps, replies = (
            len(RUN.metrics),
            list(ThreadPoolExecutor(8).map(lambda _: self.ask(), range(16))),
        )
        assert {self.reward(identity, score(text)) for identity, text in replies} == {200}
        while len(RUN.metrics) == steps:
            self.ask()  # no request is dropped while the version changes
        return sum(digits(text) for _, text in replies) / 16


def digits(text):
    return sum(map(str.isdigit, text)) / 4


@contextmanager
def server(*flags):
    with Path("log").open("w") as log:
        process = warm.Popen(["-m", "treadle", "serve", *flags, "--port", "0"], stderr=log)
    try:
        found = eventually(
            lambda: re.search(r"http://\S+/v1", Path("log").read_text()) or process.poll()
        )
        assert process.poll() is None, Path("log").read_text()
        yield Client(found[0], process)
    finally:
        process.kill()
        process.wait()


def test_a_served_run_scores_through_its_address_as_it_does_directly(settings, monkeypatch):
    run = treadle.train(**settings, eval_data="held-out.jsonl", system="be")
    monkeypatch.setenv("TREADLE_TOKEN", "secret")
    with server("run") as client:
        with pytest.raises(treadle.RunFailed, match="No episode could be scored"):
            treadle.evaluate(run, base_url=client.url, provider_model="any")
        monkeypatch.setenv("OPENAI_API_KEY", "secret")
        remote = treadle.evaluate(run, base_url=client.url, provider_model="any")
        client.http.headers["x-api-key"] = "secret"
        assert client.ask(top_p=1e-300)[1] == client.ask(temperature=0)[1]
        client.process.terminate()
        assert client.process.wait(30) == 143
    last = run.metrics[-1]
    assert (remote["reward"], remote["completion_tokens"]) == (
        last["eval_reward"],
        last["eval_completion_tokens"],
    )


def test_a_tool_task_runs_against_another_provider(monkeypatch):
    def task(episode, row):
        return episode.run("go", [lambda number: number + 1]).text == "<tool_result>3</tool_result>"

    def reply(context):
        return (
            re.findall("<tool_result>.*</tool_result>", context)
            or [scripted.call("lambda", number=2)]
        )[0]

    with scripted.serving(scripted.sampler(reply), key=None) as url:
        assert (
            treadle.evaluate(
                "theirs", base_url=f"{url}/v1", task=task, data="seeds:2", processes=1
            )["reward"]
            == 1
        )


def test_a_provider_that_fails_is_no_zero_even_if_the_agent_gives_up_quietly():
    def task(episode, row):
        with suppress(ValueError):
            return len(
                episode.chat(episode.chat("hi").messages, stop=list("abcdefghijklmnopq")).text
            )
        return 0

    with (
        scripted.serving(scripted.sampler(["ok"]), key=None) as url,
        pytest.raises(treadle.RunFailed),
    ):
        treadle.evaluate("theirs", base_url=f"{url}/v1", task=task, data="seeds:1", processes=1)


def test_it_learns_from_rewards_also_for_replies_from_before_a_kill(model_folder):
    flags = model_folder, "--learn", "--out", "run", "--lr", "0.01", "--dtype", "float32"
    with server(*flags) as client:
        shares = [client.teach(digits) for _ in range(12)]
        old = [client.ask(temperature=0) for _ in range(16)]
        assert client.reward(old[0][0], 1e200) == 400
        assert [client.reward(old[0][0], reward) for reward in (1, 1, 0)] == [200, 200, 409]
        assert client.reward("x", 1) == 404
        assert eventually(lambda: RunFolder(RUN.path).steps_saved() == 12)
    assert sum(shares[-3:]) > sum(shares[:3]) + 0.5
    assert RUN.metrics[0]["logprob_gap"] < 1e-4
    with server(*flags, "--steps", "13") as client:
        assert {client.reward(identity, 0) for identity, _ in old[1:]} == {200}
        assert client.process.wait(60) == 0
    assert [line["step"] for line in RUN.metrics] == list(range(1, 14))
    assert RUN.metrics[-1]["reward"] == 1 / 16
    assert RUN.metrics[-1]["logprob_gap"] < 1e-4
    with pytest.raises(treadle.UserError, match="treadle serve command again"):
        treadle.resume("run")


def test_a_version_that_fails_the_held_out_rows_is_undone_and_no_traffic_is_kept_if_so_asked(
    settings,
):
    Path("reward.py").write_text(
        "import os\ndef bar(completion): return 0 if os.path.exists('fail') else 1"
    )
    flags = (
        "--learn",
        "--out",
        "run",
        "--eval-data",
        "rows.jsonl",
        "--reward",
        "reward.py:bar",
        "--max-tokens",
        "4",
    )
    with server(
        settings["model"], *flags, "--no-log-traffic", "--lr", "0.01", "--steps", "1"
    ) as client:
        for identity, text in [client.ask() for _ in range(16)]:
            client.reward(identity, digits(text))
        assert client.process.wait(60) == 0
    shutil.copytree("run", "first")
    Path("fail").touch()
    with server(settings["model"], *flags, "--no-log-traffic", "--lr", "0.01") as client:
        client.teach(digits), client.teach(digits)
        client.reward(client.ask()[0], 1)
        client.process.terminate()
        assert client.process.wait(60) == 143
    assert [line["promoted"] for line in RUN.metrics] == [1, 0, 0]
    assert all(line["grad_norm"] for line in RUN.metrics)
    assert same_weights("first", "run")
    stored = b"".join(path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    assert b"private words" not in stored
    assert not Path("run/traffic.db").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"host": "127.0.0.2"}, "TREADLE_TOKEN"),
        ({"lr": 0.1}, "only with --learn"),
        ({"learn": True}, "--out"),
        ({"learn": True, "out": "run", "workers": 2}, "does not apply"),
    ],
)
def test_a_mistake_is_named(model_folder, options, words, monkeypatch):
    monkeypatch.delenv("TREADLE_TOKEN", raising=False)
    with pytest.raises(treadle.UserError, match=words):
        treadle.serve(model_folder, port=0, **options)
