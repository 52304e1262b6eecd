"""The rate that sets itself, against updates whose movement is a known function of the rate."""

import json
import math

import numpy as np
import pytest
import torch
from pytest import approx

from treadle.algorithms import step_size
from treadle.algorithms.step_size import AdaptiveStepSize, MovedReply, has_room, movement

FIRST_LR = 1e-5


class Update:
    imitates = True
    solved_share = 0.0

    def __init__(self, lr, moves, had_room=True):
        self.lr, self.moves, self.had_room = lr, moves, had_room

    def measure(self):
        return step_size.IMITATION_AIM * self.moves(self.lr)

    def shorten(self, share):
        self.lr *= share


def controller(schedule="constant", warmup_steps=0):
    return AdaptiveStepSize(FIRST_LR, schedule, total_steps=40, warmup_steps=warmup_steps)


def taken_rates(made, moves, steps, had_room=True):
    rates = []
    for step in steps:
        update = Update(made.lr(step), moves, had_room)
        made.review(update, step)
        rates.append(update.lr)
    return rates


@pytest.mark.parametrize("right_lr", [1e-7, 1e-6, 1e-5, 2.5e-5])
def test_it_finds_the_right_rate_and_keeps_no_update_that_went_too_far(right_lr):
    rates = taken_rates(controller(), lambda lr: lr / right_lr, range(1, 21))
    assert rates[-1] == approx(right_lr, rel=0.05)
    assert max(rates) <= step_size.TOO_FAR * right_lr


def test_the_rate_does_not_run_away_where_a_higher_one_moves_no_further():
    assert max(taken_rates(controller(), lambda lr: 0.3, range(1, 41))) == approx(3 * FIRST_LR)


def test_a_first_update_that_goes_too_far_does_not_slow_the_later_rise():
    made = controller()
    (first,) = taken_rates(made, lambda lr: 8 * lr / FIRST_LR, [1])
    assert first == approx(FIRST_LR / 8)
    assert taken_rates(made, lambda lr: lr / FIRST_LR, range(2, 6))[-1] > FIRST_LR / 2


@pytest.mark.parametrize("moved", [50.0, math.inf, math.nan])
def test_an_update_that_no_shortening_mends_is_taken_back_whole(moved):
    made = controller()
    assert taken_rates(made, lambda lr: moved, [1]) == [0.0]
    assert 0 < made.lr(2) < FIRST_LR


def test_the_rate_is_lower_for_sampled_replies_and_falls_as_rows_are_solved(monkeypatch):
    monkeypatch.setattr(Update, "imitates", False)
    monkeypatch.setattr(Update, "solved_share", 0.75)
    rates = taken_rates(controller(), lambda lr: lr / FIRST_LR, range(1, 31))
    share = step_size.SAMPLED_AIM / step_size.IMITATION_AIM
    assert rates[-1] == approx(FIRST_LR * share / 2, rel=0.01)


def test_replies_that_cannot_move_do_not_raise_the_rate():
    assert taken_rates(controller(), lambda lr: 0.0, range(1, 9), had_room=False)[-1] == FIRST_LR
    assert not has_room([np.log([0.999, 0.99])])
    assert has_room([np.log([0.999, 0.5])])


def test_a_schedule_scales_the_rate_and_is_not_made_up_for():
    rates = taken_rates(controller("linear"), lambda lr: lr / FIRST_LR, range(1, 41))
    assert rates == approx([FIRST_LR * (1 - done / 40) for done in range(40)])


def test_its_state_gives_the_same_rates_after_json():
    noise = np.random.default_rng(0).lognormal(size=100)

    def moves(lr):
        return lr / 1e-4 * noise[int(lr * 1e9) % 100]

    whole, first, resumed = controller(), controller(), controller()
    taken_rates(first, moves, range(1, 11))
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert (
        taken_rates(resumed, moves, range(11, 21)) == taken_rates(whole, moves, range(1, 21))[10:]
    )


def test_a_nearly_certain_reply_still_shows_a_movement():
    before, after = np.log([0.99]), np.log([0.9])
    floor = step_size.LEAST_SURPRISAL
    ratio = (floor - math.log(0.9)) / (floor - math.log(0.99))
    assert movement([MovedReply(before, after)]) == approx(
        math.log(ratio) / step_size.SURPRISAL_CHANGE
    )


def test_changes_that_cancel_in_a_long_reply_count_by_their_kl_divergence():
    before = np.full(400, 0.5)
    after = before * np.tile([1.05, 1 / 1.05], 200)
    old, new = (torch.distributions.Bernoulli(torch.tensor(p)) for p in (before, after))
    divergence = torch.distributions.kl_divergence(old, new).sum().item()
    allowed = step_size.REPLY_DISTANCE + 400 * step_size.TOKEN_DISTANCE
    expected = math.sqrt(divergence / 4 / allowed)
    assert movement([MovedReply(np.log(before), np.log(after))]) == approx(expected, rel=0.01)


def test_a_good_reply_may_gain_far_more_than_it_may_lose():
    unsure, sure = np.log([1.0, 0.5]), np.log([1.0, 0.999])
    trained = MovedReply(unsure, unsure)
    gain = MovedReply(unsure, sure, is_trained=False, is_good=True)
    loss = MovedReply(sure, np.log([1.0, 0.1]), is_trained=False, is_good=True)
    assert movement([trained, gain]) == 0
    assert movement([trained, loss]) > step_size.TOO_FAR
