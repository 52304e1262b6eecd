"""What the dashboard makes of run folders, against plain Python and SQL."""

import json
import os
import random
import shutil
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import tiny
from written_runs import write_run

import treadle
from treadle.algorithms.statistics import student_t
from treadle.cli.main import main
from treadle.dashboard import episodes
from treadle.dashboard.conversations import threads
from treadle.dashboard.curves import Curve, fit_sigmoid, over_seeds, thinned
from treadle.dashboard.database import open_database
from treadle.dashboard.runs import find_runs
from treadle.lm.chat.detokenize import Detokenizer
from treadle.runtime.metrics.timeline import Span, Timeline
from treadle.runtime.storage.episodes import EpisodeRecord
from treadle.runtime.storage.folder import RunFolder

WORDS = ["Apple", "pear", "100%", "a_b", 'say "hi"', "é", "back\\slash", "user"]


def rewards(client, run="a"):
    answer = client.ask("overview", run=run)
    return {own["key"]: own["y"] for own in answer["charts"][0]["series"]}, answer["problems"]


def test_curves_follow_a_log_that_grows_is_torn_and_is_rewound(client):
    log = write_run("a", 2).metrics
    assert rewards(client) == ({"reward": [0.1, 0.2]}, [])
    log.extend_last(log.read()[-1], {"eval_reward": 1})
    log.append({"step": 3, "reward": None})
    log.append({"step": 4, "reward": 0.4})
    assert rewards(client) == ({"reward": [0.1, 0.2, 0.4], "eval_reward": [1]}, [])
    with log.path.open("a") as file:
        file.write('{"step": 5, "rew')
    assert rewards(client)[0]["reward"] == [0.1, 0.2, 0.4]
    assert "half-written" in rewards(client)[1][0]
    log.rewind(1)
    for step in range(2, 9):  # longer than it was, by the time that it is read again
        log.append({"step": step, "reward": step})
    assert rewards(client) == ({"reward": [0.1, *range(2, 9)]}, [])


def test_scores_from_before_a_change_are_not_compared_with_later_ones(client):
    folder = write_run("a", 2)
    folder.metrics.extend_last(folder.metrics.read()[-1], {"eval_reward": 0.1})
    folder.changes.append({"step": 2, "changed": ["reward"], "eval_reward": 5.0})
    folder.metrics.append({"step": 3, "reward": 6.0})
    folder.metrics.append({"step": 4, "reward": 8.0, "eval_reward": 7.0, "eval_excluded": 3})
    answer = client.ask("overview", run="a")
    assert answer["training"] == {
        "first": {"mean": 6, "steps": [3, 3]},
        "latest": {"mean": 8, "steps": [4, 4]},
    }
    assert answer["totals"]["held_out_excluded"] == 3
    scores = client.ask("outcome", run="a")["scores"]
    assert scores["before"] == {"step": 2, "mean": 5, "interval": None}
    assert scores["after"] == {"step": 4, "mean": 7, "interval": None}


def test_other_training_rows_begin_a_new_training_curve(client):
    folder = write_run("a", 4)
    folder.recipe.write_text(folder.recipe.read_text() + "rows_changed_at = 2\n")
    training = client.ask("overview", run="a")["training"]
    assert [training["first"]["mean"], training["latest"]["mean"]] == [0.3, 0.4]


@pytest.mark.parametrize(
    "damage", [b"\0\0\xff", b"[1]", b'{"reward": 1}', b'{"step": "x"}', b'{"step": 3, "rew']
)
def test_a_damaged_line_is_left_out_and_counted(client, damage):
    path = write_run("a", 3).metrics.path
    first, *others = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([first, damage + b"\n", *others]))
    problem = "metrics.jsonl has damaged lines (1 in all), which are left out."
    assert rewards(client) == ({"reward": [0.1, 0.2, 0.3]}, [problem])


def test_a_damaged_or_newer_run_has_a_message_and_the_others_still_show(client):
    write_run("a"), write_run("empty", 0)
    write_run("newer").recipe.write_text("[treadle]\nformat = 3")
    write_run("no-recipe").recipe.write_bytes(b"\xff=")
    write_run("no-database").episodes.path.write_bytes(b"rubbish" * 1000)
    listed = {run["name"]: run for run in client.ask("runs")}
    assert "Upgrade Treadle" in listed["newer"]["why"]
    assert "recipe.toml is damaged" in listed["no-recipe"]["why"]
    assert listed["a"]["step"] == 5
    assert client.ask("overview", run="empty")["charts"] == []
    assert "Upgrade Treadle" in client.ask("episodes", run="newer")["error"]
    assert "episodes.db is damaged" in client.ask("export", run="no-database")["error"]
    assert client.ask("time", run="no-database")["seconds"]
    assert rewards(client, "no-database") == (
        rewards(client)[0],
        ["episodes.db is damaged: file is not a database."],
    )
    compared = client.ask("compare", run=list(listed), seeds=False)
    assert [line["name"] for line in compared["lines"]] == ["a", "no-database"]
    assert len(compared["problems"]) == 3
    assert treadle.report("runs/no-database", "report.html").exists()
    with pytest.raises(treadle.UserError, match="Upgrade Treadle"):
        treadle.report("runs/newer", "report.html")


def test_a_killed_run_is_told_from_a_slow_one_by_its_pulse(client, monkeypatch):
    monkeypatch.setattr("treadle.runtime.storage.folder.HEARTBEAT_SECONDS", 0.01)
    folder, minute_ago = write_run("a"), (time.time() - 60,) * 2
    with folder.claim():
        with folder.reporting_status(9):
            running = folder.status.read_text()
            for path in (folder.status, folder.metrics.path, folder.lock):
                os.utime(path, minute_ago)
            deadline = time.monotonic() + 30
            while folder.lock.stat().st_mtime < minute_ago[0] + 1:
                assert time.monotonic() < deadline
                time.sleep(0.01)
            assert client.ask("runs")[0]["state"] == "running"
        monkeypatch.setattr(
            "treadle.dashboard.runs.time", SimpleNamespace(time=lambda: time.time() + 60)
        )
        folder.status.write_text(running)
        assert client.ask("runs")[0]["state"] == "silent"


def test_a_run_that_says_it_is_running_is_doubted_after_a_long_silence(client):
    folder = write_run("a")
    with pytest.raises(treadle.RunFailed), folder.reporting_status(9):
        assert client.ask("runs")[0]["state"] == "running"
        for path in (folder.status, folder.metrics.path):
            os.utime(path, (0, 0))
        assert client.ask("runs")[0]["state"] == "silent"
        raise treadle.RunFailed("no luck")
    assert [(run["state"], run["why"], run["steps"]) for run in client.ask("runs")] == [
        ("failed", "no luck", 9)
    ]


@pytest.fixture
def records(client):
    rng, folder, records = random.Random(0), write_run("a"), []
    call = {
        "text": "",
        "context": [100],
        "role": "",
        "policy": "",
        "caller": None,
        "end_reason": "stop",
    }
    call |= dict.fromkeys(("pieces", "logprobs", "versions", "forced", "trained", "is_frozen"), ())
    for number in range(600):
        word, reward = rng.choice(WORDS), rng.choice([None, 0, 0.5, 1])
        messages = [{"role": "user", "content": f"a {word}"}, {"role": "assistant", "content": ""}]
        detail = {"messages": messages, "calls": [call]}
        head = (
            number // 20,
            rng.choice(["train", "eval"]),
            rng.randrange(5),
            0,
            reward,
            rng.choice(["stop", "error"]),
        )
        records.append(
            EpisodeRecord(
                *head, "", detail, word, 0, 1, rng.choice("xy"), rng.sample(["a", "ab", "c"], 2)
            )
        )
    with closing(folder.episodes) as log:
        log.add(records, 1000)
    return records


@pytest.mark.parametrize("seconds", [0, 10])
def test_pages_and_exports_hold_exactly_the_selected_episodes_in_order(
    client, records, monkeypatch, seconds
):
    monkeypatch.setattr(
        episodes, "PAGE_SECONDS", seconds
    )  # with none, a search goes on after each episode
    tests = {
        "first": (3, lambda own: own.step >= 3),
        "last": (20, lambda own: own.step <= 20),
        "least": (0.5, lambda own: (own.reward or 0) >= 0.5),
        "most": (0, lambda own: own.reward == 0),
        "split": ("eval", lambda own: own.split == "eval"),
        "row": (0, lambda own: own.row == 0),
        "end": ("stop", lambda own: own.end_reason == "stop"),
        "task": ("x", lambda own: own.task == "x"),
        "role": ("a", lambda own: "a" in own.roles),
    }
    rng = random.Random(1)
    for text in [*WORDS, "aPPle", "É", "%", "_", "' OR 1 --", *[""] * 12][:: 1 if seconds else 7]:
        chosen, order = (
            rng.sample(list(tests), rng.randint(0, 2) if seconds else 3),
            rng.choice(list(episodes.ORDERS)),
        )
        key = "reward" if order in ("best", "worst") else "step"
        is_descending = order in ("newest", "best")
        expected = [
            (getattr(own, key), number)
            for number, own in enumerate(records, 1)
            if all(tests[name][1](own) for name in chosen) and text.lower() in own.prompt.lower()
        ]
        with_key = [pair for pair in expected if pair[0] is not None]
        without_key = [pair for pair in expected if pair[0] is None]
        expected = sorted(with_key, reverse=is_descending)
        expected += sorted(without_key, reverse=is_descending)
        query, found, following = (
            {name: tests[name][0] for name in chosen} | {"text": text, "order": order},
            [],
            {},
        )
        while following is not None:
            answer = client.ask("episodes", run="a", **query, **following)
            found, following = found + answer["episodes"], answer["next"]
        lines = client.get("/api/export", params=query | {"run": "a"}).text.splitlines()
        assert (
            [own["id"] for own in found]
            == [json.loads(line)["id"] for line in lines]
            == [n for _, n in expected]
        )
        total = 0
        following = {}
        while following is not None:
            answer = client.ask("count", run="a", **query, **following)
            total += answer["count"]
            following = answer["next"]
        assert total == len(expected)


def test_reading_changes_no_file_and_never_holds_a_writer_up(client, records):
    def files():
        return {path: path.stat().st_mtime_ns for path in Path("runs").rglob("*")}

    before = files()
    for name in ("outcome", "overview", "time", "replies", "episodes", "export", "report"):
        assert client.get(f"/api/{name}", params={"run": "a"}).status_code == 200
    assert files() == before
    folder = RunFolder(Path("runs/a"))
    with folder.claim():
        folder.episodes.add(records[:1], 1000)
        with open_database(find_runs(folder.path)["a"]) as database:
            half_read = database.execute("SELECT id FROM episodes")
            folder.episodes.add(records[:1], 1000)
            folder.flush()
            assert len(half_read.fetchall()) == 601
        assert client.ask("count", run="a")["count"] == 602


def test_nothing_outside_the_run_folders_is_served(client):
    Path("secret.gif").write_text('{"message": "secret", "step": 1}\n')
    folder = write_run("a")
    shutil.copytree(folder.path, "elsewhere/b")
    Path("runs/tunnel").symlink_to(Path("elsewhere").resolve())
    for name, view in (
        ("warnings.jsonl", "overview"),
        ("workers.jsonl", "time"),
        ("episodes.db", "episodes"),
    ):
        (link := folder.path / name).symlink_to(Path("secret.gif").resolve())
        assert "not a file within the run folder" in client.ask(view, run="a")["error"]
        link.unlink()
    (folder.path / "clip.gif").symlink_to(Path("secret.gif").resolve())
    (folder.path / "loop.gif").symlink_to("loop.gif")
    assert "clip.gif" not in str(client.ask("overview", run="a")["clips"])
    answers = [
        client.get(f"/api/overview?run={name}") for name in ("../elsewhere/b", "tunnel/b", "a/../a")
    ]
    answers += [
        client.get(f"/api/file?run=a&name={name}")
        for name in ("clip.gif", "../../secret.gif", "recipe.toml")
    ]
    answers += [
        client.get(path)
        for path in ("/static/..%2Fpage.py", "/static/%2Fetc%2Fhostname", "/a/recipe.toml")
    ]
    assert [answer.status_code for answer in answers] == [404] * len(answers)
    assert client.get("/api/episodes?run=a&first=x").status_code == 400
    assert client.post("/").status_code == 405


def test_a_foreign_host_is_refused_and_other_machines_need_the_token(client, monkeypatch, capsys):
    hosts = (
        "localhost:9",
        "[::1]:9",
        "example.com",
        "localhost.example.com",
        "example.com/@localhost",
    )
    assert [client.get("/", headers={"host": host}).status_code for host in hosts] == [
        200,
        200,
        403,
        403,
        403,
    ]
    monkeypatch.delenv("TREADLE_TOKEN", raising=False)
    assert main(["ui", "--host", "0.0.0.0"]) == 2
    assert "TREADLE_TOKEN" in capsys.readouterr().err
    monkeypatch.setenv("TREADLE_TOKEN", "k3Vq9 zLx7-Tb2mW8")
    with closing(treadle.ui(host="127.0.0.2", port=0)) as far:  # which stands for another address
        for path in ("/", "/api/runs"):
            tries = (None, ("", "wrong"), ("anyone", "k3Vq9 zLx7-Tb2mW8"))
            statuses = [
                httpx.get(far.url + path, auth=own, trust_env=False).status_code for own in tries
            ]
            assert statuses == [401, 401, 200]


def test_seeds_are_grouped_and_compared_by_step_time_and_tokens(client):
    for seed in range(3):
        write_run(
            f"a{seed}", 4 + seed, f"seed = {seed}\nlr = 1", lambda step, seed=seed: step + seed
        )
    write_run("b", 2, "seed = 0\nlr = 2\n[lora]\nalpha = 4")
    for axis, size in (("step", 1), ("time", 2), ("tokens", 10)):
        answer = client.ask("compare", run=["a0", "a1", "a2", "b"], axis=axis)
        seeds, alone = answer["lines"]
        assert seeds["x"] == [size * step for step in (1, 2, 3, 4)]
        assert seeds["y"] == [2, 3, 4, 5]
    assert seeds["high"][0] == pytest.approx(2 + 4.3027 / 3**0.5, abs=0.001)
    assert "high" not in alone
    assert seeds["name"] == "lr = 1, lora.alpha = unset (3 runs)"
    assert answer["differences"] == {
        "seed": [*"0120"],
        "lr": [*"1112"],
        "lora.alpha": [None, None, None, "4"],
    }


def test_a_band_holds_the_true_mean_in_95_of_100_cases():
    rng, x = np.random.default_rng(0), np.arange(500.0)
    for seeds in (2, 3, 15):
        bands = [
            over_seeds([Curve(x, rng.normal(size=500)) for _ in range(seeds)]) for _ in range(20)
        ]
        assert np.mean([(band.low < 0) & (band.high > 0) for band in bands]) == pytest.approx(
            0.95, abs=0.007
        )
    assert [student_t(11), student_t(30)] == pytest.approx([2.201, 2.042], abs=0.003)


def test_thinning_keeps_the_mean_and_a_spike():
    curve = thinned(Curve(np.arange(30_000.0), np.where(np.arange(30_000) == 777, 300.0, 0)))
    assert len(curve.x) == 300
    assert curve.high.max() == 300
    assert curve.y.mean() == pytest.approx(0.01)


@pytest.mark.parametrize("truth", [(0.1, 0.7, 300, 2), (-900, -150, 80, 1.2), (0.9, 0.2, 500, 4)])
def test_the_fit_finds_the_sigmoid_that_made_the_points(truth):
    start, ceiling, middle, steepness = truth
    x = np.linspace(1e-6, 1000, 100)
    y = start + (ceiling - start) / (1 + (middle / x) ** steepness)
    assert fit_sigmoid(Curve(x, y)) == pytest.approx(truth, rel=0.01)
    assert fit_sigmoid(Curve(x, x / 1001)).ceiling <= 1
    assert fit_sigmoid(Curve(x[:3], y[:3])) is None


def test_calls_go_to_the_replies_that_they_made():
    def call(text, role="", caller=None):
        return dict.fromkeys(
            ("logprobs", "versions", "forced", "trained", "is_frozen", "end_reason", "policy")
        ) | {
            "pieces": [text, "<end>"],
            "text": f"{text}<end>",
            "role": role,
            "caller": caller,
        }

    def chat(*replies):
        return [{"role": role, "content": own} for own in replies for role in ("user", "assistant")]

    def shape(**detail):
        replies = [
            (own["parent"], own["messages"][1::2] or own["messages"]) for own in threads(detail)
        ]
        return [
            (parent, [m["call"]["pieces"][0] if "call" in m else None for m in own])
            for parent, own in replies
        ]

    calls = [call("x"), call("a"), call("b")]
    assert shape(calls=calls, messages=chat("example", "a", "b")) == [
        (None, ["x"]),
        (None, [None, "a", "b"]),
    ]
    calls = [call("a", "boss"), call("a", "aide", 0), call("b", "temp", 1), call("c", "boss")]
    conversations = [
        {"call": n, "messages": chat(*own)} for n, own in ((1, "a"), (2, "b"), (3, "ac"))
    ]
    assert shape(calls=calls, conversations=conversations, messages=[]) == [
        (None, ["a", "c"]),
        (0, ["a"]),
        (1, ["b"]),
    ]


def test_pieces_add_up_to_the_text_also_where_tokens_split_characters():
    tokenizer, text = tiny.byte_tokenizer(), " naïve 🙂 <b>"
    pieces = Detokenizer(tokenizer.decode, tokenizer.encode("a")[-1]).pieces(
        tokens := tokenizer.encode(text)
    )
    assert "".join(pieces) == text
    assert len(pieces) == len(tokens)
    assert pieces[3:5] == ["", "ï"]


def test_a_timeline_has_no_gaps_or_overlaps():
    timeline = Timeline(iter(range(99)).__next__)
    for activity in ("sample", "sample", "wait"):
        timeline.mark("w", activity)
    assert timeline.drain() == [("w", "sample", 0, 1), ("w", "wait", 1, 2)]
    timeline.mark("w", None)
    assert timeline.drain() == [("w", "wait", 2, 3)]
    assert timeline.drain() == []


def test_a_timeline_goes_on_across_a_resume_without_the_pause(client):
    with (folder := write_run("a")).claim():
        for step, start in enumerate((0, 1, 3600, 3601), 1):
            folder.episodes.add_spans(step, [Span("learner", "learn", start, start + 1)])
    timeline = client.ask("time", run="a")["timeline"]
    assert timeline["steps"] == [1, 4]
    assert [span[2] for span in timeline["spans"]] == [3, 2, 1, 0]
    assert timeline["resumes"] == [{"at": 2, "paused": 3598}]


def test_seeds_of_a_recipe_with_stages_are_one_experiment(client):
    for seed in "12":
        write_run(
            seed,
            recipe=f'model = "{Path("runs", seed, "stages/warm/model").resolve()}"\nseed = {seed}',
        )
    assert [own["runs"] for own in client.ask("compare", run=["1", "2"])["lines"]] == [["1", "2"]]


def test_a_file_of_the_page_is_sent_again_only_if_it_has_changed(client):
    version = client.get("/static/app.js").headers["etag"]
    assert client.get("/static/app.js", headers={"if-none-match": version}).status_code == 304
    assert "function draw" in client.get("/static/app.js", headers={"if-none-match": '"1"'}).text
