import asyncio
import math

import numpy as np
import pytest

from treadle.tasks.chat import Reply
from treadle.tasks.data.examples import Example
from treadle.tasks.data.rows import Row
from treadle.tasks.functions import load_function
from treadle.tasks.rewards.calling import Completion, RewardRequest, Signature, call_reward
from treadle.tasks.rewards.scores import Failure, Score, combine, to_score

WORKED = "She sells 16 - 3 - 4 = <<16-3-4=9>>9 eggs for $2 each, or $18.\n#### 1,072"


@pytest.mark.parametrize(
    ("name", "completion", "answer", "expected"),
    [
        ("exact", "  PARIS. \n", "Paris", 1),
        ("exact", "Paris, France", "Paris", 0),
        ("exact", "9!", 9, 1),
        ("exact", "7", "007", 0),
        ("exact", ".5", "5", 0),
        ("exact", "", "?", 0),
        ("exact", "NYC", ["New York", "nyc"], 1),
        ("exact", "Café noir", "cafe\u0301\xa0noir", 1),
        ("exact", "22", "2²", 0),
        ("f1", "café", "cafe\u0301", 1),
        ("f1", "The big cat.", "cat", 0.5),
        ("f1", "cat cat", "cat", 2 / 3),
        ("f1", "", "cat", 0),
        ("math", "First 9, so the answer is 1072.", WORKED, 1),
        ("math", "It is $1,072.", WORKED, 1),
        ("math", "3 + 4 = 7\n#### 1072\nI hope these 2 lines help.", WORKED, 1),
        ("math", "#### 1. Add them\nThat makes 1072", WORKED, 1),
        ("math", "\\boxed{1072} of the 5", WORKED, 1),
        ("math", "18", WORKED, 0),
        ("math", "", WORKED, 0),
        ("math", "\\boxed{0.5}", "\\frac{1}{2}", 1),
        ("math", "\\boxed{2\\sqrt{2}}", "So it is $\\boxed{\\sqrt{8}}$.", 1),
        ("math", "\\boxed{2}", "2\\sqrt{2}", 0),
        ("math", "\\boxed{1+x}", "x + 1", 1),
        ("math", "#### -3", -3, 1),
        ("math", "3", "-3", 0),
        ("math", "#### 2\\sqrt{3}", "2\\sqrt{3}", 1),
        ("math", "#### 3\\pi", "3", 0),
        ("math", "#### 72 apples in 3 boxes", "72", 1),
        ("math", "#### $1,072.", WORKED, 1),
        ("math", "0.00001", 1e-05, 1),
        ("math", "5", "The answer is 5.", 1),
        ("regex", "ok <a>1</a>", r"<a>\d</a>$", 1),
        ("regex", "<a>x</a>", r"<a>\d</a>$", 0),
        ("json", '```json\n{"b": 2, "a": 1.0}\n```', '{"a": 1, "b": 2}', 1),
        ("json", '{"a": true}', {"a": 1}, 0),
        ("json", "[1]", "not json", 1),
        ("json", "5", None, 0),
        ("json", "[NaN]", None, 0),
        ("json", "{'a': 1}", None, 0),
    ],
)
def test_built_in_rewards(name, completion, answer, expected):
    assert load_function(name, "reward")(completion, answer) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("returned", "expected"),
    [
        (True, Score(1.0)),
        (np.float32(0.5), Score(0.5)),
        (None, Score(None)),
        ({"score": 1, "acc": 0.5, "pred": "x"}, Score(1.0, {"acc": 0.5}, {"pred": "x"})),
        ({"a": 1, "b": 0.5, "c": None}, Score(1.5, {"a": 1.0, "b": 0.5})),
    ],
)
def test_what_a_reward_may_return(returned, expected):
    assert to_score(returned, {}) == expected


@pytest.mark.parametrize(
    "returned", [math.nan, math.inf, {"a": 1, "b": math.nan}, "1", [1.0], {"a": "x"}]
)
def test_anything_else_is_a_failure_not_a_zero(returned):
    assert isinstance(to_score(returned, {}), Failure)


def test_combining():
    names, weights, broken = ["a", "b", "c"], [2, 0.5, 0], Failure("error", "no")
    assert combine(names, weights, [Score(1.0), Score(4.0), Score(9.0)]) == Score(
        4.0, {"a": 1, "b": 4, "c": 9}
    )
    assert combine(names, weights, [Score(None), Score(4.0), broken]).value == 2
    assert combine(names, weights, [Score(None), Score(None), Score(9.0)]).value is None
    assert combine(names, weights, [Score(1.0), broken, Score(9.0)]) == Failure(
        "error", "b() failed: no"
    )


def score(function, texts, prompt="q", **columns):
    example = Example("here", Row(prompt=prompt, **columns), prompt, "gold")
    completions = [
        Completion(Reply(t, [{"role": "assistant", "content": t}], "truncated"), [4, 5])
        for t in texts
    ]
    signature = Signature.of(function)

    async def invoke(**arguments):
        return await function(**arguments) if signature.is_async else function(**arguments)

    return asyncio.run(call_reward(invoke, signature, RewardRequest(example, completions, 3, 10)))


def test_a_reward_gets_what_its_parameters_name():
    async def reward(
        completion, answer, level, prompt, truncated, completion_tokens, step, absent="default"
    ):
        got = (completion, answer, level, prompt, truncated, completion_tokens, step, absent)
        return got == ("x", "gold", "hard", "q", True, 2, 3, "default")

    assert score(reward, ["x"], Level="hard") == [Score(1.0)]
    assert score(lambda text, answer: (text, answer) == ("x", "gold"), ["x"]) == [Score(1.0)]
    assert score(lambda level, **rest: (level, rest["completion"]) == (2, "x"), ["x"], level=2) == [
        Score(1.0)
    ]
    assert score(lambda completion, **row: row["level"], ["x"], level=2) == [Score(2.0)]
    assert score(lambda completion, *, level: level, ["x"], level=2) == [Score(2.0)]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("tests", ["seconds", "memory_mb", "isolation"]),
        ("reasoning_gym", ["isolation"]),
        ("svg", ["size"]),
        ("judge", ["base_url", "model", "api_key_variable", "max_tokens"]),
    ],
)
def test_no_column_sets_a_built_in_rewards_options(name, options):
    example = Example("here", Row.fromkeys(options, "none"))
    request = RewardRequest(example, [Completion(Reply("", [], "finished"), [])], 1, 1)
    assert not Signature.of(load_function(name, "reward")).arguments(request, [{}]).keys() & options


@pytest.mark.parametrize("prompt", ["q", [{"role": "user", "content": "q"}]])
def test_trl_signature(prompt):
    def reward(prompts, completions, level, trainer_state, **kwargs):
        assert (prompts, level, kwargs["completion_ids"]) == ([prompt] * 2, [7, 7], [[4, 5]] * 2)
        assert completions[0] == ("x" if prompt == "q" else [{"role": "assistant", "content": "x"}])
        kwargs["log_metric"]("progress", trainer_state.global_step / trainer_state.max_steps)
        kwargs["log_extra"]("note", ["a", "b"])
        return [1.0, None]

    expected = [
        Score(1.0, {}, {"progress": 0.2, "note": "a"}),
        Score(None, {}, {"progress": 0.2, "note": "b"}),
    ]
    assert score(reward, ["x", "y"], prompt, level=7) == expected
    assert score(
        lambda completions, ground_truth: [truth == "gold" for truth in ground_truth], ["x"]
    ) == [Score(1.0)]
    assert [result.reason for result in score(lambda completions: [1.0], ["x", "y"])] == [
        "not_a_number"
    ] * 2


def test_verl_signatures():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return {
            "score": (data_source, solution_str, ground_truth) == ("gsm", "x", "gold"),
            "index": extra_info["index"],
        }

    def batched(data_sources, solution_strs, ground_truths, extra_infos):
        return [
            text + truth == "xgold"
            for text, truth in zip(solution_strs, ground_truths, strict=True)
        ]

    assert score(compute_score, ["x"], data_source="gsm", extra_info={"index": 4}) == [
        Score(1.0, {"index": 4.0})
    ]
    assert score(batched, ["x", "y"]) == [Score(1.0), Score(0.0)]
