"""Planning with a learned model: the trials that it needs, and what keeping a plan saves.

    python benchmarks/planning.py race pretraining oven reacher --seeds 101 102 103

Each run prints one line of JSON. All times are CPU seconds on one thread. `reacher` needs the
package shimmy[dm-control].
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np

import treadle
from treadle.control.defaults import DEFAULTS
from treadle.control.envs.making import find_spec, make_env
from treadle.control.settings import EnvSettings
from treadle.control.spaces import SOLO
from treadle.launch.scaffold import EXAMPLES

PENDULUM = "Pendulum-v1"
SCORE = -200
# The baselines get as few random steps as the planner.
RANDOM_STEPS = DEFAULTS["mpc"]["learning_starts"]
RACERS = {
    "mpc": {},
    "sac": {"update_ratio": 4, "normalise_critics": True, "learning_starts": RANDOM_STEPS},
    "mrq": {"learning_starts": RANDOM_STEPS},
}
OVEN = {"env": f"{EXAMPLES}/oven/oven.py:Oven"}
# TD-MPC2 repeats each action twice, and counts both steps.
REACHER = {
    "env": "shimmy:dm_control/reacher-easy-v0",
    "wrappers": [{"name": "RepeatAction", "num_repeats": 2}],
}
LOGGED_EPISODES = 10
TEST_EPISODES = 10


def report(**figures):
    print(json.dumps(figures), flush=True)


def timed_run(seed, folder, **settings):
    """Return a run, and the seconds that it took with its evaluations."""
    out = Path(tempfile.mkdtemp(dir=folder), "run")
    started = time.process_time()
    run = treadle.train(**settings, seed=seed, threads=1, out=out)
    return run, round(time.process_time() - started, 1)


def evaluations(run):
    """Return each evaluation's mean return, by the environment steps before it."""
    lines = [line for line in run.metrics if "eval_reward" in line]
    return {line.get("env_steps", 0): round(line["eval_reward"]) for line in lines}


def run_to_score(name, seed, folder, most_steps, **settings):
    """Train on Pendulum, with an evaluation every 100 steps, until one reaches the score."""
    run, seconds = timed_run(
        seed,
        folder,
        env=PENDULUM,
        env_steps=most_steps,
        eval_every=2,
        on_step=lambda line: line.get("eval_reward", -np.inf) >= SCORE,
        **settings,
    )
    curve = evaluations(run)
    steps = next((steps for steps, reward in curve.items() if reward >= SCORE), None)
    report(run=name, seed=seed, steps=steps, seconds=seconds, curve=curve)
    return run


def play(policy, env):
    """Return the mean return of fixed episodes, the searches for each action, and its time."""
    actor = policy.actors[SOLO]
    total = 0.0
    actions = 0
    seconds = 0.0
    for episode in range(TEST_EPISODES):
        observation, _ = env.reset(seed=1000 + episode)
        policy.reset()
        has_ended = False
        while not has_ended:
            started = time.process_time()
            action = policy.act(observation)
            seconds += time.process_time() - started
            observation, reward, terminated, truncated, _ = env.step(action)
            total += reward
            actions += 1
            has_ended = terminated or truncated
    return {
        "return": round(total / TEST_EPISODES, 1),
        "searches": round(actor.searches / actions, 2),
        "ms": round(1000 * seconds / actions, 2),
    }


def compare_ways_to_act(run, seed, **env_settings):
    """Play one policy as it is, with a new plan at every step, and with no plan."""
    settings = EnvSettings(**env_settings)
    env = make_env(settings, find_spec(settings.env))
    policies = {name: treadle.load(run) for name in ("keeps plans", "always plans", "actor alone")}
    policies["always plans"].actors[SOLO].tolerance = 0
    policies["actor alone"].actors[SOLO].knows_rewards.fill_(False)
    for name, policy in policies.items():
        report(run=name, env=Path(settings.env).name, seed=seed, **play(policy, env))


def race(seed, folder, options):
    for algorithm in options.algorithms:
        settings = {"algorithm": algorithm, **RACERS[algorithm]}
        run = run_to_score(algorithm, seed, folder, options.most_steps, **settings)
        if algorithm == "mpc":
            compare_ways_to_act(run, seed, env=PENDULUM)


def random_log(seed, gravity):
    """Return a table of episodes with random actions."""
    env = gymnasium.make(PENDULUM, g=gravity)
    env.action_space.seed(seed)
    rows = []
    for episode in range(LOGGED_EPISODES):
        observation, _ = env.reset(seed=1000 * seed + episode)
        truncated = False
        while not truncated:
            action = env.action_space.sample()
            row = {"episode": episode, "observation": observation.tolist(), "action": action.item()}
            observation, reward, _, truncated, _ = env.step(action)
            rows.append(row | {"reward": float(reward), "terminated": False})
    return rows


def pretraining(seed, folder, options):
    """Start from logs of the same pendulum without their rewards, or of one in weaker gravity."""
    unrewarded = {"data": random_log(seed, gravity=10), "columns": {"reward": []}}
    related = {"data": random_log(seed, gravity=7)}
    # A warm start also begins to learn sooner, so that alone is tried too.
    starts = {"no log": {"learning_starts": 0}, "data without rewards": unrewarded}
    for name, log in {"without rewards": unrewarded, "of another plant": related}.items():
        run, seconds = timed_run(seed, folder, env=PENDULUM, algorithm="world_model", **log)
        report(run=f"pretraining {name}", seed=seed, seconds=seconds)
        starts[f"model {name}"] = {"model": run.path}
    for name, start in starts.items():
        run_to_score(name, seed, folder, options.most_steps, algorithm="mpc", **start)


def oven(seed, folder, options):
    """A plant with a dead time, against its PI controller on the same episodes."""
    run, seconds = timed_run(seed, folder, **OVEN, algorithm="mpc", env_steps=1500, eval_episodes=0)
    players = {"mpc": run, "PI": f"{EXAMPLES}/oven/oven.py:PI"}
    returns = {
        name: round(treadle.evaluate(player, **OVEN, episodes=30, seed=1000)["reward"])
        for name, player in players.items()
    }
    report(run="oven", seed=seed, seconds=seconds, **returns)


def reacher(seed, folder, options):
    """100,000 steps of the simulator, with fewer updates than by default, to save time."""
    settings = {"algorithm": "mpc", "env_steps": 50_000, "update_ratio": 0.5, "eval_every": 500}
    run, seconds = timed_run(seed, folder, **REACHER, **settings)
    curve = {2 * steps: reward for steps, reward in evaluations(run).items()}
    report(run="reacher", seed=seed, seconds=seconds, curve=curve)
    if options.reuse:
        compare_ways_to_act(run, seed, **REACHER)


def main():
    parts = {part.__name__: part for part in (race, pretraining, oven, reacher)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    parser.add_argument("--algorithms", nargs="+", choices=RACERS, default=list(RACERS))
    parser.add_argument("--most-steps", type=int, default=4000, help="of a run on Pendulum")
    parser.add_argument("--reuse", action="store_true", help="measure keeping plans on reacher too")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for part in options.parts:
            for seed in options.seeds:
                parts[part](seed, folder, options)


if __name__ == "__main__":
    main()
