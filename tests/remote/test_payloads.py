"""What optional methods add to notes and episodes is checked when it arrives over HTTP."""

import pytest
import tiny

from treadle.lm.rollout.specs import EpisodeSpec, GroupSpec, PresampledReply, call_key
from treadle.lm.trajectory import codec
from treadle.remote.payloads import Bounds, Note, checked_episodes
from treadle.runtime.groups import TRAIN, Lease, Work

LEASE = Lease(0, Work(TRAIN, 0, 0), version=1, deadline=0)


def note_with(extras):
    spec = GroupSpec.of(1)
    spec.extras = extras
    return Note(spec, "", "go", {})


def check(*, asked=(), extras=(), origin="sampled", version=1, events=()):
    (episode,) = codec().encode(tiny.group([(0.0, [tiny.call([5], [6, 7], [-1.0, -1.0])])]).payload)
    episode |= {"messages": [{"role": "assistant", "content": "x"}], "origin": origin}
    episode["events"] = list(events)
    episode["calls"][0] |= {"extras": dict(extras), "versions": [[0, version]]}
    bounds = {"": Bounds(tiny.VOCABULARY, 64, None)}
    return checked_episodes([episode], note_with(dict(asked)), bounds.get, [0, 1], LEASE)[0]


def test_sound_extras_and_an_origin_that_was_asked_for_pass():
    extras = {"drafted": 2, "check_logprobs": [[-1.0], [0]]}
    episode = check(asked={"older_share": 0.5}, extras=extras, origin="older", version=0)
    assert episode.calls[0].extras == extras
    assert episode.traits.is_rollout


@pytest.mark.parametrize(
    ("answer", "fault"),
    [
        ({"extras": {"unheard_of": 1}}, "is malformed"),
        ({"extras": {"drafted": "1"}}, "is malformed"),
        ({"extras": {"check_logprobs": [["1"]]}}, "is malformed"),
        ({"extras": {"check_logprobs": [[10**400]]}}, "is malformed"),
        ({"extras": {"check_logprobs": [1.0]}}, "is malformed"),
        ({"extras": {"drafted": 3}}, "more drafted tokens than tokens"),
        ({"origin": "unheard_of"}, "is malformed"),
        ({"origin": "older"}, "another origin"),
        ({"origin": "foreign", "asked": {"older_share": 0.5}}, "another origin"),
        ({"origin": "replayed", "asked": {"older_share": 0.5}}, "another origin"),
        ({"version": 0, "asked": {"older_share": 0.5}}, "a version that it should not have used"),
    ],
)
def test_an_answer_with_other_extras_or_origins_is_rejected(answer, fault):
    with pytest.raises(ValueError, match=fault):
        check(**answer)


def test_a_worker_reads_the_extras_of_its_note():
    extras = {"temperature": 1.5, "seed_epoch": 0, "hint": "so", "draft": [1, 2]}
    assert Note.from_json(note_with(extras).to_json()).spec.extras == extras


@pytest.mark.parametrize("extras", [{"unheard_of": 1}, {"draft": "1 2"}, {"hint": ["so"]}])
def test_a_worker_refuses_extras_that_it_cannot_follow(extras):
    with pytest.raises(ValueError, match=r"does not know|validation error"):
        Note.from_json(note_with(extras).to_json())


def test_a_tasks_branch_may_begin_with_newer_tokens_only_in_the_call_that_was_planned():
    beginning = PresampledReply(
        tokens=[6],
        logprobs=[-1.0],
        versions=[(0, 2)],
        early_end_reason=None,
        call_key=call_key("", [5]),
    )
    note = Note(GroupSpec([EpisodeSpec(0, presampled=beginning)]), "", "", {})
    note = Note.from_json(note.to_json())
    bounds = {"": Bounds(tiny.VOCABULARY, 64, None)}

    def checked(context, tokens, versions):
        group = tiny.group([(0.0, [tiny.call(context, tokens, [-1.0, -1.0])])])
        (episode,) = codec().encode(group.payload)
        episode["messages"] = [{"role": "assistant", "content": "x"}]
        episode["calls"][0]["versions"] = versions
        (call,) = checked_episodes([episode], note, bounds.get, [1, 2], LEASE)[0].calls
        return call.token_versions

    assert checked([5], [6, 7], [[0, 2], [1, 1]]) == [2, 1]
    # The task has asked something else, so the reply was sampled as usual.
    assert checked([4], [8, 7], [[0, 1]]) == [1, 1]
    with pytest.raises(ValueError, match="version that it should not have used"):
        checked([4], [6, 7], [[0, 2], [1, 1]])


STOP = {"kind": "stop", "step": 0, "role": "", "call": 0, "of": "episode", "reason": "finished"}


def test_events_arrive_as_they_were_sent():
    events = [STOP, STOP | {"step": 1, "call": None, "broke": ["short"]}]
    assert check(events=events).events == events


@pytest.mark.parametrize(
    "events",
    [
        [STOP | {"kind": "unheard_of"}],
        [STOP | {"more": 1}],
        [STOP | {"step": "0"}],
        [STOP | {"call": 1}],
        [STOP | {"broke": "short"}],
        [STOP | {"reason": "x" * 20_000}],
        [STOP] * 401,
    ],
)
def test_events_that_no_task_records_are_refused(events):
    with pytest.raises(ValueError, match="events that a task cannot have recorded"):
        check(events=events)
