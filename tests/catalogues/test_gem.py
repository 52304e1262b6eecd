"""The real GEM, in an environment of its own."""

import random
import re

import pytest
from catalogues.playing import brief_run, outcomes, play_rows, shown
from runs import episodes
from scripted import is_one_row, sampler

import treadle
from treadle.tasks.catalogues import table

pytestmark = pytest.mark.slow

GUESS = "gem:game:GuessTheNumber-v0-easy"


def bisect(context):
    low = max(map(int, re.findall(r"is higher than (\d+)", context)), default=0)
    high = min(map(int, re.findall(r"is lower than (\d+)", context)), default=11)
    return f"\\boxed{{{(low + high) // 2}}}"


def add_up(context):
    expression = re.search(r"problem: ([-+\d ]+) =", context)[1]
    total = sum(map(int, re.findall(r"[-+]?\d+", expression.replace(" ", ""))))
    return f"\\boxed{{{total}}}"


def test_gem_is_played_trained_on_and_refused_where_it_must_be(byte_model, monkeypatch):
    # All of this then shares one start of GEM, which takes seconds.
    monkeypatch.setattr(table, "stop_servers", lambda: None)
    rows = [{"seed": seed} for seed in range(6)]

    games = play_rows(sampler(bisect), rows, task=GUESS, inline=True)
    assert outcomes(games) == [1] * 6
    for row, game in zip(rows, games, strict=True):
        number = random.Random(row["seed"]).randint(1, 10)
        assert game.messages[-1]["content"] == f"\\boxed{{{number}}}"
        assert is_one_row(game.calls)
        assert all("Enter your next guess." in text for text in shown(game))

    sums = play_rows(sampler(add_up), rows, task="gem:rg:chain_sum", inline=True)
    assert outcomes(sums) == [1] * 6
    assert len({shown(episode)[0] for episode in sums}) == 6

    treadle.train(**brief_run(byte_model, GUESS))
    # This is GEM's reward for a reply without a box.
    assert [episode["reward"] for episode in episodes("run")] == [-0.1] * 4
    assert episodes("run", "eval")

    for task, words in [
        ("gem:GuessTheNumber-v0-easy", "Did you mean 'game:GuessTheNumber-v0-easy'"),
        ("gem:math:GSM8K", "--data axon-rl/GSM-8k"),
        ("gem:rg:countdown", "outside any sandbox"),
    ]:
        with pytest.raises(treadle.UserError, match=words):
            treadle.check(task=task)
