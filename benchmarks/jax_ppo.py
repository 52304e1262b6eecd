"""Train Rejax's PPO on CartPole, all compiled by JAX, and print each evaluation as it is made.

`control_race.py` runs this in an environment that has rejax. Treadle gets the same settings.
"""

import sys

import jax
from rejax import PPO
from rejax.evaluate import evaluate

EPISODES = 16


def report(algorithm, state, rng):
    act = algorithm.make_act(state)
    _, returns = evaluate(act, rng, algorithm.env, algorithm.env_params, EPISODES, 500)
    jax.debug.callback(lambda mean: print(float(mean), flush=True), returns.mean())
    return returns


ppo = PPO.create(
    env="CartPole-v1",
    agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
    num_envs=16,
    num_steps=128,
    num_epochs=4,
    num_minibatches=4,
    learning_rate=1e-3,
    max_grad_norm=0.5,
    ent_coef=0.0,
    normalize_observations=True,
    total_timesteps=1_000_000,
    eval_freq=4096,
    skip_initial_evaluation=True,
).replace(eval_callback=report)
jax.block_until_ready(jax.jit(ppo.train)(jax.random.PRNGKey(int(sys.argv[1]))))
