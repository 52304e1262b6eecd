"""The sampler's candidates, and what the learner makes of them, against stock transformers."""

import copy
import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import tiny
import torch
from gradients import applied_gradient, assert_same

import treadle
from treadle.config.recipe import LanguageRecipe
from treadle.domains.language.sampling import training_sampling
from treadle.lm.engine.requests import Generation, Request, Sampling
from treadle.lm.engine.sampling import sample
from treadle.lm.engine.server.backends import BACKENDS, ServerRequest
from treadle.lm.model import head
from treadle.lm.model.loading import trainable
from treadle.lm.model.parity import check_parity
from treadle.lm.model.routing import encode_routes
from treadle.lm.strategies.branches import reply_branches
from treadle.lm.trajectory import codec

TEMPERATURE = 0.8
WHOLE = Sampling(TEMPERATURE, candidates=5)
NUCLEUS = Sampling(TEMPERATURE, top_p=0.6, top_k=6, candidates=6)


def moved(scale=0.03):
    model = tiny.model()
    for parameter in model.parameters():
        parameter.data += scale * torch.randn_like(parameter)
    return model


@cache
def _sampled(sampling):
    engine, groups = tiny.engine(tiny.model()), []
    for context in ([0, 5, 6, 7, 8], [0, 5, 6, 20]):
        done = tiny.finish(engine, [Request(context, 6, seed, sampling) for seed in range(4)])
        calls = [tiny.call(context, own.tokens, own.logprobs, 0, TEMPERATURE) for own in done]
        calls = [replace(call, extras=own.extras) for call, own in zip(calls, done, strict=True)]
        groups.append(tiny.group((float(index), [call]) for index, call in enumerate(calls)))
    return groups


def sampled(sampling):
    """The groups have been through JSON, as they are in a checkpoint."""
    groups = copy.deepcopy(_sampled(sampling))
    for group in groups:
        group.payload = codec().decode(json.loads(json.dumps(codec().encode(group.payload))))
    return groups


def distributions(model, call):
    logits = model(torch.tensor([call.context + call.tokens])).logits[0, len(call.context) - 1 : -1]
    return (logits / TEMPERATURE).softmax(-1)


def kept_by(sampling, probabilities):
    """Return the ids that top-k and then top-p keep, with the likeliest first."""
    ids = probabilities.argsort(descending=True)[: sampling.top_k or None].tolist()
    kept = []
    while ids and probabilities[kept].sum() < sampling.top_p * probabilities[ids + kept].sum():
        kept.append(ids.pop(0))
    return kept


def renormalised(probabilities, ids):
    mask = torch.zeros_like(probabilities)
    mask[ids] = 1
    return probabilities * mask / probabilities[ids].sum()


@pytest.mark.parametrize("sampling", [WHOLE, NUCLEUS, replace(WHOLE, is_checkable=True)])
def test_the_candidates_are_the_samplers_likeliest_tokens(sampling):
    stock = tiny.model()
    for call in (episode.calls[0] for episode in sampled(sampling)[0].payload):
        for position, probabilities in enumerate(distributions(stock, call)):
            ids = kept_by(sampling, probabilities)[: sampling.candidates]
            if sampling.top_k:
                probabilities = renormalised(probabilities, ids)
            logprobs = probabilities.log()
            assert call.extras["candidate_tokens"][position] == ids
            recorded = call.extras["candidate_logprobs"][position]
            assert recorded == pytest.approx(logprobs[ids].tolist(), abs=1e-4)
            expected = logprobs[call.tokens[position]].item()
            assert call.logprobs[position] == pytest.approx(expected, abs=1e-4)


def test_recording_changes_no_token_and_is_off_unless_asked_for():
    for plain, recorded in zip(
        sampled(Sampling(TEMPERATURE))[0].payload, sampled(WHOLE)[0].payload, strict=True
    ):
        assert (plain.calls[0].tokens, plain.calls[0].extras) == (recorded.calls[0].tokens, {})


def test_a_tie_at_the_edge_lets_in_no_token_that_is_not_recorded():
    logits = torch.tensor([0.2, 0.4, 0.2, 0.2]).log().expand(600, -1)
    samplings = [Sampling(top_k=2, candidates=2), Sampling(candidates=9), Sampling()] * 200
    drawn = sample(logits, samplings, (np.arange(600) + 0.5) / 600)
    assert all(own.token in own.candidates.tokens for own in drawn[::3])
    assert fmean(own.token == 1 for own in drawn[::3]) == pytest.approx(2 / 3, abs=0.01)
    assert sorted(drawn[1].candidates.tokens) == [0, 1, 2, 3]
    assert drawn[2].candidates is None


@pytest.mark.parametrize("settings", [{}, {"update_epochs": 2}, {"entropy_coef": 0.1}])
def test_sampler_and_learner_agree_under_top_p(settings):
    learner = tiny.learner(tiny.model(), kl_coef=0.1, lr=0, **settings)
    metrics = learner.update(sampled(NUCLEUS), 1).metrics
    assert metrics["logprob_gap"] < 1e-5
    assert metrics["kl"] < 1e-9


@pytest.mark.parametrize(
    ("architecture", "tree", "sampling"),
    [("llama", False, NUCLEUS), ("experts", True, WHOLE), ("experts", False, WHOLE)],
)
def test_the_learner_agrees_with_a_reply_that_was_begun_with_a_candidate(
    architecture, tree, sampling
):
    model, context = tiny.model(architecture), [0, 5, 6]
    engine = tiny.engine(model, tree=tree, end_tokens=(), experts=check_parity(model).experts)

    def calls_for(requests):
        return [
            replace(
                tiny.call(context, own.tokens, own.logprobs, 0, TEMPERATURE),
                extras=own.extras,
                routes=encode_routes(own.routes),
            )
            for own in tiny.finish(engine, requests)
        ]

    request = Request(context, 8, 0, sampling)
    calls = calls_for([request])
    samples = tiny.group([(0.0, calls)]).payload
    planned = [spec.presampled for spec in reply_branches(samples, range(6))]
    beginnings = [
        Generation(request, own.tokens, own.logprobs, own.versions, extras=own.extras)
        for own in planned
    ]
    branches = calls_for([replace(request, beginning=own) for own in beginnings])
    for branch, beginning in zip(branches, beginnings, strict=True):
        assert branch.tokens[: len(beginning.tokens)] == beginning.tokens
        assert len(branch.tokens) == len(branch.extras["candidate_tokens"]) == 8
    group = tiny.group((float(index), [call]) for index, call in enumerate(calls + branches))
    assert tiny.learner(model).update([group], 1).metrics["logprob_gap"] < 1e-5


def test_a_forced_token_outside_the_kept_set_has_no_loss():
    def gradient(token):
        groups = sampled(NUCLEUS)
        call = groups[0].payload[0].calls[0]
        call.forced.append(len(call.tokens) - 1)
        call.tokens[-1] = token(call.extras["candidate_tokens"][-1])
        return applied_gradient(tiny.learner(tiny.model()), groups)[0]

    assert_same(gradient(lambda kept: min(set(range(9)) - set(kept))), gradient(max))


# The references. Each is a token's loss, from whole distributions: p is the learner's, q the
# sampler's, `ids` are the candidates, and `start` is the reference model's.


def plain_clip(p, q, ids, token, advantage, **_):
    return -min(p[token].item() / q[token].item(), 2) * advantage * p[token].log()


def plain_dppo(p, q, ids, token, advantage, **_):
    is_held = (p[token] - q[token]).item() * np.sign(advantage) > 0.05
    return 0 * p[token] if is_held else -advantage * p[token] / q[token]


def plain_score_centering(p, q, ids, token, advantage, **_):
    def counts(learner, sampler):
        return 0.5 <= (learner / sampler).item() <= 5

    rest = [other for other in range(len(p)) if other not in ids and q[other] > 0]
    outcomes = [[other] for other in ids] + ([rest] if rest else [])
    average = sum(p[own].sum() for own in outcomes if counts(p[own].sum(), q[own].sum()))
    return -advantage * (counts(p[token], q[token]) * p[token] / q[token] - average)


def plain_apo(p, q, ids, token, advantage, whole, start):
    ratio = p[token] / p[token].item()
    if advantage < 0:
        anchors = [other for other in start.topk(8).indices.tolist() if other != token]
        ratio = 1.05 * ratio - 0.1 * whole[anchors].sum() / start[anchors].sum()
    loss = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2))
    return min(p[token].item() / q[token].item(), 2) * loss


def users_loss(advantages, candidate_logprobs, sampler_candidate_logprobs):
    """It does not use the sampled token at all."""
    return advantages * (sampler_candidate_logprobs.exp() * candidate_logprobs).sum(1)


def plain_users_loss(p, q, ids, token, advantage, **_):
    return min(p[token].item() / q[token].item(), 2) * advantage * (q[ids] * p[ids].log()).sum()


@pytest.mark.parametrize("sampling", [WHOLE, NUCLEUS], ids=["whole", "nucleus"])
@pytest.mark.parametrize(
    ("settings", "reference"),
    [
        ({"loss": "clip"}, plain_clip),
        ({"loss": "maspo"}, plain_clip),
        ({"loss": "dppo", "method_options": {"dppo": {"low": 0.05, "high": 0.05}}}, plain_dppo),
        ({"loss": "score_centering"}, plain_score_centering),
        ({"loss": "apo"}, plain_apo),
        ({"loss": users_loss}, plain_users_loss),
    ],
)
def test_the_gradient_under_lag_is_the_plain_one_however_it_is_packed(
    sampling, settings, reference, monkeypatch
):
    start, stock, losses = tiny.model(), moved(), []
    for episode in (episode for group in sampled(sampling) for episode in group.payload):
        (call,) = episode.calls
        before = distributions(start, call).detach()
        for token, whole, first in zip(
            call.tokens, distributions(stock, call), before, strict=True
        ):
            ids = kept_by(sampling, first)[: sampling.candidates]
            p, q = whole, first
            if sampling.top_k:
                p, q = renormalised(p, ids), renormalised(q, ids)
            losses.append(
                reference(p, q, ids, token, episode.reward - 1.5, whole=whole, start=first)
            )
    weights = trainable(stock)
    gradients = torch.autograd.grad(torch.stack(losses).mean(), list(weights.values()))

    for pack_tokens, chunk_rows in ((999, 999), (1, 2)):
        monkeypatch.setattr(head, "CHUNK_LOGITS", chunk_rows * tiny.VOCABULARY)
        model = tiny.model()
        learner = tiny.learner(
            model, advantage="group_mean", max_grad_norm=1e9, pack_tokens=pack_tokens, **settings
        )
        model.load_state_dict(stock.state_dict())
        gradient, _ = applied_gradient(learner, sampled(sampling))
        assert_same(gradient, dict(zip(weights, gradients, strict=True)))


def test_calls_without_candidates_can_share_a_batch_with_others():
    def gradient(pack_tokens):
        groups = [sampled(NUCLEUS)[0], sampled(Sampling(TEMPERATURE))[1], sampled(WHOLE)[0]]
        settings = {"loss": "score_centering", "entropy_coef": 0.1, "pack_tokens": pack_tokens}
        return applied_gradient(tiny.learner(moved(), **settings), groups)[0]

    assert_same(gradient(1), gradient(999))


def test_a_loss_whose_gradient_at_a_candidate_is_not_finite_is_named():
    def faulty(candidate_logprobs):
        return (candidate_logprobs - candidate_logprobs.detach()).sqrt().sum(1)

    with pytest.raises(treadle.RunFailed, match="The loss function faulty gave a value or a"):
        tiny.learner(tiny.model(), loss=faulty).update(sampled(WHOLE), 1)


@pytest.mark.parametrize(
    ("settings", "top_k", "candidates"),
    [
        ({}, 0, 0),
        ({"loss": "dppo"}, 0, 0),
        ({"loss": "apo"}, 0, 0),
        ({"loss": "score_centering"}, 0, 8),
        ({"loss": users_loss, "candidates": 32}, 0, 32),
        ({"model": "org/model", "policies": {"rival": {"loss": "score_centering"}}}, 0, 8),
        ({"top_p": 0.9}, 64, 64),
        ({"top_p": 0.9, "top_k": 200}, 200, 200),
    ],
)
def test_a_run_records_what_it_needs(settings, top_k, candidates):
    sampling = training_sampling(LanguageRecipe(algorithm="grpo", **settings))
    assert (sampling.top_k, sampling.candidates) == (top_k, candidates)


@pytest.mark.parametrize(
    ("name", "field", "event"),
    [
        (
            "vllm",
            "logprobs",
            {
                "choices": [
                    {
                        "token_ids": [7],
                        "logprobs": {"top_logprobs": [{"token_id:7": -2, "token_id:30": -1}]},
                    }
                ]
            },
        ),
        (
            "sglang",
            "top_logprobs_num",
            {"meta_info": {"output_top_logprobs": [[[-1, 30, None], [-2, 7, None]]]}},
        ),
    ],
)
def test_a_server_is_asked_for_candidates_in_its_own_words(name, field, event):
    backend = BACKENDS[name]()
    assert backend.body(ServerRequest([5], 3, 0, WHOLE, [1], None, ""))[field] == 5
    assert list(backend.candidates(event)) == [{30: -1, 7: -2}]


@pytest.mark.slow
def test_a_run_with_top_p_resumes_with_its_stored_groups(settings):
    settings |= {"algorithm": "grpo", "top_p": 0.7, "loss": "score_centering", "reuse": "replay"}
    treadle.train(**settings | {"steps": 2}, inline=True)
    assert "candidate_tokens" in Path("run/checkpoints/step-000002/state.json").read_text()
    run = treadle.resume("run", steps=3, inline=True)
    steps = [line for line in run.metrics if line["step"]]
    assert steps[-1]["replayed"] > 0
    assert all(line["logprob_gap"] < 1e-4 for line in steps)
    assert all(line["grad_norm"] > 0 for line in steps)


@pytest.mark.slow
def test_policies_share_top_k_at_their_own_temperatures_and_one_may_be_greedy(settings):
    async def play(episode, row):
        replies = [await episode.role(name).chat(row["prompt"]) for name in ("hot", "fixed")]
        return sum(map(ord, replies[0].text)) % 7

    policies = {"hot": {"temperature": 1.5}, "fixed": {"frozen": True, "temperature": 0}}
    settings |= {"algorithm": "grpo", "reward": [], "task": play, "steps": 1, "inline": True}
    line = treadle.train(**settings, policies=policies, top_k=1).metrics[-1]
    # With one token kept, each has a probability of 1 for sampler and learner alike.
    assert line["policy/hot/logprob_gap"] < 1e-6
    assert line["entropy"] == 0
