"""Train with Stable-Baselines3 or SBX, in their own environment. The last line printed is JSON."""

import argparse
import json
import time

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize


class Clock(BaseCallback):
    """Notes the time and the recent returns as each rollout starts."""

    def __init__(self):
        super().__init__()
        self.marks = []

    def _on_step(self):
        return True

    def _on_rollout_start(self):
        returns = [episode["r"] for episode in list(self.model.ep_info_buffer)[-10:]]
        self.marks.append(
            (self.model.num_timesteps, time.perf_counter(), np.mean(returns) if returns else None)
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=json.loads)
    job = parser.parse_args().job
    torch.set_num_threads(job.get("threads", 1))
    seed, normalise = job.get("seed", 0), job.get("normalise", False)
    env = make_vec_env(job["env"], job["num_envs"], seed=seed)
    env = VecNormalize(env) if normalise else env
    model = getattr(__import__(job["package"]), job["algorithm"])(
        "MlpPolicy", env, seed=seed, **job["settings"]
    )
    model.learn(job["env_steps"], clock := Clock())
    first, *_, last = [mark for mark in clock.marks if mark[0] >= job.get("untimed", 0)]
    result = {"steps_a_second": (last[0] - first[0]) / (last[1] - first[1])}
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
