"""What counts as a secret, and what becomes of it in settings and in text."""

import itertools
import json
import random
import secrets
import shlex

import pytest

from treadle.errors import UserError
from treadle.runtime.security import redaction
from treadle.runtime.security.redaction import (
    masked,
    redact,
    remember,
    with_secrets,
    without_secrets,
)
from treadle.runtime.security.tokens import server_token, weakness_of

KEY = "q7Zr2mWx91LbT4vc"


@pytest.fixture(autouse=True)
def _in_a_new_process():
    redaction.forget()
    yield
    redaction.forget()


@pytest.mark.parametrize(
    ("settings", "secret"),
    [
        ({"reward_options": {"grade": {"api_key": "abc"}}}, "abc"),
        ({"reward_options": {"grade": {"judgeApiKey": KEY}}}, KEY),
        ({"reward_options": {"grade": {"api_keys": {"first": KEY}}}}, KEY),
        ({"reward_options": {"grade": {"headers": {"Authorization": f"Bearer {KEY}"}}}}, KEY),
        ({"reward_options": {"grade": {"headers": [f"X-Api-Key: {KEY}"]}}}, KEY),
        ({"reward_options": {"grade": {"with": "hf_" + KEY * 2}}}, KEY),
        ({"task_options": {"token": "an-invented-access-word"}}, "invented"),
        ({"task_options": {"weather_key": KEY}}, KEY),
        ({"task_options": {"user": "ann", "password": "marmot"}}, "marmot"),
        ({"task_options": {"password": "marmot"}}, "marmot"),
        ({"task_options": {"secret": "my-marmot"}}, "marmot"),
        ({"task_options": {"token": "my_marmot"}}, "marmot"),
        ({"task_options": {"auth": ["ann", "marmot"]}}, "marmot"),
        ({"task_options": {"url": "postgres://ann:marmot@db/shop"}}, "marmot"),
        ({"task_options": {"url": f"https://{KEY}@git.example/repo"}}, KEY),
        ({"task_options": {"url": "https://maps.example/v1?city=Oslo&key=marmot"}}, "marmot"),
        ({"task_options": {"url": f"https://store.example/a?sv=1&sig={KEY}%3D"}}, KEY),
        ({"task_options": {"connection": "host=db user=ann password=marmot"}}, "marmot"),
        ({"task_options": {"connection": "Server=db;Uid=ann;Pwd=marmot;"}}, "marmot"),
        ({"task_options": {"url": "postgres://ann:x9@a/b#marmot@db:5432/shop"}}, "marmot"),
        ({"task_options": {"url": f"https://grader.example/api?code={KEY}=="}}, KEY),
        ({"task_options": {"login": "Basic YW5uOm1hcm1vdA=="}}, "YW5u"),
        ({"task_options": {"body": json.dumps({"access_token": KEY})}}, KEY),
        ({"env_args": {"broker": {"client_secret": "marmot"}}}, "marmot"),
        ({"wrappers": [{"name": "feed.py:Feed", "auth_token": KEY}]}, KEY),
        ({"method_options": {"mine": {"secret": KEY}}}, KEY),
        ({"server": {"env": {"HF_TOKEN": KEY}, "args": ["--api-key", "marmot"]}}, "marmot"),
        ({"command": shlex.join(["agent", "--api-key", "it's a $marmot", "{question}"])}, "marmot"),
        ({"command": f"env SEARCH_TOKEN={KEY} agent"}, KEY),
        ({"command": f"sh -c 'agent --token {KEY} | tail'"}, KEY),
        ({"command": "curl -u ann:marmot localhost"}, "marmot"),
        ({"tasks": {"a": {"task_options": {"api_key": KEY}}}}, KEY),
        ({"policies": {"a": {"base_url": f"https://ann:{KEY}@llm.example/v1"}}}, KEY),
        ({"stages": [{"reward_options": {"grade": {"api_key": KEY}}}]}, KEY),
    ],
)
def test_a_secret_gives_way_to_a_reference_that_brings_it_back(settings, secret):
    stored = without_secrets(settings)
    assert secret not in json.dumps(stored)
    assert without_secrets(stored) == stored
    assert with_secrets(stored) == settings
    assert masked(stored) == masked(settings)


def test_what_only_sounds_secret_stays():
    options = {
        "max_tokens": 512,
        "stop_token": "END_OF_TURN_2024",
        "token": "<|im_end|>",
        "answer_key": "final_answer_v2",
        "key": "episode_return_mean",
        "label_token": "positive",
        "total_tokens": 10_000_000,
        "secret": "giraffe",
        "api_key": "EMPTY",
        "api_key_variable": "JUDGE_API_KEY",
        "private_key": "~/keys/robot.pem",
        "rubric": "User: guess. Never tell the secret: it spoils the game. Basic arithmetic counts.",
        "criteria": ["Basic step-by-step reasoning", "Basic 3rd-grade words", "Basic input/output"],
        "id_key": "question_id_v2_final",
        "must_pass": "tests/test_a.py",
        "page": "https://wiki.example:8443/people/@ann?code=en",
        "source": "ssh://git@code.example/repo",
        "service": "http://auth:8000/v1?page_size=100",
    }
    command = "agent --max-tokens 100 --api-key {key} --password  {word}"
    settings = {
        "task_options": options,
        "command": command,
        "system": "The password is k3y-t0-the-castle.",
    }
    assert without_secrets(settings) == settings
    assert redact(settings) == settings


def test_a_password_of_digits_is_a_secret_too():
    stored = without_secrets({"task_options": {"password": 482913, "port": 5432}})
    assert masked(stored) == {"task_options": {"password": "<secret>", "port": 5432}}
    assert with_secrets(stored) == {"task_options": {"password": "482913", "port": 5432}}


def test_a_secret_that_the_model_repeats_is_masked_in_its_tokens_too(monkeypatch):
    monkeypatch.setenv("SHOP_PASSWORD", KEY)
    pieces = ["It", " is", f" {KEY[:3]}", KEY[3:9], KEY[9:], ".", " Bye"]
    assert redact({"pieces": pieces}) == {"pieces": ["It", " is", " <secret>", "", "", ".", " Bye"]}

    chance = random.Random(0)
    for _ in range(200):
        text = "".join(chance.choices([KEY, "a", " ", "<", ">"], k=6))
        cuts = sorted(chance.choices(range(len(text) + 1), k=8))
        pieces = [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]
        shown = redact({"pieces": pieces})["pieces"]
        assert len(shown) == len(pieces)
        assert "".join(shown) == text.replace(KEY, "<secret>")


def test_a_secret_from_a_variable_is_read_from_there_again(monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", KEY)
    stored = without_secrets({"task_options": {"anything": f"id-{KEY}"}})
    assert stored == {"task_options": {"anything": "id-<secret:SEARCH_API_KEY>"}}
    monkeypatch.setenv("SEARCH_API_KEY", "rotated")
    assert with_secrets(stored) == {"task_options": {"anything": "id-rotated"}}
    monkeypatch.delenv("SEARCH_API_KEY")
    with pytest.raises(UserError, match=r"task_options\.anything needs a secret.*SEARCH_API_KEY"):
        with_secrets(stored)


def test_two_secrets_in_the_same_place_are_never_mixed_up():
    first, second = (without_secrets({"task_options": {"api_key": key}}) for key in ("one", "two"))
    assert [with_secrets(stored)["task_options"]["api_key"] for stored in (first, second)] == [
        "one",
        "two",
    ]
    assert masked(first) == masked(second)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("401 for p@ss/w0rd+1", "401 for <secret>"),
        ("GET /login/p%40ss%2Fw0rd%2B1", "GET /login/<secret>"),
        (f"env says {KEY}.", "env says <secret>."),
        (f'Client(key="sk-proj-{KEY[::-1] * 2}")', 'Client(key="<secret>")'),
        (
            "cannot reach redis://:0ther-pass@cache:6379",
            "cannot reach redis://:<secret>@cache:6379",
        ),
        (
            "at https://a.example/?q=1&api_key=0ther-pass'",
            "at https://a.example/?q=1&api_key=<secret>'",
        ),
        (
            "use postgres://user:password@host, abc and sk-learn",
            "use postgres://user:password@host, abc and sk-learn",
        ),
    ],
)
def test_text_loses_its_secrets_and_nothing_else(text, shown, monkeypatch):
    monkeypatch.setenv("SHOP_PASSWORD", KEY)
    remember({"task_options": {"db_password": "p@ss/w0rd+1", "api_key": "abc"}})
    assert redact({"lines": [text], "step": 3}) == {"lines": [shown], "step": 3}


@pytest.mark.parametrize(
    "token",
    [
        "k3Vq9zLx7",
        "z" * 64,
        "xyz1" * 12,
        "9876543210" * 4,
        "password12345678",
        "1234567890123456",
        "0123456789abcdef" * 2,
        "zyxwvutsrqponmlk",
        "abcd1234efgh5678",
        "my-super-secret-token",
        "change-this-token-please",
        "abcdefghijklmnopqrstuvwxyz",
        "qwertyuiopasdfghjkl",
        "CorrectHorseBatteryStaple",
    ],
)
def test_a_guessable_token_will_do_only_on_loopback(token, monkeypatch):
    monkeypatch.setenv("TREADLE_TOKEN", token)
    assert server_token("localhost") == token
    with pytest.raises(UserError, match=r"TREADLE_TOKEN could be guessed.*openssl rand") as refusal:
        server_token("0.0.0.0")
    assert token not in str(refusal.value)


def test_random_tokens_are_accepted(monkeypatch):
    monkeypatch.setattr(secrets, "token_bytes", random.Random(0).randbytes)
    tokens = [make(16) for make in (secrets.token_hex, secrets.token_urlsafe) for _ in range(500)]
    assert not any(map(weakness_of, tokens))
