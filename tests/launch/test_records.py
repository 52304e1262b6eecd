"""What a language run stores for those who read it: rows, cut-off replies, warnings and time."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from runs import episodes

import treadle
from treadle.console.bottleneck import time_report
from treadle.lm.metrics.diagnoses import Diagnoses
from treadle.runtime import training
from treadle.runtime.storage.checkpoints import Checkpoints
from treadle.runtime.storage.warning_log import WarningLog

slow = pytest.mark.slow


def scored_steps(run):
    return sorted({episode["step"] for episode in episodes(run, "eval")})


@slow
def test_each_episode_of_a_mix_has_its_own_row_s_answer_and_columns(settings):
    del settings["data"], settings["reward"]
    Path("play.py").write_text("def play(episode, row): return len(episode.chat(row['ask']).text)")
    prompts = [{"prompt": f"say {word}", "answer": word, "shop": word * 2} for word in "abc"]
    games = [{"ask": f"count {word}", "level": level} for level, word in enumerate("de")]
    for name, rows in (("prompts", prompts), ("games", games)):
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tasks = {
        "say": {"data": "prompts.jsonl", "reward": "reward.py:digits"},
        "game": {"data": "games.jsonl", "task": "play.py:play"},
    }
    run = treadle.train(**settings, tasks=tasks, inline=True)
    expected = {f"say {word}": (word, {"shop": word * 2}) for word in "abc"}
    expected |= {row["ask"]: (None, row | {"level": str(row["level"])}) for row in games}
    assert {episode["task"] for episode in episodes(run)} == {"say", "game"}
    for episode in episodes(run):
        assert (episode["answer"], episode["columns"]) == expected[episode["prompt"]]


@slow
def test_the_first_the_best_and_the_latest_evaluation_stay_also_across_resumes(settings):
    Path("reward.py").write_text("def digits(completion, step): return -abs(step - 2)")
    settings |= {"eval_data": "held-out.jsonl", "eval_every": 1, "keep_episodes": 8, "steps": 4}
    run = treadle.train(**settings, algorithm="grpo", inline=True)
    assert scored_steps(run) == [0, 2, 4]
    run = treadle.resume(run, steps=5)
    assert scored_steps(run) == [0, 2, 5]

    Path("reward.py").write_text("def digits(completion, step): return 100 + step")
    run = treadle.resume(run, steps=7)
    # Step 6 was the best when step 7 was stored, and goes when the next episodes come.
    assert scored_steps(run) == [0, 5, 6, 7]
    again = [episode["reward"] for episode in episodes(run, "eval") if episode["step"] == 5]
    assert again == [105] * 8


@slow
def test_a_first_role_that_is_cut_off_marks_its_episode_and_is_warned_of(settings, sure_model):
    def relay(episode, row):
        # The model answers with one token, and then ends its reply.
        episode.role("first").chat("count", max_tokens=1)
        episode.role("second").chat("count")
        return 0

    del settings["reward"]
    settings |= {"model": sure_model, "task": relay, "steps": 1, "algorithm": "grpo"}
    run = treadle.train(**settings, inline=True)
    for episode in episodes(run):
        assert [call["end_reason"] for call in episode["calls"]] == ["truncated", "finished"]
        assert episode["end_reason"] == "truncated"
    assert (run.metrics[-1]["truncated"], run.metrics[-1]["truncated_episodes"]) == (0.5, 1)
    assert any("(100%) a reply of first was cut off" in warning for warning in run.warnings)


@slow
def test_a_warning_that_has_ended_says_since_when_also_after_a_resume(settings):
    def reward(completion, step):
        return 0 if step < 4 else sum(map(ord, completion))

    settings |= {"reward": reward, "algorithm": "grpo", "inline": True}
    run = treadle.train(**settings)
    log = WarningLog(run.path / "warnings.jsonl")
    (warning,) = [line for line in log.read() if line.get("kind") == "flat"]
    assert (warning["step"], "ended_at" in warning) == (3, False)
    assert "has not applied" not in run.summary()

    run = treadle.resume(run, reward=reward, steps=6)
    first_informative = next(line["step"] for line in run.metrics if line["informative_groups"])
    assert warning | {"ended_at": first_informative} in log.read()
    assert (
        'The warning "All rewards within each group are equal (mean 0)" has not applied since '
        f"step {first_informative}."
    ) in run.summary()


def test_a_warning_applies_again_when_its_condition_returns_or_its_end_is_rewound():
    log = WarningLog(Path("warnings.jsonl"))
    log.append({"step": 0, "message": "A worker was lost."})
    watch = Diagnoses(
        lambda message: log.append({"step": step, "message": message}),
        {},
        rows_per_step=1,
        is_task=False,
    )
    ends = []
    for step, share in enumerate([0.9] * 10 + [0.2, 0.1, 0.8, 0.3], start=1):
        line = {"step": step, "grad_norm": 1.0, "logprob_gap": 0.0, "informative_groups": 1}
        watch.observe_step(line | {"truncated": share})
        log.note_conditions(step, watch.conditions())
        ends.append(log.read()[-1].get("ended_at"))
    assert ends == [None] * 10 + [11, 11, None, 14]
    log.rewind(14)
    assert [line["kind"] for line in log.ended()] == ["truncated"]
    log.rewind(13)
    assert log.ended() == []
    assert log.read()[0] == {"step": 0, "message": "A worker was lost."}


def test_a_run_that_samples_nothing_is_not_told_to_sample_faster():
    steps = [{"step": 1, "rollouts": 0, "learn_seconds": 1, "sample_seconds": 3}]
    report = time_report(steps, steps, {"algorithm": "sft"})
    assert "The bottleneck is preparing rows." in report
    assert "sampling" not in report
    assert "--workers" not in report


def test_evaluation_and_checkpoints_have_their_share_of_the_time():
    step = {"step_seconds": 18, "learn_seconds": 12, "sample_seconds": 6, "checkpoint_seconds": 3}
    steps = [step | {"step": 1}, step | {"step": 2, "validation_seconds": 28}]
    assert time_report(steps, [{"step": 0, "eval_seconds": 30}, *steps], {"eval_every": 2}) == (
        "Time: evaluation 58%, learning 24%, sampling 12%, saving checkpoints 6%.\n"
        "The bottleneck is evaluation. Fewer held-out rows or a higher --eval-every would take "
        "less time, and show less."
    )


@slow
def test_a_checkpoint_s_time_is_counted_once_and_not_as_a_step_s(settings, monkeypatch):
    # On this clock, only saving a checkpoint takes any time.
    saves = []
    save = Checkpoints.save
    monkeypatch.setattr(Checkpoints, "save", lambda *given: saves.append(save(*given)))
    monkeypatch.setattr(training, "time", SimpleNamespace(perf_counter=lambda: 7.0 * len(saves)))
    run = treadle.train(**settings, checkpoint_every=2, inline=True)
    assert [line["checkpoint_seconds"] for line in run.metrics] == [0, 0, 7]
    assert [line["step_seconds"] for line in run.metrics] == [0, 0, 0]
