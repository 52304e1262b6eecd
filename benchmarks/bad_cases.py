"""Compare SAC with its quantile critic, on a road where speed pays and now and then crashes."""

import argparse
import tempfile

import gymnasium
import numpy as np

import treadle

EPISODES = 1000
WORST_SHARE = 0.1


class Road(gymnasium.Env):
    """Each of ten bends earns its speed. Above the bend's safe speed, a skid may cost 10."""

    observation_space = gymnasium.spaces.Box(0, 1, (2,))
    action_space = gymnasium.spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bends = 0
        return self.next_bend(), {}

    def next_bend(self):
        self.safe_speed = self.np_random.uniform(0.3, 0.7)
        return np.float32([self.safe_speed, self.bends / 10])

    def step(self, action):
        speed = float(action[0])
        skids = self.np_random.random() < 0.06 * (speed - self.safe_speed)
        self.bends += 1
        return self.next_bend(), speed - 10 * skids, self.bends == 10, False, {}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[104, 105, 106])
    arguments = parser.parse_args()
    print("| `worst_share` | Seed | Mean return | Mean of the worst tenth |")
    for seed in arguments.seeds:
        for worst_share in (WORST_SHARE, None):
            with tempfile.TemporaryDirectory() as folder:
                settings = {
                    "algorithm": "sac",
                    "hidden": [64, 64],
                    "minibatch_size": 128,
                    "worst_share": worst_share,
                }
                treadle.train(env=Road, **settings, seed=seed, out=folder)
                result = treadle.evaluate(folder, env=Road, episodes=EPISODES)
            returns = f"{result['reward']:.2f} | {result['worst_tenth_reward']:.2f}"
            print(f"| {worst_share} | {seed} | {returns} |", flush=True)


if __name__ == "__main__":
    main()
