"""Whole runs with remote workers. Most workers are threads, which spares each the start of a process."""

import ipaddress
import itertools
import json
import os
import random
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import tiny
import torch
from cryptography import x509
from nodes import eventually
from PIL import Image
from runs import assert_nothing_lost_or_repeated, episodes, staleness, warned
from safetensors.torch import load_file

import treadle
from treadle.cli.main import main
from treadle.config.recipe import LanguageRecipe
from treadle.console.terminal import Terminal
from treadle.domains.language.build import ModelPlan
from treadle.launch.remote import build_worker, setup
from treadle.lm.chat.detokenize import Detokenizer
from treadle.lm.memory.needs import Needs
from treadle.lm.metrics import reporting
from treadle.lm.metrics.records import records
from treadle.lm.model.loading import ModelFiles
from treadle.lm.rollout.specs import GroupSpec
from treadle.lm.settings import PolicySettings
from treadle.lm.trajectory import codec, group_of
from treadle.remote import payloads, retry
from treadle.remote.blocks import claim_worker_folder
from treadle.remote.client import run_worker
from treadle.remote.connection import Connection
from treadle.remote.protocol import NAME_HEADER, VERSION_HEADERS
from treadle.remote.relay import self_signed
from treadle.remote.settings import WorkerSettings

pytestmark = pytest.mark.slow

TASK = """
def play(episode, row):
    first = episode.role("first").chat(row["prompt"])
    return sum(map(ord, episode.role("second").chat(f"on {first.text}").text))
"""


def digits(completion):
    return sum(map(str.isdigit, completion)) / max(1, len(completion))


def ledger(column):
    return {
        line["name"]: line[column]
        for line in map(json.loads, Path("run/workers.jsonl").read_text().splitlines())
    }


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as own:
        return f"127.0.0.1:{own.getsockname()[1]}"


@pytest.fixture
def remote_settings(settings, monkeypatch):
    monkeypatch.setenv("TREADLE_TOKEN", "secret")
    monkeypatch.setattr(retry, "MAX_PAUSE_SECONDS", 0.2)
    lock = threading.RLock()  # transformers changes global state while it builds a model

    def alone(function):
        def wrapped(*arguments, **more):
            with lock:
                return function(*arguments, **more)

        return wrapped

    for owner, name in (
        (ModelPlan, "__init__"),
        (ModelPlan, "load"),
        (ModelFiles, "load"),
        (ModelFiles, "skeleton"),
    ):
        monkeypatch.setattr(owner, name, alone(getattr(owner, name)))
    return settings | {
        "listen": free_address(),
        "reward": digits,
        "inline": True,
        "group_timeout": 90,
    }


@pytest.fixture
def add_worker(remote_settings, tmp_path):
    defaults = {
        "cache": str(tmp_path / "cache"),
        "patience": 20,
        "dtype": "float32",
        "device": "cpu",
    }
    with ThreadPoolExecutor(8) as threads:

        def start_worker(name, scheme="http", connection_type=None, **changes):
            url = f"{scheme}://{remote_settings['listen']}"
            if connection_type is None:
                return threads.submit(treadle.worker, url, name=name, **defaults | changes)
            connection = connection_type(url, name, "secret")
            return threads.submit(work_through, connection, WorkerSettings(**defaults | changes))

        yield start_worker


def work_through(connection, settings):
    """Be a real worker, but one whose requests pass through a connection that the test has made."""
    with (
        closing(connection),
        Terminal() as terminal,
        claim_worker_folder(Path(settings.cache)) as folder,
    ):
        build = partial(build_worker.build_worker, settings, terminal)
        return run_worker(connection, settings, folder, build, terminal.say)


class Tampering(Connection):
    """A connection that lets `tamper` change each result once, on its way to the run."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.unsent_rows = {}

    def tamper(self, row, payload):
        raise NotImplementedError

    def call(self, route, request, reply_type):
        if route != "heartbeat":
            return super().call(route, request, reply_type)
        for attempt_id, payload in request.results.items():
            if attempt_id in self.unsent_rows:
                self.tamper(self.unsent_rows.pop(attempt_id), payload)
        reply = super().call(route, request, reply_type)
        self.unsent_rows |= {attempt.id: attempt.work.row for attempt in reply.new_attempts}
        return reply


def test_remote_workers_give_the_episodes_of_a_local_run_and_then_teach(
    remote_settings, add_worker
):
    remote_settings |= {"eval_data": "held-out.jsonl", "group_size": 8}
    local = treadle.train(**remote_settings | {"listen": None, "out": "local", "steps": 1})
    workers = [
        add_worker("a", relay="127.0.0.1:0", price=3600),
        add_worker("b", relay="127.0.0.1:0"),
    ]
    run = treadle.train(
        **remote_settings | {"steps": 16, "staleness": 2, "publish_every": 2, "eval_every": 7}
    )
    first = [
        {
            (e["row"], e["member"]): (e["completion"], e["reward"])
            for e in episodes(own)
            if not e["epoch"]
        }
        for own in (local, run)
    ]
    assert first[0].items() <= first[1].items()
    assert all(e["answer"] == e["prompt"][-1] for e in episodes(run, "eval"))
    assert run.metrics[0]["eval_reward"] == local.metrics[0]["eval_reward"]
    assert run.metrics[-1]["reward"] > run.metrics[1]["reward"] + 0.3
    # On a busy machine a group may end too late. It is then recorded, and not trained on.
    in_time = [episode for episode in episodes(run) if episode["end_reason"] != "stale"]
    assert max(map(staleness, in_time)) == 2
    assert max(line.get("logprob_gap") or 0 for line in run.metrics) < 1e-4
    assert [line["step"] for line in run.metrics[2:7] if line["weight_bytes"]] == [
        3,
        5,
    ]  # after the probe's
    assert {call["versions"][0][1] for e in episodes(run, "eval") for call in e["calls"]} == {
        0,
        7,
        14,
        16,
    }
    assert_nothing_lost_or_repeated(run, 8)
    assert sum(worker.result() for worker in workers) >= 16 * 2 + 4 * 8
    assert ledger("spent") == {
        "a": pytest.approx(sum(line.get("cost", 0) for line in run.metrics)),
        "b": 0,
    }
    assert treadle.plan(run)["workers"]


def test_without_staleness_a_remote_run_learns_as_a_local_one_step_for_step(
    remote_settings, add_worker, sure_model, monkeypatch
):
    # The local run rounds its weights as one that sends them does.
    monkeypatch.setattr(Needs, "has_coarse_weights", True)

    def is_wanted(completion, answer):
        return float(completion == answer.replace("many", "18"))

    # The first answer can be imitated. The second has no marks, so its row needs branches.
    rows = [{"prompt": "say c", "answer": "ccc"}, {"prompt": "count", "answer": "many"}]
    remote_settings |= {"model": sure_model, "data": rows, "reward": is_wanted}
    del remote_settings["lr"]
    local = treadle.train(**remote_settings | {"listen": None, "out": "local", "steps": 6})
    for name in "ab":
        add_worker(name, relay="127.0.0.1:0")
    remote = treadle.train(**remote_settings | {"steps": 6})
    # A learner that is kept waiting starts on part of a batch, and so sums in another order.
    for key in ("reward", "grad_norm", "lr"):
        assert [line[key] for line in remote.metrics] == pytest.approx(
            [line[key] for line in local.metrics], rel=1e-3
        )
    here, there = (
        [(e["step"], e["origin"], e["completion"], e["trained"]) for e in episodes(run)]
        for run in (local, remote)
    )
    assert sorted(there) == sorted(here)
    assert {(1, "supervised", "ccc", True), (1, "sampled", "18", True)} <= set(there)
    assert [e["completion"] for e in episodes(remote) if e["row"] == 1][:2] == ["1", "1"]
    assert max(line["logprob_gap"] for line in remote.metrics) < 1e-4
    assert not warned(remote, "barred")


def test_a_worker_quantises_its_base_as_the_run_does(remote_settings, add_worker):
    model = tiny.save("wide", hidden_size=64, intermediate_size=128)
    add_worker("a")
    run = treadle.train(**remote_settings | {"model": model, "lora_rank": 4, "quantize": "4bit"})
    assert max(line["logprob_gap"] for line in run.metrics) < 1e-4


def test_a_worker_outlives_a_restart_over_tls_and_one_with_a_wrong_token_exits_with_2(
    remote_settings, add_worker, monkeypatch
):
    Path("tls.pem").write_text(
        "".join(self_signed(x509.IPAddress(ipaddress.ip_address("127.0.0.1"))))
    )
    monkeypatch.setenv("SSL_CERT_FILE", str(Path("tls.pem").resolve()))
    worker, refusals = add_worker("a", "https"), []

    def stop(line):
        command = [
            sys.executable,
            "-m",
            "treadle",
            "worker",
            "--join",
            f"https://{remote_settings['listen']}",
        ]
        if line["step"] == 3:
            wrong = os.environ | {"TREADLE_TOKEN": "hunter2"}
            refusals.append(subprocess.run(command, env=wrong, capture_output=True, text=True))
            raise KeyboardInterrupt  # as a kill does, it leaves the checkpoint of step 2

    with pytest.raises(KeyboardInterrupt):
        treadle.train(
            **remote_settings
            | {"tls_cert": "tls.pem", "steps": 5, "checkpoint_every": 2, "lora_rank": 2},
            on_step=stop,
        )
    assert refusals[0].returncode == 2
    assert "is wrong" in refusals[0].stderr
    assert "hunter2" not in refusals[0].stderr
    run = treadle.resume("run", reward=digits, seed=0, max_tokens=5)
    assert worker.result() >= 12
    assert max(line["logprob_gap"] for line in run.metrics) < 1e-4
    assert (
        max(len(call["tokens"]) for e in episodes(run) if e["step"] > 2 for call in e["calls"]) == 5
    )
    assert_nothing_lost_or_repeated(run, 8)


def send_half_an_upload(address, name):
    host, port = address.split(":")
    headers = {"host": "x", "authorization": "Bearer secret", NAME_HEADER: name, **VERSION_HEADERS}
    head = "".join(f"{key}: {value}\r\n" for key, value in headers.items())
    with socket.create_connection((host, int(port))) as raw:
        raw.sendall(f"POST /heartbeat HTTP/1.1\r\n{head}content-length: 999\r\n\r\nhalf".encode())


def test_a_partition_and_a_worker_that_vanishes_in_mid_upload_lose_nothing(
    remote_settings, add_worker
):
    healed = threading.Event()

    class Vanishing(Connection):
        def call(self, route, request, reply_type):
            if route == "heartbeat" and request.results:
                send_half_an_upload(remote_settings["listen"], self.name)
                add_worker("cut-off", connection_type=CutOff)
                raise OSError("preempted")
            return super().call(route, request, reply_type)

    class CutOff(Connection):
        def call(self, route, request, reply_type):
            if route == "heartbeat" and request.results and not healed.is_set():
                warnings = Path("run/warnings.jsonl")
                eventually(lambda: "cut-off fell silent" in warnings.read_text(), 20)
                healed.set()
            return super().call(route, request, reply_type)

    add_worker("vanishing", connection_type=Vanishing)
    run = treadle.train(**remote_settings | {"remote": {"timeout": 1}, "staleness": 1})
    assert healed.is_set()
    assert warned(run, "vanishing fell silent")
    assert warned(run, "cut-off fell silent")
    assert run.metrics[0]["repeated"] >= 2
    assert not any("dropped" in key for line in run.metrics for key in line)
    assert_nothing_lost_or_repeated(run, 8)


def edit_a_token(episodes):
    call = episodes[0]["calls"][0]
    call["tokens"][:1] = [4 + (call["tokens"][0] + 1) % 20]
    call["logprobs"][0] = -0.01


CHEATS = {
    "token": (edit_a_token, ""),
    "shift": (
        lambda es: [
            c.update(logprobs=[p - 0.5 for p in c["logprobs"]]) for e in es for c in e["calls"]
        ],
        "log-probabilities that are not",
    ),
    "reward": (lambda es: es[0].update(reward=1.0), "has rewards"),
    "prompt": (lambda es: es[1]["calls"][0]["context"].pop(0), "is to another prompt"),
    "fewer": (lambda es: es.pop(), "has 1 episodes in place of 2"),
}


def test_cheats_are_barred_and_what_they_had_sent_before_is_not_trained_on(
    remote_settings, add_worker
):
    honest = []
    successors = dict(itertools.pairwise([*CHEATS, "honest"]))

    class Cheating(Tampering):
        def tamper(self, row, payload):
            if self.name not in CHEATS:
                return
            if self.name == "token" and not honest:
                # This one passes, and is marked so that it can be found.
                honest.append(row)
                payload[0]["calls"][0]["logprobs"][0] = -3.25
                return
            cheat, _ = CHEATS[self.name]
            cheat(payload)
            if self.name in successors:
                add_worker(successors.pop(self.name), connection_type=Cheating)

    first = add_worker("token", connection_type=Cheating)
    run = treadle.train(
        **remote_settings
        | {"verify": True, "steps": 2, "eval": {"samples": 2}, "dtype": "bfloat16"}
    )
    for name, (_, why) in CHEATS.items():
        assert any(f"worker {name} is barred" in own and why in own for own in run.warnings), name
    with pytest.raises(treadle.UserError, match="token is barred"):
        first.result()
    assert Path("run/revoked.txt").read_text().split() == list(CHEATS)
    assert run.metrics[-1]["verify_distance"] < 0.5
    assert not any(-3.25 in e["calls"][0]["logprobs"] for e in episodes(run))
    assert f"row {honest[0] + 1} " not in run.warnings[0]
    assert_nothing_lost_or_repeated(run, 8)


def test_a_verified_run_in_float32_refuses_a_worker_that_would_round_its_weights(
    remote_settings, add_worker
):
    coarse = add_worker("coarse", dtype="bfloat16")
    coarse.add_done_callback(lambda _: add_worker("a", dtype="auto"))
    run = treadle.train(**remote_settings | {"verify": True, "steps": 1})
    assert "verifies in float32" in str(coarse.exception())
    assert run.metrics[-1]["verify_distance"] < 0.01


def test_a_finer_worker_rounds_frozen_weights_as_the_verifier_has_them(
    remote_settings, add_worker, monkeypatch
):
    models, trainable = [], build_worker.trainable
    monkeypatch.setattr(
        build_worker, "trainable", lambda model: models.append(model) or trainable(model)
    )
    add_worker("a")
    treadle.train(
        **remote_settings | {"verify": True, "steps": 1, "lora_rank": 2, "dtype": "bfloat16"}
    )
    stored = load_file(Path(remote_settings["model"], "model.safetensors"))[
        "model.embed_tokens.weight"
    ]
    used = models[0].get_input_embeddings().weight
    assert used.dtype == torch.float32
    assert used.equal(stored.bfloat16().float())
    assert not used.equal(stored)


def test_a_team_s_task_runs_only_from_the_owner_s_copy(remote_settings, add_worker):
    copies = {
        "task.py": TASK,
        "mine.py": TASK.replace("\n", "\r\n"),
        "old.py": TASK + "open('ran', 'w')",
    }
    for name, text in copies.items():
        Path(name).write_bytes(text.encode())
    unnamed, outdated = add_worker("unnamed"), add_worker("outdated", task="old.py")
    unnamed.add_done_callback(
        lambda _: outdated.add_done_callback(lambda _: add_worker("a", task="mine.py:play"))
    )
    del remote_settings["reward"]
    policies = {"first": {"lora_rank": 2}, "second": {"past_of": "first", "past_versions": 1}}
    run = treadle.train(
        **remote_settings | {"task": "task.py:play", "policies": policies, "steps": 2}
    )
    assert "task.py (SHA-256" in str(unnamed.exception())
    assert "differs from old.py" in str(outdated.exception())
    assert ledger("state") == {"unnamed": "gone", "outdated": "gone", "a": "active"}
    assert not Path("ran").exists()
    assert run.metrics[-1]["grad_norm"]
    assert run.metrics[-1]["logprob_gap"] < 1e-4


def test_a_worker_on_which_a_task_fails_is_barred_and_costs_no_row(remote_settings, add_worker):
    healthy_has_joined = threading.Event()

    class Healthy(Connection):
        def call(self, route, request, reply_type):
            reply = super().call(route, request, reply_type)
            if route == "join":
                healthy_has_joined.set()
            return reply

    class Broken(Tampering):
        def tamper(self, row, payload):
            healthy_has_joined.wait(20)
            for episode in payload:
                episode["failure"] = {"reason": "error", "detail": "there is no file facts.db"}

    Path("task.py").write_text(TASK)
    add_worker("broken", task="task.py", connection_type=Broken)
    add_worker("healthy", task="task.py", connection_type=Healthy)
    run = treadle.train(
        **remote_settings
        | {"reward": [], "task": "task.py:play", "steps": 12, "prompts_per_step": 4}
    )
    assert any("broken is barred" in own and "facts.db" in own for own in run.warnings)
    assert not any(line["excluded"] for line in run.metrics)


def test_images_travel_and_a_template_s_clock_stands_still(remote_settings, add_worker, tmp_path):
    Path("data").mkdir()
    Image.new("RGB", (20, 20), "red").save("data/red.png")
    Path("data/rows.jsonl").write_text('{"prompt": "what", "image": "red.png"}')
    Path("task.py").write_text(
        "def play(episode, row): return episode.chat('so') and row['image'][:5] == 'data:'"
    )
    template = Path(model := tiny.save_seeing(tmp_path / "seeing"), "chat_template.jinja")
    template.write_text("{{ strftime_now('%f') }}" + template.read_text())
    tasks = {
        "a": {"data": "data/rows.jsonl"},
        "b": {"data": "data/rows.jsonl", "task": "task.py:play"},
    }
    add_worker("a", task="task.py")
    run = treadle.train(
        **remote_settings | {"model": model, "data": None, "tasks": tasks, "steps": 2}
    )
    assert {(e["task"], bool(e["calls"][0]["images"])) for e in episodes(run)} == {
        ("a", True),
        ("b", False),
    }
    assert all(e["reward"] == 1 for e in episodes(run) if e["task"] == "b")
    assert all(e["events"][-1]["reason"] == "finished" for e in episodes(run) if e["task"] == "b")
    assert not warned(run, "barred")


def test_a_payload_that_passes_its_checks_can_be_trained_on_and_logged():
    rng, learner, passed = random.Random(0), tiny.learner(tiny.model(), lr=0.0), 0
    group = tiny.group(
        (reward, [tiny.call([5, 6], [7, 8 + reward], [-1.0, -2.0])]) for reward in (0, 1)
    )
    for episode in group.payload:
        episode.messages = [{"role": "assistant", "content": "x"}]
    note, bounds = (
        payloads.Note(GroupSpec.of(2), "", "", {}),
        payloads.Bounds(tiny.VOCABULARY, 64, None),
    )
    junk = [None, -1, 0, 1, 10**400, 1e308, 99, "nan", 1e-40, "x", True]
    junk += [[], [0], [-1], [[0, 9]], [{}], {}, {"9": [1, 1]}, {"": 1e308}]
    for _ in range(1500):
        payload = place = json.loads(json.dumps(codec().encode(group.payload)))
        while True:
            key = rng.choice(list(place) if isinstance(place, dict) else range(len(place)))
            key = "calls" if "calls" in place and rng.random() < 0.5 else key
            if not (place[key] and isinstance(place[key], list | dict)) or rng.random() < 0.1:
                break
            place = place[key]
        place[key] = rng.choice(junk)
        try:
            kept = payloads.checked_episodes(payload, note, {"": bounds}.get, [0], group.lease)
            checked = group_of(group.lease, kept)
        except ValueError:
            continue
        passed += 1
        json.dumps(
            [learner.update([checked], 1).metrics, reporting.metrics([checked])], allow_nan=False
        )
        logged = records(lambda _: Detokenizer(str, 0), [checked], 1)
        json.dumps([record.detail for record in logged], allow_nan=False)
    assert 50 < passed < 500


@pytest.mark.parametrize("has_same_vocabulary", [False, True])
def test_a_swarm_trains_on_a_peer_s_replies_by_its_own_reward(
    remote_settings, byte_model, has_same_vocabulary
):
    address = remote_settings.pop("listen")
    peer = remote_settings | {"share_at": address, "out": "peer", "prompts_per_step": 8, "steps": 2}
    peer["reward"] = lambda completion: len(set(completion))
    runs = []

    def learn(line):
        """While the peer stands still."""
        if line["step"] == 2:
            own = {
                "peers": f"http://{address}",
                "prompts_per_step": 4,
                "algorithm": "auto",
                "correction": "f_tis",
                "steps": 4,
            }
            runs.append(
                treadle.train(
                    **remote_settings | own | ({} if has_same_vocabulary else {"model": byte_model})
                )
            )

    theirs = episodes(treadle.train(**peer, on_step=learn))
    foreign = [e for e in episodes(runs[0]) if e["origin"] == "foreign"]
    assert {(e["row"], e["completion"][:3]) for e in foreign} <= {
        (e["row"], e["completion"][:3]) for e in theirs
    }
    assert all(e["reward"] == digits(e["completion"]) for e in foreign)
    assert any(e["trained"] and e["advantage"] for e in foreign)
    assert {bool(e["calls"][0]["logprobs"]) for e in foreign} == {has_same_vocabulary}
    for line in runs[0].metrics:
        assert line["logprob_gap"] < 1e-4
        groups = [e for e in episodes(runs[0]) if (e["step"], e["member"]) == (line["step"], 0)]
        assert len(groups) == 4 + line.get("dropped/filtered", 0)
    # A peer's group is scored once, and is not widened.
    assert max(e["member"] for e in foreign) <= max(e["member"] for e in theirs)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"listen": "7000"}, "write HOST:PORT"),
        ({"listen": "0.0.0.0:7000"}, "needs TLS"),
        ({"tls_cert": "rows.jsonl"}, "must be a certificate"),
        ({"publish_every": 3, "staleness": 1}, "staleness must be at least 2"),
        ({"deterministic": True}, "cannot be deterministic"),
        ({"verify": True, "listen": None}, "Add --listen"),
        ({"verify": True, "reward": [], "task": "task.py:play"}, "a task's cannot be"),
        ({"reward": [], "task": digits}, "its own copy of a file"),
        ({"peers": "http://127.0.0.2:7000"}, "in the clear"),
        ({"group_timeout": 0.2}, "no worker was there"),
    ],
)
def test_what_cannot_work_says_why(remote_settings, changes, message):
    with pytest.raises((treadle.UserError, treadle.RunFailed), match=message):
        treadle.train(**remote_settings | changes)


def test_all_that_is_sent_to_workers_is_a_setting():
    """One that was renamed would silently stay behind, and workers would sample with its default."""
    known = LanguageRecipe.model_fields | PolicySettings.model_fields
    assert not (setup.RUN_KEYS | setup.TASK_KEYS) - known.keys()


def test_both_sides_need_a_token(remote_settings, monkeypatch, capsys):
    assert main(["token", "ann"]) == 0
    assert capsys.readouterr().out.startswith("ann.")
    monkeypatch.delenv("TREADLE_TOKEN")
    assert main(["worker", "--join", f"http://{remote_settings['listen']}"]) == 2
    with pytest.raises(treadle.UserError, match="TREADLE_TOKEN is not set"):
        treadle.train(**remote_settings)


@pytest.mark.parametrize("changes", [{"top_k": 8}, {"verify": True}])
def test_a_remote_workers_candidates_reach_the_learner(remote_settings, add_worker, changes):
    widths = []

    def loss(logprobs, advantages, sampler_candidate_logprobs):
        widths.append((sampler_candidate_logprobs.exp() > 0).sum(1).unique().tolist())
        return -advantages * logprobs

    worker = add_worker("a")
    settings = {"algorithm": "grpo", "loss": loss, "steps": 1, "staleness": 0}
    run = treadle.train(**remote_settings | settings | changes)
    worker.result(30)
    assert widths[-1] == [8]
    assert run.metrics[-1]["logprob_gap"] < 1e-4
