"""How well estimates from a log rank policies, and how often better, worse and cannot tell are right.

Each task has a log of a middling controller, and policies from ruinous to better, whose true
returns are measured in the environment. The logs, runs and true returns are kept in --folder.
"""

import argparse
import json
import runpy
import time
from collections import Counter
from functools import partial
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
from historian import COLUMNS, reward
from scipy.stats import spearmanr

import treadle
from treadle.examples.oven.oven import PI, Oven

TRUE_EPISODES = 100
OFFLINE_STEPS = 60


def named(name, controller):
    """Return a class whose instances act as those of `controller()` do."""

    def start(self):
        self.act = controller()

    return type(name, (), {"__init__": start, "__call__": lambda self, seen: self.act(seen)})


def memoryless(function, *arguments):
    return lambda: partial(function, *arguments)


def constant(action, observation):
    return action


def swing_up(pump, hold, damping, observation):
    """Pump energy into the pendulum until it is near the top, and then hold it there."""
    cosine, sine, speed = observation
    if cosine > 0.85:
        return [np.clip(-hold * np.arctan2(sine, cosine) - damping * speed, -2, 2)]
    missing_energy = 15 * (1 - cosine) - speed**2 / 2
    return [np.clip(speed * missing_energy, -pump, pump)]


def balance(weights, observation):
    return int(np.dot(weights, observation) > 0)


def land(steering, damping, braking, observation):
    """Fire the engine that most lowers the lander's error of tilt, or of its speed of descent."""
    x, height, drift, climb, angle, turning, *legs = observation
    wanted_angle = np.clip(steering * (x + 2 * drift), -0.4, 0.4)
    turn = 0.5 * (wanted_angle - angle) - damping * turning
    lift = 0.5 * (0.55 * abs(x) - height) - braking * climb
    if any(legs):
        turn, lift = 0, -climb / 2
    if lift > max(abs(turn), 0.05):
        return 2
    if abs(turn) > 0.05:
        return 1 if turn > 0 else 3
    return 0


class TankPI:
    """A PI controller for the tank. `feed_forward` is the share of the flow's load that it adds."""

    def __init__(self, kp, ki, feed_forward=0.0, offset=0.0):
        self.kp, self.ki, self.feed_forward, self.offset = kp, ki, feed_forward, offset
        self.integral = 15000 * (1 - feed_forward)

    def __call__(self, observation):
        temperature, set_point, flow = observation[:3]
        error = set_point + self.offset - temperature
        load = flow / 3600 * 4186 * (set_point - 15) + 15 * (set_point - 20)
        power = self.kp * error + self.integral + self.feed_forward * load
        if 0 < power < 30000:
            self.integral += self.ki * error
        return [min(max(power, 0), 30000)]


def pendulum(options):
    return {
        "env": "Pendulum-v1",
        "logger": memoryless(swing_up, 0.9, 10, 2),
        "record": {"episodes": 100, "noise": 0.3},
        "controllers": {
            "no torque": memoryless(constant, [0.0]),
            "full torque": memoryless(constant, [2.0]),
            "cannot hold": memoryless(swing_up, 1.0, 2, 0),
            "pump 0.3": memoryless(swing_up, 0.3, 10, 2),
            "pump 0.55": memoryless(swing_up, 0.55, 10, 2),
            "overshoots": memoryless(swing_up, 2.0, 10, 0.1),
            "pump 1.3": memoryless(swing_up, 1.3, 10, 2),
            "pump 2": memoryless(swing_up, 2.0, 10, 2),
        },
        "offline": ("bc", "iql", "rebrac"),
        "online": {"ppo, 4k": 4096},
    }


def cartpole(options):
    return {
        "env": "CartPole-v1",
        "logger": memoryless(balance, (0, -0.15, 1, 0.15)),
        "record": {"episodes": 150, "noise": 0.2},
        "controllers": {
            "always left": memoryless(constant, 0),
            "reversed": memoryless(balance, (0, 0, -1, -0.3)),
            "angle only": memoryless(balance, (0, 0, 1, 0)),
            "runs away": memoryless(balance, (-0.1, -0.3, 1, 0.3)),
            "turning only": memoryless(balance, (0, 0, 0, 1)),
            "angle, turning": memoryless(balance, (0, 0, 1, 0.3)),
            "whole state": memoryless(balance, (0.03, 0.1, 1, 0.3)),
        },
        "offline": ("bc", "iql"),
        "online": {"ppo, 2k": 2048, "ppo, 8k": 8192, "ppo, 30k": 30_000},
    }


def lander(options):
    return {
        "env": "LunarLander-v3",
        "logger": memoryless(land, 0.5, 0.3, 0.3),
        "record": {"episodes": 150, "noise": 0.2},
        "controllers": {
            "falls": memoryless(constant, 0),
            "main engine": memoryless(constant, 2),
            "spins": memoryless(constant, 1),
            "does not steer": memoryless(land, 0.0, 1.0, 0.5),
            "wobbles": memoryless(land, 0.5, 0.05, 0.5),
            "does not brake": memoryless(land, 0.5, 1.0, 0.08),
            "brakes more": memoryless(land, 0.5, 0.3, 0.5),
            "well tuned": memoryless(land, 0.5, 1.0, 0.5),
        },
        "offline": ("bc", "iql"),
        "online": {},
    }


def oven(options):
    return {
        "env": Oven,
        "logger": partial(PI, 0.12, 0.0003),
        "record": {"episodes": 150, "noise": 0.1},
        "controllers": {
            "off": memoryless(constant, [0.0]),
            "full power": memoryless(constant, [10.0]),
            "half power": memoryless(constant, [4.0]),
            "sluggish": partial(PI, 0.03, 0.0001),
            "winds up": partial(PI, 0.12, 0.003),
            "a little firmer": partial(PI, 0.17, 0.0002),
            "no integral": partial(PI, 0.12, 0),
            "firmer": partial(PI, 0.3, 0.0003),
            "oscillates": partial(PI, 3.0, 0.003),
        },
        "offline": ("bc", "iql", "rebrac"),
        "online": {},
    }


def tank(options):
    """The heated tank of --plant, with its historian's own log."""
    plant = runpy.run_path(str(options.plant / "tank.py"))
    return {
        "env": plant["Tank"],
        "logger": plant["PID"],
        "log": {
            "data": str(options.plant / "historian.csv.gz"),
            "columns": COLUMNS,
            "reward": reward,
        },
        "controllers": {
            "off": memoryless(constant, [0.0]),
            "full power": memoryless(constant, [30000.0]),
            "half power": memoryless(constant, [15000.0]),
            "3 degrees low": partial(TankPI, 3000, 100, offset=-3),
            "oscillates": partial(TankPI, 9000, 300),
            "winds up": partial(TankPI, 1500, 400),
            "sluggish": partial(TankPI, 500, 20),
            "feed-forward": partial(TankPI, 1500, 0, feed_forward=1),
            "feed-forward, PI": partial(TankPI, 2000, 20, feed_forward=1),
        },
        "offline": ("bc", "iql", "rebrac"),
        "online": {},
    }


TASKS = {"pendulum": pendulum, "cartpole": cartpole, "lander": lander, "oven": oven, "tank": tank}


def prepare(task, seed, folder):
    """Return the settings that read the task's log, and its policies by name."""
    log = task.get("log") or {"data": str(folder / "log-v0")}
    if not Path(log["data"]).exists():
        logger = named("logger", task["logger"])
        treadle.evaluate(logger, env=task["env"], seed=seed, record=log["data"], **task["record"])

    policies = {name: named(name, make) for name, make in task["controllers"].items()}
    # With `holdout` they learn as they do by default, and with `env` they skip their own estimate.
    offline = {
        "steps": OFFLINE_STEPS,
        "holdout": 0.2,
        "env": task["env"],
        "eval_episodes": 0,
        **log,
    }
    runs = {name: {"algorithm": name, **offline} for name in task["offline"]}
    for name, env_steps in task["online"].items():
        runs[name] = {"env": task["env"], "env_steps": env_steps, "eval_episodes": 0}
    for name, settings in runs.items():
        policies[name] = str(folder / name)
        if not Path(policies[name]).exists():
            treadle.train(**settings, seed=seed, threads=1, out=policies[name])
    return log, policies


def true_returns(task, policies, folder, task_folder):
    """Return each policy's returns on the same episodes, with the logger's without its noise."""
    returns = {}
    for name, policy in {"logger": named("logger", task["logger"]), **policies}.items():
        # A controller is the same for every seed.
        path = (task_folder if callable(policy) else folder) / f"{name}.json"
        if not path.exists():
            result = treadle.evaluate(policy, env=task["env"], episodes=TRUE_EPISODES, seed=1000)
            path.write_text(json.dumps(result["returns"]))
        returns[name] = json.loads(path.read_text())
    return returns


def truth_of(returns, logger_returns):
    """Say how a policy really compares. A ruinous one loses half the size of the logger's return."""
    gains = np.subtract(returns, logger_returns)
    if fmean(gains) < -abs(fmean(logger_returns)) / 2:
        return "ruinous"
    if abs(fmean(gains)) <= 2 * stdev(gains) / len(gains) ** 0.5:
        return "the same"
    return "better" if fmean(gains) > 0 else "worse"


def measure(name, seed, options):
    task = TASKS[name](options)
    folder = options.folder / name / str(seed)
    folder.mkdir(parents=True, exist_ok=True)
    log, policies = prepare(task, seed, folder)
    returns = true_returns(task, policies, folder, folder.parent)

    started = time.process_time()
    result = treadle.evaluate(list(policies.values()), **log, seed=seed)
    seconds = time.process_time() - started
    (folder / "estimates.json").write_text(json.dumps(result))

    logger = result["logging_controller"]
    print(
        f"\n{name}, seed {seed}: {seconds:.0f} CPU s; variety {result['variety']:.1%}; history "
        f"{result['model']['history']}; dynamics {result['model']['dynamics']:.1%}; the logger: "
        f"true {fmean(returns['logger']):.0f}, estimated {logger['rollouts']:.0f}"
    )
    print(f"{'':18}{'true':>8}{'rollouts':>20}{'fitted Q':>20}{'unfamiliar':>11}  truth, answer")
    rows = []
    for policy, estimate in zip(policies, result["estimates"], strict=True):
        truth = truth_of(returns[policy], returns["logger"])
        rows.append(estimate | {"name": policy, "true": fmean(returns[policy]), "truth": truth})
    for row in sorted(rows, key=lambda row: row["true"]):
        cells = "".join(
            f"{row[key]['gain']:+12.1f} ±{row[key]['interval'][1] - row[key]['gain']:6.1f}"
            for key in ("rollouts", "fitted_q")
        )
        print(
            f"{row['name']:18}{row['true']:8.0f}{cells}{row['unfamiliar']:11.0%}  "
            f"{row['truth']}, {row['answer']}"
        )
    return rows


def rank_correlation(rows, estimator):
    return spearmanr([row["true"] for row in rows], [row[estimator]["value"] for row in rows])[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument(
        "--tasks", nargs="+", choices=TASKS, default=["pendulum", "cartpole", "oven"]
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    parser.add_argument("--plant", type=Path, help="a folder with tank.py and historian.csv.gz")
    options = parser.parse_args()

    results = {
        name: [measure(name, seed, options) for seed in options.seeds] for name in options.tasks
    }
    print("\nRank correlation with the true returns: the mean of the seeds (the worst)")
    for name, by_seed in results.items():
        line = f"{name:10}{len(by_seed[0]):3} policies"
        for estimator in ("rollouts", "fitted_q"):
            correlations = [rank_correlation(rows, estimator) for rows in by_seed]
            line += f"  {estimator} {fmean(correlations):.2f} ({min(correlations):.2f})"
        print(line)

    every_row = [row for by_seed in results.values() for rows in by_seed for row in rows]
    counts = Counter((row["answer"], row["truth"]) for row in every_row)
    truths = ("better", "the same", "worse", "ruinous")
    print(f"\n{'answer / truth':16}" + "".join(f"{truth:>10}" for truth in truths))
    for answer in ("better", "cannot tell", "worse"):
        print(f"{answer:16}" + "".join(f"{counts[answer, truth]:10}" for truth in truths))


if __name__ == "__main__":
    main()
