"""`verifiers:NAME`, with the real package."""

from pathlib import Path

import pytest
from catalogues.playing import player
from scripted import call, is_one_row

from treadle.errors import UserError
from treadle.tasks.catalogues import verifiers_tasksets
from treadle.tasks.catalogues.own_process import stop_servers

pytestmark = pytest.mark.slow

WORDS = str(Path(__file__).parent / "samples" / "word_tasks.py")
ECHO = str(Path(__file__).parent / "samples" / "echo_tools.py")


@pytest.fixture(scope="module")
def play():
    with player() as play:
        yield play
    stop_servers()


def test_episodes_of_a_taskset(play, tmp_path):
    """One test plays them all, since loading verifiers takes seconds in each process."""

    def play_mode(mode, replies, **row):
        row = {"prompt": "Say cat.", "answer": "cat", "mode": mode} | row
        return play(f"verifiers:{WORDS}", row, replies, max_calls=2)

    duel = play_mode("duel", ["cat", "horse"])
    assert [call.role for call in duel.calls] == ["speaker", "rival"]
    assert duel.role_rewards == {"speaker": 2, "rival": 0}
    assert (duel.reward, duel.parts["correct"], duel.logged["letters"]) == (1, 0.5, 4)
    assert ["bash" in context for context in duel.contexts] == [True, False]

    chat = play_mode("chat", ["dog", "cat"])
    assert chat.reward == 2
    assert is_one_row(chat.calls)

    private = tmp_path / "private.txt"
    private.write_text("for the owner alone")
    command = call("bash", command=f"echo cat > answer.txt; cat {private}")
    written = play_mode("file", [command, "done"])
    assert written.reward == 2
    assert "No such file" in written.contexts[1]
    assert is_one_row(written.calls)
    assert play_mode("file", ["done"]).reward == 0

    # Too many calls and a full context are the policy's doing.
    endless = play_mode("reply", lambda _: call("bash", command="true"))
    assert (endless.reward, endless.logged["limit_reached"]) == (0, 1)
    assert play_mode("file", [call("bash", command="echo cat > answer.txt; seq 2000")]).reward == 2

    raised = play_mode("raise", ["cat"])
    assert (raised.reward, raised.failure.reason) == (None, "task_error")
    assert "a bug in the reward" in raised.failure.detail
    assert play_mode("crash", ["cat"]).failure.reason == "crash"
    assert play_mode("hang", ["cat"], timeout={"scoring": 0.1}).failure.reason == "timeout"
    assert play_mode("reply", ["cat"]).reward == 2


def test_a_project_gives_its_rows_and_its_tools(play, tmp_path):
    (tmp_path / "pyproject.toml").write_text(
        '[project]\nname = "echo-tools"\ndependencies = ["verifiers>=0.1"]'
    )
    (tmp_path / "echo_tools.py").write_text(Path(ECHO).read_text())
    (row,) = play.rows(f"verifiers:{tmp_path}")
    assert row == {"idx": 0, "prompt": "Laugh."}
    episode = play(f"verifiers:{tmp_path}", row, [call("echo_twice", text="ha"), "done"])
    assert (episode.failure, episode.reward) == (None, 1)
    assert [call.role for call in episode.calls] == ["", ""]


def test_a_judge_in_the_cloud_is_refused(monkeypatch):
    monkeypatch.delenv("PRIME_API_KEY", raising=False)
    config = {"taskset": {"task": {"judges": [{"id": "reference"}]}}}
    with pytest.raises(UserError, match="would call Prime's cloud"):
        verifiers_tasksets.check(WORDS, {"config": config})


def test_a_folder_without_a_taskset_is_refused(tmp_path):
    with pytest.raises(UserError, match="holds neither a package"):
        verifiers_tasksets.check(str(tmp_path), {})
    with pytest.raises(UserError, match="there is no file or folder"):
        verifiers_tasksets.check(str(tmp_path / "missing"), {})
