"""The planner's rule against references, and the dispatcher that applies it."""

import itertools
import json
import math
import random
from pathlib import Path

import pytest
from simulated_pool import Simulation

import treadle
from treadle.cli.main import main
from treadle.remote.capacity import Demand, Machine, cheapest, price_of


def pace_by_timetable(demand, speed, delay, steps=600):
    """When each version arrives, each batch is ready and each step ends."""
    ended, arrived, ready = [0.0], {0: delay}, 0.0
    for step in range(steps):
        needed = math.ceil(max(0, step - demand.staleness) / demand.period) * demand.period
        if needed not in arrived:
            arrived[needed] = max(ended[needed], arrived[needed - demand.period]) + delay
        ready = max(ready, arrived[needed]) + demand.rows / speed
        ended.append(max(ready, ended[-1]) + demand.learner_seconds)
    return (ended[-1] - ended[steps // 2]) / (steps / 2)


def test_the_pace_is_a_timetable_s_and_the_speed_needed_is_the_least_that_keeps_it():
    rng = random.Random(0)
    for _ in range(200):
        staleness, speed, delay = rng.randint(0, 6), rng.uniform(0.2, 3), rng.uniform(0, 30)
        demand = Demand(rng.uniform(3, 20), 8, staleness, rng.randint(1, staleness + 1))
        expected = pace_by_timetable(demand, speed, delay)
        assert demand.pace([Machine("", speed, 0, delay)]) == pytest.approx(expected, rel=0.02)
        needed = min(1e9, demand.speed_needed(delay))
        enough, less = (
            pace_by_timetable(demand, k * needed, delay) / demand.learner_seconds for k in (1, 0.8)
        )
        assert less > 1.00001
        assert needed == 1e9 or enough == pytest.approx(1)


def test_the_cheapest_set_is_as_quick_as_any_and_nearly_as_cheap():
    rng, excess = random.Random(1), []
    for _ in range(60):
        pool = [
            Machine(str(n), rng.uniform(0.5, 4), rng.uniform(0.2, 3), rng.choice([5, 5, 5, 90]))
            for n in range(8)
        ]
        demand = Demand(10, rng.randint(30, 150), 3)
        sets = [own for size in range(1, 9) for own in itertools.combinations(pool, size)]
        goal, chosen = 1.02 * min(map(demand.pace, sets)), cheapest(demand, pool, 0)
        assert demand.pace(chosen) <= 1.02 * goal
        excess.append(
            price_of(chosen) / min(price_of(own) for own in sets if demand.pace(own) <= goal)
        )
    assert max(excess) < 1.3
    assert sum(excess) / len(excess) < 1.03


def test_headroom_is_kept_also_where_the_quickest_to_update_would_just_do():
    pool = [Machine(str(n), 1, 1, delay=0.1 * n) for n in range(8)]
    assert [len(cheapest(Demand(10, 40, 3), pool, headroom)) for headroom in (0, 0.5, 1)] == [
        4,
        6,
        8,
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("speed", "delay", "staleness", "period"),
    [(0.1, 2, 2, 1), (1, 25, 3, 3), (1, 2, 2, 1), (0.5, 4, 0, 1), (1, 12, 4, 2)],
)
def test_the_dispatcher_keeps_the_planned_pace_within_the_bound(speed, delay, staleness, period):
    demand, machines = (
        Demand(10, 16, staleness, period),
        [Machine(str(n), speed, 0, delay) for n in range(4)],
    )
    run = Simulation(demand, machines, pause=0.2).run(40)
    assert run.metrics(24)[0] == pytest.approx(demand.pace(machines), rel=0.06)
    assert run.dropped.total() <= 2
    assert max(version - group.oldest_version for version, group in run.trained) <= staleness


def test_dear_workers_are_parked_until_cheap_ones_go_and_no_row_is_repeated():
    demand = Demand(10, 32, 2)
    machines = [
        Machine(f"{kind}{n}", 1, price, 1)
        for kind, price in (("cheap", 1), ("dear", 10))
        for n in range(4)
    ]
    run = Simulation(demand, machines, pause=0.2, timeout=5, spread=0.2).run(12)
    assert run.metrics(5) == pytest.approx([10, 4 * 10 / 3600], rel=0.02)
    run.mute, run.lazy = {"cheap0"}, {"cheap1"}
    assert run.run(30).metrics(8) == pytest.approx([10, 22 * 10 / 3600], rel=0.06)
    run.mute = set()
    assert run.run(12).metrics(5) == pytest.approx([10, 13 * 10 / 3600], rel=0.06)
    rows = [group.lease.work.row for _, group in run.trained]
    assert len(set(rows)) == len(rows) == 54 * 32
    # The two held no more than that.
    assert run.dropped.total() <= 16


TABLE = "Name,Speed,Price,Count,Notes\nspot,16,0.30,6,\nbig,64,4,2,in another region\n"
FIGURES = [
    "--learner-seconds",
    "100",
    "--prompts-per-step",
    "512",
    "--update-mb",
    "300",
    "--uplink-mbit",
    "200",
]


def test_a_plan_from_typed_figures(capsys):
    Path("pool.csv").write_text(TABLE, "utf-8-sig")
    assert main(["plan", "--pool", "pool.csv", *FIGURES, "--staleness", "2", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["workers"] == {"spot": 3}
    assert plan["rollouts_needed"] == pytest.approx(40.96)
    assert plan["ignored_columns"] == ["notes"]
    assert (plan["delay"], plan["utilisation"], plan["cost_a_step"]) == pytest.approx(
        (36 / 0.85, 1, 0.9 / 36)
    )
    assert main(["plan", *FIGURES]) == 0
    assert "no number of workers keeps it busy" in capsys.readouterr().out
    slow = {"learner_seconds": 10, "update_mb": 300, "uplink_mbit": 100, "staleness": 5}
    assert treadle.plan(**slow)["publish_every"] == 3  # a download takes 2.8 steps


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.replace("0.30", "$0.30"), "line 2: price cannot be"),
        ("name,price\na,1\n", "there is no speed"),
        (
            TABLE + "Total,70,5,9,\n",
            "line 4: 'Total' looks like a sum",
        ),  # one that adds up is left out
    ],
)
def test_a_bad_table_is_named_by_its_line(table, message):
    Path("pool.csv").write_text(table)
    with pytest.raises(treadle.UserError, match=message):
        treadle.plan(pool="pool.csv", learner_seconds=1)
