"""Every built-in reward grades what follows a model's thoughts."""

import asyncio

import pytest

from treadle.lm.reward_model import RewardModel
from treadle.tasks.chat import Reply, ToolCall, tool_schema
from treadle.tasks.data.examples import Example
from treadle.tasks.data.rows import Row
from treadle.tasks.functions import load_function
from treadle.tasks.rewards.builtin import regex
from treadle.tasks.rewards.calling import Completion, RewardRequest, Signature, call_reward
from treadle.tasks.rewards.thoughts import ThoughtFormat, after_thoughts

SQUARE = '<svg viewBox="0 0 2 2"><rect x="%d" width="1" height="1"/></svg>'
# Each reward's right reply, wrong reply, answer and other columns.
REWARDS = {
    "exact": ("plum", "pear", "plum", {}),
    "f1": ("plum", "pear", "plum", {}),
    "math": (r"\boxed{31}", "It is 13.", "31", {}),
    "json": ('{"n": 1}', '{"n": 2}', {"n": 1}, {}),
    "regex": ("plum", "pear", None, {"pattern": "plum"}),
    "svg": (SQUARE % 0, SQUARE % 1, SQUARE % 0, {}),
}
# What the model writes before its thoughts and before its answer, and what the template tells.
STYLES = [
    ("<think>\n", "\n</think>\n\n", {}),
    ("", "\n</think>\n\n", {"starts_in_thoughts": True}),
    ("[THINK]", "[/THINK]", {}),
    ("<|muse|>", "<|say|>", {"thought_marks": ("<|muse|>", "<|say|>")}),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>", {}),
]


def score(name, example, reply):
    function = load_function(name, "reward")

    async def invoke(**arguments):
        return function(**arguments)

    request = RewardRequest(example, [Completion(reply, [])], 1, 1)
    return asyncio.run(call_reward(invoke, Signature.of(function), request))[0].value


@pytest.mark.parametrize(("opening", "closing", "told"), STYLES)
@pytest.mark.parametrize("name", REWARDS)
def test_only_what_follows_the_thoughts_is_graded(name, opening, closing, told):
    right, wrong, answer, columns = REWARDS[name]
    example = Example("here", Row(columns), "?", answer)
    texts = [opening + wrong + closing + right, opening + right + closing + wrong, opening + right]
    scores = [score(name, example, Reply(text, [], "finished", **told)) for text in texts]
    assert scores == [1, 0, 0]


def test_a_reward_model_sees_no_thoughts():
    class Counting(RewardModel):
        def score_conversations(self, conversations):
            return [
                1 + sum(len(message["content"]) for message in messages)
                for messages in conversations
            ]

    def scored(text):
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": text}]
        return asyncio.run(
            Counting("unused", label="good")(messages, ThoughtFormat(starts_in_thoughts=True))
        )

    assert [scored("At length.</think>Yes"), scored("At length.")] == [1 + len("?Yes"), 0]


def test_calls_are_graded_after_thoughts_that_the_template_opened():
    tools = (tool_schema("ring", None, None),)
    example = Example("here", Row(), "?", {"name": "ring", "arguments": {"times": 2}}, tools=tools)
    reply = Reply(
        "Twice.</think>",
        [],
        "finished",
        [ToolCall("1", "ring", {"times": 2})],
        starts_in_thoughts=True,
    )
    assert score("exact", example, reply) == 1


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("  no thoughts\n", "  no thoughts\n"),
        ("one</think>two", "two"),  # through an API, nothing tells that the template opened them
        ("<think>one</think>two<think>three</think>four", "four"),
        ("<think>one</think>two<think>three", None),
        ("<think>one</think>\n\n    return 2", "    return 2"),
        ("Split it at `</think>` first.", "Split it at `</think>` first."),
    ],
)
def test_where_the_answer_begins(text, answer):
    assert after_thoughts(text) == answer


def test_a_pattern_that_names_the_tags_sees_the_thoughts():
    pattern = r"(?s)^<think>.+</think>.+"
    assert regex("<think>Hm.</think>Yes.", pattern) == 1
    assert regex("Hm.</think>Yes.", pattern) == 0
    assert regex("Hm.</think>Yes.", pattern, ThoughtFormat(starts_in_thoughts=True)) == 1
