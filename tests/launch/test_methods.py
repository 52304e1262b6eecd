"""Whole runs with other algorithms and strategies."""

import json
import random
from pathlib import Path
from statistics import fmean

import pytest
import tiny
import transformers
from runs import episodes, same_checkpoints, staleness, warned

import treadle
from treadle.launch.recipes import load_recipes
from treadle.lm.presets import PRESETS
from treadle.lm.strategies.tables import TABLES

pytestmark = pytest.mark.slow

REINFORCING = [name for name in PRESETS if name not in ("sft", "distill")]
ROWS = [
    {
        "prompt": f"say {letter}",
        "answer": "1",
        "difficulty": n % 3,
        "solution": "1 2 3 4",
        "rubric": ["use 1", "use 2"],
    }
    | {"subquestions": [{"question": "a digit?", "answer": "2"}]}
    for n, letter in enumerate("abcdefgh")
]


@pytest.fixture
def settings(settings):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return settings | {"inline": True, "prompts_per_step": 4}


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize("algorithm", REINFORCING)
def test_each_preset_raises_the_reward(settings, algorithm, lag):
    settings |= {"group_size": 1, "prompts_per_step": 16} if algorithm == "sao" else {}
    settings |= (
        {"method_options": {"overlong": {"penalty": 0.1}}} if algorithm == "dapo" else {}
    )  # all reach the limit
    run = treadle.train(**settings | {"algorithm": algorithm, "staleness": lag, "steps": 14})
    rewards = [line["reward"] for line in run.metrics]
    assert fmean(rewards[-3:]) > max(0.7, rewards[0] + 0.3)
    assert max(line["staleness_max"] for line in run.metrics) == lag


def test_a_student_comes_to_answer_like_its_teacher_without_any_reward(settings):
    teacher = treadle.train(**settings | {"steps": 20, "out": "teacher"})
    del settings["reward"]
    run = treadle.train(
        **settings | {"algorithm": "distill", "teacher": "teacher", "steps": 25, "lr": 3e-3}
    )
    last = "".join(episode["completion"] for episode in episodes("run")[-32:])
    assert fmean(map(str.isdigit, last)) > 0.7 < teacher.metrics[-1]["reward"]
    assert run.metrics[-1]["kl"] < run.metrics[0]["kl"] / 3
    assert not warned(run, "nothing to learn")


def random_recipe(seed):
    rng = random.Random(seed)
    recipe = {
        "algorithm": REINFORCING[seed % len(REINFORCING)],
        "staleness": rng.choice([0, 0, 1, 2]),
    }
    for key, table in TABLES.items():
        if names := rng.sample(list(table), rng.choice([0, 1, 1, 2])):
            recipe[key] = names
    others = {
        "lora_rank": 4,
        "minibatches": 2,
        "kl_coef": 0.05,
        "entropy_coef": 0.01,
        "high_entropy_share": 0.8,
    }
    return (
        recipe | dict(rng.sample(list(others.items()), 2)) | {"deterministic": rng.random() < 0.7}
    )


def assert_invariants(run, model, lag):
    stock = transformers.AutoModelForCausalLM.from_pretrained(model)
    assert [line["step"] for line in run.metrics] == list(range(1, len(run.metrics) + 1))
    assert all(
        (line["logprob_gap"] or 0) < 1e-4 and line["grad_norm"] is not None for line in run.metrics
    )
    recorded = episodes(run.path)
    assert all(
        staleness(own) <= lag for own in recorded if own["trained"] and own["origin"] == "sampled"
    )
    rollouts = [own for own in recorded if own["origin"] in ("sampled", "older")]
    assert sum(line["rollouts"] for line in run.metrics) == len(rollouts)
    for call in [
        call for own in recorded if own["origin"] != "supervised" for call in own["calls"]
    ][:20]:
        if call["versions"] == [[0, 0]]:
            expected = tiny.stock_logprobs(
                stock, call["context"], call["tokens"], call["temperature"]
            )
            assert expected.tolist() == pytest.approx(call["logprobs"], abs=1e-4)


@pytest.mark.parametrize("seed", range(22))
def test_random_combinations_train_and_resume_or_are_refused_with_the_reason(settings, seed):
    settings |= random_recipe(seed) | {"steps": 5, "pass_threshold": 0.3, "lr": 3e-3}
    settings["reward"] = "own.py:digits"
    Path("own.py").write_text(OWN)
    try:
        treadle.train(**settings, on_step=lambda line: line["step"] == 3)
    except treadle.UserError as refusal:
        assert not Path("run").exists()
        assert any(
            why in str(refusal)
            for why in ("in its own way", "cannot be deterministic", "would bias")
        )
        return
    assert_invariants(treadle.resume("run"), settings["model"], settings["staleness"])
    if settings["deterministic"]:
        assert same_checkpoints("run", treadle.train(**settings | {"out": "whole"}))


def text_of(settings, tokens):
    return transformers.AutoTokenizer.from_pretrained(settings["model"]).decode(tokens)


@pytest.mark.parametrize(
    ("strategy", "ending"), [("ruscarl", "use 1\n- use 2</s><s>a:"), ("g2rpo_a", "<s>a:1 2")]
)
def test_help_is_part_of_the_trained_context_and_rewards_see_the_rows_own_prompt(
    settings, byte_model, strategy, ending
):
    def reward(completion, messages, prompt):
        assert messages == [
            {"role": "user", "content": prompt},
            {"role": "assistant", "content": completion},
        ]
        return len(set(completion))

    settings |= {"model": byte_model, "reward": reward, "sampling": strategy, "steps": 1}
    (line,) = treadle.train(**settings).metrics
    hinted, *_, plain = episodes("run")[:4]
    assert text_of(settings, hinted["calls"][0]["context"]).endswith(ending)
    assert hinted["hinted"]
    assert "1" not in text_of(settings, plain["calls"][0]["context"])
    assert line["reward"] == pytest.approx(
        fmean(own["reward"] for own in episodes("run") if not own["hinted"])
    )
    assert line["logprob_gap"] < 1e-5
    assert line["hinted"]
    assert not line["excluded"]


def test_a_task_finds_the_faded_rubric_in_its_row(settings):
    async def task(episode, row):
        return len((await episode.chat(row["prompt"])).text) + 100 * row.get("hint", "").count(
            "- use"
        )

    del settings["reward"]
    treadle.train(**settings | {"task": task, "sampling": "ruscarl", "steps": 1})
    assert [own["reward"] // 100 for own in episodes("run")[:4]] == [2, 1, 1, 0]


def test_a_chain_gives_credit_for_the_answers_before_the_first_wrong_one(settings):
    def reward(completion, answer):
        return float(len(completion) % 2 == int(answer) % 2 and run_has_history)

    def note(line):
        nonlocal run_has_history
        run_has_history = True

    run_has_history = False
    treadle.train(
        **settings | {"reward": reward, "sampling": "scope_rl", "steps": 2, "group_size": 12},
        on_step=note,
    )
    chained = [own for own in episodes("run") if own["step"] == 2]
    for own in chained:
        questions, answers = ([m["content"] for m in own["messages"][first::2]] for first in (0, 1))
        assert questions[0].endswith("a digit?")
        assert len(own["calls"]) == len(answers) == 2 - len(answers[0]) % 2
        assert own["reward"] == (0 if len(answers) == 1 else 0.5 + 0.5 * (len(answers[1]) % 2))
    assert {own["reward"] for own in chained} == {0, 0.5, 1}


def test_calls_from_older_weights_have_those_weights_log_probabilities_and_count_as_replayed(
    settings,
):
    run = treadle.train(**settings | {"sampling": "cross_policy", "steps": 4})
    stock, third = (
        transformers.AutoModelForCausalLM.from_pretrained(settings["model"]),
        run.metrics[2],
    )
    older = [own for own in episodes("run") if own["origin"] == "older" and own["step"] == 3]
    assert 0 < len(older) == third["replayed"] < 10
    assert third["logprob_drift"] > 0.01
    assert not third["staleness_max"]
    for call in (own["calls"][0] for own in older):
        expected = tiny.stock_logprobs(stock, call["context"], call["tokens"])
        assert expected.tolist() == pytest.approx(call["logprobs"], abs=1e-4)
    assert {staleness(own) for own in episodes("run") if own["step"] == 4} == {0, 2}


def test_drafts_foretell_most_tokens_of_a_model_that_has_hardly_changed(settings):
    run = treadle.train(**settings | {"reuse": "spec_rl", "steps": 5, "lr": 1e-5})
    assert [line.get("drafted_tokens", 0) > 0.7 for line in run.metrics] == [
        False,
        False,
        True,
        True,
        False,
    ]


def test_relift_teaches_an_answer_that_sampling_never_finds(settings):
    rows = [{"prompt": f"say {letter}", "answer": "wxyz"} for letter in "abcd"]
    run = treadle.train(
        **settings | {"data": rows, "reward": "exact", "supervise": "relift", "steps": 30}
    )
    assert [line.get("supervised") for line in run.metrics[:4]] == [None, 4, None, 4]
    assert run.metrics[-1]["reward"] > 0.5


OWN = """
def digits(completion, answer): return sum(map(str.isdigit, completion)) / max(1, len(completion))
def mean(logprobs, advantages): return -(logprobs * advantages).mean()
def detached(logprobs): return logprobs.detach()
def unguarded(rewards): return (rewards - rewards.mean()) / rewards.std()
def rooted(logprobs): return logprobs.sqrt()
def asks(logprob): return logprob
def raises(lengths): return 1 / 0
def scaled(logprobs, advantages, scale): return -scale * logprobs * advantages
def nothing(rewards): return rewards > 1
def short(rows): return [row["prompt"] < "say c" for row in rows]
"""


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm": "dappo"}, "no algorithm 'dappo'. Did you mean 'dapo'"),
        ({"loss": "cipso"}, "no loss 'cipso'. Did you mean 'cispo'"),
        ({"reuse": "replays"}, "no reuse 'replays'. Did you mean 'replay'"),
        ({"sampling": "own.py:short"}, "takes no function of yours"),
        (
            {"loss": "own.py:mean"},
            r"loss function mean must return .* each token, here \[17\], and returned the shape \[\]",
        ),
        ({"loss": "own.py:detached"}, "loss function detached has no gradient"),
        (
            {"loss": "own.py:rooted"},
            "loss function rooted gave a value or a gradient that is not finite",
        ),
        ({"loss": "own.py:asks"}, "parameter 'logprob'. Did you mean 'logprobs'"),
        (
            {"advantage": "own.py:unguarded"},
            "advantage function unguarded gave a value that is not finite",
        ),
        (
            {"aggregation": "own.py:raises"},
            '(?s)aggregation function raises raised.*own.py", line 8.*ZeroDivisionError',
        ),
        ({"method_options": {"clip": {"hgih": 1}}}, "no option 'hgih'. Did you mean 'high'"),
        ({"method_options": {"clip": {"low": 2}}}, "method_options.clip.low cannot be 2"),
        ({"method_options": {"cispo": {"cap": 2}}}, "no method 'cispo'"),
        ({"group_size": 1}, "group_mean compares a row's episodes"),
        ({"algorithm": "distill"}, "Name it with --teacher"),
        ({"algorithm": "sft", "keep": "dynamic"}, "keep does not apply to sft"),
        ({"sampling": "scope_rl"}, "digits does not take `answer`"),
        (
            {"algorithm": "distill", "teacher": "t", "reward": [], "keep": "dynamic"},
            "dynamic goes by rewards",
        ),
        ({"stages": [{}, {"loss": "cipso"}]}, "no loss 'cipso'"),
        ({"select": "replay"}, "Write: --reuse replay"),
        ({"select": [lambda visits: visits[1:]]}, "must return a weight for each of 8 rows"),
        ({"critic_updates": 2}, "only with a critic"),
        ({"sampling": "coba,e3"}, "Each of coba and e3"),
        (
            {"select": "rlve", "method_options": {"rlve": {"column": "prompt"}}},
            "line 1: 'prompt' is 'say a'",
        ),
        (
            {"sampling": "ruscarl", "method_options": {"ruscarl": {"column": "rubrik"}}},
            "Did you mean 'rubric'",
        ),
    ],
)
def test_mistakes_are_named_before_the_run(settings, changes, message):
    Path("own.py").write_text(OWN)
    for command in (treadle.check, treadle.train):
        with pytest.raises(treadle.UserError, match=message):
            command(**settings | changes)
    assert not Path("run").exists()


def test_a_teacher_with_another_vocabulary_is_refused(settings, byte_model):
    with pytest.raises(treadle.UserError, match="another vocabulary"):
        treadle.train(**settings, algorithm="distill", teacher=byte_model)


def test_a_filter_that_leaves_nothing_stops_the_run(settings):
    Path("own.py").write_text(OWN)
    with pytest.raises(treadle.RunFailed, match=r"keep \(nothing\) left nothing to train on"):
        treadle.train(**settings, keep="own.py:nothing")


def test_own_parts_resume_from_anywhere_and_a_stored_recipe_takes_another_algorithm(
    settings, monkeypatch
):
    Path("own.py").write_text(OWN)
    own = {
        "loss": "own.py:scaled",
        "select": "own.py:short",
        "method_options": {"scaled": {"scale": 2}},
    }
    folder = treadle.train(**settings, algorithm="dapo", **own).path.resolve()
    monkeypatch.chdir("/")
    treadle.resume(folder, steps=4)
    assert {episode["row"] for episode in episodes(folder)} == {0, 1}
    (recipe,) = load_recipes(folder, {"algorithm": "rloo"}).values()
    assert (recipe.advantage, recipe.keep, recipe.loss[-7:]) == ("leave_one_out", [], ":scaled")
    assert load_recipes(folder, {"loss": "cispo"})[""].method_options == {}


def test_a_written_recipes_settings_outlast_another_algorithm_and_spare_an_sft_stage():
    Path("recipe.toml").write_text(
        'keep = []\nselect = "dots"\nkl_coef = 0.1\n[[stages]]\nalgorithm = "sft"\n[[stages]]'
    )
    first, second = load_recipes("recipe.toml", {"algorithm": "dapo"}).values()
    assert (first.select, first.kl_coef, first.loss) == ([], 0, "clip")
    assert (second.select, second.keep, second.loss) == (["dots"], [], "clip_higher")


def test_check_says_where_the_method_departs_from_its_preset(settings):
    report = treadle.check(
        **settings, algorithm="sao", reuse="replay", method_options={"replay": {"share": 0.3}}
    )
    assert report["method"] == "sao with reuse replay, group_size 4, replay.share 0.3"


def test_a_mix_goes_on_when_one_task_is_solved(settings):
    tasks = {
        "easy": {"data": ["a", "b"], "reward": lambda completion: 1, "weight": 30},
        "hard": {"data": ["c", "d"]},
    }
    del settings["data"]
    run = treadle.train(
        **settings | {"tasks": tasks, "select": "drop_solved", "prompts_per_step": 2, "lr": 0}
    )
    assert ["task/hard/reward" in line for line in run.metrics] == [False, True, True]


@pytest.mark.parametrize("data", ["seeds:7?levels=3", "reasoning-gym:chain_sum?size=7&levels=3"])
def test_generated_rows_come_in_levels(data):
    from treadle.launch.using import rows_as_read

    rows, _ = rows_as_read(None, {"data": data})
    assert sorted(row["difficulty"] for row in rows) == [0, 0, 0, 1, 1, 2, 2]
    if "gym" in data:
        options = [json.loads(row["generator"])[1] for row in rows]
        assert options[0].get("max_terms", 6) < options[-1].get("max_terms", 6)
