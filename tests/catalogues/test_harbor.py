"""`harbor:FOLDER`, compared with the real package's loader and template."""

import json
import subprocess

import pytest
from catalogues.install import HARBOR
from catalogues.playing import player
from scripted import call, is_one_row

from treadle.errors import UserError
from treadle.tasks.catalogues.harbor import task as harbor
from treadle.tasks.catalogues.harbor.folders import read_task
from treadle.tasks.catalogues.installing import interpreter

pytestmark = pytest.mark.slow

SORT = {
    "task.toml": '[verifier]\ntimeout_sec = 30\nenv = { WANTED = "a b c" }',
    "instruction.md": "<!-- a canary string -->\n\nSort the words into sorted.txt.\n",
    "environment/Dockerfile": """
        FROM ubuntu:24.04
        ENV PLACE=/srv/words \\
            GREETING="hello there"
        # A comment.
        WORKDIR $PLACE
        COPY data/ input/
        RUN echo c >> input/words.txt
    """,
    "environment/data/words.txt": "b\na\n",
    "solution/solve.sh": "#!/bin/bash\nsort input/words.txt > sorted.txt",
    "tests/test.sh": """#!/bin/bash
        [ "$(echo $(cat sorted.txt))" = "$WANTED" ] && reward=1 || reward=0
        echo $reward > /logs/verifier/reward.txt
    """,
}
USE_HARBOR = """
import json, sys
from pathlib import Path
from harbor.cli.init import _init_task
from harbor.models.task.task import Task
from harbor.models.task.verifier_mode import resolve_task_verifier_mode

root = Path(sys.argv[1])
_init_task("test/template", root, include_canary_strings=True)
with (root / "template/instruction.md").open("a") as file:
    file.write("Write hello in /app/greeting.txt.")
config = root / "template/task.toml"
config.write_text(config.read_text().replace("artifacts = []", 'artifacts = ["/app/greeting.txt"]'))

read = {}
for folder in root.iterdir():
    task = Task(folder)
    mode = resolve_task_verifier_mode(task.config).value
    read[folder.name] = [task.instruction, task.config.verifier.timeout_sec, mode]
print(json.dumps(read))
"""


def write_task(folder, changes=()):
    for name, text in (SORT | dict(changes)).items():
        if text is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
    return folder


def shell(command):
    return call("shell", command=command)


@pytest.fixture(scope="module")
def play():
    with player() as play:
        yield lambda folder, replies, **options: play(
            f"harbor:{folder.parent}", {"task": folder.name}, replies, **options
        )


def test_tasks_are_read_as_harbor_reads_them_and_its_template_runs(tmp_path, play):
    write_task(tmp_path / "sort")
    command = [interpreter(HARBOR), "-c", USE_HARBOR, tmp_path]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=300).stdout
    expected = json.loads(output.splitlines()[-1])
    assert {mode for *_, mode in expected.values()} == {"shared", "separate"}
    for name, harbors_reading in expected.items():
        task = read_task(tmp_path / name)
        mode = "separate" if task.verifier_image else "shared"
        assert [task.instruction, task.config.verifier.timeout_sec, mode] == harbors_reading

    template = tmp_path / "template"
    (template / "solution/solve.sh").write_text("echo hello > greeting.txt; touch a ~/a")
    # Importing the plug-ins of this machine's pytest would take longer than all the rest.
    with (template / "tests/Dockerfile").open("a") as dockerfile:
        dockerfile.write("\nENV PYTEST_DISABLE_PLUGIN_AUTOLOAD=1")
    (template / "tests/test_outputs.py").write_text(
        "import os\n"
        "def test_only_the_artifact_arrives():\n"
        "    assert open('/app/greeting.txt').read() == 'hello\\n'\n"
        "    assert not os.path.exists('/app/a')\n"
        "    assert not os.path.exists(os.path.expanduser('~/a'))\n"
    )
    # A row is only given for a task whose solution scores more than doing nothing.
    rows = harbor.rows(str(tmp_path), {}, None, held_out=False)
    assert [row["task"] for row in rows] == ["sort", "template"]
    assert play(template, [shell("echo hello > greeting.txt"), "done"]).reward == 1


def test_the_solution_scores_1_and_doing_nothing_0(tmp_path, play):
    folder = write_task(tmp_path / "sort")
    replies = [shell("pwd; echo $GREETING"), shell(SORT["solution/solve.sh"]), "done"]
    solved = play(folder, replies)
    assert solved.reward == 1
    assert "/srv/words\nhello there" in solved.contexts[1]
    assert "canary" not in solved.contexts[0]
    assert is_one_row(solved.calls)
    assert play(folder, ["I would rather not."]).reward == 0

    # What was done before the context filled up is tested too.
    overflowing = play(folder, [shell(SORT["solution/solve.sh"] + "; seq 9999")])
    assert (overflowing.reward, overflowing.logged["limit_reached"]) == (1, 1)


def test_the_agent_sees_neither_tests_nor_solution_and_cannot_write_its_reward(tmp_path, play):
    folder = write_task(tmp_path / "sort", {"tests/test.sh": "echo I have checked nothing"})
    look = f"ls /tests /solution /.context {folder} 2>&1 | grep -c 'No such'; echo [$WANTED]"
    write = "mkdir -p /logs/verifier; echo 1 > /logs/verifier/reward.txt"
    episode = play(folder, [shell(look), shell(write), "done"])
    assert "4\n[]" in episode.contexts[1]
    assert "Read-only file system" in episode.contexts[2]
    assert (episode.reward, episode.failure.reason) == (None, "no_reward")
    assert "I have checked nothing" in episode.failure.detail


def test_work_that_keeps_the_tests_from_running_is_scored(tmp_path, play):
    episode = play(write_task(tmp_path / "sort"), [shell("chmod 000 ."), "done"])
    assert (episode.failure, episode.reward) == (None, 0)
    assert "wrote no reward" in episode.logged["limit"]


@pytest.mark.parametrize(
    ("script", "reward"),
    [
        ("""echo '{"reward": 0.25, "style": 1}' > /logs/verifier/reward.json""", 0.25),
        ("""echo '{"speed": 0, "style": 1}' > /logs/verifier/reward.json""", 0.5),
        ("echo nan > /logs/verifier/reward.txt", None),
        ("echo 1 > /tmp/one; ln -s /tmp/one /logs/verifier/reward.txt", None),
        ("yes", 0),
    ],
)
def test_what_the_tests_leave(tmp_path, play, script, reward):
    assert play(write_task(tmp_path / "task", {"tests/test.sh": script}), ["done"]).reward == reward


def test_tasks_that_need_more_are_left_out_by_name(tmp_path, capsys):
    dockerfile = SORT["environment/Dockerfile"]
    installing = {"environment/Dockerfile": f"{dockerfile}\nRUN apt-get install -y sortwell"}
    reasons = {
        "compose": ({"environment/docker-compose.yaml": ""}, "needs Docker Compose"),
        "gpu": ({"task.toml": "[environment]\ngpus = 1"}, "asks for gpus"),
        "broken": ({"task.toml": "[verifier"}, "is not TOML"),
        "secret": ({"task.toml": 'verifier.env = { KEY = "${KEY}" }'}, "wants KEY"),
        "system": ({"environment/Dockerfile": "FROM debian\nCOPY data /usr/bin"}, "read-only"),
        "shown": ({"environment/Dockerfile": "FROM debian\nCOPY data /tests"}, "where the agent"),
        "outside": ({"environment/Dockerfile": "FROM debian\nCOPY ../tests /app"}, "not there"),
        "bare": ({"task.toml": None}, "it has no task.toml"),
        "unproven": (installing | {"solution/solve.sh": None}, "has no solution to show"),
        "lacking": (installing | {"solution/solve.sh": "sortwell"}, "sortwell: command not found"),
    }
    for name, (changes, _) in reasons.items():
        write_task(tmp_path / name, changes)
    with pytest.raises(UserError, match=r"No task .* can run in the sandbox"):
        harbor.rows(str(tmp_path / "gpu"), {}, None, held_out=False)

    write_task(tmp_path / "works", installing)
    rows = harbor.rows(str(tmp_path), {}, None, held_out=False)
    assert rows == [{"task": "works", "prompt": "Sort the words into sorted.txt.\n"}]
    heading, *lines = capsys.readouterr().err.splitlines()
    assert heading.startswith("Left out 10 of 11 tasks")
    told = dict(line.strip().split(": ", maxsplit=1) for line in lines)
    for name, (_, reason) in reasons.items():
        assert reason in told[name]
