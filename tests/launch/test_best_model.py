"""`model/` holds the best step that was scored, and a score cannot gain from the rows that it lacks."""

import json
import os
import signal
from pathlib import Path

import pytest
import tiny
from runs import same_weights

import treadle
from treadle.runtime.metrics.ranking import Ranking

pytestmark = pytest.mark.slow


@pytest.fixture
def settings(settings):
    return settings | {"inline": True, "eval_data": ["x", "y"], "eval_every": 1}


def by_step(*scores):
    """Held-out rows get the step's score, and training rows something to learn from."""
    return lambda completion, prompt, step: scores[step] if prompt in "xy" else len(set(completion))


def exported_step(run="run"):
    return json.loads(Path(run, "model/metrics.json").read_text())["step"]


@pytest.mark.parametrize(
    ("scores", "keep_best", "kept"),
    [
        ((1, 2, 3, 1), None, 2),
        ((1, 1, 1, 1), None, 3),
        ((3, 1, 2, 2), None, 0),
        ((1, 2, 3, 1), "last", 3),
    ],
)
def test_the_best_step_is_kept_by_default(settings, scores, keep_best, kept):
    settings |= {"reward": by_step(*scores), "deterministic": True}
    run = treadle.train(**settings, keep_best=keep_best)
    assert exported_step() == kept
    assert ("No trained step scored as well" in run.summary()) == (kept == 0)
    if kept:
        treadle.train(
            **settings | {"steps": kept, "eval_data": None, "eval_every": 0, "out": "short"}
        )
    else:
        tiny.save("short/model")
    assert same_weights("run", "short")
    assert not Path("run/.start").exists()


def test_a_stop_before_any_comparison_leaves_the_trained_model_and_can_still_lose_to_the_start(
    settings,
):
    settings |= {"reward": by_step(3, 0, 0, 1), "eval_every": 0}
    with pytest.raises(treadle.Interrupted):
        treadle.train(
            **settings,
            on_step=lambda line: line["step"] == 2 and os.kill(os.getpid(), signal.SIGTERM),
        )
    assert exported_step() == 2
    treadle.resume("run", reward=settings["reward"])
    tiny.save("start/model")
    assert same_weights("run", "start")


def test_a_warm_up_is_handed_on_although_it_scored_below_its_start(settings):
    stages = [{"name": "warm-up", "steps": 2}, {"steps": 1}]
    treadle.train(**settings | {"reward": by_step(3, 2, 1), "stages": stages})
    assert exported_step("run/stages/warm-up") == 1


def line(step, reward, **more):
    return {"step": step, "eval_reward": reward} | {
        f"eval_{key}": value for key, value in more.items()
    }


def test_ties_go_to_the_reward_and_then_to_the_later_step():
    ranking = Ranking.parse("eval_truncated:min")
    best = line(1, 0.5, truncated=0.0)
    assert ranking.beats(line(2, 0.6, truncated=0.0), best)
    assert ranking.beats(line(2, 0.5, truncated=0.0), best)
    assert not ranking.beats(line(2, 0.4, truncated=0.0), best)
    assert not ranking.beats(line(2, 0.9, truncated=0.1), best)
    assert not ranking.beats(line(2, None, truncated=None), best)


def test_another_metric_cannot_win_by_losing_episodes():
    best = line(1, 0.5, truncated=0.5, excluded=0)
    assert not Ranking.parse("eval_truncated:min").beats(
        line(2, 0.3, truncated=0.0, excluded=4), best
    )


@pytest.mark.parametrize(("easy", "hard"), [(1, 0.25), (-1, -9)])
def test_a_score_does_not_rise_when_hard_rows_drop_out(settings, easy, hard):
    def reward(completion, prompt, step):
        if prompt == "y" and step:
            raise ValueError("no number")
        return {"x": easy, "y": hard}.get(prompt, len(completion))

    run = treadle.train(**settings | {"reward": reward, "steps": 1})
    before, after = run.metrics
    assert before["eval_reward"] == (easy + hard) / 2
    assert after["eval_reward"] == (easy + min(0, hard)) / 2
    assert (after["eval_scored_reward"], after["eval_excluded"]) == (easy, 1)
    assert "excluded episodes 0 1" in " ".join(run.summary().split())


def test_evaluate_counts_an_excluded_episode_as_no_pass(model_folder):
    rows = [{"prompt": letter, "hard": letter == "d"} for letter in "abcd"]
    result = treadle.evaluate(
        model_folder,
        data=rows,
        reward=lambda completion, hard: 1 / (not hard),
        samples=2,
        max_tokens=2,
        inline=True,
    )
    assert (result["reward"], result["pass@1"], result["pass@2"]) == (0.75, 0.75, 0.75)
    assert (result["scored_rows"], result["excluded"], result["scored_reward"]) == (3, 2, 1)
