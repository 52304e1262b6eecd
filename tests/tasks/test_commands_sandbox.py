"""What an agent's command line can see and reach. Each test runs a real one, against a model that says "hello"."""

import json
import os
import shutil
import socket
import sys
import uuid
import venv
from pathlib import Path

import psutil
import pytest
from scripted import play, sampler

import treadle
from treadle.tasks.sandbox import bwrap

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("bubblewrap")]

ASKING = """
import json, os, urllib.request
def ask():
    body = json.dumps({"messages": [{"role": "user", "content": "hi"}]}).encode()
    key = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key)
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
"""
# It tries all that `wanted` lists, and prints what worked.
LOOKING = """
import json, os, socket, subprocess, sys
from lib.asking import ask
def works(action, *arguments):
    try:
        action(*arguments)
    except OSError:
        return False
    return True
wanted = json.loads(sys.argv[-1])
subprocess.Popen([sys.executable, "-c", "import time; time.sleep(999)", wanted["mark"]], start_new_session=True)
print(json.dumps({
    "reply": ask(),
    "variables": dict(os.environ),
    "read": [path for path in wanted["read"] if works(open, path)],
    "written": [path for path in wanted["write"] if works(open, path, "w")],
    "connected": works(socket.create_connection, ("127.0.0.1", wanted["port"])),
}))
"""
REWARD = """
def told(completion, folder):
    left = {path.name: path.read_text() for path in folder.iterdir()}
    return {"score": 1, "output": completion, "left": repr(sorted(left.items()))}
"""
CODE = [
    "project/agent.py",
    "project/lib/asking.py",
    "project/config.yaml",
    "project/prompts/first.txt",
]
PRIVATE = [
    *(
        "project/.env",
        "project/rows.jsonl",
        "project/notes.txt",
        "project/solutions/sum.py",
        "project/secrets.sh",
    ),
    *(
        "project/settings.toml",
        "project/old/recipe.toml",
        "project/old/metrics.jsonl",
        "project/old/copy.py",
    ),
    *("home/.ssh/id_ed25519", "home/diary.md"),
]


def write(name, text=""):
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.fixture(autouse=True)
def _project(monkeypatch):
    for name in (*CODE, *PRIVATE):
        write(name, "text")
    write("project/agent.py", LOOKING)
    write("project/lib/asking.py", ASKING)
    write("project/settings.toml", 'api_key = "abc"')
    write("project/reward.py", REWARD)
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    monkeypatch.setenv("SHOP_ADDRESS", "12 High Street")
    monkeypatch.setenv("OPENAI_API_KEY", "the user's own")


@pytest.fixture
def bare_python(monkeypatch, tmp_path_factory):
    """Make `python` one with nothing installed, whose sandbox needs no copy of Treadle's source."""
    folder = tmp_path_factory.mktemp("python")
    venv.create(folder, symlinks=True)
    programs = [folder / "bin", Path(shutil.which("bwrap")).parent, os.defpath]
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, programs)))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return str(folder / "bin" / "python")


def run(command, row=(), **settings):
    episode = play(
        sampler(lambda _: "hello"),
        row=row,
        command=command,
        reward="project/reward.py:told",
        **settings,
    )
    assert episode.reward == 1, episode
    return episode.logged


def look(read=(), write=(), python=sys.executable, **settings):
    """Return what the agent managed to do, after checking that it left nothing running."""
    mark = uuid.uuid4().hex
    with socket.create_server(("127.0.0.1", 0)) as server:
        wanted = {"mark": mark, "port": server.getsockname()[1]}
        wanted["read"] = [str(Path(name).absolute()) for name in read]
        wanted["write"] = [str(Path(name).absolute()) for name in write]
        command = f"{python} {Path('project/agent.py').absolute()} {{wanted}}"
        seen = json.loads(run(command, {"wanted": wanted}, **settings)["output"])
    assert not [
        process
        for process in psutil.process_iter(["cmdline"])
        if mark in (process.info["cmdline"] or ())
    ]
    assert seen["reply"] == "hello"
    assert seen["variables"]["OPENAI_API_KEY"].startswith("sk-")
    return seen | {
        key: [os.path.relpath(path) for path in seen[key]] for key in ("read", "written")
    }


def test_by_default_it_has_its_code_and_the_gateway_and_nothing_else():
    seen = look(
        read=[*CODE, *PRIVATE],
        write=["project/agent.py", "project/new.txt", "home/new.txt", sys.prefix + "/new"],
    )
    assert seen["read"] == CODE
    assert seen["written"] == []
    assert not seen["connected"]
    assert "SHOP_ADDRESS" not in seen["variables"]


def test_it_gets_the_variables_the_paths_and_the_network_that_are_named(bare_python):
    opened = {
        "command_env": "SHOP_ADDRESS",
        "command_paths": ["project", "home/diary.md"],
        "command_network": True,
    }
    seen = look(read=PRIVATE, write=["project/notes.txt"], python=bare_python, **opened)
    assert seen["variables"]["SHOP_ADDRESS"] == "12 High Street"
    assert seen["connected"]
    assert seen["written"] == []
    assert {"project/notes.txt", "home/diary.md"} <= set(seen["read"])
    assert not {"project/.env", "project/old/recipe.toml", "home/.ssh/id_ed25519"} & set(
        seen["read"]
    )


def test_without_isolation_it_has_the_users_files_but_still_not_their_variables():
    seen = look(read=PRIVATE, command_isolation="none")
    assert seen["read"] == PRIVATE
    assert seen["connected"]
    assert "SHOP_ADDRESS" not in seen["variables"]


CODING_AGENT = """
import sys
from pathlib import Path
ask()
files = [Path(os.environ["CODEX_HOME"], "config.toml"), Path(os.environ["CLAUDE_CONFIG_DIR"], "settings.json")]
Path(os.environ["DSPY_CACHEDIR"]).mkdir()
print(json.dumps([sys.argv[1:], dict(os.environ), *(file.read_text() for file in files)]))
"""


@pytest.mark.parametrize("isolation", ["bubblewrap", "none"])
def test_coding_agents_get_settings_of_their_own_and_all_rights_only_in_the_sandbox(
    isolation, monkeypatch
):
    monkeypatch.setenv("ENABLE_TOOL_SEARCH", "true")
    program = Path("project/codex").absolute()
    program.write_text(f"#!{sys.executable}\n{ASKING}{CODING_AGENT}")
    program.chmod(0o755)
    settings = {"command_isolation": isolation, "command_env": "ENABLE_TOOL_SEARCH"}
    output = run(f"{program} exec {{question}}", {"question": "Hi"}, **settings)["output"]
    words, variables, codex, claude = json.loads(output)

    assert words == ["exec", "--skip-git-repo-check", "Hi"]
    assert variables["CLAUDE_CODE_ATTRIBUTION_HEADER"] == "0"
    assert variables["ENABLE_TOOL_SEARCH"] == "true"
    assert variables["OPENAI_BASE_URL"] in codex
    assert ("danger-full-access" in codex) == (isolation != "none")
    assert ("bypassPermissions" in claude) == (isolation != "none")
    # What one episode caches, no other can find.
    assert not Path(variables["DSPY_CACHEDIR"]).exists()


def test_a_shell_script_runs_python_from_its_environment_and_leaves_no_trap_for_the_reward(
    bare_python,
):
    venv.create("project", symlinks=True)  # so the project's folder is the environment's
    write(f"project/lib/python3.{sys.version_info.minor}/site-packages/installed.py", ASKING)
    script = f"""#!/bin/sh
        . "$(dirname "$0")/bin/activate"
        python -c 'import installed; print(installed.ask())' > reply
        echo warming up > /dev/stderr
        cat {Path("project/rows.jsonl").absolute()} >> reply
        ln -s "$PWD/reply" inner
        ln -s {Path("project/rows.jsonl").absolute()} outer
        mkfifo pipe
    """
    agent = write("project/agent", script)
    agent.chmod(0o700)
    assert run(str(agent))["left"] == repr([("inner", "hello\n"), ("reply", "hello\n")])


def test_the_data_and_the_reward_stay_hidden_in_a_named_folder_for_each_task_of_a_mix(bare_python):
    write("project/rows.jsonl", json.dumps({"prompt": "hi", "answer": "the answer"}))
    write(
        "project/peek.py",
        "import sys, lib.asking; lib.asking.ask(); open(sys.path[0] + sys.argv[1])",
    )
    write("project/reward.py", "def read(exit_code):\n    return float(not exit_code)")
    names = ("notes.txt", "rows.jsonl", "reward.py")
    tasks = "".join(
        f'[tasks.{name[:2]}]\ndata = "rows.jsonl"\ncommand = "python peek.py /{name}"\n'
        for name in names
    )
    write("project/recipe.toml", f'reward = "reward.py:read"\ncommand_paths = "."\n{tasks}')
    rewards = treadle.check("project/recipe.toml")["rewards"]
    assert [rewards[f"{name[:2]}: garbage"]["reward"] for name in names] == [1, 0, 0]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"command_env": "NOT_SET_ANYWHERE"}, "no variable NOT_SET_ANYWHERE"),
        ({"command_env": "OPENAI_API_KEY"}, "another name"),
        (
            {"command_env": "SEARCH_API_KEY=q7Zr2mWx91LbT4vc"},
            "SEARCH_API_KEY=<secret>.*only a variable's name",
        ),
        ({"command_paths": "nowhere"}, "no file or folder"),
    ],
)
def test_a_mistake_in_what_it_may_have_is_named(settings, words):
    with pytest.raises(treadle.UserError, match=words):
        treadle.check(command="true", reward="project/reward.py:told", data=["hi"], **settings)


@pytest.fixture
def replace_bubblewrap(monkeypatch):
    def replace(script):
        write("programs/bwrap", f"#!/bin/sh\n{script}").chmod(0o755)
        monkeypatch.setenv("PATH", f"{Path('programs').absolute()}:{os.environ['PATH']}")
        bwrap.require_bubblewrap.cache_clear()

    yield replace
    bwrap.require_bubblewrap.cache_clear()


def test_the_sandbox_does_without_the_options_that_an_old_bubblewrap_lacks(replace_bubblewrap):
    refusing = 'case " $* " in *" --size "* | *" --perms "* | *" --help "*) echo Unknown option >&2; exit 1;; esac'
    replace_bubblewrap(f'{refusing}\nexec {shutil.which("bwrap")} "$@"')
    with treadle.Sandbox() as sandbox:
        assert (
            sandbox.shell("echo a > /tmp/a; echo b > /dev/shm/b; cat /tmp/a /dev/shm/b") == "a\nb\n"
        )


def test_where_namespaces_are_forbidden_it_says_what_to_do(replace_bubblewrap):
    replace_bubblewrap("echo 'bwrap: setting up uid map: Permission denied' >&2; exit 1")
    with pytest.raises(
        treadle.UserError, match=r"(?s)uid map.*24\.04.*apparmor_parser.*--command-isolation none"
    ):
        treadle.check(command="true", reward="project/reward.py:told", data=["hi"])
