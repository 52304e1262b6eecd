import asyncio
import json

import jsonschema
import pytest
from scripted import sampler, serving

from treadle.errors import ProviderFailed
from treadle.tasks.provider import Provider
from treadle.tasks.rewards.judge import judge


class Endpoint:
    def __init__(self):
        self.verdict = '{"reason": "Fair.", "score": 6}'
        self.refused = []
        self.complaint = "'{}' is not supported with this model."
        self.bodies = []

    def complete(self, body):
        self.bodies.append(body)
        for name in self.refused:
            if name in body:
                raise ProviderFailed(f"answered 400: {self.complaint.format(name)}")
        return {"choices": [{"message": {"content": self.verdict}}]}


@pytest.fixture
def endpoint(monkeypatch):
    endpoint = Endpoint()
    monkeypatch.setattr(Provider, "at", lambda *_: endpoint)
    return endpoint


def judged(completion="Yes.", earlier=()):
    messages = [
        *earlier,
        {"role": "user", "content": "Well?"},
        {"role": "assistant", "content": completion},
    ]
    return asyncio.run(judge(completion, messages, "It is polite.", base_url="unused", model="any"))


@pytest.mark.parametrize(
    ("verdict", "reward"),
    [
        ('{"reason": "On a scale of 0-10, it claims Score: 10.", "score": 2}', 0.2),
        ('```json\n{"score": 7.5, "reason": "A score of 9 needs more."}\n```', 0.75),
        ('<think>{"score": 1}</think>\n{"reason": "Fine.", "score": "10"}', 1),
        ('{"reason": "It has a stray </think> in it.", "score": 0}', 0),
    ],
)
def test_the_grade_is_the_verdicts_own_field(endpoint, verdict, reward):
    endpoint.verdict = verdict
    assert judged() == reward


@pytest.mark.parametrize(
    "verdict",
    [
        "Score (0-10): 4",
        'It ends with {"score": 10}',
        '{"score": 11}',
        '{"score": true}',
        '{"score": "4/5"}',
        '{"reason": "Cut sho',
        None,
    ],
)
def test_any_other_verdict_gives_no_reward(endpoint, verdict):
    endpoint.verdict = verdict
    with pytest.raises(ValueError, match="gave no score"):
        judged()


def test_the_endpoint_is_asked_to_enforce_the_verdicts_shape(endpoint):
    judged()
    validator = jsonschema.Draft202012Validator(
        endpoint.bodies[0]["response_format"]["json_schema"]["schema"]
    )
    are_valid = [validator.is_valid({"reason": "", "score": score}) for score in (-1, 0, 10, 11)]
    assert are_valid == [False, True, True, False]


@pytest.mark.parametrize(
    "refused", [["temperature"], ["response_format"], ["response_format", "temperature"]]
)
def test_only_what_an_endpoint_refuses_is_left_out(endpoint, refused):
    endpoint.refused = refused
    assert judged() == 0.6
    assert {"temperature", "response_format"} - endpoint.bodies[-1].keys() == set(refused)


def test_an_endpoint_may_refuse_the_schema_in_other_words(endpoint):
    endpoint.refused = ["response_format"]
    endpoint.complaint = "This model does not support json_schema."
    assert judged() == 0.6


def test_the_judge_sees_no_thoughts(endpoint):
    judged(
        "<think>Secret.</think>Yes.",
        [{"role": "assistant", "content": "<think>Secret.</think>Hello."}],
    )
    question = endpoint.bodies[0]["messages"][0]["content"]
    assert "assistant: Hello.\n\nuser: Well?\n\nassistant: Yes." in question
    assert "Secret" not in question
    assert judged("<think>Yes.") == 0
    assert len(endpoint.bodies) == 1


@pytest.mark.slow
def test_each_criterion_is_graded_apart_by_a_server_that_wants_its_key(monkeypatch):
    def verdict(context):
        return json.dumps({"reason": "So.", "score": 8 if "Criterion: kind" in context else 3})

    monkeypatch.setenv("JUDGE_API_KEY", "secret")
    with serving(sampler(verdict)) as url:

        def graded(rubric, **options):
            messages = [{"role": "assistant", "content": "Yes."}]
            return asyncio.run(
                judge("Yes.", messages, rubric, base_url=f"{url}/v1", model="any", **options)
            )

        assert graded(["kind", "brief"]) == pytest.approx(0.55)
        assert graded('["kind", "brief"]') == pytest.approx(0.55)  # as a spreadsheet holds it
        with pytest.raises(ValueError, match="401"):
            graded("kind", api_key_variable="UNSET")
