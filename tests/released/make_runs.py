"""Writes small runs for a new format, once: `python tests/released/make_runs.py /project`, then move that here.

Those of a released format are never written again.
"""

import json
import os
import sys
from pathlib import Path

import treadle

sys.path.append(str(Path(__file__).parents[1]))
import tiny

REWARD = """def digits(completion):
    return sum(map(str.isdigit, completion)) / max(1, len(completion))


async def play(episode, row):
    replies = [await episode.role(name).chat(row["prompt"]) for name in ("first", "second")]
    return digits("".join(reply.text for reply in replies))
"""
ROWS = [{"prompt": f"say {letter}", "answer": letter} for letter in "abcdefgh"]
LANGUAGE = {
    "model": "base",
    "data": "rows.jsonl",
    "eval_data": "rows.jsonl",
    "reward": "reward.py:digits",
}
LANGUAGE |= {
    "prompts_per_step": 2,
    "group_size": 4,
    "max_tokens": 6,
    "lr": 0.01,
    "dtype": "float32",
}
TEAM = {key: LANGUAGE[key] for key in LANGUAGE.keys() - {"reward"}} | {
    "task": "reward.py:play",
    "lora_rank": 2,
}
STAGES = [{"algorithm": "sft", "steps": 1}, {"algorithm": "ppo"}]
CONTROL = {
    "hidden": [8],
    "num_envs": 2,
    "rollout_steps": 16,
    "minibatch_size": 16,
    "eval_episodes": 2,
    "lr": 0.01,
}
RUNS = {
    "language": LANGUAGE | {"staleness": 1},
    "adapter": LANGUAGE | {"lora_rank": 2, "reuse": "replay"},
    "stages": LANGUAGE | {"lora_rank": 2, "data": ROWS, "stages": STAGES},
    "team": TEAM | {"policies": {"second": {"lora_rank": 2}}},
    "on-policy": CONTROL | {"env": "CartPole-v1", "deterministic": True},
    "off-policy": CONTROL
    | {"env": "Pendulum-v1", "algorithm": "sac", "learning_starts": 32, "replay_size": 200},
}
OBSERVATIONS = {
    "on-policy": [[0, 0, 0.1, 1], [0, 0, -0.1, -1], [1, -1, 0, 0]],
    "off-policy": [[1, 0, 2], [0, -1, -3]],
}

if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    tiny.save("base", hidden_size=16, intermediate_size=16, num_hidden_layers=1, head_dim=4)
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    Path("reward.py").write_text(REWARD)
    answers = {}
    for name, settings in RUNS.items():
        # Ended early, so that groups which wait for a step are in the checkpoint.
        run = treadle.train(
            **settings, steps=9, on_step=lambda line: line["step"] == 3, out=f"runs/{name}"
        )
        actions = [
            [seen, treadle.load(run).act(seen).tolist()] for seen in OBSERVATIONS.get(name, ())
        ]
        metrics = {
            key: own for key, own in treadle.evaluate(run).items() if key in ("reward", "entropy")
        }
        answers[name] = {"figures": metrics, "actions": actions}
    Path("answers.json").write_text(json.dumps(answers, indent=1) + "\n")
