"""Whole runs of teams."""

import asyncio
import json
from pathlib import Path

import httpx
import pytest
import tiny
import torch
import transformers
from runs import episodes, warned
from scripted import sampler, serving

import treadle
from treadle.cli.main import main
from treadle.lm.engine.engine import LocalEngine

pytestmark = pytest.mark.slow


@pytest.fixture
def team(settings):
    del settings["reward"]
    return settings | {"inline": True, "task": relay}


def digits(reply):
    return sum(map(str.isdigit, reply.text)) / max(1, len(reply.text))


def relay(episode, row):
    first = episode.role("first").chat(row["prompt"])
    second = episode.role("second").chat(f"on {first.text}")
    episode.role("first").reward = digits(first)
    return 1 - digits(second)


def mean(lines, key):
    return sum(line[key] for line in lines) / len(lines)


def test_two_adapters_on_one_base_learn_opposite_things_and_resume_and_evaluate(
    team, monkeypatch, capsys
):
    bases, build = [], LocalEngine.__init__
    monkeypatch.setattr(
        LocalEngine,
        "__init__",
        lambda self, runner, *more: bases.append(runner.model) or build(self, runner, *more),
    )
    adapter = {"lora_rank": 8, "lr": 2e-2}
    team |= {
        "roles": {"first": "a"},
        "policies": {"a": adapter, "second": adapter | {"temperature": 0.8}},
    }
    treadle.train(
        **team | {"steps": 10, "group_size": 8, "eval_data": "held-out.jsonl", "staleness": 1}
    )
    assert len(bases) == 2
    assert len({model.get_input_embeddings().weight.data_ptr() for model in bases}) == 1
    run = treadle.resume("run", task=relay, steps=20)
    assert mean(run.metrics[-3:], "role/first/reward") > 0.6
    assert mean(run.metrics[-3:], "role/second/reward") > 0.9
    assert max(line.get("logprob_gap") or 0 for line in run.metrics) < 1e-4
    assert run.metrics[2]["policy/a/logprob_gap"] is not None
    assert [(c["role"], c["policy"], c["temperature"]) for c in episodes(run)[0]["calls"]] == [
        ("first", "a", 1.0),
        ("second", "second", 0.8),
    ]
    assert {path.name for path in run.model_path.iterdir()} == {"a", "second", "metrics.json"}
    transformers.AutoModelForCausalLM.from_pretrained(run.model_path / "a")
    scores = treadle.evaluate(run, task=relay)
    assert scores["role/first/reward"] == pytest.approx(run.metrics[-1]["eval_role/first/reward"])
    with pytest.raises(treadle.UserError, match=r"policies\.a\.lora_rank = 8"):
        treadle.resume(run, task=relay, policies={"a": {"lora_rank": 4}})
    assert main(["export", "run", "--out", "one"]) == 2
    assert "Name one: run/model/a" in capsys.readouterr().err


def test_a_mix_of_models_a_provider_sub_agents_and_the_gateway(team, byte_model):
    async def ask_expert(episode):
        async with httpx.AsyncClient(
            headers={"authorization": f"Bearer {episode.api_key}"}
        ) as client:
            body = {"model": "treadle/expert", "messages": [{"role": "user", "content": "help"}]}
            return (await client.post(f"{episode.base_url}/chat/completions", json=body)).json()

    async def task(episode, row):
        plan = await (planner := episode.role("planner")).chat(row["prompt"])
        first, _, advice = await asyncio.gather(
            planner.role("worker").chat("one"),
            planner.role("frozen").chat("two"),
            ask_expert(planner),
        )
        assert advice["choices"][0]["message"]["content"] == "fine"
        return sum(map(ord, plan.text + first.text))

    with serving(sampler(lambda _: "fine"), key=None) as url:
        policies = {
            "worker": {
                "model": Path(byte_model),
                "lr": 1e-3,
                "max_tokens": 3,
                "algorithm": "dr_grpo",
            },
            "frozen": {"frozen": True},
            "expert": {"base_url": f"{url}/v1", "model": "theirs"},
        }
        run = treadle.train(
            **team | {"task": task, "inline": False, "policies": policies, "steps": 2}
        )
    assert not run.metrics[-1]["excluded"]
    assert run.metrics[-1]["logprob_gap"] < 1e-4
    assert {path.name for path in run.model_path.iterdir()} == {"default", "worker", "metrics.json"}
    assert all(run.metrics[-1][f"policy/{name}/grad_norm"] for name in ("default", "worker"))
    episode = episodes(run)[-1]
    assert {call["role"]: (call["policy"], call["caller"]) for call in episode["calls"]} == {
        "planner": ("default", None),
        **{name: (name, 0) for name in policies},
    }
    assert len(episode["conversations"]) == 4
    assert episode["roles"]["frozen"]["advantage"] is None


def test_self_play_meets_earlier_weights_and_is_scored_against_the_start(team):
    team |= {
        "policies": {"second": {"past_of": "default", "past_every": 2, "past_versions": 1}},
        "eval_data": "held-out.jsonl",
    }
    run = treadle.train(**team | {"steps": 2})
    second = transformers.AutoModelForCausalLM.from_pretrained(run.model_path / "default")
    run = treadle.resume(run, task=relay, steps=4)
    for stock, episode in ((second, episodes(run)[-1]), (tiny.model(), episodes(run)[0])):
        call = episode["calls"][1]
        expected = tiny.stock_logprobs(stock, call["context"], call["tokens"])
        assert call["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
    call = episodes(run, "eval")[-1]["calls"][1]
    assert call["tokens"][0] == tiny.model()(torch.tensor([call["context"]])).logits[0, -1].argmax()
    assert treadle.evaluate(run, task=relay)["reward"] == pytest.approx(
        run.metrics[-1]["eval_reward"]
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"roles": {"first": "aa"}, "policies": {"aaa": {}}}, "no policy 'aa'. Did you mean 'aaa'"),
        (
            {"policies": {"a": {"lorarank": 2}}},
            "policies.a: there is no setting 'lorarank'. Did you mean",
        ),
        ({"policies": {"a": {"group_size": 2}}}, "shared by all policies"),
        ({"policies": {"a": {"algorithm": "dapo"}}}, "dapo sets keep"),
        ({"policies": {"a": {"loss": "clipp"}}}, "policies.a: There is no loss"),
        (
            {"policies": {"a": {"frozen": True, "lr": 0.1}}},
            "lr does not apply to a policy that is frozen",
        ),
        (
            {"policies": {"a": {"frozen": True, "temperature": 3}}},
            "policies.a: temperature cannot be 3",
        ),
        ({"policies": {"a": {"base_url": "http://127.0.0.1:1/v1"}}}, "policies.a has no model"),
        ({"policies": {"a": {"past_of": "b"}}}, "past_of must name a trained policy"),
        ({"policies": {"default": {"frozen": True}}}, "nothing to train"),
        ({"policies": {"../a": {}}}, "cannot be called"),
        ({"policies": {"a": {}}, "deterministic": True}, "cannot be deterministic"),
        ({"policies": {"a": {}}, "task": None, "reward": "exact"}, "only a task or a command"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(team, changes, message):
    with pytest.raises(treadle.UserError, match=message):
        treadle.train(**team | changes)
    assert not Path("run").exists()


@pytest.mark.parametrize("example", ["relay", "planner", "router", "game"])
def test_the_examples_run(example, byte_model):
    small = {
        "model": byte_model,
        "steps": 1,
        "prompts_per_step": 2,
        "group_size": 2,
        "eval_data": "seeds:2",
    }
    small |= {"inline": True, "max_tokens": 3}
    small |= {"policies": {"large": {"model": byte_model}}} if example == "router" else {}
    recipe = treadle.init(example)
    assert treadle.check(recipe, **small)["prompt"]
    line = treadle.train(recipe, **small).metrics[-1]
    assert line["episodes"] == 4
    first_role = {"relay": "clerk", "game": "player"}.get(example, example)
    assert line[f"role/{first_role}/calls"] >= 1


def test_policies_that_learn_nothing_or_little_are_named(team):
    policies = {"frist": {"lora_rank": 0}, "second": {"lora_rank": 0, "prompts_per_step": 99}}
    run = treadle.train(**team | {"lora_rank": 2, "policies": policies})
    idle = "No role has called the policy frist, so it has learned nothing. The roles so far: first, second"
    assert warned(run, idle)
    assert warned(run, "ends with 6 rows that the policy second")
    assert Path("run/adapter/default").is_dir()
    run = treadle.train(
        **team | {"policies": {"first": {"staleness": 3}, "second": {}}, "out": "late", "steps": 6}
    )
    assert warned(run, "The policy second has skipped")
    assert not warned(run, "The policy first")


def test_policies_after_a_stage_keep_their_adapters(team):
    stages = [{"steps": 1}, {"steps": 1, "policies": {"first": {}, "second": {"lora_rank": 4}}}]
    treadle.train(**team | {"lora_rank": 2, "stages": stages})
    configs = [Path(f"run/adapter/{name}/adapter_config.json") for name in ("first", "second")]
    assert [json.loads(config.read_text())["r"] for config in configs] == [2, 4]


def test_a_frozen_role_s_length_costs_the_others_nothing(team):
    def task(episode, row):
        episode.role("first").chat(row["prompt"], max_tokens=1)
        episode.role("second").chat("go on")
        return 1

    policies = {"first": {"max_tokens": 20}, "second": {"frozen": True, "max_tokens": 40}}
    run = treadle.train(
        **team
        | {"task": task, "policies": policies, "keep": "overlong", "max_tokens": 1, "steps": 1}
    )
    assert run.metrics[-1]["role/second/tokens"] > 2
    assert run.metrics[-1]["grad_norm"] == 0
