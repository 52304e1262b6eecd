"""A resume loses nothing, and knows what has changed since the run last ran."""

import json
import os
import pty
import shutil
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest
import tiny
import torch
from PIL import Image
from runs import same_weights, warned
from safetensors.torch import load_file

import treadle
from treadle.runtime.storage import atomic

pytestmark = pytest.mark.slow

RELEASED = Path(__file__).parents[1] / "released/format-1"


@pytest.fixture
def settings(settings):
    return settings | {"inline": True}


@pytest.fixture
def held_out(settings):
    Path("held.jsonl").write_text('{"prompt": "tell x"}\n{"prompt": "tell y"}\n')
    return settings | {"eval_data": "held.jsonl", "eval_every": 1}


def contents(folder):
    return {
        path: path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_file() and path.name != ".lock"
    }


def changes():
    return [json.loads(line) for line in Path("run/changes.jsonl").read_text().splitlines()]


def exported_step():
    return json.loads(Path("run/model/metrics.json").read_text())["step"]


@pytest.mark.parametrize("also_gone", [[], ["model"]])
def test_a_run_without_checkpoints_never_starts_again_over_its_results(settings, also_gone):
    treadle.train(**settings)
    for name in ("checkpoints", *also_gone):
        shutil.rmtree(f"run/{name}")
    before = contents("run")
    with pytest.raises(treadle.UserError, match=r"no whole checkpoint.*--out NEW"):
        treadle.resume("run", steps=6)
    if not also_gone:
        assert (
            len(treadle.train(**settings, resume=True).metrics) == 3
        )  # a requeued job finds its work done
    assert contents("run") == before


def test_a_run_that_was_killed_before_its_first_checkpoint_starts_again(held_out):
    def copy_as_if_killed(line):
        shutil.copytree("run", "killed")
        return True

    treadle.train(**held_out | {"eval_every": 0}, on_step=copy_as_if_killed)
    assert [line["step"] for line in treadle.resume("killed").metrics] == [0, 1, 2, 3]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "cut short": lambda folder: os.truncate(folder / "rank-00000.safetensors", 4000),
    "one bit": lambda folder: flip_a_bit(folder / "rank-00000.safetensors"),
    "no tensors": lambda folder: (folder / "rank-00000.safetensors").unlink(),
    "empty state": lambda folder: (folder / "state.json").write_text(""),
    "no state": lambda folder: (folder / "state.json").unlink(),
    "another state": lambda folder: (folder / "state.json").write_text(
        (folder / "state.json").read_text().replace('"handed_out": 6', '"handed_out": 7')
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(settings, damage):
    settings |= {"deterministic": True}
    treadle.train(**settings, checkpoint_every=1)
    DAMAGE[damage](Path("run/checkpoints/step-000003"))
    run = treadle.resume("run", steps=4)
    assert warned(run, "step-000003 is damaged") == 1
    assert Path("run/checkpoints/damaged-step-000003").is_dir()
    assert [line["step"] for line in run.metrics] == [1, 2, 3, 4]
    treadle.train(**settings | {"steps": 4, "out": "whole"})
    assert same_weights("run", "whole")


def test_a_model_that_is_ahead_of_the_last_whole_checkpoint_is_kept(settings):
    treadle.train(**settings, checkpoint_every=1, keep_checkpoints=3)
    shutil.copytree("run/model", "before/model")
    for step in (2, 3):
        DAMAGE["cut short"](Path(f"run/checkpoints/step-00000{step}"))
    treadle.resume("run", on_step=lambda line: True)
    assert exported_step() == 2
    assert same_weights("run/earlier/step-000003", "before")


@pytest.mark.parametrize("damage", ["cut short", "no tensors", "empty state"])
def test_a_released_run_whose_only_checkpoint_is_damaged_is_left_alone(damage):
    shutil.copytree(RELEASED, "project")
    DAMAGE[damage](Path("project/runs/language/checkpoints/step-000003"))
    before = contents("project/runs")
    with pytest.raises(treadle.UserError, match="step-000003 is damaged"):
        treadle.resume("project/runs/language", steps=5, inline=True)
    assert contents("project/runs") == before


def test_a_folder_that_was_being_replaced_is_put_back(monkeypatch):
    Path("model").mkdir()
    Path("model/weights").write_text("old")
    rename = Path.rename

    def fail_for_the_new_one(path, target):
        if path.name == "new":
            raise OSError
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", fail_for_the_new_one)
    with pytest.raises(OSError), atomic.new_folder(Path("model")) as draft:
        (draft / "weights").write_text("new")
    assert Path("model/weights").read_text() == "old"


def test_closing_the_terminal_saves_the_run(settings):
    """The run's terminal really goes, so that each later write to it fails."""
    script = (
        "import fcntl, signal, termios, treadle\n"
        "signal.signal(signal.SIGHUP, signal.SIG_DFL)\n"
        "fcntl.ioctl(0, termios.TIOCSCTTY, 0)\n"
        f"treadle.train(**{settings | {'steps': 9999}!r})"
    )
    terminal, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen([sys.executable, "-c", script], start_new_session=True, **streams)
    os.close(theirs)
    os.set_blocking(terminal, False)
    try:
        deadline = time.monotonic() + 120
        while len(treadle.Run(Path("run")).metrics) < 3:
            assert time.monotonic() < deadline
            assert process.poll() is None
            try:
                os.read(terminal, 2**16)
            except BlockingIOError:
                time.sleep(0.02)
        os.close(terminal)
        process.wait(60)
    finally:
        process.kill()
    last = treadle.Run(Path("run")).metrics[-1]["step"]
    assert Path(f"run/checkpoints/step-{last:06d}").is_dir()
    assert exported_step() == last
    assert json.loads(Path("run/status.json").read_text())["why"] == "stopped by SIGHUP"


def test_a_run_under_nohup_goes_on(settings):
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        run = treadle.train(**settings, on_step=lambda line: os.kill(os.getpid(), signal.SIGHUP))
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert len(run.metrics) == 3


def test_a_runs_files_are_its_owners_alone(held_out):
    Path("run").mkdir(0o755)
    treadle.train(**held_out, lora_rank=2)
    for path in (Path("run"), *Path("run").rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path


def test_scores_from_before_an_edit_of_the_reward_are_not_compared_with_later_ones(held_out):
    Path("reward.py").write_text(
        "def digits(completion, step): return 50 - abs(step - 1) + len(completion) / 1000"
    )
    before = treadle.train(**held_out).metrics
    shutil.copytree("run/model", "best/model")
    assert exported_step() == 1

    Path("reward.py").write_text(
        "def digits(completion, step): return 2 - abs(step - 4) + len(completion) / 1000"
    )
    run = treadle.resume("run", steps=5)
    (change,) = changes()
    assert (change["step"], change["changed"], round(change["eval_reward"])) == (
        3,
        ["reward (reward.py)"],
        1,
    )
    assert run.metrics[:4] == before
    assert exported_step() == 4
    assert same_weights("run/earlier/step-000001", "best")
    table = run.summary().partition("Held out")[2].splitlines()
    assert table[0].split() == ["step", "3", "step", "4", "step", "5"]
    assert [round(float(cell)) for cell in table[1].split()[1:]] == [1, 2, 1]

    treadle.resume("run", steps=6)
    assert (len(changes()), exported_step()) == (1, 4)


EDITS = {
    "reward (scoring.py)": lambda: Path("weights_of_scoring.py").write_text("WEIGHT = 3"),
    "file table.json": lambda: Path("table.json").write_text("[2]"),
    "eval_data": lambda: Path("held.jsonl").write_text(
        '{"prompt": "tell x"}\n{"prompt": "tell z"}\n'
    ),
    "tokenizer or configuration of model": lambda: Path("base/chat_template.jinja").write_text(
        "a" + Path("base/chat_template.jinja").read_text()
    ),
}


@pytest.mark.parametrize("changed", [*EDITS, None])
def test_a_resume_knows_what_has_changed(held_out, changed):
    code = (
        "import json, pathlib\n"
        "def score(completion):\n"
        "    import weights_of_scoring\n"
        "    open('calls.txt', 'a').close()\n"
        "    return weights_of_scoring.WEIGHT * json.loads(pathlib.Path('table.json').read_text())[0]\n"
    )
    Path("scoring.py").write_text(code)
    Path("weights_of_scoring.py").write_text("WEIGHT = 2")
    Path("table.json").write_text("[1]")
    Path("calls.txt").write_text("")
    treadle.train(
        **held_out | {"reward": "scoring.py:score", "model": tiny.save("base"), "steps": 1}
    )

    # None of these changes a score.
    Path("scoring.py").write_text(f"# A comment.\n\n{code}")
    Path("calls.txt").write_text("more")
    if changed:
        EDITS[changed]()
    shutil.copy("held.jsonl", "renamed.jsonl")
    treadle.resume("run", steps=2, lr=1e-3, eval_data="renamed.jsonl")
    if changed:
        assert [change["changed"] for change in changes()] == [[changed]]
    else:
        assert not Path("run/changes.jsonl").exists()


def test_training_rewards_are_not_compared_across_a_change_of_the_rows(settings):
    def write_rows(worth):
        Path("rows.jsonl").write_text(
            "".join(json.dumps({"prompt": p, "worth": worth}) + "\n" for p in "ab")
        )

    settings |= {"reward": lambda completion, worth: worth}
    write_rows(1)
    treadle.train(**settings | {"steps": 1})
    write_rows(7)
    treadle.train(**settings | {"steps": 2}, resume=True)
    summary = treadle.train(**settings, resume=True).summary()
    assert "rows changed at step 1" in summary
    assert float(summary.partition("Reward ")[2].split()[0]) == 7


@pytest.fixture
def pictured(settings):
    """A task may show a row's image itself, so this needs no model that sees."""
    Path("set").mkdir()
    for name, colour in (("rows", "red"), ("held", "blue")):
        Image.new("RGB", (4, 4), colour).save(f"set/{name}.png")
        Path(f"set/{name}.jsonl").write_text(json.dumps({"prompt": name, "image": f"{name}.png"}))
    return settings | {
        "data": "set/rows.jsonl",
        "eval_data": "set/held.jsonl",
        "prompts_per_step": 1,
    }


def test_a_changed_image_stops_the_run_before_it_is_scored_and_a_moved_one_changes_nothing(
    pictured,
):
    treadle.train(**pictured | {"steps": 1})
    Path("set").rename("moved")
    pictured |= {"data": "moved/rows.jsonl", "eval_data": "moved/held.jsonl", "resume": True}
    with pytest.raises(treadle.RunFailed, match=r"held\.png has changed"):
        treadle.train(
            **pictured, on_step=lambda line: Image.new("RGB", (4, 4)).save("moved/held.png")
        )
    assert not Path("run/changes.jsonl").exists()
    assert "eval_reward" not in treadle.Run(Path("run")).metrics[-1]

    treadle.resume("run")
    assert [(change["step"], change["changed"]) for change in changes()] == [(3, ["eval_data"])]


def test_a_function_from_python_is_known_by_its_code_and_its_values(held_out):
    def scaled_by(factor):
        return lambda completion: factor * len(completion)

    treadle.train(**held_out | {"reward": scaled_by(1), "steps": 1})
    treadle.resume("run", steps=2, reward=scaled_by(1))
    assert not Path("run/changes.jsonl").exists()
    treadle.resume("run", steps=3, reward=scaled_by(2))
    treadle.resume("run", steps=4, reward=lambda completion: 2 / (1 + len(completion)))
    assert [(change["step"], change["changed"]) for change in changes()] == [
        (2, ["reward"]),
        (3, ["reward"]),
    ]


def overwrite_weights(folder):
    """In place, as `cp` does."""
    other = tiny.model()
    with torch.no_grad():
        for parameter in other.parameters():
            parameter.mul_(2)
    other.save_pretrained("other")
    shutil.copyfile("other/model.safetensors", f"{folder}/model.safetensors")


def test_an_adapter_is_not_resumed_on_another_base(settings):
    treadle.train(**settings | {"model": tiny.save("base"), "lora_rank": 2, "steps": 1})
    overwrite_weights("base")
    before = contents("run")
    with pytest.raises(treadle.UserError, match="weights of the model are not the ones"):
        treadle.resume("run", steps=2)
    assert contents("run") == before


def test_overwriting_the_base_changes_no_running_job(settings):
    settings |= {"lora_rank": 2, "deterministic": True}
    treadle.train(**settings | {"model": tiny.save("left alone"), "out": "undisturbed"})
    treadle.train(
        **settings | {"model": tiny.save("base")}, on_step=lambda line: overwrite_weights("base")
    )
    assert same_weights("run", "undisturbed")


def test_a_run_stays_with_the_hub_revision_that_it_began_with(settings, monkeypatch):
    cache = Path("hub/models--someone--model").resolve()
    first, second = "a" * 40, "b" * 40
    for commit in (first, second):
        tiny.save(cache / "snapshots" / commit)
    overwrite_weights(cache / "snapshots" / second)
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(first)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    settings |= {"model": "someone/model", "lora_rank": 2, "deterministic": True}
    treadle.train(**settings | {"out": "whole"})
    treadle.train(**settings | {"steps": 1})
    (cache / "refs/main").write_text(second)
    treadle.resume("run", steps=3)
    assert same_weights("run", "whole")
    assert json.loads(Path("run/adapter/adapter_config.json").read_text())["revision"] == first

    merged = load_file(treadle.export("run/adapter", "merged") / "model.safetensors")
    expected = load_file("run/model/model.safetensors")
    assert all(torch.allclose(merged[name], expected[name], atol=1e-6) for name in expected)
