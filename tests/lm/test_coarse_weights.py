"""Float32 weights that follow exact copies in coarse steps, so that their updates are small."""

import pytest
import tiny
import torch
from gradients import varied_groups
from torch import nn

from treadle.lm.learner.coarse_weights import CoarseWeights
from treadle.runtime.transfer.manifest import blobs_of
from treadle.runtime.transfer.publisher import WeightPublisher


def coarse_copy_of(values):
    weight = nn.Parameter(values.clone())
    return weight, CoarseWeights({"weight": weight})


def test_the_starting_weights_are_kept_bit_for_bit():
    values = torch.cat([torch.randn(10_000), torch.tensor([0.0, -0.0, 1e-42, -3e38])])
    weight, coarse = coarse_copy_of(values)
    coarse.follow()
    assert torch.equal(weight.view(torch.int32), values.view(torch.int32))


@pytest.mark.parametrize("change", [1e-6, -1e-6, 1e-3])
@pytest.mark.parametrize("first_dtype", [torch.float32, torch.bfloat16])
def test_weights_move_by_the_right_amount_on_average(change, first_dtype):
    generator = torch.Generator().manual_seed(0)
    values = (0.05 * torch.randn(2_000_000, generator=generator)).to(first_dtype).float()
    weight, coarse = coarse_copy_of(values)
    with torch.no_grad():
        coarse.exact["weight"] += change
    coarse.follow()
    assert (weight - values).mean().item() == pytest.approx(change, rel=0.05)
    # Numbers in bfloat16 are at most a 128th of their size apart.
    torch.testing.assert_close(weight, coarse.exact["weight"], rtol=2**-7, atol=1e-30)


def test_a_first_step_is_that_of_a_plain_learner_to_within_the_rounding():
    plain = tiny.learner(tiny.model(), lr=1e-2)
    coarse = tiny.learner(tiny.model(), lr=1e-2, coarse_weights=True)
    for learner in (plain, coarse):
        learner.update(varied_groups(), 1)
    torch.testing.assert_close(coarse.tensors(), plain.tensors(), rtol=2**-7, atol=1e-30)


def test_a_resumed_learner_goes_on_bit_for_bit(tmp_path):
    whole = tiny.learner(tiny.model(), lr=1e-5, coarse_weights=True)
    whole.update(varied_groups(), 1)
    whole.save(tmp_path)
    resumed = tiny.learner(tiny.model(), lr=1e-5, coarse_weights=True)
    resumed.restore(tmp_path)
    for learner in (whole, resumed):
        learner.update(varied_groups(), 2)
    torch.testing.assert_close(resumed.tensors(), whole.tensors(), rtol=0, atol=0)


def update_bytes(coarse_weights):
    learner = tiny.learner(tiny.model(), lr=1e-6, coarse_weights=coarse_weights)
    publisher = WeightPublisher(torch.float32, keep=2)
    first = set(blobs_of([publisher.publish(0, learner.tensors())]))
    learner.update(varied_groups(), 1)
    second = set(blobs_of([publisher.publish(1, learner.tensors())]))
    return sum(len(publisher.read(digest)) for digest in second - first)


def test_an_update_at_a_low_rate_is_many_times_smaller():
    assert 0 < update_bytes(coarse_weights=True) < update_bytes(coarse_weights=False) / 10
