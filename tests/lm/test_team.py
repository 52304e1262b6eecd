"""Roles' credit and several policies' learners, against gradients that are worked out one row at a time."""

import random
from dataclasses import replace

import pytest
import tiny
import torch
from gradients import applied_gradient, assert_same, naive_gradient
from torch.optim.optimizer import register_optimizer_step_pre_hook

from treadle.lm.learner.multi_policy import MultiPolicyLearner
from treadle.lm.metrics.diagnoses import Diagnoses
from treadle.lm.settings import PolicySettings
from treadle.runtime.transfer.publisher import WeightPublisher
from treadle.runtime.transfer.receiver import WeightReceiver

POLICY_OF = {"solver": "a", "critic": "b", "helper": "b", "oracle": "frozen"}


def team_groups(policy_of=POLICY_OF, version=0, seed=0):
    """Roles repeat, some episodes lack one, and the critic has rewards of its own."""
    rng, groups = random.Random(seed), []

    def call(role):
        context, tokens = (
            [rng.randrange(tiny.VOCABULARY) for _ in range(rng.randint(2, 6))] for _ in range(2)
        )
        made = tiny.call(context, tokens, [-rng.uniform(2, 6) for _ in tokens], version)
        return replace(made, role=role, policy=policy_of.get(role, ""))

    casts = [
        "solver oracle critic solver",
        "critic solver helper",
        "helper solver",
        "solver critic critic helper",
    ]
    for _ in range(2):
        groups.append(tiny.group((rng.random(), list(map(call, cast.split()))) for cast in casts))
        for episode in groups[-1].payload:
            episode.role_rewards = {"critic": 100 * rng.random()}
    return groups


def as_plain_groups(groups, roles):
    """What a run without roles would have been given."""
    return [
        tiny.group(
            (episode.role_rewards["critic"] if role == "critic" else episode.reward, calls)
            for episode in group.payload
            if (calls := [call for call in episode.calls if call.role == role])
        )
        for group in groups
        for role in roles
    ]


def team(**own):
    settings = {"a": PolicySettings(), "b": PolicySettings(), "frozen": PolicySettings(frozen=True)}
    settings |= {name: PolicySettings(**values) for name, values in own.items()}
    models = {"a": "llama", "b": "qwen3"}
    return MultiPolicyLearner(
        lambda name: tiny.learner(tiny.model(models[name]), policy=name, max_grad_norm=1e9),
        settings,
        ["a", "b"],
        has_adapters=False,
    )


def copied(learner):
    return {name: tensor.detach().clone() for name, tensor in learner.tensors().items()}


def changed(before, after):
    return {name.split("/")[0] for name in before if not torch.equal(before[name], after[name])}


def test_roles_that_share_a_policy_each_have_their_own_baseline():
    groups = team_groups({})
    gradient, metrics = applied_gradient(tiny.learner(tiny.model(), max_grad_norm=1e9), groups)
    for group in groups:  # the oracle spoke in one episode, so it has no advantage; its tokens still count in the mean
        assert group.payload[0].role_advantages["oracle"] == 0
    plain = as_plain_groups(groups, ["solver", "critic", "helper"])
    oracles = [call for group in groups for call in group.payload[0].calls if call.role == "oracle"]
    plain.append(tiny.group((0.0, [call]) for call in oracles))
    assert_same(gradient, naive_gradient(tiny.model(), plain))
    shares = {role: metrics[f"role/{role}/gradient_share"] for role in POLICY_OF}
    assert sum(shares.values()) == pytest.approx(1)
    assert shares["oracle"] == 0
    assert min(shares["solver"], shares["helper"]) > 0


def test_a_policy_has_the_gradient_of_its_own_calls_alone_and_a_frozen_one_has_none():
    learner, groups, seen = team(), team_groups(), {}

    def note(*_):
        seen.update(
            {name: p.grad.clone() for name, p in learner.tensors().items() if p.grad is not None}
        )

    with register_optimizer_step_pre_hook(note):
        learner.accumulate(groups[:1], 1)
        update = learner.update(groups[1:], 1)
    metrics = update.metrics
    update.annotations[groups[0].lease.id].write_into(groups[0].payload)
    assert {name.split("/")[0] for name in learner.tensors()} == {"a", "b"}
    assert metrics["policy/b/groups"] == 2
    assert set(groups[0].payload[0].role_advantages) == {"solver", "critic"}
    for name, architecture, roles in (
        ("a", "llama", ["solver"]),
        ("b", "qwen3", ["critic", "helper"]),
    ):
        expected = naive_gradient(tiny.model(architecture), as_plain_groups(groups, roles))
        assert_same({key: seen[f"{name}/{key}"] for key in expected}, expected)


def test_a_rare_policy_waits_for_its_batch_through_a_checkpoint_and_holds_up_no_other(tmp_path):
    whole, resumed = (team(b={"prompts_per_step": 4}) for _ in range(2))
    start, first = copied(whole), whole.update(team_groups(), 1).metrics
    assert changed(start, copied(whole)) == {"a"}
    assert (first["policy/b/waiting"], first["policy/b/version"]) == (2, 0)
    without_b = team_groups(POLICY_OF | {"critic": "a", "helper": "a"}, version=1)
    whole.update(without_b, 2)
    whole.save(tmp_path)
    resumed.restore(tmp_path)
    for learner in (whole, resumed):
        last = learner.update(team_groups(version=2, seed=1), 3).metrics
        assert [last[f"policy/b/{key}"] for key in ("groups", "version", "staleness_max")] == [
            4,
            1,
            0,
        ]
        assert last["policy/a/version"] == 3
    assert changed(start, copied(whole)) == {"a", "b"}
    assert not changed(copied(whole), copied(resumed))


def test_a_group_from_a_checkpoint_is_not_taken_for_one_of_the_new_batch(tmp_path):
    first, resumed = (team(b={"prompts_per_step": 4}) for _ in range(2))
    first.update(team_groups(), 1)
    first.save(tmp_path)
    resumed.restore(tmp_path)
    groups = team_groups(version=1, seed=1)
    for lease_id, group in enumerate(groups):
        group.lease = replace(group.lease, id=lease_id)
    annotations = resumed.update(groups, 2).annotations
    assert len(annotations[0].roles) == len(annotations[1].roles) == 10


def test_each_policy_has_its_own_staleness_bound():
    learner = team(a={"staleness": 1})
    learner.update(team_groups(), 1)
    before, late = copied(learner), learner.update(team_groups(), 2).metrics
    assert changed(before, copied(learner)) == {"a"}
    assert (
        late["policy/a/staleness_max"],
        late["policy/b/dropped/stale"],
        late["policy/b/groups"],
    ) == (1, 2, 0)
    again = learner.update(
        team_groups(version=1), 3
    ).metrics  # b has not changed since that step, so these are fresh for it
    assert (again["policy/a/staleness_max"], again["policy/b/staleness_max"]) == (1, 0)


def test_past_versions_are_the_latest_snapshots_and_are_restored(tmp_path):
    learner, resumed = (
        team(rival={"past_of": "a", "past_every": 2, "past_versions": 2}) for _ in range(2)
    )
    key, history = "model.norm.weight", []
    for step in range(1, 8):
        learner.update(team_groups(version=step - 1, seed=step), step)
        history.append(copied(learner)[f"a/{key}"].tolist())
    learner.save(tmp_path)
    resumed.restore(tmp_path)
    assert [resumed.tensors()[f"rival#{place}/{key}"].tolist() for place in (0, 1)] == [
        history[3],
        history[5],
    ]


def test_a_policy_that_joins_late_reaches_workers():
    publisher, receiver, tensors = (
        WeightPublisher(torch.float32, 2),
        WeightReceiver(),
        {"a/w": torch.rand(5)},
    )
    for step, more in enumerate([{}, {"default/w": torch.rand(3)}, {"default/w": torch.rand(3)}]):
        (version,) = receiver.receive(
            [publisher.publish(step, tensors | more)], lambda _, key: publisher.read(key)
        )
        torch.testing.assert_close(dict(version.tensors), tensors | more)


@pytest.mark.parametrize(("share", "warnings"), [(0.95, 1), (0.8, 0)])
def test_a_role_that_dominates_is_named(share, warnings):
    said, line = [], {"grad_norm": 1.0, "informative_groups": 1, "truncated": 0, "logprob_gap": 0}
    watch = Diagnoses(said.append, {}, rows_per_step=1, is_task=True, total_steps=9)
    for _ in range(9):
        watch.observe_step(
            line | {"role/writer/gradient_share": share, "role/judge/gradient_share": 1 - share}
        )
    assert [text[:25] for text in said] == ["The role writer makes 95%"] * warnings


@pytest.mark.parametrize("advantage", ["whiten", "batch_std", "batch_advantage_std"])
def test_advantages_that_span_a_batch_keep_roles_apart(advantage):
    def advantages(scale, shift):
        groups = team_groups({})
        for episode in (episode for group in groups for episode in group.payload):
            episode.role_rewards["critic"] = scale * episode.role_rewards["critic"] + shift
        tiny.update(tiny.learner(tiny.model(), advantage=advantage), groups, 1)
        return [
            own
            for group in groups
            for episode in group.payload
            for own in episode.role_advantages.values()
        ]

    assert advantages(1, 0) == pytest.approx(advantages(10, 500), abs=1e-4)


def test_a_critic_learns_from_every_role_and_a_minibatch_has_whole_rows():
    seen = []

    def loss(logprobs, sampler_logprobs):
        seen.append(sorted(sampler_logprobs.tolist()))
        return logprobs

    learner = tiny.learner(tiny.model(), advantage="gae", minibatches=2, loss=loss)
    groups = team_groups({})
    metrics = learner.update(groups, 1).metrics
    for group, minibatch in zip(groups, seen, strict=True):
        calls = [call for episode in group.payload for call in episode.calls]
        assert minibatch == pytest.approx(sorted(value for c in calls for value in c.logprobs))
    rewards = [
        e.reward_of(call.role)
        for g in groups
        for e in g.payload
        for call in e.calls
        for _ in call.tokens
    ]
    assert metrics["value_loss"] == pytest.approx(
        sum(own**2 for own in rewards) / len(rewards) / 2, rel=0.05
    )
