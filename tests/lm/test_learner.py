import copy
import math
import pickle
from dataclasses import replace

import pytest
import tiny
import torch
from gradients import applied_gradient, assert_same, naive_gradient, varied_groups

from treadle import RunFailed
from treadle.lm.learner.advantages import AdvantageEstimator
from treadle.lm.learner.packing import pack_calls
from treadle.lm.model import head
from treadle.lm.model.adapters import with_new_adapter
from treadle.lm.model.loading import trainable
from treadle.lm.settings import LearnerSettings


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.usefixtures("either_kernels")
def test_the_packed_gradient_is_the_naive_one(architecture, recompute):
    model, groups = tiny.model(architecture), varied_groups()
    expected = naive_gradient(copy.deepcopy(model), groups)
    learner = tiny.learner(model, max_grad_norm=1e9, activation_tokens=0 if recompute else 999)
    assert_same(applied_gradient(learner, groups)[0], expected)


@pytest.mark.parametrize("pack_tokens", [1, 60, 400])
@pytest.mark.usefixtures("either_kernels")
def test_the_gradient_does_not_depend_on_pack_or_chunk_size(pack_tokens, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 7 * tiny.VOCABULARY)
    model, groups = tiny.model(), varied_groups(longest=300)
    expected = naive_gradient(copy.deepcopy(model), groups)
    learner = tiny.learner(model, max_grad_norm=1e9, pack_tokens=pack_tokens)
    assert_same(applied_gradient(learner, groups)[0], expected)


def test_a_batch_that_comes_in_parts_gives_the_same_gradient():
    model, groups = tiny.model(), varied_groups()
    expected = naive_gradient(copy.deepcopy(model), groups)
    learner = tiny.learner(model, max_grad_norm=1e9)
    learner.accumulate(groups[1:], 1)
    assert_same(applied_gradient(learner, groups[:1])[0], expected)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_kl_term_pulls_towards_the_starting_model(lora_rank):
    model, groups = tiny.model(), varied_groups()
    if lora_rank:
        model = with_new_adapter(model, LearnerSettings(lora_rank=lora_rank), seed=0)
        for parameter in trainable(
            model
        ).values():  # as an adapter from supervised training is: not zero
            parameter.data.normal_(std=0.1)
    start, stock = copy.deepcopy(model), copy.deepcopy(model)
    learner = tiny.learner(model, max_grad_norm=1e9, kl_coef=0.5)
    assert learner.update(groups, 1).metrics["kl"] == 0
    stock.load_state_dict(model.state_dict())
    gradient, metrics = applied_gradient(learner, groups)
    assert metrics["kl"] > 1e-4
    assert_same(gradient, naive_gradient(stock, groups, start, kl_coef=0.5))


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@pytest.mark.parametrize("temperature", [0.5, 1.5])
@pytest.mark.usefixtures("either_kernels")
def test_sampler_and_learner_agree_after_real_updates(architecture, temperature):
    model = tiny.model(architecture)
    start, stock, engine = copy.deepcopy(model), copy.deepcopy(model), tiny.engine(model)
    learner = tiny.learner(model)
    for step in range(1, 4):
        assert (
            learner.update(tiny.sampled_groups(engine, temperature, step), step).metrics[
                "logprob_gap"
            ]
            < 1e-5
        )
        engine.sleep()
        engine.load(tiny.publish(model, step))
    stock.load_state_dict(model.state_dict())
    for group in tiny.sampled_groups(engine, temperature):
        for call in (episode.calls[0] for episode in group.payload):
            now, before = (
                tiny.stock_logprobs(m, call.context, call.tokens, temperature)
                for m in (stock, start)
            )
            assert (now - torch.tensor(call.logprobs)).abs().max() < 1e-4
            assert (now - before).abs().max() > 1e-3


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.usefixtures("either_kernels")
def test_bfloat16_compute_keeps_float32_weights_and_a_small_gap(lora_rank):
    model = tiny.model()
    if lora_rank:
        model = with_new_adapter(model.bfloat16(), LearnerSettings(lora_rank=lora_rank), seed=0)
    engine, learner = (
        tiny.engine(model, dtype=torch.bfloat16),
        tiny.learner(model, dtype=torch.bfloat16),
    )
    metrics = learner.update(tiny.sampled_groups(engine, 1.0), 1).metrics
    assert metrics["logprob_gap"] < 0.05
    assert metrics["grad_norm"] > 0.05
    assert {tensor.dtype for tensor in learner.tensors().values()} == {torch.float32}


@pytest.mark.slow
def test_small_updates_add_up_in_bfloat16_as_in_float32_also_across_a_checkpoint(tmp_path):
    def movement(dtype):
        groups, learner = varied_groups()[:1], tiny.learner(tiny.model(), dtype=dtype, lr=1e-6)
        for step in range(1, 201):
            learner.update(groups, step)
            if step == 100:
                learner.save(tmp_path)
                learner = tiny.learner(tiny.model(), dtype=dtype, lr=1e-6)
                learner.restore(tmp_path)
        return math.hypot(
            *((learner.tensors()[n] - p).norm().item() for n, p in tiny.model().named_parameters())
        )

    assert movement(torch.bfloat16) == pytest.approx(movement(torch.float32), rel=0.05)


def test_a_perturbed_sampler_shows_in_the_gap():
    model = tiny.model()
    groups = tiny.sampled_groups(tiny.engine(model), temperature=0.8)
    for episode in (episode for group in groups for episode in group.payload):
        episode.calls = [replace(call, temperature=1.0) for call in episode.calls]
    assert tiny.learner(model).update(groups, 1).metrics["logprob_gap"] > 0.05


def test_a_long_gradient_is_clipped():
    gradient, metrics = applied_gradient(
        tiny.learner(tiny.model(), max_grad_norm=0.01), varied_groups()
    )
    assert metrics["grad_norm"] > 0.1
    assert torch.nn.utils.get_total_norm(gradient.values()).item() == pytest.approx(0.01, rel=1e-3)


def test_a_step_without_signal_changes_nothing_and_still_measures_the_gap():
    learner = tiny.learner(tiny.model())
    learner.update(varied_groups(), 1)  # leaves momentum that must not be applied
    before = copy.deepcopy(dict(learner.tensors()))
    metrics = learner.update(varied_groups()[2:], 1).metrics
    assert (metrics["grad_norm"], metrics["informative_groups"]) == (0, 0)
    assert metrics["logprob_gap"] > 0
    assert all(torch.equal(before[name], tensor) for name, tensor in learner.tensors().items())


def test_a_non_finite_update_is_not_applied_and_leaves_no_trace():
    model, clean = tiny.model(), tiny.learner(tiny.model())
    learner = tiny.learner(model)
    with model.model.norm.weight.register_hook(lambda gradient: gradient * math.nan):
        assert math.isnan(learner.update(varied_groups(), 1).metrics["grad_norm"])
    learner.update(varied_groups(), 2)
    clean.update(varied_groups(), 2)
    assert all(
        torch.equal(clean.tensors()[name], tensor) for name, tensor in learner.tensors().items()
    )


def test_the_baseline_counts_episodes_within_each_group():
    def episode(reward, calls=1):
        return reward, [tiny.call([1], [2], [-1.0]) for _ in range(calls)]

    groups = [
        tiny.group([episode(1.0, calls=5), episode(None), episode(0.0)]),
        tiny.group([episode(7.0)]),
        tiny.group([episode(reward) for reward in (5.0, 6.0, 7.0)]),
    ]
    informative = tiny.update(tiny.learner(tiny.model()), groups, 1)["informative_groups"]
    advantages = [episode.advantage for group in groups for episode in group.payload]
    assert advantages == pytest.approx([0.5**0.5, None, -(0.5**0.5), 0, -1, 0, 1], abs=1e-5)
    assert informative == pytest.approx(2 / 3)


def test_the_learner_leaves_payloads_alone_and_annotates_every_part_of_the_batch():
    learner, groups = tiny.learner(tiny.model()), varied_groups()
    before = pickle.dumps(groups)
    learner.accumulate(groups[1:], 1)
    update = pickle.loads(pickle.dumps(learner.update(groups[:1], 1)))
    assert pickle.dumps(groups) == before
    for group in groups:
        update.annotations[group.lease.id].write_into(group.payload)
    two_calls = {"": [True, True]}
    assert [episode.had_loss for episode in groups[1].payload] == [two_calls, {}, two_calls]
    assert [episode.had_loss for episode in groups[2].payload] == [{"": [False]}] * 2
    assert [episode.role_advantages for episode in groups[2].payload] == [{"": 0}] * 2


class Halving:
    """A step size that halves whenever it is asked for."""

    reviews = False

    def __init__(self):
        self.rate = 1e-3

    def lr(self, step):
        self.rate /= 2
        return self.rate

    def review(self, update, step):
        pass

    def state_dict(self):
        return {"rate": self.rate}

    def load_state_dict(self, state):
        self.rate = state.get("rate", self.rate)


@pytest.mark.parametrize(("make_first", "expected"), [(Halving, 2.5e-4), (lambda: None, 5e-4)])
def test_a_step_size_goes_on_from_a_checkpoint_with_or_without_its_state(
    make_first, expected, tmp_path
):
    first = tiny.learner(tiny.model(), step_size=make_first())
    first.update(varied_groups(), 1)
    first.save(tmp_path)
    resumed = tiny.learner(tiny.model(), step_size=Halving())
    resumed.restore(tmp_path)
    assert resumed.update(varied_groups(), 2).metrics["lr"] == expected


def test_missing_log_probabilities_have_their_own_diagnosis():
    with pytest.raises(RunFailed, match="without their log-probabilities"):
        AdvantageEstimator(LearnerSettings(), 1).advantages(
            [tiny.group([(1.0, [tiny.call([1], [2], [])])])]
        )


def test_shared_tokens_and_episodes_without_advantage_are_not_computed():
    prompt, other = list(range(4, 24)), list(range(24, 44))
    answers = [(1.0, [5, 6, 1]), (1.0, [5, 6, 1]), (0.0, [5, 7, 1])]
    groups = [
        tiny.group(
            [(reward, [tiny.call(prompt, tokens, [-1.0] * 3)]) for reward, tokens in answers]
        ),
        tiny.group([(1.0, [tiny.call(other, tokens, [-1.0] * 3)]) for _, tokens in answers]),
    ]
    assert tiny.learner(tiny.model()).update(groups, 1).metrics["packed_tokens"] == len(
        prompt
    ) + len([5, 6, 7])


def test_a_prompt_beyond_the_budget_is_not_repeated_for_each_short_answer():
    calls = [tiny.call(list(range(100)), [answer, 1], [-1.0] * 2) for answer in range(8)]
    assert [len(pack.tokens) for pack in pack_calls(calls, 50, branching=True)] == [108]


@pytest.mark.slow
@pytest.mark.usefixtures("without_kernels")
def test_no_tensor_of_logits_outgrows_a_chunk_and_few_are_kept_for_the_backward_pass(monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 2**23)
    vocabulary, length = 150_000, 480
    model, sizes, saved = tiny.model(vocab_size=vocabulary), [], []
    learner = tiny.learner(model)
    model.lm_head.register_forward_hook(lambda _, inputs, output: sizes.append(output.numel()))
    episodes = [
        (float(reward), [tiny.call([0], [5 + reward] * length, [-9.0] * length)])
        for reward in range(2)
    ]

    def note(tensor):
        saved.extend(
            [tensor.numel()] if tensor.shape[-1:] == (vocabulary,) and len(tensor) != 32 else []
        )
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        learner.update([tiny.group(episodes)], 1)
    assert sum(sizes) > 8 * head.CHUNK_LOGITS
    assert max(sizes) <= head.CHUNK_LOGITS
    assert 0 < sum(saved) <= head.KEPT_CHUNKS * head.CHUNK_LOGITS < 2 * length * vocabulary
