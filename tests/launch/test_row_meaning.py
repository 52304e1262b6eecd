"""What a row holds reaches the model, the loss and the rewards."""

import json
import time
from contextlib import closing
from pathlib import Path

import pytest
import runs
import scripted
import tiny

import treadle
from treadle.cli.main import main
from treadle.lm.chat.demonstrations import REASONING_NOTICE, THINKING_NOTICE, demonstrate
from treadle.lm.engine.requests import Sampling
from treadle.lm.rollout.specs import GroupSpec
from treadle.lm.rollout.worker import LanguageWorker, Split
from treadle.remote.payloads import Note
from treadle.runtime.groups import Lease, Work
from treadle.tasks.data.layouts import to_demonstrations, to_examples
from treadle.tasks.data.load import load_rows
from treadle.tasks.scoring import UserCode
from treadle.tasks.settings import DataSettings, RewardSettings

pytestmark = pytest.mark.slow

TOOLS = [{"name": "rain", "parameters": {"type": "object", "properties": {"town": {}, "days": {}}}}]
CALL = {"name": "rain", "arguments": {"town": "Oslo", "days": 2}}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def example_of(row):
    return to_examples(load_rows([row], DataSettings()), DataSettings())[0]


def episode_on(row, sampler, reward):
    with closing(UserCode(RewardSettings(reward=[reward], inline=True))) as code:
        worker = LanguageWorker(
            sampler, code, {"train": Split(1, Sampling())}, seed=0, total_steps=1, max_calls=1
        )
        worker.start(Lease(0, Work("train", 0, 0), 0, 0, example=example_of(row)))
        deadline = time.monotonic() + 60
        groups = []
        while not groups:
            assert time.monotonic() < deadline
            groups = worker.poll()
    return groups[0].payload[0]


@pytest.mark.parametrize("plain_text", [False, True])
def test_a_rows_system_message_takes_the_place_of_the_recipes(plain_text):
    sampler = scripted.sampler(["a", "a"], system="Usual.", plain_text=plain_text)
    for system in ("Special.", ""):
        episode_on({"prompt": "q", "answer": "a", "system": system}, sampler, "exact")
    special, usual = sampler.engine.contexts
    assert "Usual." in usual
    assert special == usual.replace("Usual.", "Special.")


def test_a_rows_template_variables_go_over_the_recipes():
    tokenizer = tiny.byte_tokenizer("{{ mood }} {{ pace }}" + tiny.TEMPLATE)
    sampler = scripted.sampler(
        ["a"], tokenizer, chat_template_kwargs={"mood": "calm", "pace": "slow"}
    )
    episode_on(
        {"prompt": "q", "answer": "a", "chat_template_kwargs": '{"pace": "fast"}'}, sampler, "exact"
    )
    assert sampler.engine.contexts[0].startswith("calm fast")


@pytest.mark.parametrize("reward", ["exact", "json", "f1"])
def test_a_call_is_scored_against_the_rows_call(reward):
    row = {
        "messages": [say("user", "Wet?"), say("assistant", None, tool_calls=[CALL])],
        "tools": json.dumps(TOOLS),
    }
    right = "Let me look. " + scripted.call("rain", days=2.0, town="Oslo")
    replies = [right, scripted.call("rain", days=3, town="Oslo"), json.dumps(CALL), ""]
    sampler = scripted.sampler(replies)
    same, other, only_described, silent = (episode_on(row, sampler, reward).reward for _ in replies)
    assert '"rain"' in sampler.engine.contexts[0]
    assert (same, only_described, silent) == (1, 0, 0)
    assert other < 1


def test_a_users_reward_sees_the_call_and_its_own_answer():
    def reward(completion, messages, answer):
        return "Oslo" in completion and messages[-1]["tool_calls"][0]["function"] == answer

    sampler = scripted.sampler([scripted.call("rain", town="Oslo", days=2)])
    assert (
        episode_on({"prompt": "Wet?", "tools": TOOLS, "answer": CALL}, sampler, reward).reward == 1
    )


def test_a_remote_worker_asks_what_the_run_would_and_learns_no_answer():
    row = {
        "prompt": "q",
        "answer": "secret",
        "system": "s",
        "tools": TOOLS,
        "chat_template_kwargs": {"a": 1},
    }
    sent = json.dumps(Note.of(GroupSpec.of(1), example_of(row), {}).to_json())
    assert Note.from_json(json.loads(sent)).example.chat() == example_of(row).chat()
    assert "secret" not in sent


def test_only_learned_replies_carry_loss_and_check_shows_those_tokens(byte_model):
    corrected = [
        say("user", "a"),
        say("assistant", "bad", weight=0),
        say("user", "no"),
        say("assistant", {"ok": True}),
    ]
    begun = {
        "prompt": [say("user", "b"), say("assistant", "It is")],
        "completion": [say("assistant", " late")],
    }
    settings = {
        "model": byte_model,
        "algorithm": "sft",
        "data": [{"messages": corrected, "system": "Hush."}, begun],
    }
    run = treadle.train(**settings, steps=1, prompts_per_step=2, out="run")
    decode = tiny.byte_tokenizer().decode
    (first,), (second,) = (
        episode["calls"] for episode in sorted(runs.episodes(run), key=lambda found: found["row"])
    )
    end = decode([tiny.END])
    assert [decode(first["tokens"]), decode(second["tokens"])] == [
        '{"ok": true}' + end,
        " late" + end,
    ]
    assert "Hush." in decode(first["context"])
    assert "bad" in decode(first["context"])
    assert decode(second["context"]).endswith("It is")
    report = treadle.check(**settings)
    assert (report["prompt"], report["taught"]) == (
        decode(first["context"]),
        [decode(first["tokens"])],
    )


def test_check_prints_what_is_taught_and_tries_the_reward_on_that_spelling(capsys):
    Path("rows.csv").write_text("prompt,answer\nq,{'paid': True}\n")
    assert main(["check", "--data", "rows.csv", "--algorithm", "sft"]) == 0
    assert '| {"paid": true}' in capsys.readouterr().out
    calls = [{"prompt": "q", "tools": TOOLS, "answer": CALL}]
    lists = [{"prompt": "q", "answer": ["a", "b"]}]
    for data, reward in (
        ("rows.csv", "json"),
        ("rows.csv", "exact"),
        (calls, "exact"),
        (lists, "json"),
        (lists, "f1"),
    ):
        report = treadle.check(data=data, reward=reward, inline=True)
        assert report["rewards"]["the answer"]["reward"] == 1
        assert not report["warnings"]


def test_check_flags_a_task_that_never_gives_a_reward_or_drops_the_system_message():
    def endless(episode, row):
        while True:
            episode.chat(row["prompt"])

    warnings = treadle.check(data=[{"prompt": "q", "system": "Hush."}], task=endless, inline=True)[
        "warnings"
    ]
    assert "raised on every reply" in warnings[0]
    assert "'system'" in warnings[1]
    with pytest.raises(treadle.UserError, match="anwser"):
        treadle.check(
            data=["q"],
            task=lambda episode, row: episode.chat("q").text == row["anwser"],
            inline=True,
        )


@pytest.mark.parametrize(
    ("variables", "is_learned", "notices"),
    [
        ({"enable_thinking": True}, True, []),
        ({}, True, [THINKING_NOTICE]),
        ({"enable_thinking": False}, False, [REASONING_NOTICE]),
    ],
)
def test_a_replys_reasoning_is_learned_unless_thinking_is_turned_off(
    variables, is_learned, notices
):
    template = (
        "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content.split('</think>')[-1] }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<s>a:<think>{% if not enable_thinking %}</think>{% endif %}{% endif %}"
    )
    renderer = scripted.sampler(
        [], tiny.byte_tokenizer(template), chat_template_kwargs=variables
    ).renderer
    rows = load_rows(
        [{"messages": [say("user", "q"), say("assistant", "a", reasoning="Hmm.")]}], DataSettings()
    )
    episode = demonstrate(renderer, to_demonstrations(rows, DataSettings())[0], 0)
    assert ("Hmm." in renderer.decode(episode.calls[0].tokens)) == is_learned
    assert episode.notices == notices
