"""What a command line passes to the public function behind it, and what the help lists."""

import re
import shlex

import pytest

import treadle
from treadle.cli import reference
from treadle.cli.main import COMMANDS, main
from treadle.cli.topics import COMMON_SETTINGS


class Called(Exception):
    """Carries a call's settings out of the command, so that nothing is trained."""


def raise_settings(*_, **settings):
    raise Called(settings)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("train", {}),
        ("train --lr 1 --lr=2", {"lr": "2"}),
        ("train --resume recipe.toml", {"resume": True}),
        ("train --resume --no-resume", {"resume": False}),
        ("train --data a", {"data": "a"}),
        ("train --data a --data b", {"data": ["a", "b"]}),
        ("train --reward a,b --reward c", {"reward": "a,b,c"}),
        ("train --failure-reward -1e-3", {"failure_reward": "-1e-3"}),
        ("train --action-range -1,1", {"action_range": "-1,1"}),
        ("train --system '- be brief'", {"system": "- be brief"}),
        ("train --system ''", {"system": ""}),
        ("train --stop=--end", {"stop": "--end"}),
        ("train --set lr=2 --lr 1", {"lr": 2}),
        ("train --set a.b=1 --set a.c=x", {"a": {"b": 1, "c": "x"}}),
        ("eval run --video", {"model": "run", "video": True}),
        ("eval run --video --seed 1", {"model": "run", "video": True, "seed": "1"}),
        ("eval run --video a.mp4", {"model": "run", "video": "a.mp4"}),
        ("worker --join url --task a", {"task": ["a"]}),
    ],
)
def test_only_the_given_flags_become_settings(line, expected, monkeypatch):
    for function in ("train", "evaluate", "worker"):
        monkeypatch.setattr(treadle, function, raise_settings)
    with pytest.raises(Called) as call:
        main(shlex.split(line))
    assert call.value.args == (expected,)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "There is no command 'trian'. Did you mean 'train'?"),
        ("train --out --resume", "--out: expected one argument"),
        ("train --out '--system=a b'", "--out: expected one argument"),
        ("train --out", "--out: expected one argument"),
        ("train -lr 1", "does not take '-lr'. Did you mean '--lr'?"),
        ("rollout --group-size 2", "for each row is --samples."),
        ("train --group 2", "does not take '--group'"),
        ("train --reward-weights 1 -1", "does not take '-1'"),
        ("train recipe.toml --data a b", "does not take 'b'. For several values, repeat the flag."),
        ("train --resume=true", "does not take a value"),
        ("train --n-envs 2", "It is called 'num_envs'"),
        ("eval run --env-args a", "Write: --set env_args.NAME=VALUE"),
        ("train --set lr", "write KEY=VALUE"),
        ("train --lr 1 --set lr.a=2", "lr is a single value, not a section"),
        ("resume run --out other", "does not take '--out'"),
        ("merge a b", "--out"),
        ("ui --port x", "See: treadle ui --help"),
    ],
)
def test_a_mistake_exits_with_2_and_one_line(line, message, capsys):
    assert main(shlex.split(line)) == 2
    captured = capsys.readouterr()
    (error,) = captured.err.splitlines()
    assert message in error
    assert not captured.out


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help_even_beside_a_mistake(command, capsys):
    assert main([command, "--no-such-flag", "-h"]) == 0
    assert capsys.readouterr().out.startswith(f"Usage: treadle {command} ")


def test_the_common_settings_come_first_and_once_in_the_help(capsys):
    assert main(["train", "--help"]) == 0
    flags = re.findall(r"^  --([a-z-]+)", capsys.readouterr().out, re.MULTILINE)
    names = [flag.replace("-", "_") for flag in flags]
    assert tuple(names[: len(COMMON_SETTINGS)]) == COMMON_SETTINGS
    assert len(names) == len(set(names))


def test_the_common_settings_come_first_in_the_reference():
    names = re.findall(r"^\| `(\S+)`", reference.page(), re.MULTILINE)
    assert tuple(names[: len(COMMON_SETTINGS)]) == COMMON_SETTINGS


def test_an_evaluation_s_warning_cannot_steer_the_terminal(monkeypatch, capsys):
    result = {"episodes": 1, "reward": 1, "episode_length": 1, "truncated": 0}
    result |= {"conditions": "Oven", "worst_reward": 1, "worst_cases": {}}
    result |= {"intervals": {"reward": None}, "warnings": ["\x1b[31m"]}
    monkeypatch.setattr(treadle, "evaluate", lambda **_: result)
    assert main(["eval", "run"]) == 0
    assert capsys.readouterr().err == "Warning: \\x1b[31m\n"
