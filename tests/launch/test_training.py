import asyncio
import math
import os
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from runs import episodes, same_weights, warned
from safetensors.torch import load_file

import treadle
from treadle.launch.recipes import load_recipes
from treadle.lm.learner.logprob_model import LogprobModel
from treadle.lm.model.hardware import Hardware
from treadle.runtime.source import RowSource
from treadle.runtime.storage.folder import RunFolder
from treadle.runtime.weights import Weights

pytestmark = pytest.mark.slow

REQUIRED = {"step", "reward", "step_seconds", "grad_norm", "staleness_max"}
REQUIRED |= {"completion_tokens", "informative_groups", "logprob_gap"}


@pytest.mark.parametrize(
    ("architecture", "extra"),
    [("llama", {}), ("gpt2", {"lora_rank": 8}), ("hybrid", {"kl_coef": 0.01}), ("stock", {})],
)
def test_it_learns_and_plain_transformers_gives_the_same_answers(settings, architecture, extra):
    model = tiny.save("model", architecture)
    run = treadle.train(
        **settings | {"model": model, "steps": 30, "eval_data": "held-out.jsonl", **extra}
    )
    before, *steps = run.metrics
    assert [line["step"] for line in run.metrics] == list(range(31))
    assert all(
        line.keys() >= REQUIRED and line["logprob_gap"] < 1e-4 and not line["staleness_max"]
        for line in steps
    )
    assert before["eval_reward"] < 0.6
    assert steps[-1]["eval_reward"] > 0.9
    assert warned(run, "stock cache") == (architecture == "stock")

    plain = transformers.AutoModelForCausalLM.from_pretrained(run.model_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model_path)
    for episode in episodes("run", "eval")[-8:]:
        prompt = tokenizer.apply_chat_template(
            episode["messages"][:1], add_generation_prompt=True, return_tensors="pt"
        )
        (call,) = episode["calls"]
        assert (
            plain.generate(**prompt, max_new_tokens=6)[0].tolist()
            == call["context"] + call["tokens"]
        )
        expected = tiny.stock_logprobs(plain, call["context"], call["tokens"])
        assert expected.tolist() == pytest.approx(call["logprobs"], abs=1e-4)


def test_a_bfloat16_run_exports_the_weights_that_it_sampled_with(settings, monkeypatch):
    loaded, load = [], Weights.get
    monkeypatch.setattr(Weights, "get", lambda *asked: loaded.append(load(*asked)) or loaded[-1])
    run = treadle.train(**settings | {"dtype": "bfloat16", "lr": 1e-4, "eval_data": ["a"]})
    for name, tensor in transformers.AutoModelForCausalLM.from_pretrained(
        run.model_path
    ).named_parameters():
        assert tensor.dtype == torch.bfloat16
        assert torch.equal(tensor, loaded[-1].tensors[name])


@pytest.mark.parametrize(
    "extra", [{}, {"lora_rank": 4, "kl_coef": 0.1}, {"lr_schedule": "cosine", "warmup_steps": 2}]
)
def test_five_and_five_steps_equal_ten(settings, extra):
    settings |= {"steps": 10, "deterministic": True, "inline": True, **extra}
    whole = treadle.train(**settings | {"out": "whole"})
    treadle.train(**settings, on_step=lambda line: line["step"] == 5)
    assert not same_weights("whole", "run")
    resumed = treadle.resume("run")
    assert same_weights("whole", "run")
    for key in ("step", "reward", "grad_norm", "lr", "kl"):
        assert [line.get(key) for line in resumed.metrics] == [
            line.get(key) for line in whole.metrics
        ]


def test_a_moved_run_with_python_inputs_resumes_when_its_function_is_given_again(settings):
    def reward(completion):
        return len(set(completion))

    rows = ({"question": f"q{index}"} for index in range(6))
    treadle.train(
        **settings | {"data": rows, "reward": reward, "eval_data": {"a": ["x"], "b": ["y", "z"]}}
    )
    Path("run").rename("moved")
    with pytest.raises(treadle.UserError, match=r"reward \(reward\) was given in Python"):
        treadle.resume("moved", steps=5)
    last = treadle.resume("moved", steps=5, reward=reward).metrics[-1]
    assert (last["step"], last["eval/b/episodes"]) == (5, 2)
    assert last["eval_reward"] == (last["eval/a/reward"] + last["eval/b/reward"]) / 2


def test_an_adapter_finds_its_base_after_either_has_moved(settings):
    settings |= {
        "model": tiny.save("old/base"),
        "lora_rank": 2,
        "eval_data": "held-out.jsonl",
        "keep_best": "last",
    }
    entropy = treadle.train(**settings | {"out": "old/run"}).metrics[-1]["eval_entropy"]
    rows = {
        "data": "held-out.jsonl",
        "reward": settings["reward"],
        "max_tokens": 6,
        "dtype": "float32",
    }
    Path("old").rename("new")
    assert treadle.evaluate("new/run/adapter", **rows)["entropy"] == pytest.approx(
        entropy, rel=1e-4
    )
    treadle.resume("new/run", model="new/base")
    Path("new/base").rename("elsewhere")
    with pytest.raises(treadle.UserError, match="cannot become"):
        treadle.resume("new/run", model="new/run")
    assert warned(treadle.resume("new/run", model="elsewhere"), "must be the same model")
    assert (
        str(Path("elsewhere").resolve()) in Path("new/run/adapter/adapter_config.json").read_text()
    )
    treadle.export("new/run", "alone", adapter=True)
    assert treadle.evaluate("alone", **rows)["entropy"] == pytest.approx(entropy, rel=1e-4)


def test_a_new_export_keeps_the_users_files_and_no_old_weights(settings):
    model = treadle.train(**settings).model_path
    (model / "model.safetensors").unlink()
    (model / "backup").mkdir()
    (model / "link").symlink_to("nowhere")
    for name in ("README.md", "policy.onnx", "backup/model.safetensors"):
        (model / name).write_text("mine")
    treadle.resume("run")
    assert (model / "policy.onnx").exists()
    assert (model / "model.safetensors").exists()
    treadle.resume("run", steps=4)
    assert (model / "README.md").read_text() == "mine"
    assert not (model / "policy.onnx").exists()
    assert (model / "backup/model.safetensors").exists()
    assert (model / "link").is_symlink()


def test_the_summary_points_out_a_model_that_gives_every_row_one_answer(settings):
    settings |= {"eval_data": "held-out.jsonl", "steps": 30, "max_tokens": 1}
    run = treadle.train(
        **settings | {"reward": lambda completion, answer: (completion == "1") + (answer == "a")}
    )
    assert {episode["messages"][-1]["content"] for episode in episodes("run", "eval")[-8:]} == {"1"}
    assert run.summary().startswith("The model has collapsed to one answer")
    solved = treadle.train(
        **settings | {"reward": lambda completion: completion == "1", "out": "solved"}
    )
    assert solved.metrics[-1]["eval_reward"] == 1
    assert solved.verdict["kind"] == "improved"


def test_what_a_script_for_trl_brings_along_is_checked_as_it_will_be_trained(settings):
    def mean_word(completions, completion_ids, **_):
        return [len(text) / len(ids) for text, ids in zip(completions, completion_ids, strict=True)]

    settings |= {"reward": mean_word, "lora_rank": 2}
    assert treadle.check(**settings)["rewards"]["empty text"]["reward"] == 0
    with pytest.raises(treadle.UserError, match=r"no layer 'vproj'\. Did you mean 'v_proj'"):
        treadle.check(**settings, lora={"target_modules": ["q_proj", "vproj"]})
    for name, hint in {
        "r": "--lora-rank",
        "lora_alpha": "--set lora.alpha=",
        "lora_dropout": "always off",
    }.items():
        with pytest.raises(treadle.UserError, match=hint):
            treadle.check(**settings, lora={name: 8})
    for out, (given, count) in enumerate([("all-linear", 7), ({"q_proj", "v_proj"}, 2)]):
        treadle.train(**settings | {"out": str(out), "steps": 1}, lora={"target_modules": given})
        adapted = load_file(f"{out}/adapter/adapter_model.safetensors")
        assert len({name.split(".")[-3] for name in adapted}) == count


def test_none_empties_a_list_that_a_preset_fills():
    assert [
        load_recipes(None, {"algorithm": "dapo", **own})[""].keep for own in ({}, {"keep": None})
    ] == [
        ["dynamic", "overlong"],
        [],
    ]


def test_an_epoch_uses_each_row_once_with_a_smaller_last_step(settings):
    del settings["steps"]
    run = treadle.train(**settings | {"prompts_per_step": 3, "epochs": 2})
    assert [line["episodes"] for line in run.metrics] == [12] * 5 + [4]
    used = sorted((e["epoch"], e["row"]) for e in episodes("run") if e["member"] == 0)
    assert used == [(epoch, row) for epoch in range(2) for row in range(8)]


def test_the_run_folder_is_complete_and_bounded(settings):
    settings["algorithm"] = "grpo"  # whose groups all have one size
    treadle.train(
        **settings | {"steps": 6, "checkpoint_every": 1, "keep_checkpoints": 2, "keep_episodes": 10}
    )
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == [
        "step-000005",
        "step-000006",
    ]
    assert {path.suffix for path in Path("run/checkpoints").glob("*/*")} == {
        ".json",
        ".safetensors",
    }
    assert (
        len({path.stat().st_mode for path in Path("run/model").iterdir()}) == 1
    )  # weights as readable as the rest
    # Two more would fit, but they are half a group.
    assert [episode["step"] for episode in episodes("run")] == [6] * 8
    recipe = tomllib.loads(Path("run/recipe.toml").read_text())
    assert (recipe["temperature"], recipe["data"]) == (1.0, str(Path("rows.jsonl").resolve()))
    assert (recipe["treadle"]["format"], recipe["treadle"]["versions"]["torch"]) == (
        2,
        version("torch"),
    )


@pytest.mark.parametrize(("key", "best"), [("eval_reward", 4), ("eval_reward:min", 0)])
def test_keep_best_exports_the_best_step_also_across_a_resume(settings, key, best):
    settings |= {"deterministic": True, "inline": True}
    Path("reward.py").write_text(
        "def digits(completion, step): return len(set(completion)) / 100 - abs(step - 4)"
    )
    treadle.train(
        **settings | {"steps": 5, "eval_data": "held-out.jsonl", "eval_every": 2, "keep_best": key}
    )
    run = treadle.resume("run", steps=7)
    assert [line["step"] for line in run.metrics if "eval_reward" in line] == [0, 2, 4, 5, 6, 7]
    assert f"from step {best}" in run.summary()
    if best:
        treadle.train(**settings | {"steps": best, "out": "short"})
    else:
        tiny.save("short/model")
    assert same_weights("run", "short")


def test_each_new_best_has_a_checkpoint_so_that_a_kill_cannot_orphan_it(settings):
    def saved_with_best(line):
        assert (
            RunFolder(Path("run")).model_metrics()["step"]
            == RunFolder(Path("run")).steps_saved()
            == line["step"]
        )

    settings |= {"reward": lambda completion, step: step, "eval_data": ["a"], "eval_every": 1}
    treadle.train(**settings, keep_best="eval_reward", on_step=saved_with_best)


def test_an_error_in_on_step_loses_nothing(settings):
    with pytest.raises(ZeroDivisionError):
        treadle.train(**settings, on_step=lambda line: 1 / (2 - line["step"]) < 0)
    assert Path("run/checkpoints/step-000002").is_dir()


def test_failed_rewards_are_counted_and_train_as_if_the_episodes_were_absent(settings):
    def reward_with(fault):
        def reward(completion):
            return fault() if len(completion) % 3 == 0 else len(set(completion))

        return reward

    faults = {"unscorable": lambda: None, "error": lambda: 1 / 0, "not_finite": lambda: math.nan}
    faults["crash"] = lambda: os._exit(1)
    # A deterministic run would repeat a crash. A batch of one group is never learned in parts, so
    # its rounding does not depend on timing either.
    settings |= {"prompts_per_step": 1, "group_size": 8}
    for reason, fault in faults.items():
        run = treadle.train(
            **settings | {"reward": reward_with(fault), "out": reason, "steps": 2, "max_tokens": 4}
        )
        failed = [episode for episode in episodes(reason) if len(episode["completion"]) % 3 == 0]
        assert {
            (episode["reward"], episode["advantage"], episode["end_reason"]) for episode in failed
        } == {(None, None, reason)}
        assert sum(line.get(f"excluded/{reason}", 0) for line in run.metrics) == len(failed)
        assert warned(run, f"excluded ({reason})") == 1
        assert same_weights(reason, "unscorable")


def test_a_reward_that_always_raises_stops_the_run_with_its_traceback(settings):
    Path("reward.py").write_text("def digits(completion):\n    return {}['oops']\n")
    with pytest.raises(
        treadle.RunFailed, match=r"(?s)most episodes fail.*reward.py\", line 2.*KeyError: 'oops'"
    ):
        treadle.train(**settings)
    assert warned(treadle.Run(Path("run")), "Most episodes are failing") == 1


def test_equal_rewards_and_truncation_are_each_said_once(settings):
    run = treadle.train(**settings | {"reward": lambda completion: 1, "steps": 6, "max_tokens": 2})
    assert (warned(run, "All rewards"), warned(run, "cut off"), len(run.warnings)) == (1, 1, 2)
    assert [line["grad_norm"] for line in run.metrics] == [0] * 6


@pytest.mark.parametrize("staleness", [0, 2])
def test_a_sampler_that_disagrees_is_reported(settings, monkeypatch, staleness):
    publish, frozen = Weights.share, dict(tiny.model().named_parameters())
    monkeypatch.setattr(Weights, "share", lambda weights, step, _: publish(weights, step, frozen))
    assert (
        warned(treadle.train(**settings, staleness=staleness), "Sampler and learner disagree") == 1
    )


def test_prompts_that_are_too_long_are_skipped_and_counted(settings):
    del settings["steps"]
    run = treadle.train(
        **settings | {"data": ["x" * 40, "a", "b", "y" * 40, "c"], "max_context": 30}
    )
    assert sum(line.get("dropped/prompt_too_long", 0) for line in run.metrics) == 2
    assert len(run.warnings) == 1 + warned(run, "cut off")
    assert warned(run, "2 of 5 prompts are too long")


@pytest.mark.usefixtures("without_kernels")
def test_a_run_that_cannot_fit_is_refused_before_loading(settings, monkeypatch):
    config = transformers.LlamaConfig(
        num_hidden_layers=32
    )  # 6.7 billion parameters, and no weights
    config.save_pretrained("large"), tiny.tokenizer().save_pretrained("large")
    monkeypatch.setattr(Hardware, "memory", lambda _: (60 * 10**9, 64 * 10**9))
    with pytest.raises(treadle.UserError, match=r"at least 13\d\.\d GB.*--lora-rank"):
        treadle.train(**settings | {"model": "large"})
    memory = treadle.check(**settings | {"model": "large", "lora_rank": 8, "dtype": "bfloat16"})[
        "memory"
    ]
    assert 2 * 6.7e9 < memory["least_bytes"] < 7 * 6.7e9


def test_a_base_model_trains_on_plain_text_whatever_its_generation_config_says(settings):
    model = tiny.save("base", template=None)
    transformers.GenerationConfig(
        do_sample=True, top_k=2, top_p=0.5, repetition_penalty=2.0
    ).save_pretrained(model)
    run = treadle.train(**settings | {"model": model})
    assert tiny.tokenizer().decode(episodes("run")[0]["calls"][0]["context"]).startswith("say ")
    assert all(line["logprob_gap"] < 1e-4 for line in run.metrics)


@pytest.mark.parametrize(
    ("style", "inline"), [("async", False), ("plain", False), ("async", True), ("plain", True)]
)
def test_a_task_with_several_turns(settings, style, inline):
    def follow_up(reply):
        return [*reply.messages, {"role": "user", "content": "more"}]

    async def async_task(episode, row):
        reply = await episode.chat(follow_up(await episode.chat(row["prompt"])), max_tokens=2)
        episode.log(training=episode.training)
        return {"variety": len(set(reply.text)), "bonus": 1}

    def plain_task(episode, row):
        reply = episode.chat(follow_up(episode.chat(row["prompt"])), max_tokens=2)
        episode.log(training=episode.training)
        return {"variety": len(set(reply.text)), "bonus": 1}

    task = async_task if style == "async" else plain_task
    last = treadle.train(
        **settings | {"reward": [], "task": task, "inline": inline, "eval_data": ["x"]}
    ).metrics[-1]
    assert (last["log/training"], last["eval_log/training"], last["reward/bonus"]) == (1, 0, 1)
    assert last["reward"] == pytest.approx(last["reward/variety"] + 1)
    assert last["logprob_gap"] < 1e-4
    assert all(len(e["calls"]) == 2 and len(e["calls"][1]["tokens"]) <= 2 for e in episodes("run"))


def test_limits_that_the_policy_reached_are_scored_and_other_faults_are_not(settings):
    async def task(episode, row):
        if row["prompt"] == "silent":
            return 1.0
        reply = await episode.chat("x" * 99 if row["prompt"] == "long" else "go")
        while row["prompt"] == "grows":
            reply = await episode.chat([*reply.messages, {"role": "user", "content": "more"}])
        while row["prompt"] == "repeats":
            await episode.chat("go")
        await asyncio.sleep(999 if row["prompt"] == "waits" else 0)
        return 1.0

    del settings["steps"]
    rows = ["silent", "long", "grows", "repeats", "waits", "fine"]
    settings |= {
        "reward": [],
        "task": task,
        "data": rows,
        "prompts_per_step": 6,
        "max_context": 60,
        "max_calls": 9,
    }
    run = treadle.train(**settings, failure_reward=-1, group_timeout=8)
    outcomes = {
        (rows[e["row"]], e["end_reason"] if e["reward"] is None else e["reward"])
        for e in episodes("run")
    }
    expected = {
        "silent": "no_calls",
        "long": "prompt_too_long",
        "grows": -1,
        "repeats": -1,
        "fine": 1,
    }
    assert outcomes == {*expected.items(), ("waits", "group_timeout")}
    assert run.metrics[0]["dropped/group_timeout"] == 1
    assert warned(run, "no model call") == warned(run, "group_timeout") == 1


def test_from_a_notebook_and_from_a_script_without_a_main_guard(settings):
    del settings["reward"]
    Path("script.py").write_text(
        "import asyncio, treadle\nprint('top level')\nSCALE = 2\n"
        "def reward(completion): return SCALE\n"
        f"async def cell(): return treadle.train(reward=reward, **{settings!r})\n"
        "print(asyncio.run(cell()).metrics[-1]['reward'])\n"
    )
    done = subprocess.run(
        [sys.executable, "script.py"], capture_output=True, text=True, timeout=120
    )
    assert done.stdout == "top level\n2.0\n", done.stderr


def test_an_outage_that_uses_up_the_rows_fails_the_run_and_loses_none_of_them(settings):
    def broken(completion, step):
        return len(set(completion)) / (step < 3)

    def logged(completion):
        return 100

    del settings["steps"]
    settings |= {
        "data": list("abcdefghijklmn"),
        "reward": [broken, logged],
        "reward_weights": [1, 0],
    }
    with pytest.raises(treadle.RunFailed, match="ZeroDivisionError"):
        treadle.train(**settings)
    run = treadle.resume("run", reward=[lambda completion: 1, logged])
    assert sorted(episode["row"] for episode in episodes("run") if episode["member"] == 0) == list(
        range(14)
    )
    assert run.metrics[-1]["reward"] == 1


def test_rows_dropped_after_the_last_step_are_counted(settings):
    settings["algorithm"] = "grpo"  # whose groups all have one size
    del settings["steps"]
    source = RowSource(3, seed=0)
    order = [source.next().row for _ in range(3)]
    rows = [{"prompt": "a", "bad": row == order[-1]} for row in range(3)]
    run = treadle.train(
        **settings | {"data": rows, "reward": lambda completion, bad: None if bad else 1}
    )
    assert run.metrics[-1]["dropped_at_end/unscorable"] == 1
    assert len(episodes("run")) == 12


def test_running_out_of_memory_in_an_update_saves_the_run_with_its_batch(settings, monkeypatch):
    settings |= {"deterministic": True, "inline": True}

    def fail_from_now_on(line):
        def forward(*_, **__):
            raise torch.OutOfMemoryError

        patch.setattr(LogprobModel, "forward", forward)

    with monkeypatch.context() as patch, pytest.raises(treadle.RunFailed, match="pack_tokens"):
        treadle.train(**settings, on_step=fail_from_now_on)
    treadle.resume("run")
    treadle.train(**settings | {"out": "whole"})
    assert same_weights("run", "whole")


def test_changed_rows_are_pointed_out_on_resuming(settings):
    treadle.train(**settings)
    assert not warned(treadle.resume("run", steps=4), "rows have changed")
    Path("rows.jsonl").write_text(Path("rows.jsonl").read_text().replace("say", "tell"))
    assert warned(treadle.resume("run", steps=5), "rows have changed") == 1
