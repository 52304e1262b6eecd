import copy

import pytest
import tiny
import torch
import transformers

from treadle.lm.model.parity import check_parity


@pytest.mark.parametrize("architecture", [*tiny.ARCHITECTURES, "mistral", "cohere", "granite"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_model_but_the_stock_one_is_admitted(architecture, dtype):
    changes = {"granite": {"logits_scaling": 4.0}, "mistral": {"sliding_window": 100}}.get(
        architecture, {}
    )
    parity = check_parity(tiny.model(architecture, **changes).to(dtype))
    assert parity.chunked_head
    assert parity.tree == (architecture != "stock"), parity.why_not_tree


class IgnoresPositions(transformers.LlamaForCausalLM):
    def forward(self, input_ids, position_ids=None, **kwargs):
        return super().forward(input_ids, **kwargs)


class BendsLogits(transformers.LlamaForCausalLM):
    def forward(self, input_ids, **kwargs):
        output = super().forward(input_ids, **kwargs)
        output.logits = output.logits * 1.5
        return output


def with_class(kind):
    model = tiny.model()
    model.__class__ = kind
    return model


def hides_its_window():
    model = tiny.model("qwen3", use_sliding_window=True, sliding_window=100, max_window_layers=0)
    for layer in model.model.layers:
        layer.self_attn.sliding_window = None
    return model


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: with_class(IgnoresPositions), "laid out as a tree"),
        (lambda: with_class(BendsLogits), "after the output head"),
        (hides_its_window, "sliding window"),
        (lambda: tiny.model("bloom"), "cannot be replaced"),
        (lambda: tiny.model("mamba"), "state"),
    ],
)
def test_a_model_that_cannot_be_flattened_falls_back_and_still_agrees_with_itself(build, reason):
    model = build()
    stock = copy.deepcopy(model)
    assert reason in check_parity(model).why_not_tree
    groups = tiny.sampled_groups(tiny.engine(model), temperature=0.7)
    call = groups[0].payload[0].calls[0]
    assert tiny.stock_logprobs(stock, call.context, call.tokens, 0.7).tolist() == pytest.approx(
        call.logprobs, abs=1e-4
    )
    assert tiny.learner(model).update(groups, 1).metrics["logprob_gap"] < 1e-5
