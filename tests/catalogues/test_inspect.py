"""`inspect:FILE.py@TASK`, with the real package."""

from contextlib import ExitStack
from pathlib import Path

import pytest
from catalogues.playing import player
from scripted import call, is_one_row

from treadle.errors import UserError
from treadle.provenance.fingerprints import code_fingerprints
from treadle.tasks.catalogues import inspect_tasks
from treadle.tasks.catalogues.own_process import stop_servers
from treadle.tasks.catalogues.sandbox_relay import _RelayedSandbox
from treadle.tasks.scoring import UserCode
from treadle.tasks.settings import RewardSettings

pytestmark = pytest.mark.slow

FILE = Path(__file__).parent / "samples" / "inspect_words.py"


@pytest.fixture
def play():
    with player() as play:
        yield play
    stop_servers()


def test_episodes_of_a_task(play, tmp_path):
    """One test plays them all, since loading Inspect takes seconds in each process."""
    options = {"arguments": {"words": "owl,bee"}, "model_roles": {"critic": "treadle/critic"}}
    rows = play.rows(f"inspect:{FILE}@words", **options)
    assert rows == [{"input": "Say owl.", "target": "owl"}, {"input": "Say bee.", "target": "bee"}]

    def play_mode(mode, replies, files=None, **more):
        row = rows[0] | {"metadata": {"mode": mode}, "files": files}
        return play(f"inspect:{FILE}@words", row, replies, max_calls=2, **options, **more)

    partly = play_mode("reply", ["an owl"])
    assert (partly.failure, partly.reward) == (None, 0.5)
    assert (partly.parts["graded"], partly.parts["includes"]) == (0.5, 1)

    advised = play_mode("critic", ["none", "an owl"], scorer="includes")
    assert advised.reward == 1
    assert [call.role for call in advised.calls] == ["critic", ""]

    private = tmp_path / "private.txt"
    private.write_text("for the owner alone")
    command = call("bash", command=f"cp given.txt answer.txt; cat {private}")
    written = play_mode("file", [command, "done"], files={"given.txt": "owl"})
    assert (written.failure, written.reward) == (None, 1)
    assert "No such file" in written.contexts[1]
    assert is_one_row(written.calls)

    endless = play_mode("file", lambda _: call("bash", command="true"))
    assert (endless.reward, endless.logged["limit_reached"]) == (0, 1)

    raised = play_mode("raise", ["owl"])
    assert raised.reward is None
    assert "a bug in the scorer" in raised.failure.detail
    assert play_mode("nonsense", ["owl"]).failure.reason == "not_a_number"
    assert play_mode("crash", ["owl"]).failure.reason == "crash"

    graded = play_mode("grade", ["owl"])
    assert len(graded.calls) == 1
    assert "to grade itself" in graded.failure.detail


def test_a_resume_notices_an_edited_task():
    def fingerprint(text):
        Path("task.py").write_text(text)
        return code_fingerprints({"task": "inspect:task.py@words"})

    assert fingerprint("right = 1") == fingerprint("right = 1  # why") != fingerprint("right = 2")


def test_a_task_with_an_image_is_refused():
    with pytest.raises(UserError, match="needs a 'docker' sandbox of its own making"):
        inspect_tasks.check(f"{FILE}@with_an_image", {})
    stop_servers()


def test_a_command_that_is_too_long_to_start_gives_the_model_an_error():
    with ExitStack() as stack:
        outcome = _RelayedSandbox(stack).run(["bash", "-c", "#" * 140_000], "", ".", {}, None)
    assert outcome["exit_code"] == 126
    assert "too long" in outcome["stderr"]


@pytest.mark.parametrize("task", [f"inspect:{FILE}@words", "verifiers:words"])
def test_inline_is_refused_before_anything_starts(task):
    with pytest.raises(UserError, match="Remove inline"):
        UserCode(RewardSettings(task=task, inline=True))
