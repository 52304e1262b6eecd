"""A remote worker's candidates are checked for their form, and verified against the model."""

from dataclasses import replace

import pytest
import tiny
import torch

from treadle.lm.engine.requests import Request, Sampling
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.parity import check_parity
from treadle.lm.rollout.specs import GroupSpec, PresampledReply
from treadle.lm.trajectory import codec
from treadle.remote.payloads import Bounds, Note, checked_episodes
from treadle.remote.verification import Verifier
from treadle.runtime.groups import TRAIN, Lease, Work

WHOLE = Sampling(candidates=2)
KEPT = Sampling(top_k=2, candidates=2)
HALF = -0.693147


def check(sampling, tokens, logprobs, split=TRAIN, **more):
    """The one sampled token is 6, and has a probability of a half."""
    (episode,) = codec().encode(tiny.group([(0.0, [tiny.call([5], [6], [HALF])])]).payload)
    episode["messages"] = [{"role": "assistant", "content": "x"}]
    episode["calls"][0]["extras"] = {
        "candidate_tokens": tokens,
        "candidate_logprobs": logprobs,
        **more,
    }
    bounds = {"": Bounds(tiny.VOCABULARY, 64, None, training_sampling=sampling)}
    lease = Lease(0, Work(split, 0, 0), version=0, deadline=0)
    return checked_episodes([episode], Note(GroupSpec.of(1), "", "go", {}), bounds.get, [0], lease)


def test_sound_candidates_pass():
    assert check(WHOLE, [[6, 7]], [[HALF, -3.0]])
    assert check(KEPT, [[7, 6]], [[HALF, HALF]], renormalised=True)


@pytest.mark.parametrize(
    ("sampling", "tokens", "logprobs", "more", "fault"),
    [
        (Sampling(), [[6]], [[HALF]], {}, "did not ask for"),
        (WHOLE, [[6]], [[HALF]], {"split": "eval"}, "did not ask for"),
        (WHOLE, [], [], {}, "lacks the candidates"),
        (WHOLE, [[6]], [], {}, "lacks the candidates"),
        (WHOLE, [[6, 7]], [[HALF, HALF]], {"renormalised": True}, "lacks the candidates"),
        (KEPT, [[6, 7]], [[HALF, HALF]], {}, "lacks the candidates"),
        (WHOLE, [[6.0]], [[HALF]], {}, "is malformed"),
        (WHOLE, [[6]], [[float("nan")]], {}, "is malformed"),
        (WHOLE, [[]], [[]], {}, "too few or too many"),
        (WHOLE, [[6, 7, 8]], [[HALF, -3.0, -4.0]], {}, "too few or too many"),
        (WHOLE, [[6, -1]], [[HALF, -3.0]], {}, "does not have"),
        (WHOLE, [[6, 10**30]], [[HALF, -3.0]], {}, "does not have"),
        (WHOLE, [[6, 6]], [[HALF, -3.0]], {}, "no distribution"),
        (WHOLE, [[6, 7]], [[HALF]], {}, "no distribution"),
        (WHOLE, [[6, 7]], [[HALF, 1e9]], {}, "no distribution"),
        (WHOLE, [[6, 7]], [[HALF, -1e300]], {}, "no distribution"),
        (WHOLE, [[6, 7]], [[HALF, -0.1]], {}, "no distribution"),
        (KEPT, [[6, 7]], [[HALF, -3.0]], {"renormalised": True}, "no distribution"),
        (WHOLE, [[6, 7]], [[-2.0, -3.0]], {}, "do not fit"),
        (WHOLE, [[8, 7]], [[-2.0, -3.0]], {}, "do not fit"),
        (KEPT, [[8, 7]], [[HALF, HALF]], {"renormalised": True}, "do not fit"),
    ],
)
def test_other_candidates_are_rejected(sampling, tokens, logprobs, more, fault):
    with pytest.raises(ValueError, match=fault):
        check(sampling, tokens, logprobs, **more)


def test_a_worker_may_go_on_from_a_beginning_with_older_weights_but_not_change_it():
    def check_reply(tokens, versions):
        call = replace(tiny.call([5], tokens, [HALF] * 3), versions=versions)
        (episode,) = codec().encode(tiny.group([(0.0, [call])]).payload)
        episode["messages"] = [{"role": "assistant", "content": "x"}]
        spec = GroupSpec.of(1)
        spec.episodes[0].presampled = PresampledReply([6], [HALF], [(0, 1)], early_end_reason=None)
        bounds = {"": Bounds(tiny.VOCABULARY, 64, None)}
        lease = Lease(0, Work(TRAIN, 0, 0), version=0, deadline=0)
        return checked_episodes([episode], Note(spec, "", "go", {}), bounds.get, [0, 1], lease)

    assert check_reply([6, 7, 8], [(0, 1), (1, 0)])
    with pytest.raises(ValueError, match="does not go on from"):
        check_reply([9, 7, 8], [(0, 1)])
    with pytest.raises(ValueError, match="a version that it should not have used"):
        check_reply([6, 7, 8], [(0, 0), (1, 1), (2, 0)])


def test_the_verifier_recomputes_the_candidates():
    model, sampling = tiny.model(), Sampling(0.8, is_checkable=True, candidates=4)
    requests = [Request([5, 6], 12, f"seed/{number}", sampling) for number in range(4)]
    calls = [
        replace(
            tiny.call([5, 6], own.tokens, own.logprobs, temperature=0.8),
            seed=own.request.seed,
            extras=own.extras,
        )
        for own in tiny.finish(tiny.engine(model, end_tokens=()), requests)
    ]
    hardware = Hardware(torch.device("cpu"), torch.float32)
    verifier = Verifier(model, check_parity(model), hardware, 30, chunk_logits=7 * tiny.VOCABULARY)
    assert max(verifier.distances([calls], {0: tiny.publish(model)})[0]) < 1e-4

    for call in calls:
        call.extras["candidate_tokens"] = [[10, 11, 12, 13]] * 12
    assert verifier.distances([calls], {0: tiny.publish(model)})[0].worst().distance > 1
