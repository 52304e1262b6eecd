"""Learning from logs, head starts and MR.Q, on three seeds. Results gather in a folder, from which --plot draws."""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

import treadle
from treadle.launch.scaffold import EXAMPLES

DOCK, AUTOPILOT = (f"{EXAMPLES}/dock/dock.py:{name}" for name in ("Dock", "autopilot"))
CATCH = f"{Path(__file__).parents[1]}/tests/toys.py:Catch"
LOGS = {  # what plays, and how it is recorded
    "Pendulum-v1": ({"algorithm": "sac", "env_steps": 3000}, {"episodes": 100, "noise": 0.5}),
    "Hopper-v5": ({"algorithm": "ppo", "env_steps": 100_000}, {"episodes": 300, "noise": 0.3}),
    DOCK: (AUTOPILOT, {"episodes": 20, "noise": 0.3}),
}
DOCK_SCORE, MOST_UPDATES, FINAL_EPISODES = 35, 50_000, 100
LIKE_A_HEAD_START = {
    "normalise_critics": True,
    "update_ratio": 4,
    "learning_starts": 250,
    "initial_temperature": 0.01,
}
ON_THE_WATER = {"env": DOCK, "algorithm": "sac", "eval_every": 2, "env_steps": MOST_UPDATES // 5}
TASKS = {  # by chart and line. `data` stands for the environment's log
    **{
        f"{env} from a log/{algorithm}": {"env": env, "algorithm": algorithm, "data": True}
        for env in ("Pendulum-v1", "Hopper-v5")
        for algorithm in ("bc", "rebrac", "iql")
    },
    "Dock/sac": ON_THE_WATER | {"env_steps": MOST_UPDATES},
    "Dock/sac, with a head start's settings": ON_THE_WATER
    | LIKE_A_HEAD_START
    | {"env_steps": MOST_UPDATES // 4},
    "Dock/WSRL": ON_THE_WATER
    | {"model": {"env": DOCK, "algorithm": "rebrac", "data": True, "steps": 60}},
    "Dock/SERL": ON_THE_WATER | {"data": True},
    "Dock/JSRL": ON_THE_WATER | {"guide": AUTOPILOT},
    "CartPole-v1/mrq": {"env": "CartPole-v1", "algorithm": "mrq", "eval_every": 20},
    "Pendulum-v1/mrq": {"env": "Pendulum-v1", "algorithm": "mrq", "eval_every": 20},
    "Catch/mrq": {"env": CATCH, "algorithm": "mrq", "eval_every": 20},
}


def log_of(env, folder):
    player, recording = LOGS[env]
    if not (path := folder / f"log-{env.rpartition(':')[2]}").exists():
        with tempfile.TemporaryDirectory() as scratch:
            player = (
                treadle.train(env=env, **player, threads=1, out=scratch)
                if isinstance(player, dict)
                else player
            )
            treadle.evaluate(player, env=env, **recording, seed=1000, record=path)
    return path


def train(settings, seed, folder, out):
    settings = settings | ({"data": log_of(settings["env"], folder)} if "data" in settings else {})
    if "model" in settings:
        settings["model"] = train(settings["model"], seed, folder, f"{out}-offline")
    races = (settings["env"], settings["algorithm"]) == (DOCK, "sac")
    on_step = (lambda line: line.get("eval_reward", 0) >= DOCK_SCORE) if races else None
    return treadle.train(**settings, seed=seed, threads=1, out=out, on_step=on_step)


def measure(settings, seed, folder):
    if "data" in settings:
        log_of(settings["env"], folder)
    with tempfile.TemporaryDirectory() as scratch:
        started = time.perf_counter()
        run = train(settings, seed, folder, f"{scratch}/run")
        seconds, last = time.perf_counter() - started, run.metrics[-1]
        reward = treadle.evaluate(run, episodes=FINAL_EPISODES, seed=2000)["reward"]
        evaluated = [line for line in run.metrics if "eval_reward" in line]
    curve = [
        (line.get("env_steps") or line.get("updates", 0), line["eval_reward"]) for line in evaluated
    ]
    metrics = {key: last.get(key) for key in ("data_reward", "env_steps", "updates", "value")}
    return {"reward": reward, **metrics, "seconds": seconds, "curve": curve}


def plot(results, path):
    import matplotlib.pyplot as plt

    plt.rcParams |= {
        "svg.fonttype": "none",
        "font.size": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    figure, axes = plt.subplots(2, 3, figsize=(10, 5.6), layout="constrained")
    charts, lines = (
        dict(zip(dict.fromkeys(t.split("/")[0] for t in TASKS), axes.flat, strict=True)),
        defaultdict(int),
    )
    for task in filter(results.get, TASKS):
        (title, label), is_offline = task.split("/"), "from a log" in task
        chart, colour = charts[title], f"C{lines[title]}"
        if not lines[title] and (is_offline or title == "Dock"):
            level, meaning = (
                (results[task][0]["data_reward"], "the log")
                if is_offline
                else (DOCK_SCORE, "the score")
            )
            chart.axhline(level, color="grey", linestyle=":", label=meaning)
        lines[title] += 1
        for number, run in enumerate(results[task]):
            steps, rewards = np.transpose(run["curve"])
            chart.plot(
                steps / 1000, rewards, colour, linewidth=0.9, label=None if number else label
            )
        chart.set(
            title=title,
            xlabel=f"thousand {'updates' if is_offline else 'environment steps'}",
            ylabel="return",
        )
        if title == "Dock":
            chart.set(xscale="log", xlim=(0.1, 30), ylim=(-2, 62))
        chart.legend(
            frameon=False,
            fontsize=7,
            **{"ncols": 2, "loc": "upper center"} if title == "Dock" else {},
        )
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", type=Path, help="for the logs and results.jsonl, which is added to"
    )
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--plot", type=Path, help="an SVG file")
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    path, results = arguments.folder / "results.jsonl", defaultdict(list)
    for task in arguments.tasks:
        for seed in arguments.seeds:
            result = {"task": task, "seed": seed} | measure(TASKS[task], seed, arguments.folder)
            with path.open("a") as file:
                print(json.dumps(result), file=file)
    for result in map(json.loads, path.read_text().splitlines()):
        results[result["task"]].append(result)
        print({key: value for key, value in result.items() if key != "curve"})
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
