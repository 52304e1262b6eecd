"""Measure environment steps a second against Stable-Baselines3 and SBX.

They run back to back, with equal networks and batches.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import treadle

PEER = Path(__file__).with_name("control_peer.py")
PPO = {"n_steps": 128, "batch_size": 512, "n_epochs": 4, "learning_rate": 1e-3}
# The same in Treadle's names, where that is not its default.
OUR_SETTINGS = {"ppo": {"minibatch-size": 512, "update-epochs": 4, "gamma": 0.99}, "sac": {}}
# The untimed environment steps cover warming up and compiling.
CARTPOLE = {"env": "CartPole-v1", "num_envs": 16, "env_steps": 200_000, "untimed": 10_000}
PENDULUM = {"env": "Pendulum-v1", "num_envs": 1, "env_steps": 4000, "untimed": 1500}


def sac(steps_between_updates):
    settings = {
        "learning_starts": 1000,
        "train_freq": steps_between_updates,
        "gradient_steps": steps_between_updates,
    }
    return PENDULUM | {"package": "sbx", "algorithm": "SAC", "settings": settings}


def sb3_ppo(threads):
    return CARTPOLE | {
        "package": "stable_baselines3",
        "algorithm": "PPO",
        "settings": PPO,
        "threads": threads,
    }


THREADS = {"ppo": (1, 2), "sac": (2,)}  # the first is what Treadle chooses on two cores
CONTESTS = {
    "ppo": (CARTPOLE, {"SB3, 1 thread": sb3_ppo(1), "SB3, 2 threads": sb3_ppo(2)}),
    "sac": (
        PENDULUM,
        {"SBX, updating every step": sac(1), "SBX, 50 updates every 50 steps": sac(50)},
    ),
}


def peer(python, job):
    done = subprocess.run(
        [python, PEER, json.dumps(job)], check=True, stdout=subprocess.PIPE, text=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def ours(algorithm, job, threads):
    """Return Treadle's rate, with logging. Steps on which a vector only resets do not count."""
    with tempfile.TemporaryDirectory() as folder:
        flags = {
            "env": job["env"],
            "env-steps": job["env_steps"],
            "algorithm": algorithm,
            "threads": threads,
            **OUR_SETTINGS[algorithm],
        }
        words = [f"--{flag}={value}" for flag, value in flags.items()]
        command = [
            sys.executable,
            "-m",
            "treadle",
            "train",
            *words,
            "--eval-episodes=0",
            f"--out={folder}",
        ]
        subprocess.run(command, check=True, capture_output=True)
        first, *timed = [
            line
            for line in treadle.Run(Path(folder)).metrics
            if line["env_steps"] >= job["untimed"]
        ]
    resets = sum(line["episodes"] for line in timed) if algorithm == "ppo" else 0
    return (timed[-1]["env_steps"] - first["env_steps"] - resets) / sum(
        line["step_seconds"] for line in timed
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peer-python", required=True, help="of an environment with stable-baselines3 and sbx-rl"
    )
    parser.add_argument("--algorithms", nargs="+", choices=CONTESTS, default=list(CONTESTS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for algorithm in arguments.algorithms:
        job, peers = CONTESTS[algorithm]
        treadle_threads = {f"Treadle, threads={threads}": threads for threads in THREADS[algorithm]}
        rates = {name: [] for name in (*treadle_threads, *peers)}
        for _ in range(arguments.rounds):
            for name, threads in treadle_threads.items():
                rates[name].append(round(ours(algorithm, job, threads)))
            for name, peer_job in peers.items():
                rates[name].append(round(peer(arguments.peer_python, peer_job)["steps_a_second"]))
        treadle_best = max(median(rates[name]) for name in treadle_threads)
        peer_best = max(median(rates[name]) for name in peers)
        ratio = treadle_best / peer_best
        print(
            json.dumps({"algorithm": algorithm, **rates, "ratio_of_medians": round(ratio, 2)}),
            flush=True,
        )


if __name__ == "__main__":
    main()
