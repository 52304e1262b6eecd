"""The examples' tasks pay a model that does the job, and not one that only looks busy."""

import re
import sqlite3
from contextlib import closing
from importlib import import_module
from pathlib import Path
from statistics import fmean

import pytest
import scripted
import tiny

import treadle
from treadle.gateway.episodes import listen
from treadle.lm.engine.requests import Sampling
from treadle.lm.rollout.worker import LanguageWorker, Split
from treadle.runtime.groups import Lease, Work
from treadle.tasks.data.examples import Example
from treadle.tasks.data.rows import Row
from treadle.tasks.scoring import UserCode
from treadle.tasks.settings import RewardSettings

EXAMPLES = Path(treadle.__file__).with_name("examples")
SEEDS = [{"seed": seed} for seed in range(8)]


def play(example, answer, rows=SEEDS, inline=True):
    """Return an episode for each row. `answer` gets the last message, and returns the reply."""

    def reply_to(context):
        *_, last_message, _ = context.split("<s>")
        return answer(last_message.removesuffix("</s>").partition(":")[2])

    settings = RewardSettings(task=f"{EXAMPLES / example}/task.py:play", inline=inline, processes=1)
    sampler = scripted.sampler(reply_to, max_tokens=200)
    with closing(UserCode(settings, listen=listen)) as code:
        splits = {"train": Split(1, Sampling())}
        worker = LanguageWorker(sampler, code, splits, seed=0, total_steps=1, max_calls=8)
        for index, row in enumerate(rows):
            worker.start(Lease(index, Work("train", index, 0), 0, 0, example=Example("", Row(row))))
        groups = []
        while len(groups) < len(rows):
            groups += worker.poll()
    episodes = [group.payload[0] for group in groups]
    assert [episode.failure for episode in episodes] == [None] * len(rows)
    return episodes


def rewards(*arguments, **options):
    return [episode.reward for episode in play(*arguments, **options)]


def test_sql_is_judged_by_its_result_and_no_test_query_is_trained_on():
    same_result = import_module("treadle.examples.sql.task").same_result
    answer = "SELECT COUNT(*) FROM customers WHERE age > 40"
    assert same_result("select count(id) as n from customers where not age <= 40;", answer)
    assert not same_result("SELECT COUNT(*) FROM customers WHERE age < 40", answer)
    assert not same_result("DROP TABLE customers", answer)
    assert not same_result("Here is the query:", answer)
    assert same_result(f"```sql\n{answer}\n```", answer)
    assert not same_result("-- no idea", "SELECT name FROM customers WHERE age > 999")
    ages = "SELECT age FROM customers"
    assert same_result(f"{ages} ORDER BY age", ages)
    assert not same_result(f"{ages} ORDER BY age", f"{ages} ORDER BY age DESC")
    pairs = "SELECT orders.id FROM orders, customers"
    assert not same_result(f"{pairs} LIMIT 2000", pairs)

    make_data = import_module("treadle.examples.sql.make_data")
    train, test = ((EXAMPLES / "sql" / name).read_text() for name in ("train.jsonl", "test.jsonl"))
    queries = [set(re.findall(r'"answer": "(.*)"', text)) for text in (train, test)]
    assert not queries[0] & queries[1]
    with closing(sqlite3.connect(f"file:{make_data.FOLDER}/shop.db?mode=ro", uri=True)) as shop:
        assert all(shop.execute(query).fetchall() for query in queries[1])


def test_locate_pays_for_the_definition_and_not_for_a_call():
    def picking(wanted):
        def answer(message):
            if "Which file?" not in message:
                return re.search(r"\w+(?= crashes| is very| on Windows|\.$)", message).group()
            lines = message.splitlines()[:-1]
            return next(line for line in lines if (": def " in line) == wanted).partition(":")[0]

        return answer

    assert rewards("locate", picking(wanted=True)) == [1] * 8
    assert rewards("locate", picking(wanted=False)) == [0] * 8


def test_checker_runs_the_code_and_charges_for_a_second_try(bubblewrap):
    right = []

    def answer(message):
        if message == "That gave NameError. Try again.":
            return right.pop()
        summary, end, count = re.search(r"the (\w+) of the (\w+) (\d+)", message).groups()
        function = {"sum": "sum", "largest": "max", "smallest": "min"}[summary]
        right.append(
            f"{function}(xs[:{count}])" if end == "first" else f"{function}(xs[-{count}:])"
        )
        return "total(xs)"

    assert rewards("checker", answer, SEEDS[:1]) == [pytest.approx(0.8)]
    assert rewards("checker", lambda _: "max(xs)", SEEDS[:2]) == [0, 0]


def test_the_router_pays_for_each_round_and_keeps_the_last_answer():
    def answer(message):
        if "Choose" in message:
            return "large" if "It said" in message else "small"
        return str(max(map(int, re.findall(r"\d+", message))))

    episodes = play("router", answer)
    assert {tuple(episode.roles) for episode in episodes} == {("router", "small", "large")}
    assert {episode.reward for episode in episodes} == {0.6, -0.4}
    assert rewards("router", lambda _: "stop") == [-1] * 8


def test_the_planner_is_paid_for_the_recipients_and_each_worker_for_its_own_record():
    def answering(with_sender):
        def answer(message):
            if "live now?" in message:
                return re.search(r"(?:to|lives in) (\w+)", message).group(1)
            if with_sender:
                return message
            return re.search(r"(?:to|For) (\w+(?: and \w+)?)", message).group(1)

        return answer

    assert rewards("planner", answering(with_sender=False)) == [1] * 8
    for episode in play("planner", answering(with_sender=True)):
        workers = len(episode.calls) - 1
        assert episode.reward == 0
        assert episode.role_rewards == {"planner": (workers - 1) / workers, "worker": 1}


def test_in_the_game_the_higher_total_wins_from_either_seat():
    rows = [{"seed": seed} for seed in range(40)]
    for episode in play("game", lambda message: max(message.split()[1:]), rows):
        taken = [int(tiny.byte_tokenizer().decode(call.tokens[:-1])) for call in episode.calls]
        first_prompt = tiny.byte_tokenizer().decode(episode.calls[0].context)
        total = sum(map(int, re.findall(r"Cards: ([\d ]+)", first_prompt)[-1].split()))
        lead_of_second = 2 * sum(taken[1:]) - total
        lead = lead_of_second if episode.calls[1].role == "player" else -lead_of_second
        assert episode.reward == fmean([lead > 0, lead >= 0])


@pytest.mark.slow
def test_langchains_agent_is_paid_for_the_city_that_its_tool_gave():
    def answer(message):
        city = re.search(r"It is in (\w+)", message)
        if city:
            return scripted.call("answer", city=city.group(1))
        if "101" in message:
            return scripted.call("answer", city="Atlantis")
        return scripted.call("track", parcel=100)

    rows = [{"parcel": "100"}, {"parcel": "101"}]
    assert sorted(rewards("langchain", answer, rows, inline=False)) == [0, 1]
