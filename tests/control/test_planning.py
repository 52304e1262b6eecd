"""The search against problems whose optima are known, and whole runs of mpc and world_model."""

import copy
import itertools
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys

import treadle
from treadle.control.planning.search import Search
from treadle.control.planning.world_model import Outcome
from treadle.control.spaces import PAST_STEPS, SOLO

# A mass that is pushed along a line. Its state is its position and its speed.
MOTION = np.array([[1, 0.5], [0, 1]])
PUSH = np.array([[0.125], [0.5]])
EFFORT = 0.5
SMALL = {"hidden": [32, 32], "minibatch_size": 32, "lr": 3e-3}
QUICK = {**SMALL, "algorithm": "mpc", "plan_horizon": 4, "plan_samples": 32, "learning_starts": 50}


def least_cost(state, steps, gamma=1.0):
    """Riccati's recursion, for a cost of position² + speed² + EFFORT * push² in each step."""
    costs = np.zeros((2, 2))
    for _ in range(steps):
        later = gamma * costs
        gain = np.linalg.solve(EFFORT + PUSH.T @ later @ PUSH, PUSH.T @ later @ MOTION)
        costs = np.eye(2) + MOTION.T @ later @ (MOTION - PUSH @ gain)
    return state @ costs @ state


class KnownMass:
    """The true model, with an actor that never pushes and a critic that knows nothing."""

    discount = torch.tensor(0.9)

    def propose(self, states):
        return torch.zeros(len(states), 1)

    def next_states(self, states, actions):
        return states @ torch.tensor(MOTION.T).float() + actions @ torch.tensor(PUSH.T).float()

    def outcome(self, states, actions, next_states):
        costs = states.square().sum(1) + EFFORT * actions.square().sum(1)
        return Outcome(-costs, torch.ones(len(states)))

    def values(self, states):
        return torch.zeros(len(states))


@pytest.mark.parametrize("state", [(1.0, 0.0), (-0.5, 0.8), (0.3, 0.4)])
def test_the_search_comes_near_the_optimum_of_a_linear_quadratic_problem(state):
    plan = Search(6, 256, 1)(KnownMass(), torch.tensor([state]), torch.zeros(6, 1))
    cost = 0
    reached = np.array(state)
    for step, push in enumerate(plan.actions[:, 0].numpy()):
        cost += 0.9**step * (reached @ reached + EFFORT * push @ push)
        reached = MOTION @ reached + PUSH @ push
        assert plan.states[step, 0].numpy() == pytest.approx(reached, abs=1e-5)
    assert -plan.scores.item() == pytest.approx(cost, rel=1e-5)
    assert cost == pytest.approx(least_cost(np.array(state), 6, gamma=0.9), rel=0.03)


class Cliff(KnownMass):
    """Each step pays its position. Beyond 1 the episode ends, and a prize for lasting is lost."""

    def outcome(self, states, actions, next_states):
        return Outcome(next_states[:, 0], (next_states[:, 0] < 1).float())

    def values(self, states):
        return torch.full((len(states),), 100.0)


def test_a_plan_goes_up_to_a_termination_and_not_beyond():
    plan = Search(6, 256, 1)(Cliff(), torch.zeros(1, 2), torch.zeros(6, 1))
    assert 0.8 < plan.states[:, 0, 0].max() < 1


def test_the_rest_of_the_last_plan_is_kept_if_nothing_better_is_found():
    state = torch.tensor([[1.0, 0.0]])
    good = Search(6, 2048, 1)(KnownMass(), state, torch.zeros(6, 1))
    search = Search(6, 8, 1)
    assert search(KnownMass(), state, torch.zeros(6, 1)).scores < good.scores - 0.01
    assert search(KnownMass(), state, good.actions[:, 0]).scores >= good.scores - 1e-5


class Mass(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, unit=1.0):
        self.unit = unit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-0.7, 0.7, 2)
        self.time = 0
        return self.unit * self.state, {}

    def step(self, action):
        cost = self.state @ self.state + EFFORT * action @ action
        self.state = MOTION @ self.state + PUSH @ action
        self.time += 1
        return self.unit * self.state, -self.unit * cost, False, self.time == 10, {}


def cost_over_the_least(policy, unit=1.0):
    env = Mass(unit)
    cost = 0
    least = 0
    for seed in range(10):
        observation, _ = env.reset(seed=seed)
        least += least_cost(env.state, 10)
        policy.reset()
        for _ in range(10):
            observation, reward, *_ = env.step(policy.act(observation))
            cost -= reward / unit
    return cost / least


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("mpc") / "run"
    return treadle.train(env=Mass, env_args={"unit": 1000}, env_steps=400, out=out, **QUICK)


@pytest.mark.slow
def test_mpc_comes_near_the_optimum_in_any_units(run):
    assert cost_over_the_least(treadle.load(run), unit=1000) < 1.15
    assert not run.metrics[-1]["uses_lags"]


class Echo(gym.Env):
    """It shows the action of two steps before, and pays as much."""

    observation_space = gym.spaces.Box(0, 4, (1,))
    action_space = gym.spaces.Box(0, 4, (1,))

    def reset(self, *, seed=None, options=None):
        self.actions = [np.zeros(1, np.float32)] * 2
        return self.actions[0], {}

    def step(self, action):
        self.actions.append(action)
        return self.actions[-3], float(self.actions[-3][0]), False, len(self.actions) == 12, {}


@pytest.mark.slow
def test_a_dead_time_is_found_and_planned_for():
    run = treadle.train(env=Echo, env_steps=150, lags=3, eval_episodes=1, **QUICK)
    assert run.metrics[-1]["uses_lags"]
    assert run.metrics[-1]["eval_reward"] > 0.95 * 8 * 4


@pytest.mark.slow
def test_the_delivered_policy_acts_as_it_was_scored(run):
    scored = run.metrics[-1]["eval_reward"]
    evaluated = treadle.evaluate(run, env=Mass, env_args={"unit": 1000}, episodes=10)
    assert evaluated["reward"] == pytest.approx(scored, rel=1e-7)

    class Loaded:
        def __init__(self):
            policy.reset()

        def __call__(self, observation):
            return policy.act(observation)

    policy = treadle.load(run)
    played = treadle.evaluate(Loaded, env=Mass, env_args={"unit": 1000}, episodes=10)
    assert played["reward"] == evaluated["reward"]


@pytest.mark.slow
def test_actions_depend_on_the_episodes_own_observations_alone(run):
    episodes = np.random.default_rng(0).uniform(-500, 500, (4, 3, 2))
    policy = treadle.load(run)
    together = np.array([policy.act(batch) for batch in episodes])
    for alone in (policy, copy.deepcopy(policy)):
        alone.reset()
        assert np.array_equal([alone.act(seen) for seen in episodes[:, 1]], together[:, 1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tolerance", "push", "searches"), [(0, 0, 4), (0.5, 0, 2), (0.5, 1, 4), (100, 1, 2)]
)
def test_a_plan_is_kept_while_the_state_follows_it(run, tolerance, push, searches):
    policy = treadle.load(run)
    policy.actors[SOLO].tolerance = tolerance
    env = Mass(1000)
    observation, _ = env.reset(seed=0)
    for step in range(4):
        action = policy.act(observation)
        env.state[1] += push * (-1) ** step
        observation, *_ = env.step(action)
    assert policy.actors[SOLO].searches == searches


@pytest.mark.slow
def test_a_planner_is_not_exported(run):
    with pytest.raises(treadle.UserError, match="A policy of mpc plans its actions"):
        treadle.export(run)


def logged_pushes():
    """A table without rewards."""
    env = Mass()
    generator = np.random.default_rng(0)
    rows = []
    for episode, step in itertools.product(range(40), range(6)):
        if step == 0:
            env.reset(seed=episode)
        action = generator.uniform(-1, 1, 1)
        rows.append({"episode": episode, "observation": list(env.state), "action": action[0]})
        env.step(action)
    return rows


@pytest.mark.slow
def test_dynamics_are_learned_from_a_log_without_rewards_and_passed_on():
    pretraining = {"algorithm": "world_model", "data": logged_pushes(), "steps": 10}
    with pytest.raises(treadle.UserError, match=r"columns.reward=\[\]"):
        treadle.train(env=Mass, **SMALL, **pretraining)
    pretraining["columns"] = {"reward": []}
    with pytest.raises(treadle.UserError, match="no column for the reward"):
        treadle.train(env=Mass, **pretraining | {"algorithm": "iql"})

    # The second stage learns nothing, so what it knows comes from the first.
    stages = [pretraining, {"algorithm": "mpc", "steps": 1, "lr": 0, "eval_episodes": 0}]
    actor = treadle.load(treadle.train(env=Mass, stages=stages, **SMALL)).actors[SOLO]
    states, actions = torch.rand(50, 3, generator=torch.manual_seed(0)).sub(0.5).split(2, 1)
    at_rest = {PAST_STEPS: torch.zeros(50, 8, 3)}
    predicted = actor.next_states(actor.encoder({"observation": states, **at_rest}), actions)
    real = actor.encoder({"observation": KnownMass().next_states(states, actions), **at_rest})
    assert (predicted - real)[:, :2].abs().mean() < 0.05


@pytest.mark.slow
def test_a_log_without_rewards_is_not_taken_for_rewards_of_zero():
    log = [{"episode": 0, "observation": 1.0, "action": step % 3 - 1.0} for step in range(300)]
    run = treadle.train(
        env=partial(toys.Constant, continuous=True),
        data=log,
        columns={"reward": []},
        **QUICK | {"gamma": 0.5, "tau": 0.5, "env_steps": 150, "eval_episodes": 0},
    )
    assert run.metrics[-1]["value"] == pytest.approx(2, rel=0.05)


@pytest.mark.slow
def test_a_termination_is_foreseen_from_a_table_that_does_not_say_what_it_led_to():
    generator = np.random.default_rng(0)
    rows = []
    place = 0.0
    for action in generator.uniform(-1, 1, 1500):
        falls = abs(place + 0.5 * action) > 1
        rows.append({"obs": place, "action": action, "reward": -int(falls), "done": falls})
        place = 0.0 if falls else place + 0.5 * action
    run = treadle.train(algorithm="world_model", data=rows, lags=0, steps=12, **SMALL)

    actor = treadle.load(run).actors[SOLO]
    places = 0.5 + 0.5 * torch.rand(500, 1, generator=torch.manual_seed(0))
    actions = torch.rand(500, 1, generator=torch.manual_seed(1))
    states = actor.encoder({"observation": places})
    predicted = actor.next_states(states, actions)
    falls = (places + 0.5 * actions > 1)[:, 0]
    is_foreseen = actor.outcome(states, actions, predicted).goes_on == 0
    real = actor.encoder({"observation": places + 0.5 * actions})
    assert (is_foreseen == falls).float().mean() > 0.95
    assert (predicted - real)[~falls].abs().mean() < 0.05


class Lamp(gym.Env):
    """One of three columns of a picture is bright, and has to be named."""

    observation_space = gym.spaces.Box(0, 255, (3, 3), np.uint8)
    action_space = gym.spaces.Discrete(3, start=5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.column = self.np_random.integers(3)
        self.picture = np.tile(np.uint8(255) * (np.arange(3) == self.column), (3, 1))
        return self.picture, {}

    def step(self, action):
        return self.picture, float(action == 5 + self.column), True, False, {}


@pytest.mark.slow
def test_mpc_makes_choices_from_pictures():
    run = treadle.train(env=Lamp, env_steps=150, update_ratio=2, **QUICK)
    assert run.metrics[-1]["eval_reward"] == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": toys.Masked}, "mpc cannot foresee which actions a mask will allow"),
        ({"env": toys.Aim, "privileged": "secret"}, "privileged does not apply to mpc"),
        ({"env": Mass, "algorithm": "sac", "plan_horizon": 3}, "choose from mpc, world_model"),
    ],
)
def test_what_cannot_be_planned_is_refused(settings, message):
    with pytest.raises(treadle.UserError, match=message):
        treadle.train(**{"algorithm": "mpc"} | settings)
