"""The learner's gradient under other methods than GRPO's, against one row at a time through stock transformers."""

import copy
import math
from dataclasses import replace
from statistics import fmean, stdev

import pytest
import tiny
import torch
from gradients import applied_gradient, assert_same, naive_gradient, varied_groups
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

import treadle
from treadle.lm.model.loading import trainable
from treadle.lm.trajectory import Origin, kept
from treadle.tasks.rewards.scores import Turn


def logprobs_of(stock, call):
    return tiny.stock_logprobs(stock, call.context, call.tokens, call.temperature)


def entropies_of(stock, call):
    logits = stock(torch.tensor([call.context + call.tokens])).logits[0, len(call.context) - 1 : -1]
    return torch.distributions.Categorical(logits=logits / call.temperature).entropy()


def weighted(stock, call):
    logprobs = logprobs_of(stock, call)
    return -(logprobs.detach() - torch.tensor(call.logprobs)).exp().clamp(max=2) * logprobs


def gradient_of(stock, loss):
    return dict(
        zip(
            trainable(stock),
            torch.autograd.grad(loss, list(trainable(stock).values())),
            strict=True,
        )
    )


def centred(group):
    return [
        (episode, episode.reward - fmean(own.reward for own in kept(group)))
        for episode in kept(group)
    ]


def standardised(group):
    return [
        (episode, value / (stdev(own.reward for own in kept(group)) + 1e-6))
        for episode, value in centred(group)
    ]


def learned(groups, model=None, **settings):
    return applied_gradient(
        tiny.learner(model or tiny.model(), max_grad_norm=1e9, **settings), groups
    )


@pytest.mark.parametrize("pack_tokens", [1, 999])
@pytest.mark.parametrize("algorithm", ["dr_grpo", "rloo", "gspo", "lite_ppo", "scale_rl"])
def test_presets(algorithm, pack_tokens):
    stock, groups, loss = tiny.model(), varied_groups(), 0
    everyone = [pair for group in groups for pair in centred(group)]
    count, tokens = len(everyone), sum(episode.tokens for episode, _ in everyone)
    for group in groups:
        rewards, own_tokens = (
            [own.reward for own in kept(group)],
            sum(own.tokens for own in kept(group)),
        )
        for episode, advantage in centred(group):
            scale = {
                "dr_grpo": 1 / (count * 40),
                "rloo": len(rewards) / (len(rewards) - 1) / count,
                "gspo": 1 / (stdev(rewards) + 1e-6) / episode.tokens / count,
                "lite_ppo": 1 / stdev(own.reward for own, _ in everyone) / tokens,
                "scale_rl": 1 / stdev(value for _, value in everyone) / own_tokens / len(groups),
            }[algorithm]
            loss += scale * advantage * sum(weighted(stock, call).sum() for call in episode.calls)
    assert_same(
        learned(groups, algorithm=algorithm, pack_tokens=pack_tokens)[0], gradient_of(stock, loss)
    )


def test_later_optimiser_steps_clip_against_the_weights_before_the_first():
    model, groups, seen = tiny.model(), varied_groups()[:2], []
    start, stock = copy.deepcopy(model), copy.deepcopy(model)
    learner = tiny.learner(model, max_grad_norm=1e9, lr=0.01, minibatches=2, update_epochs=2)

    def note(*_):
        seen.append(
            (
                copy.deepcopy(model.state_dict()),
                {n: p.grad.clone() for n, p in learner.tensors().items()},
            )
        )

    with register_optimizer_step_pre_hook(note):
        assert 0 < learner.update(groups, 1).metrics["clipped_tokens"] < 1
    for group, (weights, gradient) in zip(groups * 2, seen, strict=True):
        stock.load_state_dict(weights)
        losses = []
        for episode, advantage in standardised(group):
            for call in episode.calls:
                old = logprobs_of(start, call).detach()
                ratio, weight = (
                    (logprobs_of(stock, call) - old).exp(),
                    (old - torch.tensor(call.logprobs)).exp(),
                )
                clipped = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2))
                losses.append(weight.clamp(max=2) * clipped)
        assert_same(gradient, gradient_of(stock, torch.cat(losses).mean()))


@pytest.mark.parametrize("architecture", ["llama", "gemma"])
def test_the_entropy_bonus_reaches_groups_without_an_advantage(architecture):
    stock, groups = tiny.model(architecture), varied_groups()
    calls = [call for group in groups for episode in kept(group) for call in episode.calls]
    bonus = gradient_of(
        stock, -0.3 * torch.cat([entropies_of(stock, call) for call in calls]).mean()
    )
    expected = {name: own + bonus[name] for name, own in naive_gradient(stock, groups).items()}
    assert_same(learned(groups, tiny.model(architecture), entropy_coef=0.3)[0], expected)


def test_only_the_calls_with_the_highest_entropy_are_trained():
    stock, (group,) = tiny.model(), varied_groups()[1:2]
    calls = [
        (call, advantage) for episode, advantage in standardised(group) for call in episode.calls
    ]
    highest = sorted(calls, key=lambda pair: entropies_of(stock, pair[0]).mean())[2:]
    loss = torch.cat([advantage * weighted(stock, call) for call, advantage in highest]).mean()
    assert_same(learned([group], high_entropy_share=0.5)[0], gradient_of(stock, loss))


@pytest.mark.parametrize("architecture", ["gpt2", "hybrid", "stock"])
def test_distillation_follows_the_teachers_log_ratio_and_no_reward(architecture):
    stock, teacher, groups = (
        tiny.model(),
        tiny.model(architecture).requires_grad_(False),
        varied_groups(),
    )
    calls = [call for group in groups for episode in kept(group) for call in episode.calls]
    own, supervised_tokens = (
        torch.cat([logprobs_of(model, call) for call in calls]) for model in (stock, teacher)
    )
    loss = (own - supervised_tokens).detach() * own
    assert_same(
        learned(groups, algorithm="distill", teacher=teacher)[0], gradient_of(stock, loss.mean())
    )


def test_one_batch_can_mix_temperatures_supervision_shaping_and_masks():
    stock, (group, other, _) = tiny.model(), varied_groups()
    hot, masked, gone, shaped, plain = group.payload
    hot.calls, masked.masked, gone.left_out, shaped.shaping = (
        [replace(hot.calls[0], temperature=1.3)],
        True,
        True,
        -2,
    )
    other.payload = [replace(other.payload[0], origin=Origin.SUPERVISED, given_advantage=1.0)]
    rewards = [1.0, 0.2, 0.5 - 2, 0.9]
    losses = [
        (reward - fmean(rewards)) / stdev(rewards) * weighted(stock, episode.calls[0])
        for episode, reward in ((hot, 1.0), (shaped, -1.5), (plain, 0.9))
    ]
    imitation = torch.cat([-logprobs_of(stock, call) for call in other.payload[0].calls])
    gradient, metrics = learned([group, other])
    assert metrics["supervised_loss"] == pytest.approx(imitation.mean().item(), abs=1e-5)
    assert_same(gradient, gradient_of(stock, torch.cat([*losses, imitation]).mean()))


@pytest.mark.parametrize("update_epochs", [1, 2])
def test_a_call_without_sampler_log_probabilities_counts_as_the_learners_own(update_epochs):
    def gradient_with(changes, origin=Origin.SAMPLED):
        group = varied_groups()[0]
        for episode in group.payload:
            episode.origin = origin
            episode.calls = [replace(call, **changes(call)) for call in episode.calls]
        return learned([group], update_epochs=update_epochs)

    stock = tiny.model()
    expected, _ = gradient_with(lambda call: {"logprobs": logprobs_of(stock, call).tolist()})
    gradient, metrics = gradient_with(lambda call: {"logprobs": []}, origin="foreign")
    assert_same(gradient, expected)
    assert metrics["logprob_gap"] is None


@pytest.mark.parametrize("key", ["loss", "correction", "kl_estimator"])
def test_the_term_that_is_not_finite_is_the_one_that_is_named(key):
    def faulty(logprobs):
        # Its value is zero. A correction has no gradient, so there the value must be at fault.
        zeros = (logprobs - logprobs.detach()).sqrt()
        return 1 / zeros if key == "correction" else zeros

    learner = tiny.learner(tiny.model(), kl_coef=0.1, **{key: faulty})
    with pytest.raises(treadle.RunFailed, match=f"The {key} function faulty gave a value or a"):
        learner.update(varied_groups(), 1)


def test_the_critic_learns_returns_and_its_values_make_the_advantages(tmp_path):
    """Its first version is fitted while the policy stands still. Then the checkpoint's critic is run by hand."""
    groups, options = varied_groups()[1:2], {"gae": {"gae_lambda": 0.5, "whitened": False}}
    winner = groups[0].payload[0]
    winner.turns, winner.calls[1] = {0: Turn(0.5)}, replace(winner.calls[1], forced=[1, 4])
    settings = {"algorithm": "ppo", "lr": 0, "method_options": options, "max_grad_norm": 1e9}
    learner = tiny.learner(tiny.model(), critic_lr=0.003, **settings)
    metrics = [learner.update(groups, step).metrics for step in range(1, 41)]
    assert metrics[0]["value_loss"] == pytest.approx(0.5 * (6 * 1.5**2 + 3) / 14)
    assert metrics[-1]["explained_variance"] > 0.7

    learner.save(tmp_path)
    saved, critic, stock, losses = (
        load_file(tmp_path / "critic/rank-00000.safetensors"),
        tiny.model(),
        tiny.model(),
        [],
    )
    for name, parameter in critic.named_parameters():
        parameter.data = saved[f"weight/{name}"].view_as(parameter)
    for episode in kept(groups[0]):
        steps = []  # the loss, value and reward of each chosen token
        for index, call in enumerate(episode.calls):
            row = torch.tensor([call.context + call.tokens])
            states = critic.model(row).last_hidden_state[0, len(call.context) - 1 : -1]
            values = states @ saved["weight/value_head.weight"] + saved["weight/value_head.bias"]
            steps += [
                [loss, value.item(), 0]
                for loss, value, chosen in zip(
                    weighted(stock, call), values, call.chosen, strict=True
                )
                if chosen
            ]
            steps[-1][2] += episode.turns[index].reward if index in episode.turns else 0
        steps[-1][2] += episode.reward
        advantage = next_value = 0
        for loss, value, reward in reversed(steps):
            advantage, next_value = reward + next_value - value + 0.5 * advantage, value
            losses.append(advantage * loss)
    restored = tiny.learner(model := tiny.model(), **settings)
    restored.restore(tmp_path)
    gradient = {}
    with register_optimizer_step_pre_hook(
        lambda *_: gradient.update(
            {n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None}
        )
    ):
        restored.update(groups, 41)
    assert_same(gradient, gradient_of(stock, torch.stack(losses).mean()))


def test_saos_critic_takes_two_steps_and_spares_its_attention(tmp_path):
    learner = tiny.learner(tiny.model("qwen3"), algorithm="sao")
    learner.update(varied_groups(), 1)
    learner.save(tmp_path)
    saved = load_file(tmp_path / "critic/rank-00000.safetensors")
    assert not any("self_attn" in name or "lm_head" in name for name in saved)
    assert saved[
        "exp_avg/model.layers.0.mlp.up_proj.weight"
    ].any()  # the first step, from a zero head, cannot reach it


def test_a_users_loss_may_couple_a_sequences_tokens_and_sees_calls_without_an_advantage():
    def loss(logprobs, sequences):
        return (
            torch.zeros_like(logprobs).index_add(0, sequences, logprobs)[sequences].square() / 100
        )

    stock, groups = tiny.model(), varied_groups()
    episodes = [episode for group in groups for episode in kept(group)]
    means = [
        sum(
            len(call.tokens) * logprobs_of(stock, call).sum().square() / 100
            for call in episode.calls
        )
        / episode.tokens
        for episode in episodes
    ]
    gradient, _ = learned(
        groups, loss=loss, correction="none", aggregation="episode_mean", pack_tokens=30
    )
    scale = torch.nn.utils.get_total_norm(gradient.values())
    assert_same(
        {n: g / scale for n, g in gradient.items()},
        gradient_of(stock, sum(means) / len(means) / scale),
    )


@pytest.mark.parametrize(
    ("update_epochs", "kind"), [(1, treadle.RunFailed), (2, treadle.UserError)]
)
def test_a_loss_that_turns_non_finite_is_named_and_only_whole_versions_can_be_saved(
    update_epochs, kind
):
    calls = iter([1.0] * (update_epochs - 1) + [math.nan])

    def shaky(logprobs):
        return logprobs * next(calls)

    learner = tiny.learner(tiny.model(), loss=shaky, update_epochs=update_epochs)
    with pytest.raises(
        kind, match="The loss function shaky gave a value or a gradient that is not finite"
    ):
        learner.update(varied_groups(), 1)
    assert all(tensor.isfinite().all() for tensor in learner.tensors().values())
