import json
import os
import pty
import random
import signal
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import pytest
import tiny
import tomli_w
import warm
from runs import episodes

import treadle
from treadle.cli import reference
from treadle.cli.main import main
from treadle.lm.model.loading import ModelFiles

COMMAND = ["-m", "treadle"]


@pytest.fixture
def recipe(settings):
    Path("recipe.toml").write_text(tomli_w.dumps(settings))
    return "recipe.toml"


def result(capsys, *argv):
    assert main([*argv, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "--data row.jsonl",
            "no file or folder row.jsonl. Check the path. Did you mean 'rows.jsonl'?",
        ),
        ("--data broken.jsonl", "broken.jsonl, line 2: not valid JSON"),
        ("--eval-data broken.jsonl", "broken.jsonl, line 2"),
        (
            "--prompt-column promt",
            "line 1 has no column 'promt'; its columns are 'prompt', 'answer'",
        ),
        ("--data chat.jsonl --reward exact", "chat.jsonl, line 1 has no column 'answer'"),
        ("--data gap.csv --reward exact", "gap.csv, line 3: the answer is empty"),
        (
            "--data chat.jsonl --model base",
            "chat.jsonl, line 1: the prompt is a list of messages, but the model has no",
        ),
        ("--reward exactt", "Did you mean 'exact'?"),
        ("--reward reward.py:digit", "Did you mean 'digits'?"),
        ("--reward reward.py", "Write FILE.py:FUNCTION"),
        ("--data ~$rows.jsonl", "no file or folder ~$rows.jsonl"),
        ("--reward gone.py:f", "there is no file gone.py"),
        ("--reward bad.py:f", "ModuleNotFoundError: No module named 'nowhere'"),
        ("--reward regex", "--set reward_options.regex.pattern="),
        ("--reward regex --set reward_options.regex.pattern=(", "is not a regular expression"),
        ("--reward f1,exact --reward-weights 1", "one weight for each of f1, exact"),
        ("--task reward.py:digits", "must take (episode, row)"),
        ("--group-sise 4", "Did you mean '--group-size'?"),
        ("--set lora.alpa=4", "Did you mean 'lora.alpha'?"),
        ("--set lora.alpha=4", "applies only with lora_rank"),
        ("--learning-rate 0.1", "It is called 'lr'"),
        ("--group-size 1", "group_size must be 2 or more"),
        ("--lr nan", "lr cannot be 'nan'"),
        ("--temperature 0", "temperature cannot be '0'"),
        ("--top-k 5000", "top_k cannot be"),
        ("--set min_p=0.1", "min_p is refused for training"),
        ("--steps 2 --epochs 2", "Keep one of them"),
        ("--keep-best eval_reward", "Set --eval-data"),
        ("--eval-data rows.jsonl --keep-best eval_rewrd", "Did you mean 'eval_reward'?"),
        ("--max-calls 3", "does not apply to a run with no task"),
        ("--encoding hex", "no such encoding"),
        ("--max-context 5", "8 of 8 prompts are too long"),
        ("--model ./nothing", "there is no folder ./nothing"),
        ("--model used", "cannot load"),
        ("--out used", "used is in use, and not by a run"),
        ("--out used --resume", "used is in use, and not by a run"),
        ("--out rows.jsonl/run", "Cannot write to rows.jsonl/run"),
    ],
)
def test_bad_input_exits_with_2_before_the_weights_load(
    recipe, flags, message, capsys, monkeypatch
):
    monkeypatch.setattr(ModelFiles, "load", lambda *_: pytest.fail("the weights were loaded"))
    Path("broken.jsonl").write_text('{"prompt": "a"}\n{"prompt": b}\n')
    Path("chat.jsonl").write_text('{"prompt": [{"role": "user", "content": "a"}]}\n')
    Path("gap.csv").write_text("prompt,answer\na,b\nc,\n")
    Path("bad.py").write_text("import nowhere")
    Path("used").mkdir()
    Path("used/notes.txt").touch()
    tiny.save("base", template=None)
    assert main(["train", recipe, *flags.split()]) == 2
    captured = capsys.readouterr()
    assert message in captured.err
    assert not captured.out
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "group_sise = 4",
            "recipe.toml: There is no setting 'group_sise'. Did you mean 'group_size'?",
        ),
        ("[lora]\nlr = 0.1", "There is no setting 'lora.lr'. Did you mean 'lr'?"),
        ("steps = 1\nmodel = x", "line 2"),
        ("[treadle]\nformat = 3", "Upgrade Treadle"),
    ],
)
def test_bad_recipes(text, message, capsys):
    Path("recipe.toml").write_text(text)
    assert main(["train", "recipe.toml"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_used_folder_is_resumed_or_left_alone(recipe, capsys):
    assert result(capsys, "train", recipe, "--resume")["metrics"]["step"] == 3
    before = Path("run/metrics.jsonl").read_text()
    assert main(["train", recipe]) == 2
    assert main(["train", recipe, "--resume", "--seed", "1"]) == 2
    assert result(capsys, "train", recipe, "--resume")["metrics"]["step"] == 3
    assert main(["resume", "run", "--steps", "2"]) == 2
    assert "has 3 steps already" in capsys.readouterr().err
    assert Path("run/metrics.jsonl").read_text() == before
    assert result(capsys, "resume", "run", "--steps", "4")["metrics"]["step"] == 4
    flags = ["--data", "rows.jsonl", "--reward", "f1", "--samples", "2"]
    assert result(capsys, "eval", "run", *flags)["rows"] == 8
    assert main(["eval", "run", "--data", "rows.jsonl", "--set", "lr=1"]) == 2
    assert "applies to training only" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("example", ["orders", "followup"])
def test_each_example_checks_and_trains_from_another_folder(example, model_folder, capsys):
    recipe = result(capsys, "init", example, "here")["recipe"]
    assert main(["init", example, "here"]) == 2
    report = result(capsys, "check", recipe, "--model", model_folder)
    assert report["prompt"].endswith("<s>a:")
    assert not report["warnings"]
    small = ["--steps", "1", "--group-size", "2", "--max-tokens", "2"]
    assert main(["train", recipe, "--model", model_folder, *small]) == 0
    captured = capsys.readouterr()
    assert "step 1/1  reward" in captured.err
    assert all(text in captured.out for text in ("Held out", "before", "after", "Model: runs/"))


@pytest.mark.slow
def test_check_tries_the_reward_and_prints_rows_without_a_model(settings, capsys):
    Path("fragile.py").write_text("def reward(completion, answer): return completion[0] == answer")
    report = result(capsys, "check", "--data", "rows.jsonl", "--reward", "fragile.py:reward")
    assert {name: tried["reward"] for name, tried in report["rewards"].items()} == {
        "the answer": 1,
        "empty text": None,
        "garbage": 0,
    }
    assert "IndexError" in report["warnings"][0]
    assert (
        "None on every text"
        in treadle.check(data=["a"], reward=lambda completion: None)["warnings"][0]
    )
    assert main(["check", "--data", "rows.jsonl", "--rows"]) == 0
    assert capsys.readouterr().out == Path("rows.jsonl").read_text()


@pytest.mark.slow
def test_help_and_reading_rows_import_nothing_heavy(settings):
    for argv in (["--help"], ["train", "--help"], ["check", "--data", "rows.jsonl", "--rows"]):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", *COMMAND, *argv],
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0
        assert not {line.split("|")[-1].strip() for line in done.stderr.splitlines()} & {
            "torch",
            "transformers",
        }


def test_the_settings_reference_is_up_to_date():
    assert (
        Path(__file__).parents[2] / "docs/settings.md"
    ).read_text() == reference.page() + "\n", "run: make docs"


def started(argv, steps, **options):
    """A training process, once its run has logged some steps."""
    process = warm.Popen([*COMMAND, *argv], **options)
    deadline = time.monotonic() + 120
    while len(treadle.Run(Path("run")).metrics) < steps and process.poll() is None:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return process


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_a_checkpoint_and_says_how_to_go_on(recipe, number):
    argv = ["train", recipe, "--steps", "9999", "--deterministic"]
    process = started(argv, 3, stderr=subprocess.PIPE, text=True)
    process.send_signal(number)
    message = process.communicate(timeout=60)[1]
    step = treadle.Run(Path("run")).metrics[-1]["step"]
    assert process.returncode == 128 + number
    assert message.endswith(
        f"The checkpoint of step {step} is saved. run/model holds that step, and treadle eval can score it. "
        "To go on: treadle resume run\n"
    )
    resumed, whole = (
        treadle.resume("run", steps=step + 2),
        treadle.train(recipe, steps=step + 2, out="whole", deterministic=True),
    )
    assert [line["grad_norm"] for line in resumed.metrics] == [
        line["grad_norm"] for line in whole.metrics
    ]


@pytest.mark.slow
def test_after_kills_at_random_moments_each_row_is_trained_once_an_epoch(recipe):
    rng = random.Random(0)
    argv = ["train", recipe, "--resume", "--epochs", "12", "--checkpoint-every", "3"]
    for steps in (2, 11, 25):
        process = started(argv, steps, stderr=subprocess.DEVNULL)
        time.sleep(rng.random() / 10)
        process.kill()
        process.wait()
    assert main(argv) == 0
    assert [line["step"] for line in treadle.Run(Path("run")).metrics] == list(range(1, 49))
    members = defaultdict(list)
    for episode in episodes("run"):
        members[episode["epoch"], episode["row"]].append(episode["member"])
    assert sorted(members) == [(epoch, row) for epoch in range(12) for row in range(8)]
    assert all(own == list(range(len(own))) and len(own) >= 2 for own in members.values())
    rollouts = sum(line["rollouts"] for line in treadle.Run(Path("run")).metrics)
    assert len([own for own in episodes("run") if own["origin"] == "sampled"]) == rollouts


@pytest.mark.slow
def test_a_terminal_gets_a_live_panel_in_which_text_stays_text(recipe, monkeypatch):
    Path("slow.py").write_text(
        "import time\n"
        "def reward(completion, step):\n"
        "    time.sleep(0.6)\n"  # longer than two redraws of the panel
        "    assert len(completion) % 2 or step > 1, '\\x1b]0;title\\x07 [/bold]'\n"
        "    return len(set(completion))\n"
    )
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    process = warm.Popen([*COMMAND, "train", recipe, "--reward", "slow.py:reward"], stderr=theirs)
    os.close(theirs)
    screen = b""
    with suppress(OSError):  # how Linux reports that the other end has closed
        while chunk := os.read(ours, 4096):
            screen += chunk
    os.close(ours)
    assert process.wait(60) == 0
    for text in ("2/3", "s left", "best", "worst", "▁", "\\x1b]0;title\\x07 [/bold]"):
        assert text in screen.decode()
    assert b"\x1b]0;" not in screen
