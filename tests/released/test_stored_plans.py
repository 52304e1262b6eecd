"""Plans, waiting groups, traffic and environments' snapshots of format 1 survive the migration."""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import runs
from pydantic import TypeAdapter

import treadle
from treadle.lm.strategies.base import Assignment
from treadle.lm.trajectory import Trajectory
from treadle.runtime.migration import FORMAT, marked, upgraded_episode, upgraded_policy_state
from treadle.runtime.storage.checkpoints import Checkpoints
from treadle.runtime.storage.folder import RunFolder
from treadle.serving.traffic import Traffic

FORMAT_1 = Path(__file__).with_name("format-1")
WITH_PLANS = ["strategies", "verified", "adapter", "hints", "leads"]


@pytest.fixture
def in_a_copy(monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, "project"))


def checkpoint_of(name):
    (checkpoint,) = (FORMAT_1 / "runs" / name).glob("checkpoints/*")
    return checkpoint


def stored_state(name):
    return json.loads((checkpoint_of(name) / "state.json").read_text())


def as_loaded(kind, value):
    """Return what is left of JSON once the present classes have read it and written it again."""
    adapter = TypeAdapter(kind)
    return adapter.dump_python(adapter.validate_python(value), mode="json")


# These go back from format 2 to format 1. If that gives the stored JSON, nothing was lost.


def remove_newer(loaded, **defaults):
    """Remove fields that format 1 lacks. They must have the values that change nothing."""
    assert {name: loaded.pop(name) for name in defaults} == defaults


def old_episode(episode):
    old = as_loaded(Trajectory, episode) | {"drafted": 0}
    remove_newer(old, is_retry=False, is_branch=False, events=[], reply_before_frozen=None)
    for call in old["calls"]:
        extras = call.pop("extras")
        call["witnesses"] = extras.pop("check_logprobs", [])
        call["is_foreign"] = old["origin"] == "foreign"
        old["drafted"] += extras.pop("drafted", 0)
        assert not extras
    return old


def old_episodes(episodes):
    return episodes and [old_episode(episode) for episode in episodes]


def old_assignment(assignment):
    old = as_loaded(Assignment, assignment)
    spec = old.pop("spec")
    remove_newer(old, full_marks=1.0)
    remove_newer(spec, written=[])
    for episode in spec["episodes"]:
        remove_newer(episode, repeated=[])
        if episode["presampled"]:
            remove_newer(episode["presampled"], extras={}, call_key="")
    members = [
        {"number": episode["number"], "given": episode["presampled"]}
        | {"hint": "", "lead": "", "draft": []}
        | episode["extras"]
        for episode in spec.pop("episodes")
    ]
    extras = {"temperature": None, "seed_epoch": None, "older_share": 0} | spec.pop("extras")
    old["brief"] = spec | extras | {"members": members}
    old["stages"] = old["notes"].pop("stages", 1)
    old["episodes"] = old_episodes(old["episodes"])
    if old["notes"].get("success"):
        old["notes"]["success"] = old_episode(old["notes"]["success"])
    return old


def old_memories(memories):
    for group in memories.get("replay", {}).get("groups", {}).values():
        group[1] = old_episodes(group[1])
    for row, episode in memories.get("successes", {}).items():
        memories["successes"][row] = old_episode(episode)
    pulses = memories.get("entropulse", {}).get("successes", {})
    for row, episodes in pulses.items():
        pulses[row] = old_episodes(episodes)
    return memories


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("strategies", r'"draft": \[[0-9]'),
        ("strategies", '"seed_epoch": 0'),
        ("strategies", '"older_share": 0.25'),
        ("strategies", '"origin": "older"'),
        ("strategies", '"success": {'),
        ("strategies", '"witnesses"'),
        ("verified", '"brief"'),
        ("hints", '"hint": "A good'),
        ("hints", '"stages": 2'),
        ("hints", r'"temperature": [0-9.]+, "seed_epoch"'),
        ("leads", '"lead": "1'),
        ("on-policy", '"bookmarks"'),
    ],
)
def test_the_stored_runs_hold_what_the_migration_has_to_read(name, text):
    assert re.search(text, json.dumps(stored_state(name)))


@pytest.mark.parametrize("name", [*WITH_PLANS, "language"])
def test_a_migrated_checkpoint_holds_every_stored_value(name):
    state = Checkpoints.state(checkpoint_of(name))
    for group in state["buffer"]["ended"]:
        group["payload"] = old_episodes(group["payload"])
    if name in WITH_PLANS:
        planner = state["buffer"]["source"]["strategies"]
        for key in ("planned", "out"):
            planner[key] = [old_assignment(assignment) for assignment in planner[key]]
        planner["memories"] = old_memories(planner["memories"])
    assert state == stored_state(name)


def test_a_migrated_control_checkpoint_holds_its_snapshots():
    source = Checkpoints.state(checkpoint_of("on-policy"))["buffer"]["source"]
    stored = stored_state("on-policy")["buffer"]["source"]
    assert stored["bookmarks"]
    assert source == {"handed_out": stored["handed_out"], "snapshots": stored["bookmarks"]}


def waiting_state():
    return json.loads((checkpoint_of("waiting-team") / "policies/second/state.json").read_text())


def test_a_policys_migrated_queue_holds_every_stored_value():
    state = upgraded_policy_state(waiting_state(), "here")
    assert len(state["waiting"]) == 2
    for group in state["waiting"]:
        group[2] = old_episodes(group[2])
    assert state == waiting_state()


def test_extras_are_moved_and_the_users_own_data_is_left_alone():
    def stored():
        episode = waiting_state()["waiting"][0][2][0]
        users = {"brief": 1.0, "witnesses": [{"members": 2}], "drafted": 3.0, "format": 9.0}
        episode |= {"logged": users, "drafted": 4, "origin": "foreign"}
        episode["messages"][0] |= users
        for call in episode["calls"]:
            call |= {"witnesses": [[-1.0, -2.0]], "is_foreign": True}
        return episode

    episode = upgraded_episode(stored(), "here")
    assert episode["calls"][0]["extras"] == {"check_logprobs": [[-1.0, -2.0]], "drafted": 4}
    assert old_episode(episode) == stored()
    # What is in the present format is read as it is.
    assert upgraded_episode(json.loads(json.dumps(marked(episode))), "here") == episode


def test_json_of_a_newer_format_is_refused():
    with pytest.raises(treadle.UserError, match=f"here is in format {FORMAT + 1}, .* Upgrade"):
        upgraded_episode({"format": FORMAT + 1}, "here")


def test_stored_traffic_is_read_whole_beside_new_replies():
    path = Path(shutil.copy(FORMAT_1 / "runs/traffic/traffic.db", "traffic.db"))
    with closing(sqlite3.connect(path)) as database:
        stored = database.execute("SELECT id, episode FROM replies ORDER BY number").fetchall()
    adapter = TypeAdapter(Trajectory)
    with closing(Traffic(path)) as traffic:
        traffic.reward(stored[4][0], 0.5)
        episodes = [traffic.claim(row) for row in range(5)]
        traffic.add("new", episodes[0])
        traffic.reward("new", 0.0)
        assert traffic.claim(5).calls[0].tokens == episodes[0].calls[0].tokens

    assert [episode.reward for episode in episodes] == [0, 1, 0, 1, 0.5]
    for episode, (_, text) in zip(episodes, stored, strict=True):
        unrewarded = {"reward": None, "given_advantage": None}
        dumped = adapter.dump_python(episode, mode="json") | unrewarded
        assert old_episode(dumped) == json.loads(text)


@pytest.mark.slow
def test_a_run_with_strategies_goes_on_with_the_rows_and_the_groups_that_it_had_planned(in_a_copy):
    buffer = stored_state("strategies")["buffer"]
    planned = {(plan["row"], plan["epoch"]) for plan in buffer["source"]["strategies"]["out"]}
    run = treadle.resume("runs/strategies", steps=9)
    assert [line["step"] for line in run.metrics] == list(range(1, 10))
    later = [episode for episode in runs.episodes(run) if episode["step"] > 6]
    assert planned <= {(episode["row"], episode["epoch"]) for episode in later}
    assert any(episode["origin"] == "replayed" for episode in later if episode["step"] <= 8)

    # The recipe is in the present format now, and the old checkpoint is still read as it was.
    folder = RunFolder(run.path)
    assert folder.metadata()["format"] == FORMAT
    old, new = folder.checkpoints.all()
    assert json.loads((new / "state.json").read_text())["format"] == FORMAT
    shutil.rmtree(new)
    assert folder.checkpoints.latest() == old
    assert len(treadle.resume(run.path, steps=7).metrics) == 7


@pytest.mark.slow
def test_a_run_with_verified_workers_goes_on_in_one_process(in_a_copy):
    run = treadle.resume("runs/verified", steps=5, listen=None, verify=None)
    assert [line["step"] for line in run.metrics] == [1, 2, 3, 4, 5]


@pytest.mark.slow
def test_a_policy_learns_from_the_groups_that_were_waiting(in_a_copy):
    run = treadle.resume("runs/waiting-team", steps=2)
    assert [line["policy/second/groups"] for line in run.metrics] == [0, 4]


@pytest.mark.slow
def test_a_server_learns_from_the_rewards_that_were_waiting(in_a_copy):
    # The command names the model again, so the stored recipe has to say where that is now.
    recipe = Path("runs/traffic/recipe.toml")
    recipe.write_text(recipe.read_text().replace("/project/", f"{Path.cwd()}/"))
    settings = {"lora_rank": 2, "prompts_per_step": 2, "dtype": "float32", "steps": 2}
    treadle.serve("base", learn=True, out="runs/traffic", port=0, **settings)
    metrics = treadle.Run(Path("runs/traffic")).metrics
    assert [(line["step"], line["reward"]) for line in metrics] == [(1, 0.5), (2, 0.5)]
