"""Whole runs of agents, commands, environments, mixes and stages."""

import json
import venv
from collections import Counter
from pathlib import Path

import clients
import pytest
import tiny
import tomli_w
import torch
import transformers
from runs import episodes, same_weights, warned
from scripted import play, sampler

import treadle
from treadle.cli.main import main
from treadle.runtime.source import MixSource
from treadle.tasks.data.load import load_rows
from treadle.tasks.rewards.generated import reasoning_gym
from treadle.tasks.settings import DataSettings

pytestmark = pytest.mark.slow


@pytest.fixture
def agent(settings, byte_model):
    del settings["reward"]
    return settings | {"model": byte_model, "steps": 2, "group_size": 3, "processes": 3}


def assert_learned_in_agreement(run):
    for line in run.metrics:
        if line["step"]:
            assert line["grad_norm"] > 0, line
            assert line["logprob_gap"] < 1e-4, line
            assert not line["excluded"], line


def test_the_official_sdks_drive_training_steps(agent):
    def task(episode, row):
        client = [clients.chat_completions, clients.responses, clients.messages][row["client"]]
        episode.log(client=row["client"])
        calls, text = client(
            episode.base_url, episode.api_key, row["client"] > 0, ("required", "none")
        )
        episode.log(called=len(calls))
        return len(set(text))

    rows = [{"client": number} for number in range(3)]
    sizes = {"prompts_per_step": 3, "max_tokens": 110, "processes": 1}
    run = treadle.train(**agent | sizes | {"task": task, "data": rows})
    assert_learned_in_agreement(run)
    assert {episode["logged"]["client"] for episode in episodes(run)} == {0, 1, 2}
    assert all(line["log/called"] > 0.5 for line in run.metrics)
    assert warned(run, "template ignores tools") == 1


AGENT = """
import json, os, subprocess, sys, urllib.request
body = json.dumps({"messages": [{"role": "user", "content": sys.argv[1]}]}).encode()
url, key = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", os.environ["OPENAI_API_KEY"]
request = urllib.request.Request(url, body, {"x-api-key": key})
open("out.json", "w").write(json.dumps(json.load(urllib.request.urlopen(request))["content"][0]["text"]))
print(sys.argv[1], end="")
subprocess.Popen(["sleep", "999"], start_new_session=True)
sys.exit(3 if not os.environ["PYTHONPATH"] and sys.prefix.endswith("own") else 0)
"""
JUDGE = """
import json
def left(completion, folder, exit_code, question, answer):
    assert (completion, exit_code, answer) == (question, 3, "a") and len(list(folder.iterdir())) == 1
    return {"score": sum(map(ord, json.loads((folder / "out.json").read_text()))), "folder": str(folder)}
"""


def test_a_command_is_judged_by_what_it_left_and_a_rows_text_stays_text(
    agent, monkeypatch, bubblewrap
):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create("code/own", symlinks=True)
    Path("code/agent.py").write_text(AGENT)
    Path("code/judge.py").write_text(JUDGE)
    Path("code/recipe.toml").write_text(
        'command = "own/bin/python agent.py {question}"\nreward = "judge.py:left"'
    )
    agent["data"] = [{"question": "'; touch $(hacked) {answer}", "answer": "a"}]
    assert "hacked" in treadle.check("code/recipe.toml", **agent)["prompt"]
    treadle.train("code/recipe.toml", **agent | {"steps": 1})
    assert_learned_in_agreement(run := treadle.resume("run", steps=2))
    assert not any(Path(episode["logged"]["folder"]).exists() for episode in episodes(run))
    with pytest.raises(treadle.UserError, match="exited with status 3"):
        treadle.check("code/recipe.toml", **agent | {"reward": "exact"})
    for command, words in [
        ("nowhere", "no program 'nowhere'"),
        ("python3 agnet.py", "no file agnet.py"),
        ("env {qestion}", "Did you mean 'question'"),
        ("false", "never called the model"),
    ]:
        with pytest.raises(treadle.UserError, match=words):
            treadle.check("code/recipe.toml", **agent | {"command": command, "out": None})


def test_a_text_environment_gives_its_return_and_its_turns_rewards():
    moves = ["up", "0", "1, I think", "9"]  # of CliffWalking's 0 to 3
    model = sampler(moves)
    options = {"task": "gymnasium", "task_options": {"env": "CliffWalking-v1"}, "max_turns": 4}
    episode = play(model, row={"seed": 1, "prompt": "Walk."}, **options)
    seen = [message["content"] for message in episode.messages[::2]]
    assert seen == ["Walk.\n\n36", "Error: reply with a number from 0 to 3", "24", "25"]
    assert episode.reward == -4
    assert [turn.reward for turn in episode.turns.values()] == [-1] * 4


def test_a_mix_keeps_its_weights_across_a_resume_and_reports_each_task(settings):
    Path("task.py").write_text(
        "import gymnasium\n"
        "class Echo(gymnasium.Env):\n"
        "    action_space = observation_space = gymnasium.spaces.Text(9)\n"
        "    def reset(self, *, seed, options): return str(seed), {}\n"
        "    def step(self, action): return 'more', 100 * len(set(action)), False, False, {}\n"
    )
    echo = {
        "task": "gymnasium",
        "task_options": {"env": "task.py:Echo"},
        "data": "seeds:2",
        "eval_data": "seeds:1",
    }
    tasks = {"digits": {"data": settings.pop("data"), "weight": 3}, "echo": echo | {"max_turns": 2}}
    assert len(treadle.check(**settings, tasks=tasks)["rewards"]) == 5
    treadle.train(**settings | {"prompts_per_step": 4, "steps": 1}, tasks=tasks)
    assert_learned_in_agreement(run := treadle.resume("run", steps=3))
    groups = Counter(episode["task"] for episode in episodes(run) if episode["member"] == 0)
    assert groups == {"digits": 9, "echo": 3}
    last = run.metrics[-1]
    assert last["task/digits/reward"] <= 1 < 100 < last["task/echo/reward"]
    best = max(line["eval_reward"] for line in run.metrics if "eval_reward" in line)
    assert treadle.evaluate("run", task="echo")["reward"] == best
    assert episodes(run, "echo")[0]["messages"][0]["content"] == "1000000000"


def test_reasoning_gym_counts_only_full_marks_and_runs_its_scorers_in_the_sandbox(
    bubblewrap, tmp_path
):
    for name in ("chain_sum?size=3&max_terms=3", "spiral_matrix?size=3"):
        (_, row), *rest = load_rows(f"reasoning-gym:{name}", DataSettings())
        held_out = load_rows(f"reasoning-gym:{name}", DataSettings(), held_out=True)
        assert len(rest) == 2
        assert row["prompt"] not in [own["prompt"] for _, own in held_out]
        escape = f"open('{tmp_path}/escaped', 'w')"
        texts = [
            f"<answer>{row['answer']}</answer>",
            f"{row['answer']} 1",
            escape,
            "__import__('os')._exit(0)",
        ]
        assert reasoning_gym(texts, [row["generator"]], [0]) == [1, 0, 0, 0]
        assert not Path("escaped").exists()


TRANSCRIPT = [
    {"role": "user", "content": "go"},
    {"role": "assistant", "content": "11"},
    {"role": "user", "content": "more"},
    {"role": "assistant", "content": "22"},
]


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_stages_go_on_from_each_other_also_after_a_stop(settings, lora_rank, capsys):
    Path("shown.jsonl").write_text(
        json.dumps({"messages": TRANSCRIPT}) + '\n{"prompt": "x", "completion": "33"}\n'
    )
    stages = [
        {"name": "warm", "algorithm": "sft", "data": "shown.jsonl", "steps": 12},
        {"lr": 1e-3},
    ]
    settings |= {
        "stages": stages,
        "eval_data": "held-out.jsonl",
        "lora_rank": lora_rank,
        "deterministic": True,
        "lr": 0.02,
        "inline": True,
    }
    Path("recipe.toml").write_text(tomli_w.dumps(settings))
    assert main(["check", "recipe.toml"]) == 0
    assert "Stage warm" in capsys.readouterr().out
    whole = treadle.train("recipe.toml", out="whole")
    warm = treadle.Run(Path("whole/stages/warm")).metrics
    assert warm[-1]["loss"] < 0.8 * warm[1]["loss"]
    assert warm[1]["reward"] is None
    assert whole.metrics[0]["eval_reward"] == warm[-1]["eval_reward"] > warm[0]["eval_reward"]
    assert whole.metrics[-1]["step"] == 3
    assert whole.metrics[-1]["lr"] == 1e-3
    assert "stages/warm" in whole.summary()

    def stop(line):
        if line["step"] == 5:
            raise treadle.Interrupted(2)

    with pytest.raises(treadle.Interrupted):
        treadle.train("recipe.toml", on_step=stop)
    assert "treadle resume run\n" in capsys.readouterr().err
    with pytest.raises(treadle.UserError, match="already holds a run"):
        treadle.train("recipe.toml")
    assert same_weights(treadle.resume("run"), whole)
    assert treadle.train("recipe.toml", resume=True, steps=4).metrics[-1]["step"] == 4
    if lora_rank:
        adapter = json.loads(Path("run/adapter/adapter_config.json").read_text())
        assert adapter["base_model_name_or_path"] == settings["model"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"stages": [{}, {"data": "missing.csv"}]}, "no file or folder missing.csv"),
        ({"stages": [{}, {"stepz": 1}]}, "The stage 2: There is no setting 'stepz'"),
        ({"stages": [{"name": "../up"}, {}]}, "cannot be called"),
        ({"stages": [{"model": "x"}, {}]}, "belongs at the top"),
        ({"algorithm": "sft", "data": [{"prompt": "x"}]}, "no reply to learn from"),
        ({"tasks": {"a": {"data": "rows.jsonl"}}}, "its own data"),
        ({"tasks": {"a": {"data": "rows.jsonl", "lr": 1}}, "data": None}, "shared by all tasks"),
        ({"data": "seeds:many"}, "number of rows"),
        ({"data": "reasoning-gym:chain_sums"}, "Did you mean 'chain_sum'"),
        ({"data": "reasoning-gym:chain_sum?terms=2"}, "min_terms"),
        (
            {"reward": "judge", "data": [{"prompt": "x", "rubric": "r", "base_url": "u"}]},
            "judge.base_url",
        ),
        ({"reward": [], "task": "openenv"}, "task_options.url"),
        ({"credit": {"gate": 1}}, "does not apply to a run with no task"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(settings, changes, words):
    with pytest.raises(treadle.UserError, match=words):
        treadle.train(**settings | changes)
    assert not Path("run").exists()


def test_stages_take_rows_that_can_be_read_once_and_on_step_ends_them_all(settings):
    rows = ({"prompt": letter, "answer": "1"} for letter in "abcd")
    run = treadle.train(
        **settings | {"data": rows}, stages=[{"algorithm": "sft"}, {}], on_step=lambda line: True
    )
    assert run.path == Path("run/stages/1")
    assert len(run.metrics) == 1
    assert not Path("run/model").exists()


def test_a_mix_follows_new_weights_at_once():
    before, after = (MixSource({"a": 5, "b": 5}, weights, seed=0) for weights in ([1, 1], [3, 1]))
    assert sum(before.next().row >= 5 for _ in range(1000)) == 500
    after.restore(before.state())
    assert sum(after.next().row >= 5 for _ in range(8)) == 2
    with pytest.raises(treadle.UserError, match="other tasks"):
        MixSource({"b": 5, "a": 5}, [1, 1], seed=0).restore(before.state())


def test_a_reward_model_is_loaded_once_and_scores_batches_as_transformers_scores_each(settings):
    config = transformers.AutoConfig.for_model("llama", **tiny.SIZES, num_labels=1, pad_token_id=3)
    stock = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    stock.save_pretrained("scorer")
    (tokenizer := tiny.tokenizer()).save_pretrained("scorer")
    Path("scorer.py").write_text(
        "import os, time, treadle\n"
        "class Counting(treadle.RewardModel):\n"
        "    def score_conversations(self, conversations):\n"
        "        print(len(conversations), file=open(f'{os.getpid()}.batches', 'a'))\n"
        "        time.sleep(0.2)  # A tiny model is done before the next reply comes.\n"
        "        return super().score_conversations(conversations)\n"
        "model = Counting('scorer')\n"
        "def slow(completion): return time.sleep(0.3) or 0\n"
    )
    run = treadle.train(**settings | {"reward": "scorer.py:model,scorer.py:slow", "steps": 2})
    (batches,) = Path().glob("*.batches")
    assert max(map(int, batches.read_text().split())) > 1
    for episode in episodes(run):
        ids = tokenizer.apply_chat_template(episode["messages"])["input_ids"]
        assert episode["reward"] == pytest.approx(
            stock(torch.tensor([ids])).logits.item(), abs=1e-4
        )
