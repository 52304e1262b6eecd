"""Brings what earlier releases stored up to the present format. It works on JSON alone.

This is the only module that knows the old keys. It changes them at their known places, and never
inside the user's own data, such as messages or what a reward logged. Nothing on disk is changed:
stored JSON is upgraded each time that it is read.

Each piece of JSON has its own mark, because a resumed run holds old and new ones side by side. One
without a mark is in format 1.

Format 2 has plainer names than format 1, and keeps what optional methods add in `extras`.
"""

from collections.abc import Callable
from typing import Any

from treadle.errors import UserError

FORMAT = 2
READABLE_FORMATS = (1, 2)

Json = dict[str, Any]


def marked(stored: Json) -> Json:
    """Return JSON that is about to be written, with the mark of the present format."""
    return {**stored, "format": FORMAT}


def refuse_unknown_format(stated_format: Any, place: object) -> None:
    """Raise a `UserError` unless this version reads the format. `place` says what is in it."""
    if stated_format not in READABLE_FORMATS:
        raise UserError(
            f"{place} is in format {stated_format!r:.20}, and this version reads format {FORMAT}. "
            "Upgrade Treadle."
        )


def upgraded_checkpoint(state: Json, place: object) -> Json:
    """Return the state of a run's checkpoint in the present format."""
    return _upgraded(state, place, _upgrade_checkpoint)


def upgraded_policy_state(state: Json, place: object) -> Json:
    """Return the state of one of several policies' learners in the present format."""
    return _upgraded(state, place, _upgrade_policy_state)


def upgraded_episode(episode: Json, place: object) -> Json:
    """Return an episode of a server's traffic in the present format."""
    return _upgraded(episode, place, _upgrade_episode)


def upgrade_recipe(values: Json) -> None:
    """Give a stored recipe, or a plan of stages, the defaults that it was written under.

    A language run stores both of these settings, so one that lacks them is from a time when no
    rows were set aside, and GRPO was the default.
    """
    stages = values.get("stages")
    if not isinstance(stages, list):
        stages = []
    for table in [values, *stages]:
        # Only a language run has groups.
        if isinstance(table, dict) and "group_size" in table:
            table.setdefault("holdout", 0)
            table.setdefault("algorithm", "grpo")


def _upgraded(stored: Json, place: object, upgrade: Callable[[Json], None]) -> Json:
    """Take the mark off JSON that has just been read, and upgrade it in place if it is old."""
    stated_format = stored.pop("format", 1)
    refuse_unknown_format(stated_format, place)
    if stated_format == 1:
        upgrade(stored)
    return stored


def _upgrade_checkpoint(state: Json) -> None:
    source = state["buffer"]["source"]
    _rename(source, "bookmarks", "snapshots")
    if "strategies" in source:
        _upgrade_planner(source["strategies"])

    for group in state["buffer"]["ended"]:
        payload = group["payload"]
        # A language group's payload is a list of episodes, and a control group's is a table.
        if isinstance(payload, list):
            _upgrade_episodes(payload)
        elif isinstance(payload, dict):
            _rename(payload, "strayed", "replay_mismatch")


def _upgrade_policy_state(state: Json) -> None:
    for _order, _work, episodes in state["waiting"]:
        _upgrade_episodes(episodes)


def _upgrade_planner(planner: Json) -> None:
    for assignment in [*planner["planned"], *planner["out"]]:
        _upgrade_assignment(assignment)

    # These three strategies remember whole episodes, by row.
    memories = planner["memories"]
    for _step, episodes in memories.get("replay", {}).get("groups", {}).values():
        _upgrade_episodes(episodes)
    for episode in memories.get("successes", {}).values():
        _upgrade_episode(episode)
    for episodes in memories.get("entropulse", {}).get("successes", {}).values():
        _upgrade_episodes(episodes)


def _upgrade_assignment(assignment: Json) -> None:
    _rename(assignment, "brief", "spec")
    _upgrade_group_spec(assignment["spec"])
    _upgrade_episodes(assignment["episodes"])

    notes = assignment["notes"]
    stages = assignment.pop("stages")
    if stages > 1:
        notes["stages"] = stages
    if notes.get("success"):
        _upgrade_episode(notes["success"])


def _upgrade_group_spec(spec: Json) -> None:
    _rename(spec, "members", "episodes")
    _move_to_extras(spec, defaults={"temperature": None, "seed_epoch": None, "older_share": 0.0})
    for episode_spec in spec["episodes"]:
        _rename(episode_spec, "given", "presampled")
        _move_to_extras(episode_spec, defaults={"hint": "", "lead": "", "draft": []})


def _upgrade_episodes(episodes: list[Json] | None) -> None:
    if episodes is None:
        return
    for episode in episodes:
        _upgrade_episode(episode)


def _upgrade_episode(episode: Json) -> None:
    for call in episode["calls"]:
        _rename(call, "witnesses", "check_logprobs")
        _move_to_extras(call, defaults={"check_logprobs": []})
        # The episode's origin says the same.
        del call["is_foreign"]
    # Only an episode's first call has a draft.
    drafted = episode.pop("drafted")
    if drafted:
        episode["calls"][0]["extras"]["drafted"] = drafted


def _rename(record: Json, old: str, new: str) -> None:
    if old in record:
        record[new] = record.pop(old)


def _move_to_extras(record: Json, defaults: Json) -> None:
    """Move fields into the record's `extras`. Those at their defaults are dropped."""
    record["extras"] = {}
    for name, default in defaults.items():
        value = record.pop(name)
        if value != default:
            record["extras"][name] = value
