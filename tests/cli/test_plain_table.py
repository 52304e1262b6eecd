"""A table with no settings, from `check` to the model that is served."""

import json
import tomllib
from pathlib import Path

import pytest
import tiny
import transformers

import treadle
from treadle.cli.evaluation_report import evaluation_lines
from treadle.cli.main import main
from treadle.cli.reports import check_lines
from treadle.config.recipe import LanguageRecipe
from treadle.domains.language.time_estimate import Course, TokenCounts, step_seconds
from treadle.errors import BadRequest
from treadle.lm.speed import ModelSpeed
from treadle.serving.templates import with_template
from treadle.tasks.chat import ChatRequest

LABELS = ["late", "{{ 7*7 }}", "lost"]
SHORT = {"steps": 1, "prompts_per_step": 2, "group_size": 2, "inline": True}


def write_table(name, header="id,review,sentiment", start=0, labels=LABELS):
    lines = [f"{n},{n} parcels {n},{labels[n % 3]}\n" for n in range(start, start + 12)]
    Path(name).write_text(f"{header}\n{''.join(lines)}")
    return name


def test_check_prints_the_picks_and_the_time_or_asks(byte_model, capsys):
    command = ["check", "--model", byte_model, "--inline", "--data", write_table("a.csv")]
    assert main([*command, "--prompt-template", r"Review:\n{review}"]) == 0
    text = capsys.readouterr().out
    assert "--answer-column sentiment\n" in text
    assert "--reward exact\n" in text
    assert "--prompt-" not in text
    assert "Review:\n  | 0 parcels 0" in text
    assert "rough estimate" in text

    write_table("a.csv", header="rating,review,sentiment")
    assert main(command) == 2
    assert "--answer-column rating" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "limit"),
    [
        # The longest label has 9 bytes, and this model has a token for each byte.
        ({}, 18),
        ({"reward": ["f1", "math"], "reward_weights": [1, 0], "labels": ["1"]}, 6),
        ({"max_tokens": 256}, None),
        ({"reward": lambda completion: len(completion)}, None),
        ({"system": "Think step by step."}, None),
        ({"reward": "math", "labels": ["1"]}, None),
    ],
)
def test_the_limit_is_picked_only_for_bare_answers(byte_model, given, limit):
    data = write_table("a.csv", labels="123" if "labels" in given else LABELS)
    report = treadle.check(model=byte_model, data=data, inline=True, **given)
    assert report["picked"].get("max_tokens") == limit
    assert not report["picked"].keys() & given.keys()


@pytest.mark.parametrize(
    ("asking_rows", "answer_length", "limit"),
    [(1, 4, 10), (3, 4, None), (1, 200, 304), (12, 200, 304)],
)
def test_working_takes_a_share_of_the_rows_and_never_cuts_an_answer_short(
    byte_model, asking_rows, answer_length, limit
):
    rows = [{"prompt": f"parcel {n}", "answer": "x" * answer_length} for n in range(12)]
    for row in rows[:asking_rows]:
        row["prompt"] += ", step by step"
    report = treadle.check(model=byte_model, data=rows, reward="f1", inline=True)
    assert report["picked"].get("max_tokens") == limit


def test_a_model_that_thinks_keeps_its_room_unless_thinking_is_off():
    switch = "{% if enable_thinking is false %}<think></think>{% endif %}"
    tiny.model(vocab_size=264, max_position_embeddings=2048).save_pretrained("thinker")
    tiny.byte_tokenizer(tiny.TEMPLATE + switch).save_pretrained("thinker")
    settings = {"model": "thinker", "data": write_table("a.csv"), "inline": True}
    assert "max_tokens" not in treadle.check(**settings)["picked"]
    off = treadle.check(**settings, chat_template_kwargs={"enable_thinking": False})
    assert off["picked"]["max_tokens"] == 18
    write_table("a.csv", labels=["a", "b", "c" * 200])
    assert treadle.check(**settings)["picked"]["max_tokens"] == 304


def test_each_task_of_a_mix_has_its_own_picks_and_overlap_goes_by_the_built_prompt():
    write_table("a.csv")
    write_table("b.csv", header="id,body,category", start=50)
    write_table("b-test.csv", header="other,body,category", start=59)
    second = {"data": "b.csv", "eval_data": "b-test.csv", "prompt_template": "Body: {body}"}
    report = treadle.check(tasks={"a": {"data": "a.csv"}, "b": second}, inline=True, steps=1)
    picked = report["picked"]["tasks"]
    assert picked["a"]["prompt_template"].endswith("{{{{ 7*7 }}}}\n\n{review}")
    assert picked["b"]["prompt_template"].endswith("\n\nBody: {body}")
    assert report["rows"]["train"] == 12 + 9


@pytest.mark.slow
def test_the_picks_are_stored_and_go_with_the_model(byte_model):
    settings = {"model": byte_model, "data": write_table("a.csv"), "out": "run", **SHORT}
    settings["prompt_template"] = "Review: {review}"
    treadle.train(**settings)
    stored = tomllib.loads(Path("run/recipe.toml").read_text())
    assert stored["system"].endswith("late, lost, {{ 7*7 }}")
    assert (stored["reward"], stored["max_tokens"]) == (["exact"], 18)

    # Other labels would give another instruction and another limit.
    write_table("a.csv", labels=["a", "b", "a much longer label"])
    treadle.train(**settings | {"steps": 2}, resume=True)
    resumed = tomllib.loads(Path("run/recipe.toml").read_text())
    for key in ("system", "max_tokens", "labels", "answer_column", "reward"):
        assert resumed[key] == stored[key]

    treadle.export("run", "exported")
    saved = json.loads(Path("exported/treadle_config.json").read_text())
    assert (saved["answer_column"], saved["reward"]) == ("sentiment", ["exact"])
    # Without the saved columns, these rows would be ambiguous.
    other = write_table("b.csv", header="rating,review,sentiment", start=20)
    assert treadle.evaluate("exported", data=other, inline=True)["rows"] == 12

    trained_on = treadle.check("run/recipe.toml", inline=True)["prompt"]
    tokenizer = transformers.AutoTokenizer.from_pretrained("exported")
    for text in ("0 parcels 0", "Review: 0 parcels 0"):
        chat = [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        assert prompt == trained_on


@pytest.mark.slow
def test_another_model_is_scored_on_a_runs_test_rows_with_its_answer_column(byte_model):
    table = write_table("a.csv", header="rating,review,sentiment")
    given = {"answer_column": "sentiment", "holdout": 6, "out": "run"}
    treadle.train(model=byte_model, data=table, **given, **SHORT)
    assert treadle.evaluate(byte_model, data=table, test_rows_of="run", inline=True)["rows"] == 4


def test_check_gives_a_range_for_a_run_that_stops_by_itself(byte_model):
    rows = ({"text": f"{n} parcels {n}", "label": LABELS[n % 3]} for n in range(400))
    report = treadle.check(model=byte_model, data=rows, inline=True)
    assert sum(report["rows"].values()) == 400
    fewest, most = report["time"]["steps"]
    assert fewest < most == report["steps"]
    assert f"stops by itself after {fewest} to {most} steps" in "".join(check_lines(report))


def test_a_client_sends_the_bare_text_or_an_object_of_the_columns():
    def served(text, template):
        return with_template(ChatRequest(text), template).prompt[-1]["content"]

    assert served("a {b}", "Review: {review}") == "Review: a {b}"
    assert served("Review: a", "Review: {review}") == "Review: a"
    several = "Subject: {subject}\n{ticket body}"
    assert served('{"Subject": "a", "ticket body": 2}', several) == "Subject: a\n2"
    assert served("Subject: a\n2", several) == "Subject: a\n2"
    with pytest.raises(BadRequest, match="without 'ticket body'"):
        served('{"subject": "a"}', several)


def test_a_step_costs_its_tokens_with_each_prefix_counted_once():
    speed = ModelSpeed(token_seconds=1, pass_seconds=10, update_seconds=100)
    recipe = LanguageRecipe(algorithm="grpo", prompts_per_step=2)
    counts = TokenCounts(shared=20, own=5, answer=3)
    seconds = step_seconds(recipe, speed, counts, Course(4, 3, learned_share=1), has_adapter=False)
    # There are 20 + 2 * 5 + 8 * 3 = 54 tokens. Sampling takes three passes.
    assert seconds == (54 + 3 * 10) + (3 * (54 + 10) + 100)


def test_pass_at_1_is_explained_or_left_out():
    result = {"rows": 2, "temperature": 0, "completion_tokens": 1, "truncated": 0, "pass@1": 0.5}
    result |= {"pass_threshold": 1.0, "intervals": {"reward": None, "pass@1": None}}
    assert "pass@1" not in "".join(evaluation_lines(result | {"reward": 0.5}))
    assert "reward of at least 1" in "".join(evaluation_lines(result | {"reward": 0.7}))
