"""What a run's scores are taken to mean, and which of its steps deserve a warning."""

import pytest

from treadle.algorithms.estimates import differences, paired_estimate
from treadle.lm.metrics.diagnoses import Diagnoses
from treadle.lm.metrics.reporting import metrics
from treadle.lm.metrics.verdict import Evidence, Kind, judge
from treadle.lm.trajectory import Call, Origin, Trajectory
from treadle.runtime.groups import Group, Lease, Work
from treadle.tasks.data.examples import Example


def right(rows):
    return {"eval": [1.0] * rows + [0.0] * (100 - rows)}


@pytest.mark.parametrize(
    ("before", "after", "commonest", "same_reply", "kind"),
    [
        (0, 94, 14, 0.15, Kind.IMPROVED),
        (0, 14, 14, 1.0, Kind.COLLAPSED),
        (0, 14, None, 1.0, Kind.COLLAPSED),
        (0, 100, 100, 1.0, Kind.IMPROVED),  # one answer is right everywhere
        (0, 100, 98, 0.98, Kind.IMPROVED),
        (0, 70, 80, 0.6, Kind.NO_BETTER_THAN_GUESSING),
        (40, 42, 14, 0.2, Kind.NO_GAIN),
        (0, 0, 14, 0.01, Kind.NO_GAIN),
        (60, 30, 14, 0.2, Kind.WORSE),
        (100, 100, 14, 0.14, Kind.ALREADY_SOLVED),
    ],
)
def test_the_verdict(before, after, commonest, same_reply, kind):
    over_baseline = {} if commonest is None else differences(right(commonest), right(after))
    evidence = Evidence(right(before), right(after), over_baseline, {"eval": same_reply}, 1.0)
    assert judge(evidence)[0] == kind


def test_rows_that_all_have_the_commonest_answer_cannot_show_that_others_were_learned():
    no_lead = differences(right(100), right(100))
    evidence = Evidence(right(0), right(100), no_lead, {"eval": 1.0}, 1.0, has_several_answers=True)
    assert judge(evidence)[0] == Kind.NO_BETTER_THAN_GUESSING


def test_the_gains_interval():
    # The mean is 0.25, the deviation the root of 1/12, and t at 3 degrees of freedom 3.182.
    gain = paired_estimate({"eval": [0, 0, 0.5, 0.5]})
    assert gain.interval == pytest.approx((0.25 - 0.4593, 0.25 + 0.4593), abs=1e-3)
    # With half a win and half a loss among 50 rows, the standard error is 1/50.
    assert paired_estimate({"eval": [0.0] * 48}).interval == pytest.approx((-0.0392, 0.0392), 1e-3)
    assert not paired_estimate({"eval": [1.0, 1.0]}).is_clearly_positive


def group(*rewards, supervised=0):
    call = Call([1], [2], [-1.0], [(0, 0)], "finished")
    episodes = [Trajectory([call], reward=reward) for reward in rewards]
    episodes += [Trajectory([call], reward=1.0, origin=Origin.SUPERVISED)] * supervised
    return Group(Lease(0, Work("train", 0, 0), 0, 0.0), 0, episodes)


def test_a_row_with_more_episodes_counts_once_and_a_supervised_episode_not_at_all():
    line = metrics([group(1, 1), group(0, 0, 0, 0, 0, 0, supervised=1)])
    assert (line["reward"], line["row_reward"]) == (0.25, 0.5)


def warnings_of(rewards, truncated):
    said = []
    watch = Diagnoses(
        said.append, {"train": [Example("row 1", {})]}, rows_per_step=1, is_task=False
    )
    for step, (row, share) in enumerate(zip(rewards, truncated, strict=True), start=1):
        watch.observe_group(group(*row))
        line = {"step": step, "grad_norm": 1.0, "logprob_gap": 0.0, "truncated": share}
        watch.observe_step(line | {"reward": sum(row) / 2, "informative_groups": row[0] != row[1]})
    return said


def test_a_run_that_goes_well_gets_no_warning_and_one_that_is_stuck_does():
    assert warnings_of([(0, 1)] * 4 + [(1, 1)] * 8, [0.9] * 4 + [0.0] * 8) == []
    flat, cut_off = warnings_of([(0, 1)] * 4 + [(0, 0)] * 8, [0.9] * 12)
    assert "nothing to learn" in flat
    assert "cut off" in cut_off


@pytest.mark.parametrize(("after", "kind"), [(0.7, Kind.UNCLEAR), (0.9, Kind.IMPROVED)])
def test_rows_that_got_no_reward_at_first_make_no_gain(after, kind):
    before = {"eval": [0.0] * 40 + [0.7] * 60}
    evidence = Evidence(before, {"eval": [after] * 100}, {}, {}, 1.0, excluded={"eval": range(40)})
    assert judge(evidence)[0] == kind
