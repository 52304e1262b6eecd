"""An action never changes by more than `max_action_change`, and users see only whole actions."""

from fractions import Fraction

import gymnasium as gym
import minari
import numpy as np
import pettingzoo
import pytest
import toys
from runs import same_checkpoints, warned

import treadle
from treadle.cli.main import main
from treadle.control.c_export.compiled import CompiledPolicy
from treadle.control.envs.previous_actions import with_previous_actions
from treadle.control.envs.trial import inspect_env
from treadle.control.logged_moves import with_moves
from treadle.control.logs.reading import read_log
from treadle.control.rate_limit import actions_for_env, with_rate_limit
from treadle.control.settings import EnvSettings, LogSettings
from treadle.control.spaces import PREVIOUS_ACTION, SOLO, Team, select

LIMIT = [100.1, 0.3]
QUICK = {"hidden": [8], "num_envs": 2, "rollout_steps": 8, "eval_episodes": 1, "steps": 2}
REPLAY = {"learning_starts": 8, "minibatch_size": 8, "replay_size": 50, "update_ratio": 0.25}
VALVES = f"{toys.__file__}:Valves"
STRICT = {"env": VALVES, "env_args": {"limit": LIMIT}, "max_action_change": LIMIT}


def wide_open(observation):
    assert observation.shape == (2,)
    return [3000, 5]


def train(**settings):
    return treadle.train(**QUICK | STRICT | {"out": "run"} | settings)


def limited_team(actions, limit):
    return with_rate_limit(Team.of(gym.spaces.Discrete(2), actions, [], masked=False), limit)


@pytest.mark.parametrize(
    ("low", "high", "dtype", "limit"),
    [
        (0, 30000, np.float32, 0.1),
        (-1, 1, np.float32, 0.3),
        (-np.inf, np.inf, np.float64, 0.7),
        (-10, 10, np.float16, 0.1),
    ],
)
def test_rounding_never_takes_a_move_beyond_the_limit(low, high, dtype, limit):
    space = limited_team(gym.spaces.Box(low, high, (1,), dtype), [limit]).actions
    generator = np.random.default_rng(0)
    previous = generator.uniform(max(low, -1e5), min(high, 1e5), (2000, 1)).astype(dtype)
    moves = generator.choice([-7.0, -1.0, 1.0, 7.0], previous.shape)
    actions = actions_for_env(space, moves, {PREVIOUS_ACTION: previous.astype(np.float32)})
    changes = [
        abs(Fraction(new) - Fraction(old))
        for new, old in zip(actions[:, 0].tolist(), previous[:, 0].tolist(), strict=True)
    ]
    assert 0.99 * limit < max(changes) <= Fraction(limit)


@pytest.mark.parametrize("limit", [0.5, 8, 100])
def test_a_head_can_make_the_largest_move_from_anywhere_and_at_0_settles_in_the_middle(limit):
    space = limited_team(gym.spaces.Box(10, 20, (1,)), [limit]).actions
    seen = {PREVIOUS_ACTION: np.linspace(10, 20, 21, dtype=np.float32)[:, None]}
    previous = seen[PREVIOUS_ACTION]
    for sign in (-1, 1):
        actions = actions_for_env(space, np.full((21, 1), sign), seen)
        assert actions == pytest.approx((previous + sign * limit).clip(10, 20), abs=1e-4)
    idle = actions_for_env(space, np.zeros((21, 1)), seen)
    assert ((idle - 15) * (previous - 15) > -1e-4).all()
    assert (abs(idle - 15) <= 0.91 * abs(previous - 15)).all()


def test_the_previous_action_is_the_one_taken_and_rests_when_an_episode_starts():
    factory = inspect_env(EnvSettings(env=toys.Valves, env_args={"seized": True}))
    teams = {SOLO: with_rate_limit(factory.teams[SOLO], LIMIT)}
    envs = with_previous_actions(factory.make(1), teams)
    seen = [envs.reset(0)[SOLO][PREVIOUS_ACTION][0, 0]]
    for time in range(1, 7):
        steps, _ = envs.step({SOLO: np.float32([[2000 + time, 0]])})
        seen.append(steps[SOLO].observations[PREVIOUS_ACTION][0, 0])
    assert seen == [1000, 2001, 2002, 3000, 2004, 2005, 1000]
    assert steps[SOLO].final_observations[PREVIOUS_ACTION].tolist() == [[2006, 0]]


def test_a_logs_actions_become_the_moves_that_were_made():
    rows = {"episode": [0, 0, 0, 1, 1], "obs": [0] * 5, "action": [4, 5, 9, 2, 1]}
    log = read_log(LogSettings(data=rows, action_range=[0, 10]), None, [], imitates=True)
    team = with_rate_limit(log.team, [2])
    fragment = with_moves(log.fragment, team)
    assert fragment.observations[PREVIOUS_ACTION][:-1].ravel() == pytest.approx([4, 4, 5, 2, 2])
    # An actor that chose these would act as the log did, as far as the limit allows.
    seen = select(fragment.observations, slice(-1))
    repeated = actions_for_env(team.actions, fragment.actions[:, 0], seen)
    assert repeated.ravel() == pytest.approx([4, 5, 7, 2, 1], abs=1e-4)
    assert fragment.finals[PREVIOUS_ACTION].ravel() == pytest.approx([9, 1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "ppo", "recurrent": True},
        {"algorithm": "impala", "env_args": {"limit": LIMIT, "seized": True}},
        {"algorithm": "distill", "teacher": wide_open},
        {"algorithm": "sac", "guide": wide_open, **REPLAY},
        {"algorithm": "td3", "env_args": {"limit": LIMIT, "seized": True}, **REPLAY},
        {"algorithm": "mrq", **REPLAY, "learning_starts": 100},
    ],
    ids=lambda settings: settings["algorithm"],
)
def test_every_algorithm_keeps_the_limit_in_training_and_evaluation(settings):
    """The environment raises at a larger move."""
    run = train(**settings)
    assert np.isfinite(run.metrics[-1]["grad_norm"])
    if "guide" in settings:
        # The drain opens by 0.3 in each of six steps.
        assert run.metrics[1]["reward"] == pytest.approx(0.3 * 21, rel=1e-4)
    assert treadle.evaluate(run, episodes=2, noise=0.5)["episodes"] == 2


@pytest.fixture
def opener():
    """This run's policy has learned to open both valves."""
    return train(algorithm="distill", teacher=wide_open, lr=0.05, steps=6, out="opener")


@pytest.mark.slow
def test_a_loaded_policy_acts_as_it_was_recorded_and_starts_from_a_given_position(opener):
    treadle.evaluate(opener, episodes=1, record="log")
    (episode,) = minari.MinariDataset("log/data")
    policy = treadle.load(opener)
    actions = [policy.act(observation) for observation in episode.observations[:-1]]
    assert np.array(actions) == pytest.approx(episode.actions)
    assert episode.actions[-1, 0] > 1400

    seen = episode.observations[0]
    policy.reset([2000, -7])
    with pytest.raises(treadle.UserError, match="nan"):
        policy.act([np.nan, 0])
    assert (abs(policy.act(seen) - [2000, -3]) <= LIMIT).all()
    policy.reset([[1500, 0], [2500, 4]])
    assert (abs(policy.act(np.array([seen, seen])) - [[1500, 0], [2500, 4]]) <= LIMIT).all()
    with pytest.raises(treadle.UserError, match="2 positions, and this batch has 1"):
        policy.act(seen)
    for position in ([np.nan, 0], [1, 2, 3], "open"):
        with pytest.raises(treadle.UserError, match="is not an action"):
            policy.reset(position)


@pytest.mark.slow
def test_a_limited_run_is_a_model_a_guide_and_a_teacher(opener):
    warm = train(model=opener, max_action_change=[], lr=0, steps=1)
    assert [signal.max_change for signal in treadle.load(warm).outputs()] == LIMIT
    assert warm.metrics[0]["eval_reward"] == pytest.approx(
        treadle.evaluate(opener, episodes=1)["reward"]
    )

    plain = {"max_action_change": [], "env_args": {}}
    guided = train(guide=opener, algorithm="sac", **REPLAY, **plain, out="guided")
    assert 3 < guided.metrics[1]["reward"] <= 0.3 * 21
    train(teacher=opener, algorithm="distill", out="student")
    with pytest.raises(treadle.UserError, match="has no max_action_change"):
        train(model=guided, algorithm="sac", out="refused")
    with pytest.raises(treadle.UserError, match="max_action_change"):
        treadle.resume(opener, steps=7, teacher=wide_open, max_action_change=0.1)


@pytest.mark.slow
def test_a_deterministic_run_resumes_in_the_middle_of_its_episodes():
    settings = {"deterministic": True, "env_args": {"limit": LIMIT, "seized": True}}
    train(**settings, out="whole")
    resumed = treadle.resume(train(**settings, steps=1), steps=2)
    assert same_checkpoints("whole", "run")
    assert treadle.load(resumed).inputs() == treadle.load("whole").inputs()


@pytest.mark.slow
def test_a_policy_from_a_log_keeps_the_limit_that_its_controller_broke():
    treadle.evaluate(wide_open, env=toys.Valves, noise=0.5, episodes=3, record="log")
    settings = {"algorithm": "iql", "data": "log", "steps": 1, "updates_per_step": 1, "hidden": [8]}
    run = treadle.train(**STRICT, **settings, eval_episodes=1)
    assert warned(run, "changed by more than max_action_change")


class TwoValves(pettingzoo.ParallelEnv):
    possible_agents = ("left", "right")

    def __init__(self):
        self.envs = {agent: toys.Valves(LIMIT) for agent in self.possible_agents}

    def observation_space(self, agent):
        return toys.Valves.observation_space

    def action_space(self, agent):
        return toys.Valves.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return {agent: env.reset(seed=seed)[0] for agent, env in self.envs.items()}, {}

    def step(self, actions):
        outcomes = {agent: self.envs[agent].step(action) for agent, action in actions.items()}
        self.agents = [agent for agent, outcome in outcomes.items() if not outcome[3]]
        return [{agent: own[index] for agent, own in outcomes.items()} for index in range(5)]


@pytest.mark.slow
def test_each_agent_has_its_own_previous_action():
    policy = treadle.load(train(env=TwoValves, env_args={}, algorithm="mappo"))
    policy.reset({"left": [2500, 0]})
    actions = policy.act({"left": [0, 0], "right": [0, 0]})
    assert [actions["left"][0], actions["right"][0]] == pytest.approx([2500, 1000], abs=LIMIT[0])


@pytest.mark.parametrize(
    ("env", "limit", "message"),
    [
        ("CartPole-v1", 1, "needs Box actions"),
        (toys.Valves, "1,2,3", "has 3 values, and an action has 2"),
        (toys.Valves, 0, "greater than 0"),
        (toys.Valves, 1e-4, "rounding would swallow"),
    ],
)
def test_a_limit_that_cannot_be_kept_is_refused(env, limit, message):
    with pytest.raises(treadle.UserError, match=message):
        treadle.check(env=env, max_action_change=limit)


@pytest.mark.parametrize("start", [[0, 0], [2000], "open", [np.nan, 0]])
def test_an_initial_action_that_is_no_action_is_not_taken(start):
    def valves():
        env = toys.Valves()
        env.metadata["initial_action"] = start
        return env

    assert not inspect_env(EnvSettings(env=valves)).teams[SOLO].actions.initial


@pytest.mark.slow
def test_episodes_start_where_the_environment_says():
    """The environment raises if the first action is further than the limit from its start."""
    assert warned(train(out="untold", steps=1), "stand at [1000, 0]")
    start = [2000, 3]
    run = train(env_args={"limit": LIMIT, "start": start}, eval_env_args={"start": [1500, -2]})
    assert not warned(run, "stand at")
    for path in ("run", "untold"):
        treadle.evaluate(path, env_args={"start": [2800, 1]}, episodes=2)

    policy = treadle.load(run)
    action = policy.act([0, 0])
    assert (abs(action - start) <= LIMIT).all()
    program = CompiledPolicy(treadle.export(run, out="valves.c"), policy.teams[SOLO], 0)
    program.reset()
    assert program.act([0, 0])[0] == pytest.approx(action, rel=1e-5)


def test_eval_says_that_the_limit_is_set_in_training(capsys):
    assert main(["eval", "run", "--max-action-change", "5"]) == 2
    assert "is set in training" in capsys.readouterr().err
