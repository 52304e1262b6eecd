"""Train each control task with default settings on three seeds.

Results gather in a file, from which --plot draws.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from control_speed import peer

import treadle

TOYS = Path(__file__).parents[1] / "tests/toys.py"
SPREAD = "mpe2.simple_spread_v4:parallel_env"
RECALL = {"env": f"{TOYS}:Recall", "env_args": {"delay": 10}}
# Each is named CHART/LINE. Odd numbers of steps are the most whole rollouts within a round number.
TASKS = {
    "CartPole-v1/ppo": {"env": "CartPole-v1", "env_steps": 299_008},
    "CartPole-v1/impala": {"env": "CartPole-v1", "algorithm": "impala", "env_steps": 299_008},
    "CartPole-v1/dqn": {"env": "CartPole-v1", "algorithm": "dqn"},
    "Pendulum-v1/sac": {"env": "Pendulum-v1", "algorithm": "sac"},
    "Pendulum-v1/td3": {"env": "Pendulum-v1", "algorithm": "td3"},
    "Hopper-v5/ppo": {"env": "Hopper-v5", "env_steps": 999_424},
    "Hopper-v5/sb3": {},
    "simple_spread/mappo": {"env": SPREAD, "algorithm": "mappo"},
    "Recall/recurrent": RECALL | {"recurrent": True, "env_steps": 100_000},
    "Recall/mlp": RECALL | {"env_steps": 100_000},
    "Catch/cnn": {"env": f"{TOYS}:Catch", "env_steps": 150_000},
}
# Treadle's settings for continuous actions, with Stable-Baselines3's own normalisation.
SB3_HOPPER = {
    "package": "stable_baselines3",
    "algorithm": "PPO",
    "env": "Hopper-v5",
    "num_envs": 16,
    "normalise": True,
}
SB3_SETTINGS = {
    "n_steps": 128,
    "batch_size": 256,
    "n_epochs": 10,
    "learning_rate": 5e-4,
    "gamma": 0.995,
}
EPISODES = 100
LONG_EPISODES = 20  # of CartPole and Hopper
POINTS = 40  # of each curve


def measure(task, seed, peer_python):
    """Train once, and return the final score and the curve of training's returns."""
    if not TASKS[task]:
        job = {"settings": SB3_SETTINGS, "env_steps": 999_424, "episodes": LONG_EPISODES}
        return peer(peer_python, SB3_HOPPER | job | {"seed": seed})
    episodes = LONG_EPISODES if task.startswith(("Hopper", "CartPole")) else EPISODES
    with tempfile.TemporaryDirectory() as folder:
        run = treadle.train(**TASKS[task], seed=seed, eval_episodes=0, threads=1, out=folder)
        lines = [line for line in run.metrics if line["reward"] is not None]
        reward = treadle.evaluate(folder, episodes=episodes)["reward"]
    return {"reward": reward, "curve": [(line["env_steps"], line["reward"]) for line in lines]}


def plot(results, path):
    import matplotlib.pyplot as plt

    plt.rcParams |= {
        "svg.fonttype": "none",
        "font.size": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    figure, axes = plt.subplots(2, 3, figsize=(10, 5.2), layout="constrained")
    charts = dict(zip(dict.fromkeys(task.split("/")[0] for task in TASKS), axes.flat, strict=True))
    for task, runs in results.items():
        title, label = task.split("/")
        edges = np.linspace(0, min(run["curve"][-1][0] for run in runs), POINTS + 1)[1:]
        curves = np.array([_binned(run["curve"], edges) for run in runs])
        charts[title].plot(edges / 1000, curves.mean(0), label=label)
        charts[title].fill_between(edges / 1000, curves.min(0), curves.max(0), alpha=0.2)
        charts[title].set(title=title, xlabel="thousand environment steps", ylabel="return")
        charts[title].legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})


def _binned(curve, edges):
    steps, rewards = np.transpose(curve)
    return [rewards[(edge - edges[0] < steps) & (steps <= edge)].mean() for edge in edges]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a JSON Lines file, which is added to")
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--peer-python", help="of an environment with stable-baselines3 and MuJoCo")
    parser.add_argument("--plot", type=Path, help="an SVG file")
    arguments = parser.parse_args()
    for task in arguments.tasks:
        for seed in arguments.seeds:
            line = json.dumps(
                {"task": task, "seed": seed, **measure(task, seed, arguments.peer_python)}
            )
            with arguments.results.open("a") as file:
                file.write(line + "\n")
    latest = {
        (run["task"], run["seed"]): run
        for run in map(json.loads, arguments.results.read_text().splitlines())
    }
    results = defaultdict(list)
    for task, seed in sorted(latest, key=lambda key: (list(TASKS).index(key[0]), key[1])):
        results[task].append(latest[task, seed])
    for task, runs in results.items():
        rewards = [run["reward"] for run in runs]
        print(
            f"{task:22}",
            *(f"{reward:9.2f}" for reward in rewards),
            f"  mean {np.mean(rewards):.2f}",
        )
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
