"""Strategies around the real buffer, with a worker whose results are scripted."""

import json
import math
from collections import Counter
from statistics import fmean

import numpy as np
import pytest
import tiny

from treadle.errors import RunFailed
from treadle.lm.settings import StrategySettings
from treadle.lm.strategies.base import RunContext
from treadle.lm.strategies.planner import Planner
from treadle.lm.strategies.tables import choose_strategies
from treadle.lm.strategies.worker import StrategyWorker
from treadle.lm.trajectory import FILTERED, Origin, Trajectory, codec, kept
from treadle.runtime.buffer import Buffer
from treadle.runtime.groups import STALE, Group
from treadle.runtime.rollouts import RolloutManager
from treadle.runtime.source import RowSource
from treadle.tasks.data.examples import Example
from treadle.tasks.data.rows import Row


def episode(reward, tokens=1, neg_logprob=1.0, text="", **more):
    call = tiny.call([0], [5] * tokens, [-neg_logprob] * tokens)
    return Trajectory([call], [{"role": "assistant", "content": text}], float(reward), **more)


def by_rate(row, member, spec):
    """Of every ten members, as many pass as the row's rate says."""
    return episode(member.number % 10 < 10 * row["rate"], text=str(member.number))


class Run:
    def __init__(
        self, rows, play=by_rate, *, size=10, per_step=4, steps=100, options=(), **settings
    ):
        self.rows, self.play, self.warnings = [Row({"prompt": "a"} | row) for row in rows], play, []
        examples = [
            Example(f"row {n}", row, row["prompt"], row.get("answer"))
            for n, row in enumerate(self.rows)
        ]
        self.run_context = RunContext(examples, {"": 1.0}, per_step, size, 1.0, 10, steps, 0)
        strategies = choose_strategies(StrategySettings(**settings), dict(options))
        for strategy in strategies:
            strategy.run_context = self.run_context
            strategy.prepare()
        self.planner = Planner(
            RowSource(len(rows), seed=0), strategies, self.run_context, self.warnings.append
        )
        self.buffer, self.version = Buffer(self.planner, per_step, timeout=math.inf), 0
        self.rollouts = RolloutManager(StrategyWorker(self, self.planner))
        self.started, self.specs = [], []

    def start(self, lease):
        self.started.append(lease)
        self.specs.append(lease.note)

    def abort(self, lease, reason):
        pass

    def poll(self):
        leases, self.started = self.started, []
        return [Group(lease, lease.version, self.episodes_of(lease)) for lease in leases]

    def episodes_of(self, lease):
        return [
            self.play(self.rows[lease.work.row], member, lease.note)
            for member in lease.note.episodes
        ]

    def step(self):
        self.specs, batch = [], None
        while not batch:
            self.rollouts.hand_out(self.buffer, self.version)
            self.rollouts.poll()
            batch = self.buffer.take(self.version)
        for group in batch.groups:  # as the learner does
            for own in kept(group):
                own.advantage = (own.reward or 0) - fmean(
                    other.reward or 0 for other in kept(group)
                )
        self.buffer.settle()
        self.version += 1
        return batch

    def chosen(self, steps, column):
        return [
            self.rows[group.lease.work.row][column]
            for _ in range(steps)
            for group in self.step().groups
        ]


def test_a_row_keeps_its_epochs_when_a_round_holds_it_twice():
    run, source = Run([{"rate": 0.5}] * 3, per_step=4, keep="drop_flat"), RowSource(3, seed=0)
    works = [group.lease.work for _ in range(3) for group in run.step().groups]
    assert works == [source.next() for _ in range(12)]


def test_dots_finds_the_middling_kind_among_rows_that_it_has_never_tried():
    kinds = {"copy": 1.0, "find": 0.5, "multiply": 0.0, "prove": 0.0}
    rows = [
        {
            "prompt": f"please {kind} w{chr(97 + n % 26)}{chr(97 + n // 26 % 26)}",
            "rate": rate,
            "n": (kind, n),
        }
        for kind, rate in kinds.items()
        for n in range(800)
    ]
    run = Run(rows, select="dots", per_step=8)
    before, later = run.chosen(6, "n"), run.chosen(5, "n")
    assert fmean(kind == "find" for kind, _ in later) > 0.8
    assert len(set(later) - set(before)) > 30


def test_hard_focus_returns_to_the_hardest_and_still_tries_new_rows():
    run = Run([{"rate": n % 5 / 4, "n": n} for n in range(200)], select="hard_focus")
    visits = Counter(run.chosen(40, "n"))
    repeats = [n % 5 for n, count in visits.items() for _ in range(count - 1)]
    assert len(repeats) > 60
    assert fmean(rate < 2 for rate in repeats) > 0.8
    assert 60 < len(visits) < 110


def test_solved_rows_never_return_and_the_others_take_turns():
    run = Run([{"rate": [0.9, 0.8, 0][n % 3], "n": n} for n in range(12)], select="drop_solved")
    assert Counter(run.chosen(3 + 4, "n")) == {n: 3 if n % 3 else 1 for n in range(12)}


def test_a_selector_that_leaves_no_row_ends_the_run_or_is_refused():
    run = Run([{"rate": 1}] * 4, select="drop_solved")
    assert run.step().groups
    assert not run.step().groups
    assert len(run.warnings) == 1
    assert "drop_solved" in run.warnings[0]
    with pytest.raises(RunFailed, match=r"select \(lambda\) gives every row a weight of 0"):
        Run([{}] * 4, select=[lambda visits: visits]).step()


@pytest.mark.parametrize(
    ("selector", "problem"),
    [
        (lambda pass_rates: pass_rates, "NaN for untried"),
        (lambda: [1], "for each of 4 rows"),
        (lambda rows: rows, "numbers"),
    ],
)
def test_a_selectors_bad_result_is_named(selector, problem):
    with pytest.raises(RunFailed, match=problem):
        Run([{}] * 4, select=[selector]).step()


LEVELS = [
    {"difficulty": str(10 * level), "level": level, "rate": rate}
    for level, rate in enumerate([1, 1, 1, 0.9, 0.5, 0, 0])
] * 30


def test_rlve_rises_while_the_top_level_is_mastered_and_keeps_a_window_below_it():
    run = Run(LEVELS, select="rlve")
    assert run.chosen(2, "level") == [0] * 8
    assert set(run.chosen(1, "level")) <= {0, 1}
    run.chosen(40, "level")
    assert set(run.chosen(20, "level")) == {1, 2, 3, 4}


def test_scaler_settles_where_half_pass():
    run = Run(LEVELS, select="scaler")
    first, second, third = (run.chosen(1, "level") for _ in range(3))
    assert first == [0] * 4
    assert set(second) <= {0, 1}
    assert third == [1] * 4
    run.chosen(30, "level")
    assert Counter(run.chosen(10, "level"))[4] > 34


def sizes_by_rate(rates, **settings):
    run = Run([{"rate": rate} for rate in rates], per_step=len(rates), **settings)
    assert {len(group.payload) for group in run.step().groups} == {10}
    return [
        len(group.payload)
        for group in sorted(run.step().groups, key=lambda group: group.lease.work.row)
    ]


def test_coba_finds_the_best_split_of_its_budget():
    rates = np.array([0.2, 0.5, 0.7])
    a, scale = 1 + 9 * (1 - rates.mean()), 3 + 9 * rates.var() / (1 / 6)

    def value(sizes):
        density = rates ** (a - 1) * (1 - rates) ** (10 - a)
        return ((1 - np.exp(-np.array(sizes) * rates * (1 - rates) / scale)) * density).sum()

    best = max(([x, y, 30 - x - y] for x in range(2, 27) for y in range(2, 29 - x)), key=value)
    assert sizes_by_rate(rates.tolist(), sampling="coba") == best


def test_coba_gives_rows_that_never_pass_their_share_and_solved_ones_the_least():
    assert sizes_by_rate([0, 0.5, 1], sampling="coba") == [2 + 7, 2 + 17, 2]


def test_e3_gives_harder_rows_more():
    assert sizes_by_rate([0.1, 0.3, 0.6, 1], sampling="e3") == [2 + 14, 2 + 10, 2 + 6, 2 + 2]


def test_e3_raises_the_temperature_as_the_entropy_falls():
    run = Run(
        [{}] * 4,
        lambda *_: episode(0, neg_logprob=1 / (1 + run.version)),
        sampling="e3_temperature",
    )
    temperatures = [run.step() and run.specs[0].extras.get("temperature") for _ in range(4)]
    third = 1 + math.log(2) / 14
    assert temperatures == [
        None,
        1,
        pytest.approx(third),
        pytest.approx(third * (1 + third * math.log(3) / 14)),
    ]


@pytest.mark.parametrize(
    ("start", "target", "last"), [(0.5, 1e9, 1), (1.5, 1e9, 2), (0.011, 1e-300, 0.01)]
)
def test_e3_keeps_near_the_runs_temperature_and_within_what_every_engine_takes(start, target, last):
    run = Run(
        [{"rate": 0}] * 4,
        sampling="e3_temperature",
        options={"e3_temperature": {"entropy": target}},
    )
    run.run_context.temperature = start
    assert [run.step() and run.specs[0].extras.get("temperature") for _ in range(3)][-1] == last


def test_stages_end_with_the_first_success():
    rows = [{"first": first} for first in (0, 3, 5, 99)]
    run = Run(
        rows,
        lambda row, member, _: episode(member.number == row["first"]),
        size=6,
        sampling="ar3po",
        options={"ar3po": {"stages": 3}},
    )
    assert {group.lease.work.row: len(group.payload) for group in run.step().groups} == {
        0: 2,
        1: 4,
        2: 6,
        3: 6,
    }


def test_a_recalled_lease_gets_no_further_stage():
    run = Run([{"rate": 0}], sampling="ar3po", per_step=1)
    (lease,) = run.buffer.lease(0)
    worker = run.rollouts.worker
    worker.start(lease)
    worker.abort(lease, STALE)  # too late for its first stage
    assert len(worker.poll()) == 1
    assert not run.started


@pytest.mark.parametrize(
    "rubric", [list("abcd"), "a\nb\n\nc\r\nd", json.dumps([{"criterion": own} for own in "abcd"])]
)
def test_a_rubric_fades_within_a_group_and_over_the_run(rubric):
    run = Run([{"rubric": rubric, "rate": 0}] * 4, size=5, steps=10, sampling="ruscarl")
    shown = [
        run.step()
        and [member.extras.get("hint", "").split("\n- ")[1:] for member in run.specs[0].episodes]
        for _ in range(4)
    ]
    assert shown[0][0] == list("abcd")
    assert [list(map(len, own)) for own in shown] == [
        [4, 3, 2, 1, 0],
        [4, 3, 2, 1, 0],
        [2, 2, 1, 0, 0],
        [0] * 5,
    ]


def test_the_given_beginning_grows_without_success_and_shrinks_with_it():
    rates, solution = [0, 0.2, 0.4, 0.4], " ".join("w" * 100)
    run = Run(
        [{"solution": solution}] * 4,
        lambda _, member, __: episode(member.number < 10 * rates[run.version]),
        sampling="g2rpo_a",
    )
    leads = [
        run.step() and [member.extras.get("lead", "") for member in run.specs[0].episodes]
        for _ in range(4)
    ]
    assert [len(own[0].split()) for own in leads] == [50, 90, 45, 22]
    assert leads[0] == [solution[:99]] * 3 + [""] * 7


def test_only_rows_that_mostly_fail_are_asked_as_a_chain():
    rows = [
        {"rate": rate, "subquestions": '[{"question": "x?", "answer": 1}]'} for rate in (0.2, 0.8)
    ]
    run = Run(rows, sampling="scope_rl", per_step=2)
    run.step()
    chains = {
        group.lease.work.row: spec.chain
        for group, spec in zip(run.step().groups, run.specs, strict=True)
    }
    assert chains == {0: [("x?", 1)], 1: []}


def test_dynamic_sampling_refills_and_gives_up_in_time():
    batch = Run([{"rate": rate} for rate in (0, 0.5, 1)] * 8, keep="dynamic,overlong").step()
    assert [group.lease.work.row % 3 for group in batch.groups] == [1] * 4
    assert batch.dropped
    assert {group.dropped for group in batch.dropped} == {FILTERED}
    run = Run([{"rate": 0}] * 99, keep="dynamic")
    for batch in (run.step(), run.step()):
        assert len(batch.dropped) == 12
        assert len(batch.groups) == 4
        assert not any(map(kept, batch.groups))


@pytest.mark.parametrize(
    ("successes", "kept_of_them"), [(0, 0), (1, 1), (3, 2), (8, 4), (15, 7), (16, 8)]
)
def test_roc_keeps_the_proportion_and_the_cleanest_successes(successes, kept_of_them):
    def play(row, member, spec):
        return episode(
            member.number < successes,
            logged={"tool_calls": 20.0, "tool_errors": 20.0 - member.number},
        )

    (group,) = Run([{}], play, size=8, per_step=1, keep="roc").step().groups
    stays = [number for number, own in enumerate(group.payload) if not own.left_out]
    assert stays == list(range(successes - kept_of_them, successes - kept_of_them + 8))


def test_overlong_shaping_and_masking():
    def play(row, member, spec):
        made = episode(1, tokens=7 + member.number)
        object.__setattr__(
            made.calls[0], "end_reason", "truncated" if member.number == 3 else "finished"
        )
        return made

    (group,) = Run([{}], play, size=4, per_step=1, keep="overlong,mask_truncated").step().groups
    assert [own.shaping for own in group.payload] == pytest.approx([0, 0, -0.5, -1])
    assert [(own.reward, own.masked) for own in group.payload] == [(1, False)] * 3 + [(1, True)]


def test_half_of_a_batch_repeats_informative_groups():
    run = Run([{"rate": 0.5 * (n % 4 > 0)} for n in range(40)], reuse="replay")
    first = {group.lease.work.row for group in run.step().groups if group.lease.work.row % 4}
    again = [group for group in run.step().groups if group.payload[0].origin == Origin.REPLAYED]
    assert len(again) == len(run.specs) == 2
    assert {group.lease.work.row for group in again} <= first
    assert all(
        own.calls[0].logprobs == [-1] and group.oldest_version == 1
        for group in again
        for own in group.payload
    )


def test_a_stored_success_gives_a_failed_group_a_signal_before_it_would_be_filtered():
    run = Run(
        [{}],
        lambda _, member, __: episode(member.number == 1 + 9 * run.version),
        size=4,
        per_step=1,
        keep="dynamic",
        reuse="successes",
    )
    run.step()
    (group,) = run.step().groups
    assert [(own.advantage, own.masked) for own in kept(group)] == [(-0.25, False)] * 3 + [
        (0.75, True)
    ]


def test_every_second_visit_repeats_its_draws_with_drafts():
    run = Run([{}], lambda *_: episode(0, tokens=run.version + 1), per_step=1, reuse="spec_rl")
    seen = [
        run.step()
        and (
            run.specs[0].extras.get("seed_epoch"),
            run.specs[0].episodes[3].extras.get("draft", []),
        )
        for _ in range(4)
    ]
    assert seen == [(None, []), (0, [5]), (None, []), (2, [5] * 3)]


def test_rows_that_only_failed_fill_a_supervised_step():
    def play(row, member, spec):
        return episode(0, origin=Origin.SUPERVISED) if spec.solution else by_rate(row, member, spec)

    run = Run([{"rate": n % 2 / 10, "answer": n} for n in range(8)], play, supervise="relift")
    solutions = [run.step() and {spec.solution for spec in run.specs} for _ in range(4)]
    assert solutions == [{None}, {None}, {"0", "2", "4", "6"}, {None}]


def test_collapsed_entropy_brings_a_pulse_of_distinct_successes_and_then_a_rest():
    def play(row, member, spec):
        return episode(
            member.number < 6, neg_logprob=0.6**run.version, text=str(member.number // 2)
        )

    run = Run([{}] * 4, play, supervise="entropulse")
    batches = [run.step() for _ in range(11)]
    pulses = [
        step
        for step, batch in enumerate(batches)
        if batch.groups[0].payload[0].origin == Origin.SUPERVISED
    ]
    assert pulses == [4, 9]
    assert [own.messages[0]["content"] for own in batches[4].groups[0].payload] == ["0", "1", "2"]


@pytest.mark.parametrize(
    "settings",
    [
        {
            "select": "dots,drop_solved",
            "sampling": "coba,e3_temperature,g2rpo_a",
            "keep": "dynamic",
            "reuse": "replay",
        },
        {
            "select": "rlve",
            "sampling": "ar3po,ruscarl",
            "keep": "roc",
            "reuse": "successes,spec_rl",
            "supervise": "relift",
        },
        {"select": "scaler,hard_focus", "sampling": "e3,scope_rl", "supervise": "entropulse"},
    ],
)
def test_a_restored_run_plans_what_the_original_would(settings):
    def play(row, member, spec):
        return episode(
            member.number % 10 < 10 * row["rate"],
            neg_logprob=0.7**run.version,
            text=str(member.number),
        )

    def trace():
        return [([group.lease.work for group in run.step().ended], run.specs) for _ in range(6)]

    more = {
        "solution": "a b c d",
        "rubric": "a\nb",
        "subquestions": [{"question": "q", "answer": "a"}],
    }
    rows = [
        {"rate": n % 5 / 4, "difficulty": n % 3, "prompt": "abc"[n % 3]} | more for n in range(15)
    ]
    run = Run(rows, play, steps=40, **settings)
    trace()
    run.rollouts.hand_out(run.buffer, run.version)  # so that some plans are open
    saved = json.dumps(run.buffer.state(run.version, codec()))
    expected = trace()
    run = Run(rows, play, steps=40, **settings)
    run.buffer.restore(json.loads(saved), 6, codec())
    run.version = 6
    assert [works for works, _ in trace()] == [works for works, _ in expected]
    assert run.specs == expected[-1][1]


def test_replay_keeps_its_share_beside_a_filter_and_lets_old_groups_go():
    def play(row, member, spec):
        return episode(run.version == 0 and member.number == 0)

    run = Run([{}] * 99, play, reuse="replay", keep="dynamic")
    repeats = [
        sum(group.payload[0].origin == Origin.REPLAYED for group in run.step().groups)
        for _ in range(4)
    ]
    assert repeats == [0, 2, 2, 0]
