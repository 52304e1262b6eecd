"""An awkward batch, and its gradient computed the slow and obvious way."""

import random
import statistics

import tiny
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from treadle.lm.model.loading import trainable

TEMPERATURE = 0.7


def varied_groups(longest=30):
    """Shared prefixes, repeated answers, several turns, a flat group, an excluded episode and a stale sampler."""
    rng = random.Random(0)

    def tokens(count):
        return [rng.randrange(tiny.VOCABULARY) for _ in range(count)]

    def call(context, sampled):
        return tiny.call(
            context, sampled, [-rng.uniform(2, 6) for _ in sampled], temperature=TEMPERATURE
        )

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
            advantage = (episode.reward - statistics.mean(rewards)) / (
                statistics.stdev(rewards) + 1e-6
            )
            losses = []
            for call in episode.calls:
                logprobs = tiny.stock_logprobs(stock, call.context, call.tokens, call.temperature)
                weight = (logprobs.detach() - torch.tensor(call.logprobs)).exp().clamp(max=2)
                losses.append(-weight * advantage * (logprobs - logprobs.detach()).exp())
                if reference:
                    gap = (
                        tiny.stock_logprobs(
                            reference, call.context, call.tokens, TEMPERATURE
                        ).detach()
                        - logprobs
                    )
                    losses[-1] = losses[-1] + kl_coef * (gap.exp() - gap - 1)
            loss, count = loss + torch.cat(losses).sum(), count + sum(map(len, losses))
    gradients = torch.autograd.grad(
        loss / count, list(trainable(stock).values()), materialize_grads=True
    )
    return dict(zip(trainable(stock), gradients, strict=True))


def applied_gradient(learner, groups):
    """The gradient as the optimiser gets it, and the step's metrics."""
    seen = {}
    with register_optimizer_step_pre_hook(
        lambda *_: seen.update({n: p.grad.clone() for n, p in learner.tensors().items()})
    ):
        metrics = tiny.update(learner, groups, 1)
    return seen, metrics


def assert_same(gradient, expected):
    got, want = (torch.cat([g[name].flatten() for name in expected]) for g in (gradient, expected))
    assert want.norm() > 0.01
    assert (got - want).abs().max() < 1e-5
    assert (got - want).norm() / want.norm() < 1e-5
