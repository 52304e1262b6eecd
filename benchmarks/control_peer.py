"""Train with Stable-Baselines3 or SBX, in their own environment. The last output line is JSON."""

import argparse
import importlib
import json
import time
from typing import NamedTuple

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize


class Mark(NamedTuple):
    """Where a run stood as a rollout started."""

    env_steps: int
    seconds: float
    reward: float | None  # the mean of the last ten returns


class Clock(BaseCallback):
    """Notes the time and the recent returns as each rollout starts."""

    def __init__(self):
        super().__init__()
        self.marks = []

    def _on_step(self):
        return True

    def _on_rollout_start(self):
        returns = [episode["r"] for episode in list(self.model.ep_info_buffer)[-10:]]
        reward = np.mean(returns) if returns else None
        self.marks.append(Mark(self.model.num_timesteps, time.perf_counter(), reward))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=json.loads)
    job = parser.parse_args().job
    torch.set_num_threads(job.get("threads", 1))
    seed = job.get("seed", 0)
    normalise = job.get("normalise", False)
    env = make_vec_env(job["env"], job["num_envs"], seed=seed)
    if normalise:
        env = VecNormalize(env)
    algorithm = getattr(importlib.import_module(job["package"]), job["algorithm"])
    model = algorithm("MlpPolicy", env, seed=seed, **job["settings"])
    clock = Clock()
    model.learn(job["env_steps"], clock)
    first, *_, last = [mark for mark in clock.marks if mark.env_steps >= job.get("untimed", 0)]
    result = {"steps_a_second": (last.env_steps - first.env_steps) / (last.seconds - first.seconds)}
    if job.get("episodes"):
        trial = make_vec_env(job["env"], 1, seed=seed + 1000)
        if normalise:
            trial = VecNormalize(trial, training=False, norm_reward=False)
            trial.obs_rms = env.obs_rms
        result["reward"] = evaluate_policy(model, trial, job["episodes"])[0]
        result["curve"] = [
            (steps, reward) for steps, _, reward in clock.marks if reward is not None
        ]
    print(json.dumps(result))


if __name__ == "__main__":
    main()
