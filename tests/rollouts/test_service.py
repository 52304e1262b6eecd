"""`treadle rollout --serve`. The tests share one server, and the last ones give it new weights."""

import json
import os
import re
import signal
import subprocess
import weakref
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
import peft
import pytest
import tiny
import torch
import transformers
import warm
from PIL import Image

import treadle
from treadle.console.terminal import Terminal
from treadle.domains.language.build import LoadedModel
from treadle.domains.language.rollouts import jobs, runner
from treadle.domains.language.rollouts.planning import plan_rollouts
from treadle.domains.language.rollouts.routes import MAX_REQUEST_BYTES, RolloutServer
from treadle.domains.language.rollouts.serving import start_service
from treadle.gateway.api import ApiError

pytestmark = pytest.mark.slow

TOKEN = "3f9c1e7ab2d84c60a5e1"
TASK = """
import asyncio
from pathlib import Path

async def play(episode, row):
    reply = await episode.chat("say a")
    if "gate" in row:
        Path(row["gate"] + ".reached").touch()
        while not Path(row["gate"]).exists():
            await asyncio.sleep(0.1)
    await episode.chat([*reply.messages, {"role": "user", "content": "again"}])
    return 1 / row.get("divisor", 1)
"""


@pytest.fixture(scope="module")
def service(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    (folder / "task.py").write_text(TASK)
    command = ["-m", "treadle", "rollout", model_folder, "--task", "task.py:play", "--serve"]
    command += ["--port", "0", "--samples", "2", "--max-tokens", "5", "--temperature", "0.8"]
    command += ["--inline", "--dtype", "float32"]
    environment = os.environ | {"TREADLE_TOKEN": TOKEN}
    options = {"cwd": folder, "env": environment, "stderr": subprocess.PIPE, "text": True}
    with warm.Popen(command, **options) as process:
        try:
            matches = (
                re.search(r"Serving rollouts at (http://[\d.:]+)", line) for line in process.stderr
            )
            url = next(filter(None, matches))[1]
            headers = {"authorization": f"Bearer {TOKEN}"}
            with httpx.Client(base_url=url, headers=headers, timeout=300) as client:
                yield client
            process.terminate()
            assert process.wait(60) == 128 + signal.SIGTERM
        finally:
            process.kill()


def fetch(service, job, after=0):
    query = {"after": after, "wait": 60}
    return service.get(f"/jobs/{job}", params=query).raise_for_status().json()


def all_episodes(service, job, after=0):
    episodes = []
    page = {"next": after, "done": False}
    while not page["done"]:
        page = fetch(service, job, page["next"])
        episodes += page["episodes"]
    return episodes


def roll_out(service, job):
    service.put(f"/jobs/{job}", json={"rows": [{"n": 1}]}).raise_for_status()
    return all_episodes(service, job)


def gap(network, context):
    """The largest difference between the served log-probabilities and plain PyTorch's."""
    tokens = context["tokens"]
    recomputed = tiny.stock_logprobs(network, tokens[:1], tokens[1:], context["temperature"])
    chosen = torch.tensor(context["mask"][1:], dtype=torch.bool)
    return (recomputed - torch.tensor(context["logprobs"][1:]))[chosen].abs().max().item()


def test_rows_end_alone_and_a_repeated_request_counts_once(service, tmp_path):
    gate = tmp_path / "gate"
    job = {"rows": [{"gate": str(gate)}, {"divisor": 0}]}
    assert service.put("/jobs/first", json=job).json()["rows"] == 2
    page = fetch(service, "first")
    assert [
        (each["row_number"], each["reward"], each["excluded"]) for each in page["episodes"]
    ] == [(1, None, "error")] * 2
    assert not page["done"]

    assert service.put("/jobs/first", json=job).json()["ended_rows"] == 1
    assert service.put("/jobs/first", json=job | {"samples": 3}).status_code == 409
    assert fetch(service, "first") == page
    gate.touch()
    later = all_episodes(service, "first", after=2)
    assert [(each["row_number"], each["reward"]) for each in later] == [(0, 1)] * 2
    assert service.get("/jobs/first").status_code == 410
    assert service.put("/jobs/first", json=job).json()["done"]
    assert service.get("/status").json()["running_rows"] == 0


def test_a_cancelled_job_frees_all_that_it_held(service, tmp_path):
    job = {"rows": [{"n": 1}, *[{"gate": str(tmp_path / "never")}] * 3], "samples": 128}
    service.put("/jobs/long", json=job)
    assert fetch(service, "long")["ended_rows"] == 1
    for _ in range(2):
        assert service.delete("/jobs/long").json()["cancelled_rows"] == 3
        assert service.put("/jobs/long", json=job).json()["done"]
    status = service.get("/status").json()
    assert (status["waiting_rows"], status["running_rows"], status["unfetched_bytes"]) == (0, 0, 0)


def test_bad_requests_are_refused_and_start_nothing(service, tmp_path):
    picture = tmp_path / "picture.png"
    Image.new("RGB", (2, 2)).save(picture)
    rows = [{"n": 1}]
    for body, status, why in [
        ({"rows": rows, "task": "other.py:play"}, 400, "only the one that it was started with"),
        ({"rows": rows, "reward": "other.py:score"}, 400, "reward"),
        ({"rows": ["rows.jsonl"]}, 400, "rows.0"),
        ({"rows": [{"image": str(picture)}]}, 400, "names a file"),
        ({}, 400, "either rows or row_numbers"),
        ({"row_numbers": [0]}, 400, "the server has 0 rows"),
        ({"rows": rows * 4097}, 400, "4096"),
        ({"rows": rows, "samples": 257}, 400, "256"),
        ({"rows": [{"text": "a" * MAX_REQUEST_BYTES}]}, 413, "8,388,608 bytes"),
    ]:
        answer = service.put("/jobs/bad", json=body)
        assert answer.status_code == status
        assert why in answer.json()["error"]
    wrong_key = {"authorization": "Bearer no"}
    assert service.put("/jobs/bad", json={"rows": rows}, headers=wrong_key).status_code == 401
    assert service.get("/jobs/bad").status_code == 404


def test_another_host_needs_a_token(model_folder, monkeypatch):
    monkeypatch.delenv("TREADLE_TOKEN", raising=False)
    with pytest.raises(treadle.UserError, match="clients need TREADLE_TOKEN"):
        treadle.rollout(model_folder, reward="exact", serve=True, host="0.0.0.0")


def test_each_context_has_the_logprobs_of_its_version(service, model_folder, tmp_path):
    start = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    gate = tmp_path / "gate"
    service.put("/jobs/across", json={"rows": [{"gate": str(gate)}], "samples": 1})
    # This job starts later and makes more calls, so the other's first reply has ended before it.
    for episode in roll_out(service, "before"):
        assert max(gap(start, context) for context in episode["contexts"]) < 1e-4

    trained = tiny.model(initializer_range=0.3)
    trained.save_pretrained("trained", max_shard_size="40KB")
    # The configuration that the server started with stays.
    settings = {"model_type": "unknown", "auto_map": {"AutoModel": "some_module.Model"}}
    Path("trained/config.json").write_text(json.dumps(settings))
    request = {"path": str(tmp_path / "trained")}
    answer = service.put("/weights/5", json=request).raise_for_status().json()
    assert service.put("/weights/5", json=request).json() == answer
    assert service.put("/weights/5", json={"path": model_folder}).status_code == 409
    assert service.put("/weights/4", json=request).status_code == 409

    gate.touch()
    (episode,) = all_episodes(service, "across")
    old, new = episode["contexts"]
    assert (episode["version"], old["version"], new["version"]) == (0, 0, 5)
    assert new["model_id"] == answer["model_id"] != old["model_id"]
    assert max(gap(start, old), gap(trained, new)) < 1e-4 < 0.1 < gap(start, new)

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(start, config).eval()
    adapted.save_pretrained("adapter")
    service.put("/weights/6", json={"path": str(tmp_path / "adapter")}).raise_for_status()
    for episode in roll_out(service, "adapted"):
        assert episode["version"] == 6
        assert max(gap(adapted, context) for context in episode["contexts"]) < 1e-4


def test_bad_weights_are_refused_and_the_old_ones_stay(service, model_folder, tmp_path):
    before = service.get("/status").json()["version"]
    Path("pickled").mkdir()
    torch.save(tiny.model().state_dict(), "pickled/pytorch_model.bin")
    tiny.model(hidden_size=16).save_pretrained("narrow")
    tiny.model(num_hidden_layers=1).save_pretrained("shallow")
    tiny.model(num_hidden_layers=3).save_pretrained("deep")
    Path("narrow/config.json").unlink()
    Path("shallow/config.json").unlink()
    ruined = tiny.model()
    ruined.model.norm.weight.data[0] = torch.nan
    ruined.save_pretrained("ruined")
    tiny.model().save_pretrained("half")
    os.truncate("half/model.safetensors", 5000)
    for name, settings in {
        "importing": {"megatron_config": {"a": 1}, "megatron_core": "some_module"},
        "foreign": {"base_model_name_or_path": "another/base"},
    }.items():
        Path(name).mkdir()
        Path(name, "adapter_config.json").write_text(json.dumps({"r": 2} | settings))
        Path(name, "adapter_model.safetensors").touch()

    for name, why in {
        "absent": "has no folder",
        "pickled": "no pickle is loaded",
        "narrow": "cannot load",
        "shallow": "lacks 9 tensors",
        "deep": "has num_hidden_layers 3",
        "ruined": "is not finite",
        "half": "written whole",
        "importing": "sets megatron_config",
        "foreign": "is an adapter for another/base",
    }.items():
        answer = service.put("/weights/100", json={"path": str(tmp_path / name)})
        assert answer.status_code == 400, name
        assert why in answer.json()["error"]
    assert {episode["version"] for episode in roll_out(service, "after")} == {before}


def test_without_a_token_a_web_page_is_refused():
    with closing(RolloutServer("127.0.0.1", 0, token=None)) as server:
        for headers, status in [({}, 503), ({"origin": "http://localhost:3000"}, 403)]:
            assert httpx.get(f"{server.url}/status", headers=headers).status_code == status


async def two_roles(episode, row):
    for role in ("solver", "critic"):
        await episode.role(role).chat("say a")
    return 1.0


@pytest.fixture
def team(model_folder):
    """A service of two policies in this process, which only works when it is told to."""
    settings = {"task": two_roles, "policies": {"critic": {}}, "serve": True, "inline": True}
    settings |= {"samples": 1, "max_tokens": 30, "dtype": "float32", "device": "cpu"}
    with ExitStack() as stack:
        yield start_service(plan_rollouts(model_folder, {}, settings), Terminal(), stack)


def body(**fields):
    return json.dumps(fields).encode()


def test_a_reply_ends_on_its_own_weights_and_old_ones_are_freed(team, monkeypatch):
    engines = []
    build_engine = LoadedModel._build_engine

    def build_and_note(loaded):
        engine = build_engine(loaded)
        engines.append(weakref.ref(engine))
        return engine

    monkeypatch.setattr(LoadedModel, "_build_engine", build_and_note)
    networks = {0: tiny.model()}
    for version in (1, 2):
        networks[version] = tiny.model(initializer_range=0.1 * version + 0.2)
        networks[version].save_pretrained(f"v{version}")
    team.load_weights(1, body(path="v1", policy="default"))
    first = engines[-1]
    team.submit("job", body(rows=[{"n": 1}], samples=4))
    while not first().busy:
        team.step()
    team.load_weights(2, body(path="v2", policy="default"))
    assert first().busy
    team.submit("later", body(rows=[{"n": 1}]))
    while team.is_busy:
        team.step()
    assert first() is None
    assert engines[-1]() is not None

    versions = {}
    for job in ("job", "later"):
        _, lines = team.fetch(job, after=0)
        contexts = [context for line in lines for context in json.loads(line)["contexts"]]
        assert max(gap(networks[context["version"]], context) for context in contexts) < 1e-4
        versions[job] = {(context["policy"], context["version"]) for context in contexts}
    assert ("default", 1) in versions["job"]
    assert versions["later"] == {("default", 2), ("critic", 0)}


def test_rows_wait_while_episodes_are_not_fetched(team, monkeypatch):
    monkeypatch.setattr(runner, "EPISODES_AT_ONCE", 2)
    monkeypatch.setattr(jobs, "MAX_UNFETCHED_BYTES", 1)
    monkeypatch.setattr(jobs, "MAX_WAITING_BYTES", 8 * jobs.ROW_BYTES)
    request = body(rows=[{"n": 1}] * 5)
    team.submit("job", request)
    while team.is_busy:
        team.step()
    assert team.status()["waiting_rows"] == 3
    with pytest.raises(ApiError, match="Too much is waiting"):
        team.submit("second", request)

    state = {"next": 0, "done": False}
    while not state["done"]:
        team.step()
        state, _ = team.fetch("job", state["next"])
    assert state["next"] == 5
    assert team.submit("second", request)["rows"] == 5


def test_a_catalogues_rows_are_named_only_by_number(byte_model):
    settings = {"task": "textarena:Nim-v0", "data": "catalogue:3", "serve": True, "inline": True}
    settings |= {"samples": 1, "max_tokens": 2, "dtype": "float32", "device": "cpu"}
    with ExitStack() as stack:
        game = start_service(plan_rollouts(byte_model, {}, settings), Terminal(), stack)
        with pytest.raises(treadle.UserError, match="Send row_numbers"):
            game.submit("sent", body(rows=[{"seed": 1}]))
        assert game.status()["rows"] == 3
        game.submit("named", body(row_numbers=[2]))
        while game.is_busy:
            game.step()
        _, (line,) = game.fetch("named", after=0)
    episode = json.loads(line)
    assert (episode["row_number"], json.loads(episode["row"])["seed"]) == (2, 2)
    # Two tokens are no move, so the first player forfeits.
    assert json.loads(episode["role_rewards"]) == {"player0": -1, "player1": 1}
