"""Users' code is found wherever it lives, stays as it was for a whole job, and is blamed for its own bugs."""

import json
import sys
from pathlib import Path

import numpy
import pytest
from scripted import play, sampler

import treadle
from treadle.provenance.fingerprints import code_fingerprints
from treadle.provenance.named_files import FileWatcher, data_files_of_code
from treadle.tasks.functions import load_function
from treadle.tasks.mistakes import Mistake


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.fixture(autouse=True)
def _own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize(
    ("package", "imports", "has_init"),
    [
        ("marks_a", "from ..scale import TOP", True),
        ("marks_b", "from marks_b.scale import TOP", True),
        ("marks_c", "from ..scale import TOP", False),
    ],
)
def test_a_function_in_a_package_imports_its_neighbours(package, imports, has_init):
    write(
        {
            f"{package}/scale.py": "TOP = 7",
            f"{package}/text/length.py": f"{imports}\ndef top(): return TOP",
        }
    )
    if has_init:
        write({f"{package}/__init__.py": "", f"{package}/text/__init__.py": ""})
    assert load_function(f"{package}/text/length.py:top", "reward")() == 7
    assert load_function(f"{package}.text.length:top", "reward")() == 7


def test_a_package_that_another_one_hides_is_refused():
    write({"json/__init__.py": "", "json/reward.py": "from . import decoder"})
    with pytest.raises(treadle.UserError, match="does not find its package"):
        load_function("json/reward.py:score", "reward")


@pytest.mark.slow
def test_a_process_that_starts_late_runs_the_code_that_the_run_began_with(settings):
    code = (
        "import os\n"
        "def score(completion, step):\n"
        "    from bonus import BONUS\n"
        "    if step == 2 and not os.path.exists('crashed'):\n"
        "        os.mkdir('crashed')\n"
        "        os._exit(1)\n"
        "    return {} + BONUS\n"
    )
    write({"scoring.py": code.format(1), "bonus.py": "BONUS = 10"})

    def edit(line):
        write({"scoring.py": code.format(2), "bonus.py": "BONUS = 20"})

    run = treadle.train(**settings | {"reward": "scoring.py:score", "processes": 1}, on_step=edit)
    assert Path("crashed").exists()
    assert [line["reward"] for line in run.metrics] == [11, 11, 11]


def test_an_edit_of_an_agents_script_stops_the_run():
    write({"agent.py": "import agents_prompts", "agents_prompts.py": "TEXT = 'a'"})
    watch = FileWatcher({"command": "python agent.py {question}"}, pytest.fail)
    Path("agents_prompts.py").touch()
    watch.check()
    write({"agents_prompts.py": "TEXT = 'other'"})
    with pytest.raises(treadle.RunFailed, match=r"agents_prompts\.py has changed"):
        watch.check()


DATA_USES = {
    "def f(): return json.load(open('t.json'))": "stops",
    "T = Path(__file__).parent / 't.json'\ndef f(): return len(T.read_text())": "stops",
    "def f(table): return pandas.read_json(table)": "stops",
    "def f():\n    t = open('t.json').read()\n    open('copy.txt', 'w').write(t)": "stops",
    "def f(): return sqlite3.connect('t.json')": "warns",
    "def f(): os.replace(draft(open('t.json').read()), 't.json')": "warns",
    "def f(): return shelve.open('t.json')": "warns",
    "def f(path='t.json'): Path(path).open('w').write(open('t.json').read())": "warns",
    "LOG = 't.json'\ndef f(): open(LOG, mode='a')": "is no input",
    "def f(table): Path(table).write_text(open(table).read())": "warns",
}


@pytest.mark.parametrize("code", DATA_USES)
def test_a_change_to_a_file_that_the_reward_only_reads_stops_the_run(code):
    write({"scoring.py": code, "t.json": "[1]"})
    options = {"f": {"table": "t.json"}} if "table" in code else {}
    warnings = []
    watch = FileWatcher({"reward": ["scoring.py:f"], "reward_options": options}, warnings.append)
    write({"t.json": "[1, 2]"})
    if DATA_USES[code] == "stops":
        with pytest.raises(treadle.RunFailed, match=r"t\.json has changed"):
            watch.check()
    else:
        watch.check()
    assert len(warnings) == (DATA_USES[code] == "warns")


def test_a_file_of_any_kind_counts_if_it_is_read_and_a_log_does_not():
    code = "logging.basicConfig(filename='f.log')\ndef f(): return pickle.load(open('grader.pkl', 'rb'))"
    write({"scoring.py": code, "grader.pkl": "", "f.log": ""})
    assert list(data_files_of_code({"reward": ["scoring.py:f"]})) == ["grader.pkl"]


def test_of_the_script_that_started_the_run_only_the_rewards_files_count(monkeypatch):
    script = "KEY = 'key.json'\nrows = open('rows.json').read()\ndef f(): return open(KEY).read()"
    write({"script.py": script, "key.json": "", "rows.json": ""})
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "script.py", raising=False)
    assert data_files_of_code({"reward": ["script.py:f"]}) == {
        "key.json": (Path("key.json").resolve(), True)
    }


def test_a_reward_from_a_library_is_known_by_what_it_was_made_with():
    def fingerprint(*arguments, **options):
        return code_fingerprints({"reward": [treadle.RewardModel(*arguments, **options)]})["reward"]

    assert fingerprint("org/first") == fingerprint("org/first")
    assert (
        len(
            {
                fingerprint("org/first"),
                fingerprint("org/second"),
                fingerprint("org/first", label="good"),
            }
        )
        == 3
    )


def test_a_reward_from_python_is_known_by_its_arrays():
    def fingerprint(*scores):
        table = numpy.array(scores)
        return code_fingerprints({"reward": [lambda completion: table[len(completion)]]})

    assert fingerprint(1, 2) == fingerprint(1, 2) != fingerprint(1, 3)


def look(word: str) -> str:
    """Look a word up."""
    return word


ENDINGS = {
    "a misspelt column": (lambda reply, row: row["anwser"], False),
    "a misspelt name": (lambda reply, row: eval("grade(reply)"), False),
    "a misspelt attribute": (lambda reply, row: reply.txt, False),
    "a wrong type": (lambda reply, row: len(reply.text) + row["meta"], False),
    "a missing file": (lambda reply, row: Path("answers.txt").read_text(), False),
    "a row that is not JSON": (lambda reply, row: json.loads(row["meta"]), False),
    "an empty cell that is not JSON": (lambda reply, row: json.loads(row.get("extra", "")), False),
    "a missing option": (lambda reply, row: row["max_tokens"], False),
    "a row that is no number": (lambda reply, row: float(row["meta"]), False),
    "a reply that is not JSON": (lambda reply, row: json.loads(reply.text), True),
    "a reply that is no number": (lambda reply, row: float(reply.text), True),
    "a reply without a call": (lambda reply, row: reply.tool_calls[0], True),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_after_a_cut_off_reply_only_an_error_about_that_reply_is_the_policys(ending):
    finish, is_the_policys = ENDINGS[ending]

    async def task(episode, row):
        return finish(await episode.run("go", [look]), row)

    cut_off = sampler([[70, 71, 72]])
    episode = play(cut_off, task=task, row={"meta": "none"}, failure_reward=-1, inline=True)
    assert episode.reward == (-1 if is_the_policys else None)
    assert is_the_policys or episode.failure.reason == "error"


@pytest.mark.parametrize(
    ("mistake", "stderr", "is_the_policys"),
    [
        (Mistake("truncated", '{"a'), "giving up", True),
        (
            Mistake("truncated", '{"a'),
            "Traceback:\n  ...\njson.decoder.JSONDecodeError: Unterminated string",
            True,
        ),
        (Mistake("truncated", '{"a'), "Traceback:\n  ...\nKeyError: 'anwser'", False),
        (Mistake("truncated", '{"a'), "agent.sh: line 4: jq: command not found", False),
        (Mistake("unknown tool", "", ("fly",)), "KeyError: 'fly'", True),
        (Mistake("unknown tool", "", ("fly",)), "KeyError: 'flying'", False),
        (Mistake("max_calls"), "openai.BadRequestError: Error code: 400", True),
        # Codex CLI's standard error also has its warnings, and what its tools printed.
        (Mistake("truncated", "a"), "warning: x not found\nERROR: Cut: max_output_tokens", True),
        (Mistake("full"), "jq: not found\nERROR: No room in the context window.", True),
        (Mistake("truncated", "a"), "ERROR: The stream broke.", False),
        (Mistake("max_calls"), "NameError: name 'retry' is not defined", False),
    ],
)
def test_a_commands_crash_is_the_policys_only_if_it_is_about_its_mistake(
    mistake, stderr, is_the_policys
):
    assert mistake.explains_exit(stderr) == is_the_policys
