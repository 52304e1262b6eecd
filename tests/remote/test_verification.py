"""Checkable sampling, and what the verifier makes of honest and dishonest calls."""

import random
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch

from treadle.lm.engine.gumbel import GumbelMaxSampler
from treadle.lm.engine.requests import Request, Sampling
from treadle.lm.engine.sampling import sample
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.parity import check_parity
from treadle.lm.trajectory import Call
from treadle.remote.verification import Distances, RunningDistances, Verifier


@pytest.mark.parametrize("temperature", [1.0, 0.5, 0.0])
def test_checkable_sampling_follows_the_softmax(temperature):
    logits, rng = (
        torch.tensor([1.0, -0.5, 0.3, -torch.inf, 1.1, 0.9, -2.0, 0.0, 0.7, 0.8, 1.0]),
        random.Random(0),
    )
    draws = [rng.random() for _ in range(20_000)]
    drawn = sample(
        logits.expand(len(draws), -1),
        [Sampling(temperature, is_checkable=True)] * len(draws),
        draws,
    )
    shares = np.bincount([own.token for own in drawn], minlength=len(logits)) / len(draws)
    assert shares == pytest.approx((logits / (temperature or 1e-4)).softmax(0).numpy(), abs=0.008)
    assert not shares[3]
    logprobs = (logits / (temperature or 1)).log_softmax(0)
    assert drawn[0].logprob == pytest.approx(logprobs[drawn[0].token].item(), abs=1e-5)


def calls_of(model, *, later=None, temperature=1.0, dtype=torch.float32):
    """`later` takes over as version 1 after a few tokens."""
    engine, sampling = (
        tiny.engine(model, dtype=dtype, end_tokens=()),
        Sampling(temperature, is_checkable=True),
    )
    running = [
        engine.generate(Request([5, 6, 7 + n % 2], 12, f"seed/{n}", sampling)) for n in range(8)
    ]
    for step in range(12):
        if later and step == 5:
            engine.load(tiny.publish(later, 1))
        engine.step()
    calls = [
        Call(g.request.context, g.tokens, g.logprobs, g.versions, "", [], "", temperature)
        for g in running
    ]
    return [
        replace(call, seed=g.request.seed, extras=g.extras)
        for call, g in zip(calls, running, strict=True)
    ]


def other(model):
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def distances(calls, architecture="llama"):
    model = tiny.model(architecture)
    versions = {0: tiny.publish(model), 1: tiny.publish(other(tiny.model(architecture)), 1)}
    verifier = Verifier(
        model,
        check_parity(model),
        Hardware(torch.device("cpu"), torch.float32),
        40,
        chunk_logits=7 * tiny.VOCABULARY,
    )
    return verifier.distances([calls], versions)[0]


@pytest.mark.parametrize(
    ("architecture", "temperature"), [("llama", 1.0), ("llama", 0.0), ("bloom", 0.7)]
)
def test_honest_calls_are_exact_also_across_versions(architecture, temperature):
    calls = calls_of(
        tiny.model(architecture), later=other(tiny.model(architecture)), temperature=temperature
    )
    assert calls[0].versions == [(0, 0), (5, 1)]
    assert max(map(abs, distances(calls, architecture))) < 1e-4


def test_each_cheat_shows_in_its_own_distance():
    honest = calls_of(tiny.model())
    shifted = distances(
        [replace(call, logprobs=[own - 0.5 for own in call.logprobs]) for call in honest]
    )
    assert shifted.logprob == pytest.approx(0.5, abs=1e-4)
    assert shifted.worst()[0] > 1
    mixed = [
        replace(call, logprobs=[own + 0.5 * (-1) ** n for n, own in enumerate(call.logprobs)])
        for call in honest
    ]
    assert distances(mixed).worst() == pytest.approx(shifted.worst(), abs=1e-3)
    assert distances(calls_of(other(tiny.model()))).check_logprobs > 0.1
    # The right model's samples, with true log-probabilities, but picked from among other seeds.
    picked = distances([replace(call, seed=f"{call.seed}0") for call in honest])
    assert picked.logprob < 1e-4
    assert picked.deficit > 2


def test_a_cheat_cannot_take_the_allowance_for_rounding_at_every_token(monkeypatch):
    def runner_up(sampler):
        best = sampler.block_scores.topk(2)
        is_close = best.values[:, 0] - best.values[:, 1] < 0.5
        return sampler.sample_within(torch.where(is_close, best.indices[:, 1], best.indices[:, 0]))

    monkeypatch.setattr(GumbelMaxSampler, "sample", runner_up)
    steered = distances(calls_of(tiny.model()))
    records = RunningDistances()
    assert steered.deficit < 0.5
    assert any(records.judge("a", steered)[0] > 1 for _ in range(10))


def test_what_passes_once_bars_a_worker_that_keeps_at_it():
    records = RunningDistances()
    near = Distances(0, 0, 0, 0, 0.45)
    assert [records.judge("a", near)[0] > 1 for _ in range(8)] == [False] * 6 + [True] * 2
    assert records.judge("b", near)[0] < 1
