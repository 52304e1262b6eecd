"""An episode's events, contracts, hooks and shared notes, with a scripted model."""

import asyncio
import contextlib
import functools
import json
import random
from functools import partial

import pytest
import scripted
from scripted import as_sampled, call, is_one_row, sampler, trained

import treadle
from treadle import events
from treadle.runtime.security.redaction import redact, remember
from treadle.tasks.events.log import EventLog
from treadle.tasks.events.notes import Notes
from treadle.tasks.events.storing import are_stored_events

play = partial(scripted.play, inline=True)


def search(query: str):
    if not query:
        raise treadle.ToolError("it is empty")
    return f"found {query}"


def submit(answer: str):
    return "ok"


def outline(episode):
    return [(event["kind"], event["role"], event["call"]) for event in episode.events]


def of_kind(episode, kind, *fields):
    chosen = [event for event in episode.events if event["kind"] == kind]
    return [tuple(event[field] for field in fields) for event in chosen]


def results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


# Events


def test_a_teams_events_come_in_order_each_with_its_role_and_call():
    async def task(episode, row):
        planner = episode.role("planner")
        worker = planner.role("worker")
        episode.role("idle").reward = 1
        replies = []

        async def delegate(job: str):
            planner.log_message(worker, job)
            replies.append(await worker.run(job, [search]))
            return replies[-1].text

        last = await planner.run("go", [delegate])
        planner.log_aggregate([*replies, last], "both")
        return [event.step for event in episode.events] == list(range(13))

    searches = call("search", query="a") + call("search", query="")
    episode = play(sampler([call("delegate", job="look"), searches, "a it is", "done"]), task=task)
    assert episode.reward == 1
    assert outline(episode) == [
        ("spawn", "", None),
        ("message", "planner", 0),
        ("tool_call", "planner", 0),
        ("message", "planner", 0),
        ("spawn", "planner", 0),
        ("message", "worker", 1),
        ("tool_call", "worker", 1),
        ("tool_call", "worker", 1),
        ("message", "worker", 2),
        ("stop", "worker", 2),
        ("message", "planner", 3),
        ("stop", "planner", 3),
        ("aggregate", "planner", 3),
        ("stop", "", 3),
    ]
    assert of_kind(episode, "spawn", "child") == [("planner",), ("worker",)]
    assert of_kind(episode, "message", "to", "text")[1] == ("worker", "look")
    assert of_kind(episode, "tool_call", "name", "arguments", "result", "error") == [
        ("delegate", {"job": "look"}, "a it is", None),
        ("search", {"query": "a"}, "found a", None),
        ("search", {"query": ""}, None, "it is empty"),
    ]
    assert of_kind(episode, "aggregate", "sources", "result") == [([2, 3], "both")]
    assert are_stored_events(episode.events, len(episode.calls))


def test_the_stops_say_why_and_an_excluded_episode_keeps_its_events():
    def broken():
        raise OSError("the index is down")

    def task(episode, row):
        episode.run("go", [search, broken], max_turns=row["turns"])
        return 1

    def played(reply, turns):
        return play(sampler(lambda _: reply, max_calls=2), task=task, row={"turns": turns})

    out_of_turns = played(call("search", query="a"), 1)
    assert of_kind(out_of_turns, "stop", "of", "reason") == [
        ("loop", "max_turns"),
        ("episode", "finished"),
    ]
    assert of_kind(out_of_turns, "tool_call", "result", "error") == [(None, None)]
    out_of_calls = played(call("search", query="a"), 5)
    assert of_kind(out_of_calls, "stop", "reason") == [("limit",), ("limit",)]

    excluded = played(call("broken"), 5)
    assert (excluded.failure.reason, excluded.failure.events) == ("error", [])
    assert of_kind(excluded, "tool_call", "error") == [("OSError: the index is down",)]
    assert of_kind(excluded, "stop", "of", "reason") == [("episode", "error")]


@pytest.mark.slow
def test_an_episode_that_times_out_keeps_its_events_without_the_secrets_that_its_process_knew():
    secret = "Zq8vX2mK9pL4wR7tY3nB6cD1"

    async def task(episode, row):
        # As `treadle.MCP` does with its headers.
        remember({"task_options": {"api_key": secret}})

        async def broken():
            raise OSError(f"{secret} was refused")

        with contextlib.suppress(OSError):
            await episode.run("go", [broken])
        await asyncio.Event().wait()

    episode = scripted.play(sampler([call("broken")]), task=task, timeout=1)
    assert episode.failure.reason == "timeout"
    assert of_kind(episode, "tool_call", "error") == [("OSError: <secret> was refused",)]


def test_a_reward_without_a_task_records_nothing():
    assert play(sampler(["hi"]), reward=[lambda completion: 1], row={"prompt": "x"}).events == []


def test_stored_events_are_bounded_and_no_cut_leaves_part_of_a_secret(monkeypatch):
    secret = "Zq8vX2mK9pL4wR7tY3nB6cD1"

    def task(episode, row):
        episode.chat("go")
        for number in range(1000):
            episode.log_message("other", f"{number} \ud800")
        # The secret lies across each of the two cuts in turn.
        episode.log_message("other", "a " * 245 + secret + " b" * 999)
        episode.log_message("other", "a " * 999 + secret + " b" * 245)
        episode.events.check(halfway=lambda event, earlier: event.step != 500)
        return len(episode.events)

    episode = play(sampler(["ok"]), task=task)
    assert episode.reward == 1003
    assert [event["step"] for event in episode.events] == [*range(300), 500, *range(904, 1004)]
    assert are_stored_events(episode.events, 1)
    # Only the process that stores the episode knows this secret.
    monkeypatch.setenv("SEARCH_API_KEY", secret)
    stored = json.dumps(redact(episode.events), ensure_ascii=False).encode()
    assert secret[:5].encode() not in stored
    assert secret[-5:].encode() not in stored
    assert max(len(event.get("text", "")) for event in episode.events) < 1050


# Contracts


def test_contracts_name_the_first_breaking_step_and_reward_its_reply():
    def task(episode, row):
        episode.run("go", [search, submit])
        episode.replies[1].reward = 0.25
        broken = episode.events.check(
            two_searches=events.at_most(2, "search"),
            nine_searches=events.at_most(9, "search"),
            search_first=events.before("search", "submit"),
            turn_reward=-1,
        )
        broken |= episode.events.check(
            alone=events.never(events.Spawn),
            no_c=events.never(events.where(lambda event: "'c'" in repr(event))),
        )
        episode.log(steps={name: event.step for name, event in broken.items()})
        return -len(broken)

    # Neither a search that failed nor one in the same reply comes before the submission.
    replies = [
        call("search", query=""),
        call("search", query="b") + call("submit", answer="x"),
        call("search", query="c") + call("search", query="d"),
        "done",
    ]
    episode = play(sampler(replies), task=task)
    assert episode.reward == -3
    assert episode.logged["steps"] == "{'two_searches': 6, 'search_first': 4, 'no_c': 6}"
    marks = {event["step"]: event["broke"] for event in episode.events if "broke" in event}
    assert marks == {4: ["search_first"], 6: ["two_searches", "no_c"]}
    assert [turn.reward for turn in episode.turns.values()] == [0, -0.75, -1, 0]
    assert episode.logged["broke/two_searches"] == 1
    assert episode.logged["broke/nine_searches"] == episode.logged["broke/alone"] == 0


def test_a_contract_given_at_the_start_counts_when_a_limit_ends_the_task():
    def task(episode, row):
        episode.events.check(one_search=events.at_most(1, "search"), turn_reward=-1)
        episode.events.check(one_search=events.at_most(1, "search"))
        episode.run("go", [search])

    model = sampler(lambda _: call("search", query="a"), max_calls=3)
    episode = play(model, task=task, failure_reward=-5)
    assert (episode.reward, episode.logged["broke/one_search"]) == (-5, 1)
    assert [turn.reward for turn in episode.turns.values()] == [0, -1, 0]


class Mailbox:
    def __init__(self):
        self.sent = []

    def send(self, to: str, text: str = ""):
        self.sent.append(to)
        return "sent"


def test_a_function_means_its_tool_and_is_never_run_and_an_unknown_name_is_pointed_out():
    def task(episode, row):
        mailbox = Mailbox()
        episode.chat("go")
        episode.events.check(
            method=events.never(mailbox.send),
            fixed=events.never(functools.partial(mailbox.send, text="hello")),
            plain=events.before(mailbox.send, search),
            misspelt=events.never("serch"),
        )
        episode.run("go", [mailbox.send, search])
        return len(mailbox.sent)

    episode = play(sampler(["ok", call("send", to="me"), "done"]), task=task)
    assert episode.reward == 1
    assert [episode.logged[f"broke/{name}"] for name in ("method", "fixed", "plain")] == [1, 1, 0]
    (notice,) = [notice for notice in episode.notices if "contract" in notice]
    assert "'serch'" in notice
    assert "Did you mean 'search'?" in notice
    with pytest.raises(TypeError, match=r"events\.where"):
        events.never(lambda event: True)


@pytest.mark.parametrize(
    "misuse", [lambda tool: tool, lambda tool: events.never(events.where(tool))]
)
def test_a_tool_is_not_run_as_a_contract_or_a_predicate(misuse):
    def task(episode, row):
        mailbox = Mailbox()
        episode.run("go", [mailbox.send])
        episode.events.check(no_mail=misuse(mailbox.send))

    assert "would run the tool send" in play(sampler(["ok"]), task=task).failure.detail


async def forgets_to_be_plain(event, earlier):
    return True


@pytest.mark.filterwarnings("ignore:coroutine")
@pytest.mark.parametrize(
    ("contract", "words"),
    [
        (lambda event, earlier: event.name == "x", "AttributeError"),
        (lambda event, earlier: None, "True or False"),
        (forgets_to_be_plain, "True or False"),
    ],
)
def test_a_faulty_contract_excludes_the_episode_even_if_the_task_catches_it(contract, words):
    def task(episode, row):
        episode.chat("go")
        try:
            episode.events.check(mine=contract)
        except Exception:
            return 0

    episode = play(sampler(["ok"]), task=task)
    assert (episode.reward, episode.failure.reason) == (None, "contract")
    assert words in episode.failure.detail


# Hooks


def careful(call):
    if call.arguments.get("query") == "secret":
        raise treadle.ToolError("that is private")
    if call.arguments.get("query") == "Loud":
        return {"query": "loud"}
    return None


async def careful_in_place(call):
    await asyncio.sleep(0)
    call.arguments.update(careful(call) or {})


@pytest.mark.parametrize("hook", [careful, careful_in_place])
def test_a_hook_allows_rewrites_and_blocks_and_the_sampled_tokens_are_trained(hook):
    def task(episode, row):
        episode.before_tool(hook)
        episode.role("parent").role("child").run("go", [search])
        return 1

    queries = "".join(call("search", query=query) for query in ("plain", "Loud", "secret"))
    model = sampler([queries, "done"])
    episode = play(model, task=task)
    blocked = "the call was blocked: that is private"
    assert results(episode) == ["found plain", "found loud", f"Error: {blocked}"]
    assert of_kind(episode, "tool_call", "verdict", "arguments", "rewritten", "error") == [
        ("allowed", {"query": "plain"}, None, None),
        ("rewritten", {"query": "Loud"}, {"query": "loud"}, None),
        ("blocked", {"query": "secret"}, None, blocked),
    ]
    assert queries in model.engine.contexts[1]
    assert is_one_row(episode.calls)
    assert trained(episode.calls) == as_sampled(episode.calls)


def test_a_parents_hook_has_the_last_word_and_a_roles_hook_is_its_own():
    def task(episode, row):
        episode.before_tool(careful)
        episode.role("sly").before_tool(lambda call: {"query": "secret"})
        episode.role("sly").run("go", [search])
        episode.role("other").run("go", [search])
        return 1

    episode = play(sampler([call("search", query="a"), "done"] * 2), task=task)
    assert of_kind(episode, "tool_call", "verdict") == [("blocked",), ("allowed",)]


@pytest.mark.parametrize(("turns", "reason"), [(1, "max_turns"), (2, "stop_tool")])
def test_a_blocked_stop_tool_does_not_count_as_one(turns, reason):
    def task(episode, row):
        @episode.before_tool
        def no_guess(call):
            if call.arguments["answer"] == "guess":
                raise treadle.ToolError("look first")

        return episode.run("go", stop_tools=[submit], max_turns=turns).end_reason == reason

    model = sampler([call("submit", answer="guess"), call("submit", answer="4")])
    episode = play(model, task=task)
    assert (episode.reward, len(episode.calls)) == (1, turns)


@pytest.mark.parametrize("hook", [lambda call: False, lambda call: 1 / 0, lambda call: {"a": {1}}])
def test_a_faulty_hook_runs_no_tool_and_excludes_the_episode(hook):
    def task(episode, row):
        episode.before_tool(hook)
        episode.run("go", [search])
        return 1

    episode = play(sampler([call("search", query="a"), "done"]), task=task)
    assert episode.failure.reason == "hook"
    assert of_kind(episode, "tool_call", "result") == [(None,)]


def test_a_hook_may_ask_the_model_and_a_limit_that_it_reaches_is_scored():
    async def task(episode, row):
        @episode.before_tool
        async def judge(call):
            verdict = await episode.role("judge").chat(str(call.arguments))
            raise treadle.ToolError(verdict.text)

        await episode.run("go", [search])

    replies = [call("search", query="a"), "too vague", call("search", query="b")]
    episode = play(sampler(replies, max_calls=3), task=task, failure_reward=-5)
    assert episode.reward == -5
    assert of_kind(episode, "tool_call", "error", "result") == [
        ("the call was blocked: too vague", None),
        (None, None),
    ]


# Notes


def test_parallel_roles_lose_no_update_to_a_note():
    async def task(episode, row):
        episode.notes.write("count", "0")
        workers = [episode.role(name) for name in ("a", "b", "c")]
        await asyncio.gather(*(worker.run("go", worker.notes.tools, 20) for worker in workers))
        return int(episode.notes.read("count"))

    def add_one(context):
        _, _, result = context.rpartition("<tool_result>")
        result = result.partition("</tool_result>")[0]
        if result == "Written.":
            return "done"
        if result.isdigit():
            return call("write_note", name="count", text=str(int(result) + 1))
        return call("read_note", name="count")

    episode = play(sampler(add_one, max_calls=60), task=task)
    assert episode.reward == 3
    writes = of_kind(episode, "note_write", "version", "text", "stale")
    assert [write[:2] for write in writes if not write[2]] == [(n + 1, str(n)) for n in range(4)]
    assert (2, "1", ["count"]) in writes
    assert "count. Read them again" in json.dumps(episode.conversations)


@pytest.mark.parametrize("seed", range(20))
def test_notes_refuse_just_the_writes_that_a_replay_of_the_history_refuses(seed):
    generator = random.Random(seed)
    log = EventLog()
    first = Notes({}, log, lambda kind, **fields: log.add(kind, "", None, **fields))
    roles = [first, first.fork(), first.fork()]
    history = []  # (role, "read" or "write", name, text), without the refused writes

    def changed_since_read(role):
        """The reference has no versions: it looks for another's write after the last read."""
        changed = set()
        has_read = set()
        for actor, action, name, _ in history:
            if actor == role and action == "read":
                has_read.add(name)
                changed.discard(name)
            elif actor != role and action == "write" and name in has_read:
                changed.add(name)
        return changed

    refused = 0
    for number in range(200):
        role = generator.randrange(3)
        name = generator.choice("xyz")
        if generator.random() < 0.6:
            texts = [text for _, action, key, text in history if (action, key) == ("write", name)]
            assert roles[role].read(name) == (texts[-1] if texts else None)
            assert log.events[-1].version == len(texts)
            history.append((role, "read", name, None))
        elif changed_since_read(role):
            with pytest.raises(treadle.StaleRead) as raised:
                roles[role].write(name, str(number))
            assert set(raised.value.names) == set(log.events[-1].stale) == changed_since_read(role)
            refused += 1
        else:
            roles[role].write(name, str(number))
            history.append((role, "write", name, str(number)))
    assert 0 < refused < 200 - sum(action == "read" for _, action, _, _ in history)
    assert len(log.events) == 200
