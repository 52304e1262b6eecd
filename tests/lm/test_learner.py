import copy
import math
import random
import statistics
import subprocess
import sys

import pytest
import tiny
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from treadle import RunFailed
from treadle.lm import head
from treadle.lm.learner.credit import assign_credit
from treadle.lm.learner.packing import pack_calls
from treadle.lm.models import trainable, with_new_adapter
from treadle.lm.settings import LearnerSettings

TEMPERATURE = 0.7


def varied_groups(longest=30):
    """Shared prefixes, repeated answers, several turns, a flat group, an excluded episode and a stale sampler."""
    rng = random.Random(0)

    def tokens(count):
        return [rng.randrange(tiny.VOCABULARY) for _ in range(count)]

    def call(context, sampled):
        return tiny.call(context, sampled, [-rng.uniform(2, 6) for _ in sampled])

    system = tokens(7)
    first, second, third = (system + tokens(count) for count in (5, 9, 1))
    answer, turn = [*tokens(3), tiny.END], tokens(6)
    two_turns = [call(second, turn), call(second + turn + tokens(4), tokens(5))]
    rewritten = [call(second, tokens(2)), call(tokens(6), tokens(3))]
    return [
        tiny.group(
            (reward, [call(first, sampled)])
            for reward, sampled in zip(
                (1.0, 0.2, 0.0, 0.5, 0.9),
                (answer, answer, answer[:2] + tokens(9), tokens(1), tokens(longest)),
                strict=True,
            )
        ),
        tiny.group([(1.0, two_turns), (None, [call(second, tokens(4))]), (0.0, rewritten)]),
        tiny.group([(0.3, [call(third, tokens(8))]), (0.3, [call(third, tokens(2))])]),
    ]


def naive_gradient(stock, groups, reference=None, kl_coef=0.0):
    """One row at a time through stock transformers, with the loss written out."""
    loss, count = 0, 0
    for group in groups:
        episodes = [episode for episode in group.payload if episode.reward is not None]
        rewards = [episode.reward for episode in episodes]
        for episode in episodes:
            advantage = (episode.reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6)
            losses = []
            for call in episode.calls:
                logprobs = tiny.stock_logprobs(stock, call.context, call.tokens, TEMPERATURE)
                weight = (logprobs.detach() - torch.tensor(call.logprobs)).exp().clamp(max=2)
                losses.append(-weight * advantage * (logprobs - logprobs.detach()).exp())
                if reference:
                    gap = tiny.stock_logprobs(reference, call.context, call.tokens, TEMPERATURE).detach() - logprobs
                    losses[-1] = losses[-1] + kl_coef * (gap.exp() - gap - 1)
            loss, count = loss + torch.cat(losses).mean(), count + 1
    gradients = torch.autograd.grad(loss / count, list(trainable(stock).values()), materialize_grads=True)
    return dict(zip(trainable(stock), gradients, strict=True))


def applied_gradient(learner, groups):
    """The gradient as the optimiser gets it, and the step's metrics."""
    seen = {}
    with register_optimizer_step_pre_hook(
        lambda *_: seen.update({n: p.grad.clone() for n, p in learner.tensors().items()})
    ):
        metrics = learner.update(groups, 1)
    return seen, metrics


def assert_same(gradient, expected):
    got, want = (torch.cat([g[name].flatten() for name in expected]) for g in (gradient, expected))
    assert want.norm() > 0.01
    assert (got - want).abs().max() < 1e-5
    assert (got - want).norm() / want.norm() < 1e-5


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@pytest.mark.parametrize("recompute", [False, True])
def test_the_packed_gradient_is_the_naive_one(architecture, recompute):
    model, groups = tiny.model(architecture), varied_groups()
    expected = naive_gradient(copy.deepcopy(model), groups)
    learner = tiny.learner(model, temperature=TEMPERATURE, max_grad_norm=1e9, activation_tokens=0 if recompute else 999)
    assert_same(applied_gradient(learner, groups)[0], expected)


@pytest.mark.parametrize("pack_tokens", [1, 60, 400])
def test_the_gradient_does_not_depend_on_pack_or_chunk_size(pack_tokens, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 7 * tiny.VOCABULARY)
    model, groups = tiny.model(), varied_groups(longest=300)
    expected = naive_gradient(copy.deepcopy(model), groups)
    learner = tiny.learner(model, temperature=TEMPERATURE, max_grad_norm=1e9, pack_tokens=pack_tokens)
    assert_same(applied_gradient(learner, groups)[0], expected)


RANK = """
import sys, torch, torch.distributed, tiny
rank, folder = int(sys.argv[1]), sys.argv[2]
torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
groups = torch.load(f"{folder}/groups", weights_only=False)
norms = [
    tiny.learner(tiny.model(), temperature=0.7, pack_tokens=size).update(groups, 1)["grad_norm"] for size in (30, 999)
]
torch.save(norms, f"{folder}/{rank}")
"""


def test_two_ranks_get_one_ranks_gradient_also_when_one_has_no_pack(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", tiny.__file__.removesuffix("tiny.py"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.save(varied_groups(), tmp_path / "groups")
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, str(rank), tmp_path]) for rank in range(2)]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    norm = torch.nn.utils.get_total_norm(naive_gradient(tiny.model(), varied_groups()).values()).item()
    assert [*torch.load(tmp_path / "0"), *torch.load(tmp_path / "1")] == pytest.approx([norm] * 4, rel=1e-5)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_kl_term_pulls_towards_the_starting_model(lora_rank):
    model, groups = tiny.model(), varied_groups()
    if lora_rank:
        model = with_new_adapter(model, LearnerSettings(lora_rank=lora_rank), seed=0)
        for parameter in trainable(model).values():  # as an adapter from supervised training is: not zero
            parameter.data.normal_(std=0.1)
    start, stock = copy.deepcopy(model), copy.deepcopy(model)
    learner = tiny.learner(model, temperature=TEMPERATURE, max_grad_norm=1e9, kl_coef=0.5)
    assert learner.update(groups, 1)["kl"] == 0
    stock.load_state_dict(model.state_dict())
    gradient, metrics = applied_gradient(learner, groups)
    assert metrics["kl"] > 1e-4
    assert_same(gradient, naive_gradient(stock, groups, start, kl_coef=0.5))


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@pytest.mark.parametrize("temperature", [0.5, 1.5])
def test_sampler_and_learner_agree_after_real_updates(architecture, temperature):
    model = tiny.model(architecture)
    start, stock, engine = copy.deepcopy(model), copy.deepcopy(model), tiny.engine(model)
    learner = tiny.learner(model, temperature=temperature)
    for step in range(1, 4):
        assert learner.update(tiny.sampled_groups(engine, temperature, step), step)["logprob_gap"] < 1e-5
        engine.sleep()
        engine.load(tiny.publish(model, step))
    stock.load_state_dict(model.state_dict())
    for group in tiny.sampled_groups(engine, temperature):
        for call in (episode.calls[0] for episode in group.payload):
            now, before = (tiny.stock_logprobs(m, call.context, call.tokens, temperature) for m in (stock, start))
            assert (now - torch.tensor(call.logprobs)).abs().max() < 1e-4
            assert (now - before).abs().max() > 1e-3


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_bfloat16_compute_keeps_float32_weights_and_a_small_gap(lora_rank):
    model = tiny.model()
    if lora_rank:
        model = with_new_adapter(model.bfloat16(), LearnerSettings(lora_rank=lora_rank), seed=0)
    engine, learner = tiny.engine(model, dtype=torch.bfloat16), tiny.learner(model, dtype=torch.bfloat16)
    metrics = learner.update(tiny.sampled_groups(engine, 1.0), 1)
    assert metrics["logprob_gap"] < 0.05 < metrics["grad_norm"]
    assert {tensor.dtype for tensor in learner.tensors().values()} == {torch.float32}


def test_small_updates_add_up_in_bfloat16_as_in_float32_also_across_a_checkpoint(tmp_path):
    def movement(dtype):
        groups, learner = varied_groups()[:1], tiny.learner(tiny.model(), dtype=dtype, lr=1e-6)
        for step in range(1, 201):
            learner.update(groups, step)
            if step == 100:
                learner.save(tmp_path)
                learner = tiny.learner(tiny.model(), dtype=dtype, lr=1e-6)
                learner.restore(tmp_path)
        return math.hypot(*((learner.tensors()[n] - p).norm().item() for n, p in tiny.model().named_parameters()))

    assert movement(torch.bfloat16) == pytest.approx(movement(torch.float32), rel=0.05)


def test_a_perturbed_sampler_shows_in_the_gap():
    model = tiny.model()
    groups = tiny.sampled_groups(tiny.engine(model), temperature=0.8)
    assert tiny.learner(model, temperature=1.0).update(groups, 1)["logprob_gap"] > 0.05


def test_a_long_gradient_is_clipped():
    gradient, metrics = applied_gradient(tiny.learner(tiny.model(), max_grad_norm=0.01), varied_groups())
    assert metrics["grad_norm"] > 0.1
    assert torch.nn.utils.get_total_norm(gradient.values()).item() == pytest.approx(0.01, rel=1e-3)


def test_a_step_without_signal_changes_nothing_and_still_measures_the_gap():
    learner = tiny.learner(tiny.model())
    learner.update(varied_groups(), 1)  # leaves momentum that must not be applied
    before = copy.deepcopy(dict(learner.tensors()))
    metrics = learner.update(varied_groups()[2:], 2)
    assert (metrics["grad_norm"], metrics["informative_groups"]) == (0, 0)
    assert metrics["logprob_gap"] > 0
    assert all(torch.equal(before[name], tensor) for name, tensor in learner.tensors().items())


def test_a_non_finite_update_is_not_applied_and_leaves_no_trace():
    model, clean = tiny.model(), tiny.learner(tiny.model())
    learner = tiny.learner(model)
    with model.model.norm.weight.register_hook(lambda gradient: gradient * math.nan):
        assert math.isnan(learner.update(varied_groups(), 1)["grad_norm"])
    learner.update(varied_groups(), 2)
    clean.update(varied_groups(), 2)
    assert all(torch.equal(clean.tensors()[name], tensor) for name, tensor in learner.tensors().items())


def test_the_baseline_counts_episodes_within_each_group():
    def episode(reward, calls=1):
        return reward, [tiny.call([1], [2], [-1.0]) for _ in range(calls)]

    groups = [
        tiny.group([episode(1.0, calls=5), episode(None), episode(0.0)]),
        tiny.group([episode(7.0)]),
        tiny.group([episode(reward) for reward in (5.0, 6.0, 7.0)]),
    ]
    _, informative = assign_credit(groups)
    advantages = [episode.advantage for group in groups for episode in group.payload]
    assert advantages == pytest.approx([0.5**0.5, None, -(0.5**0.5), 0, -1, 0, 1], abs=1e-5)
    assert informative == pytest.approx(2 / 3)


def test_missing_log_probabilities_have_their_own_diagnosis():
    with pytest.raises(RunFailed, match="without their log-probabilities"):
        assign_credit([tiny.group([(1.0, [tiny.call([1], [2], [])])])])


def test_shared_tokens_and_episodes_without_advantage_are_not_computed():
    prompt, other = list(range(4, 24)), list(range(24, 44))
    answers = [(1.0, [5, 6, 1]), (1.0, [5, 6, 1]), (0.0, [5, 7, 1])]
    groups = [
        tiny.group([(reward, [tiny.call(prompt, tokens, [-1.0] * 3)]) for reward, tokens in answers]),
        tiny.group([(1.0, [tiny.call(other, tokens, [-1.0] * 3)]) for _, tokens in answers]),
    ]
    assert tiny.learner(tiny.model()).update(groups, 1)["packed_tokens"] == len(prompt) + len([5, 6, 7])


def test_a_prompt_beyond_the_budget_is_not_repeated_for_each_short_answer():
    calls = [tiny.call(list(range(100)), [answer, 1], [-1.0] * 2) for answer in range(8)]
    assert [len(pack.tokens) for pack in pack_calls(calls, 50, branching=True)] == [108]


def test_no_tensor_of_logits_outgrows_a_chunk_and_few_are_kept_for_the_backward_pass():
    vocabulary, length = 150_000, 480
    model, sizes, saved = tiny.model(vocab_size=vocabulary), [], []
    learner = tiny.learner(model)
    model.lm_head.register_forward_hook(lambda _, inputs, output: sizes.append(output.numel()))
    episodes = [(float(reward), [tiny.call([0], [5 + reward] * length, [-9.0] * length)]) for reward in range(2)]

    def note(tensor):
        saved.extend([tensor.numel()] if tensor.shape[-1:] == (vocabulary,) and len(tensor) != 32 else [])
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        learner.update([tiny.group(episodes)], 1)
    assert sum(sizes) > 8 * head.CHUNK_LOGITS
    assert max(sizes) <= head.CHUNK_LOGITS
    assert 0 < sum(saved) <= head.KEPT_CHUNKS * head.CHUNK_LOGITS < 2 * length * vocabulary
