"""What a sampler and a learner do about too little memory, and about the range of float16."""

import copy
import itertools
from pathlib import Path

import pytest
import tiny
import torch
from gradients import applied_gradient, assert_same, naive_gradient, varied_groups

from treadle.errors import RunFailed, UserError
from treadle.lm.engine.requests import Request
from treadle.lm.learner import limits, optimiser
from treadle.lm.model.parity import check_parity
from treadle.runtime.storage import shards

PROMPT = [0, 5, 6, 7, 8, 9, 10]


def run_out_in_backward_passes(model, fails):
    """By then, the later layers' gradients have been added."""

    def watch(_, __, output):
        def check(gradient):
            if fails(output.shape[1]):
                raise torch.OutOfMemoryError

        if output.requires_grad:
            output.register_hook(check)

    model.model.layers[0].mlp.register_forward_hook(watch)


def test_a_pass_that_runs_out_is_repeated_smaller_for_the_same_gradient(monkeypatch):
    monkeypatch.setattr(limits, "LEAST_PACK_TOKENS", 8)
    model, groups = tiny.model(), varied_groups()
    expected = naive_gradient(copy.deepcopy(model), groups)
    run_out_in_backward_passes(model, lambda tokens: tokens > 45)
    learner = tiny.learner(model, max_grad_norm=1e9)
    # This part fits, and its gradient must not be lost or counted twice.
    learner.accumulate(groups[1:], 1)
    gradient, metrics = applied_gradient(learner, groups[:1])
    assert_same(gradient, expected)
    assert metrics["memory_retries"] == 1


def test_a_learner_that_always_runs_out_stops_with_its_weights_unchanged():
    model = tiny.model()
    before = copy.deepcopy(model.state_dict())
    run_out_in_backward_passes(model, lambda tokens: True)
    with pytest.raises(RunFailed, match="Out of memory while learning"):
        tiny.learner(model).update(varied_groups(), 1)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_one_long_episode_that_runs_out_is_recomputed():
    pack = limits.PackLimits(pack_tokens=1000, activation_tokens=5000, may_shrink=True)
    pack.shrink(900)
    pack.shrink(900)
    assert (pack.pack_tokens, pack.activation_tokens) == (450, 899)


@pytest.mark.parametrize("architecture", ["llama", "experts", "hybrid", "stock"])
def test_a_sampler_that_runs_out_gives_the_same_replies(architecture, without_kernels):
    model, passes = tiny.model(architecture), itertools.count()
    options = {"end_tokens": (), "experts": check_parity(model).experts}
    requests = [Request(PROMPT, 8, seed) for seed in range(4)]
    expected = tiny.finish(tiny.engine(model, **options), requests)

    def run_out(*_):
        if next(passes) in (0, 4):
            raise torch.OutOfMemoryError

    engine = tiny.engine(model, **options)
    engine.runner.model.get_output_embeddings().register_forward_hook(run_out)
    generations = tiny.finish(engine, requests)
    for done, same in zip(generations, expected, strict=True):
        assert done.tokens == same.tokens
        assert done.routes.tolist() == same.routes.tolist()
    assert "ran out of memory" in generations[0].notices[0]

    passes = itertools.repeat(0)
    with pytest.raises(RunFailed, match="Out of memory while sampling"):
        tiny.finish(engine, requests)


def test_moments_on_the_host_and_a_checkpoint_in_several_files_change_no_weight(monkeypatch):
    def after_steps(steps, start=None, **options):
        learner = tiny.learner(tiny.model(), lr="auto", weight_decay=0.1, **options)
        learner.restore(start)
        for step in steps:
            learner.update(varied_groups(), step)
        return learner

    expected = after_steps([1, 2, 3]).tensors()
    monkeypatch.setattr(optimiser, "PIECE_WEIGHTS", 512)
    monkeypatch.setattr(shards, "FILE_BYTES", 50_000)
    after_steps([1, 2], moments_on_host=True).save(Path())
    files = sorted(Path().glob("rank-*"))
    assert len(files) > 4
    for on_host in (True, False):
        resumed = after_steps([3], Path(), moments_on_host=on_host)
        torch.testing.assert_close(resumed.tensors(), expected, atol=0, rtol=0)
    files[0].unlink()
    with pytest.raises(UserError, match="lacks a rank's file"):
        after_steps([], Path())


@pytest.mark.parametrize("first_scale", [64.0, 2.0**22])
def test_float16_gives_the_gradient_also_after_an_overflow(first_scale, monkeypatch):
    model, groups = tiny.model(initializer_range=0.1), varied_groups()
    expected = naive_gradient(copy.deepcopy(model), groups)
    learner = tiny.learner(model, dtype=torch.float16, max_grad_norm=1e9)
    scale = learner._backend._loss_scale
    scale.value = first_scale
    gradient, _ = applied_gradient(learner, groups)
    got, want = (
        torch.cat([each[name].flatten() for name in expected]) for each in (gradient, expected)
    )
    assert (got - want).norm() < 0.005 * want.norm()
    assert (scale.value < first_scale) == (first_scale > 64)

    learner.save(Path())
    resumed = tiny.learner(model, dtype=torch.float16)
    resumed.restore(Path())
    assert resumed._backend._loss_scale == scale


def test_a_model_that_overflows_float16_is_refused():
    model = tiny.model().half()
    model.model.norm.weight.data *= 60_000
    with pytest.raises(UserError, match="too large for float16"):
        check_parity(model)
