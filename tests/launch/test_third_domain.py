"""A domain that Treadle does not have needs only its own code, and one entry in the registry.

This one learns which arm of a bandit pays, by REINFORCE.
"""

from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file

import treadle
from treadle.config.files import stored_values
from treadle.config.recipe import Recipe
from treadle.domains import registry
from treadle.domains.base import Domain, RunPlan
from treadle.domains.domain_type import DomainType
from treadle.provenance.run_folder import store_recipe
from treadle.runtime.groups import Codec, Group, Update
from treadle.runtime.reporting import Reporter
from treadle.runtime.rollouts import Activity
from treadle.runtime.source import RowSource

PULLS = 16
SCHEDULE = {"arms": 3, "steps": 20, "out": "run"}


class BanditRecipe(Recipe):
    arms: int


class BanditWorker:
    """Pulls arms for each lease. Only the last arm pays."""

    activity = Activity.SAMPLE
    saturated = False

    def __init__(self, weights):
        self.weights = weights
        self.leases = []

    def refresh_weights(self):
        self.version = self.weights.get()

    def start(self, lease):
        self.leases.append(lease)

    def poll(self):
        groups = [self.pull(lease) for lease in self.leases]
        self.leases = []
        return groups

    def pull(self, lease):
        probabilities = self.version.tensors["logits"].softmax(0)
        generator = torch.Generator().manual_seed(lease.order)
        arms = torch.multinomial(probabilities, PULLS, replacement=True, generator=generator)
        rewards = (arms == len(probabilities) - 1).float()
        payload = {"arms": arms.tolist(), "rewards": rewards.tolist()}
        return Group(lease, self.version.step, payload)

    def abort(self, lease, reason):
        """Nothing is left to abort, since each poll ends every lease."""

    def sleep(self):
        pass


class BanditLearner:
    def __init__(self, arms):
        self.logits = torch.zeros(arms, requires_grad=True)
        self.optimiser = torch.optim.SGD([self.logits], lr=1.0)

    def accumulate(self, groups, step):
        for group in groups:
            rewards = torch.tensor(group.payload["rewards"])
            logprobs = self.logits.log_softmax(0)[group.payload["arms"]]
            loss = -((rewards - rewards.mean()) * logprobs).mean()
            loss.backward()

    def update(self, groups, step):
        self.accumulate(groups, step)
        grad_norm = self.logits.grad.norm().item()
        self.optimiser.step()
        self.optimiser.zero_grad()
        return Update({"grad_norm": grad_norm})

    def tensors(self):
        return {"logits": self.logits.detach()}

    def save(self, folder):
        save_file(self.tensors(), folder / "logits.safetensors")

    def restore(self, checkpoint):
        if checkpoint:
            self.logits.data = load_file(checkpoint / "logits.safetensors")["logits"]

    def exports(self):
        return {"model": self.save}


class LoadedBandit:
    dtype = torch.float32
    info = None

    def __init__(self, arms):
        self.arms = arms

    def build_worker(self, weights):
        return BanditWorker(weights)

    def build_learner(self):
        return BanditLearner(self.arms)


def mean_reward(groups):
    rewards = torch.tensor([group.payload["rewards"] for group in groups])
    return {"reward": rewards.mean().item()}


class BanditDomain(Domain):
    recipe: BanditRecipe

    def __init__(self, recipe):
        self.recipe = recipe
        self.plan = RunPlan(
            groups_per_step=2,
            total_steps=recipe.steps,
            staleness=recipe.staleness,
            versions=1,
            eval_sets={},
            fixed_settings=["arms"],
            wants_threads=False,
        )

    def load(self, process_role, warn, stack):
        return LoadedBandit(self.recipe.arms)

    def build_source(self, worker, warn):
        return RowSource(1), worker

    def reporter(self, info, warn):
        return Reporter(
            metrics=mean_reward,
            records=lambda groups, step: [],
            codec=Codec(encode=dict, decode=dict),
            diagnose=lambda metrics: None,
        )

    def describe(self, info):
        return f"a bandit with {self.recipe.arms} arms"

    def store(self, folder, info, warn):
        values = stored_values(self.recipe)
        store_recipe(folder, self.recipe, values, {}, warn)
        return values


class BanditType(DomainType):
    recipe_class = BanditRecipe

    def recognises(self, values):
        return "arms" in values

    @contextmanager
    def open(self, recipe, folder, warn, later_stages):
        yield BanditDomain(recipe)


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(registry.DOMAINS, "bandit", f"{__name__}:BanditType")


def logits_of(run):
    return load_file(run.model_path / "logits.safetensors")["logits"]


def test_it_learns_through_the_real_loop():
    run = treadle.train(**SCHEDULE)
    assert run.metrics[0]["reward"] < 0.6
    assert run.metrics[-1]["reward"] > 0.8
    assert logits_of(run).argmax() == 2


def test_it_resumes_as_if_it_had_not_stopped():
    treadle.train(**SCHEDULE | {"steps": 5})
    resumed = treadle.resume("run", steps=SCHEDULE["steps"])
    whole = treadle.train(**SCHEDULE | {"out": "whole"})
    assert torch.equal(logits_of(resumed), logits_of(whole))


def test_a_resume_cannot_change_its_fixed_settings():
    treadle.train(**SCHEDULE | {"steps": 1})
    with pytest.raises(treadle.UserError, match="was started with arms = 3"):
        treadle.resume("run", arms=4)


def test_a_command_that_it_lacks_says_so():
    with pytest.raises(treadle.UserError, match="This kind of run has no check"):
        treadle.check(**SCHEDULE)
