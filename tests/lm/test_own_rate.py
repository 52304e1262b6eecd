"""The learner with `lr = "auto"`: an update that is taken back in part, and its state."""

import pytest
import tiny
import torch

from treadle.lm.learner.build import FIRST_LR_TIMES_WIDTH

FIRST_LR = FIRST_LR_TIMES_WIDTH / tiny.SIZES["hidden_size"]


class Shortening:
    """Steps at a fixed rate, and then keeps only a share of the update."""

    reviews = False

    def __init__(self, lr, share):
        self.rate, self.share = lr, share

    def lr(self, step):
        return self.rate

    def review(self, update, step):
        if self.share != 1:
            update.shorten(self.share)


def groups_of(model, seed=0):
    return tiny.sampled_groups(tiny.engine(model), 1.0, seed)


@pytest.mark.parametrize("share", [0.0, 0.3])
def test_a_shortened_update_equals_adamws_own_at_the_lower_rate(share):
    weights = []
    for step_size in (Shortening(1e-2, share), Shortening(1e-2 * share, 1)):
        learner = tiny.learner(tiny.model(), step_size=step_size, weight_decay=0.5)
        for step in (1, 2):
            learner.update(groups_of(tiny.model(), step), step)
        weights.append(learner.tensors())
    torch.testing.assert_close(*weights, rtol=0, atol=2e-5)


def test_a_model_that_the_first_rate_would_wreck_moves_only_as_far_as_it_should():
    def sensitive():
        # A norm undoes the small scale of the embeddings, so any change to them is a large one.
        model = tiny.model("qwen3", rms_norm_eps=1e-20, initializer_range=0.6)
        with torch.no_grad():
            for name, weight in model.named_parameters():
                if name.endswith(("embed_tokens.weight", "o_proj.weight", "down_proj.weight")):
                    weight *= 3e-5
        return model

    def largest_change(lr):
        model = sensitive()
        groups = groups_of(sensitive())
        metrics = tiny.learner(model, lr=lr).update(groups, 1).metrics
        trained = sensitive()
        trained.load_state_dict(model.state_dict())
        calls = [episode.calls[0] for group in groups for episode in group.payload]
        changes = [
            tiny.stock_logprobs(trained, call.context, call.tokens) - torch.tensor(call.logprobs)
            for call in calls
        ]
        return torch.cat(changes).abs().mean().item(), metrics

    fixed, _ = largest_change(FIRST_LR)
    steered, metrics = largest_change("auto")
    assert metrics["shortened"] == 1
    assert metrics["lr"] < FIRST_LR / 3
    assert steered < fixed / 2


def test_the_rate_and_the_weights_go_on_from_a_checkpoint(tmp_path):
    whole, resumed = (tiny.learner(tiny.model(), lr="auto") for _ in range(2))
    for step in (1, 2):
        whole.update(groups_of(tiny.model(), step), step)
    whole.save(tmp_path)
    resumed.restore(tmp_path)
    rates = [made.update(groups_of(tiny.model(), 3), 3).metrics["lr"] for made in (whole, resumed)]
    assert rates[0] == rates[1] > FIRST_LR
    torch.testing.assert_close(whole.tensors(), resumed.tensors(), rtol=0, atol=0)


def test_a_given_rate_stays_fixed_and_costs_no_further_pass():
    learner = tiny.learner(tiny.model(), algorithm="auto", lr=0.05)
    lines = [learner.update(groups_of(tiny.model(), step), step).metrics for step in (1, 2)]
    assert [line["lr"] for line in lines] == [0.05, 0.05]
    assert "movement" not in lines[0]
