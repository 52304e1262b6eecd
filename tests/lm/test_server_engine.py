import copy
import json
import shlex
import subprocess
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import tiny
import torch
import warm
from popular_models import needs_of, plan_for

import treadle
from treadle.domains.language.servers import plan_server
from treadle.lm.engine.requests import Request, Sampling, StopChecker
from treadle.lm.engine.server import engine as server_engine
from treadle.lm.engine.server.backends import ServerLaunch
from treadle.lm.engine.server.streams import Streams
from treadle.lm.settings import EngineSettings

pytestmark = pytest.mark.slow

PROMPT = [0, 5, 6, 7, 8]


@pytest.fixture
def program(tmp_path):
    script = Path(tiny.__file__).with_name("stand_in_server.py")
    (path := tmp_path / "a program").write_text(
        f'#!/bin/sh\nLAUNCHED_PID=$$ exec {shlex.join([*warm.python(), str(script)])} "$@"\n'
    )
    path.chmod(0o755)
    return str(path)


def launched():
    return json.loads(Path("launched").read_text())


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_generation_goes_on_through_new_weights_and_the_servers_death(
    program, model_folder, monkeypatch
):
    model, settings = tiny.model(), EngineSettings(engine="vllm", server={"program": program})
    launch = ServerLaunch(model_folder, True, "float32", 512, 0, 1, 0.3, unties_head=True)
    stop_checker, first = StopChecker((), tiny.tokenizer().decode), copy.deepcopy(model)
    with closing(
        server_engine.ServerEngine(model, tiny.tokenizer(), settings, launch, stop_checker)
    ) as engine:
        engine.load(tiny.publish(model))
        free, again, other = tiny.finish(engine, [Request(PROMPT, 12, seed) for seed in (1, 1, 2)])
        assert free.tokens == again.tokens != other.tokens
        (stopped,) = tiny.finish(
            engine, [Request(PROMPT, 12, 1, stop=(stop_checker.decode(free.tokens[4:7]),))]
        )
        assert (stopped.tokens, stopped.end_reason) == (free.tokens[:7], "stop")

        streams, open_stream = [], Streams.open
        monkeypatch.setattr(
            Streams, "open", lambda *args: streams.append(open_stream(*args)) or streams[-1]
        )
        ahead = engine.generate(Request(PROMPT, 3, 0))
        engine.step()
        wait_until(streams[0].reader.done)
        engine.load(tiny.publish(model))
        assert engine.step() == [ahead]

        long, dropped = (
            engine.generate(Request(PROMPT, 400, seed, Sampling(0.7))) for seed in (0, 1)
        )
        wait_until(lambda: engine.step() or long.tokens)
        engine.abort(dropped)
        for parameter in model.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
        engine.load(tiny.publish(model, step=1))
        engine.step()
        before, first_life = len(long.tokens), launched()["pid"]
        wait_until(lambda: engine.step() or len(long.tokens) > before)
        Path("die").touch()
        tiny.finish(engine, [])

        assert launched()["pid"] != first_life
        assert "restarted" in long.notices[0]
        assert (long.versions, len(long.tokens), dropped.end_reason) == (
            [(0, 0), (before, 1)],
            400,
            None,
        )
        old, new = (tiny.stock_logprobs(each, PROMPT, long.tokens, 0.7) for each in (first, model))
        assert long.logprobs == pytest.approx(
            [*old[:before].tolist(), *new[before:].tolist()], abs=1e-4
        )

        Path("refuse").touch()
        with pytest.raises(treadle.RunFailed, match="status 400"):
            tiny.finish(engine, [Request(PROMPT, 5, 0)])
        Path("refuse").rename("hang")
        monkeypatch.setattr(server_engine, "MAX_RESTARTS", 0)
        engine.timeout = 0.5
        with pytest.raises(treadle.RunFailed, match="no token within"):
            tiny.finish(engine, [Request(PROMPT, 5, 0)])
    assert not psutil.pid_exists(launched()["pid"])
    assert not Path(launched()["flags"]["uds"]).parent.exists()


@pytest.mark.parametrize(("engine", "lora_rank"), [("vllm", 0), ("vllm", 4), ("sglang", 0)])
def test_a_run_samples_in_a_server_and_agrees_with_it_after_updates(
    settings, program, engine, lora_rank
):
    server = {
        "program": program,
        "tensor_parallel": 2,
        "args": "--dtype=auto '--note=a b'",
        "env": {"MARK": 1},
    }
    gaps = []

    def loss(logprobs, advantages, candidate_logprobs, sampler_candidate_logprobs):
        gaps.append((candidate_logprobs - sampler_candidate_logprobs).detach().abs())
        return -advantages * logprobs

    if not lora_rank:
        settings["loss"] = loss
    run = treadle.train(
        **settings, engine=engine, server=server, lora_rank=lora_rank, temperature=0.8
    )
    if not lora_rank:
        assert gaps[-1].shape[1] == 8
        assert gaps[-1].max() < 1e-4
    assert all(line["grad_norm"] > 0 for line in run.metrics)
    assert all(line["logprob_gap"] < 1e-4 for line in run.metrics)
    flags = launched()["flags"]
    assert (flags["dtype"], flags["note"], launched()["mark"]) == ("auto", "a b", "1")
    assert flags["tensor-parallel-size" if engine == "vllm" else "tp-size"] == "2"
    assert not psutil.pid_exists(launched()["pid"])
    Path(program).unlink()
    assert treadle.evaluate(run.path, data="rows.jsonl")["rows"] == 8


@pytest.mark.parametrize("name", ["vllm", "sglang"])
def test_a_server_that_shares_a_gpu_sleeps_and_takes_weights_from_memory(program, name):
    model, settings = tiny.model("qwen3"), EngineSettings(engine=name, server={"program": program})
    launch = ServerLaunch(tiny.save("base", "qwen3"), True, "float32", 512, 0, 1, 0.3)
    launch = replace(launch, sleeps=True, unties_head=True)
    stop_checker = StopChecker((), tiny.tokenizer().decode)
    with closing(
        server_engine.ServerEngine(model, tiny.tokenizer(), settings, launch, stop_checker)
    ) as engine:
        engine.load(tiny.publish(model))
        generation = engine.generate(Request(PROMPT, 20, 0))
        engine.step()
        engine.sleep()
        assert Path("asleep").exists()
        engine.load(tiny.publish(model, 1))
        tiny.finish(engine, [])
    expected = tiny.stock_logprobs(model, PROMPT, generation.tokens)
    assert generation.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    assert len(generation.tokens) == 20
    folder = Path(Path("weights came from").read_text()).parent
    assert folder.is_relative_to("/dev/shm") == Path("/dev/shm").is_dir()
    assert not folder.exists()


def test_a_servers_share_and_context_follow_from_the_model(program):
    def plan(name, way, card, context):
        warnings, needs = [], plan_for(needs_of(name), way, card).needs
        settings = EngineSettings(engine="vllm", server={"program": program})
        launch, memory = plan_server(
            settings, replace(needs, has_server=True), context, warnings.append
        )
        room = launch.memory_share * card * 1e9
        assert launch.sleeps
        assert room > needs.model_bytes + launch.context * needs.cache_per_token
        assert room + memory.fixed - memory.server_bytes < card * 1e9
        return launch.context, warnings

    assert plan("Llama-3.1-8B", "LoRA", 80, 131_072) == (131_072, [])
    assert plan("Qwen3-4B", "all weights", 80, 40_960) == (40_960, [])
    context, (warning,) = plan("Qwen3-4B", "LoRA", 24, 262_144)
    assert f"a context of {context:,} tokens" in warning
    with pytest.raises(treadle.UserError, match="Use --engine builtin"):
        plan("Llama-3.1-8B", "LoRA", 24, 8192)


def test_a_server_ends_when_its_run_is_killed(program, model_folder):
    command = ["-m", "treadle", "serve", model_folder, "--port=0", "--engine=vllm"]
    with warm.Popen(
        [*command, f"--set=server.program={program}"], stderr=subprocess.DEVNULL
    ) as run:
        try:
            wait_until(lambda: Path("launched").exists() and Path("launched").read_text())
            server = psutil.Process(launched()["pid"])
        finally:
            run.kill()
    wait_until(lambda: not Path(launched()["flags"]["uds"]).parent.exists())
    assert not server.is_running() or server.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"server": {"program": "nowhere/vllm"}}, "no program 'nowhere/vllm'"),
        (
            {"server": {"args": ["--wrong"]}},
            r"vLLM did not start: it ended with status 1\.\n.*unrecognized arguments",
        ),
        ({"server": {"env": {"A=B": "1"}}}, "server.env"),
        ({"temperature": 2.5}, "temperature cannot be 2.5"),
        ({"eval": {"temperature": 2.5}}, "eval.temperature cannot be 2.5"),
        ({"deterministic": True}, "cannot be deterministic"),
        ({"workers": 1, "device": "auto", "server": {"tensor_parallel": 2}}, "Make them equal"),
    ],
)
def test_a_server_that_cannot_work_is_explained(settings, program, changes, message):
    server = {"program": program} | changes.get("server", {})
    with pytest.raises(treadle.UserError, match=message):
        treadle.train(**settings | changes | {"server": server}, engine="vllm")


def test_a_recipes_program_is_relative_to_the_recipe(settings, program):
    Path("sub").mkdir()
    Path("sub/recipe.toml").write_text(
        'engine = "vllm"\nserver = { program = "../a program", args = "--wrong" }'
    )
    with pytest.raises(treadle.UserError, match="unrecognized arguments"):
        treadle.train("sub/recipe.toml", **settings)
