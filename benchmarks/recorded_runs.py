"""Record tiny runs at one commit, and compare them with those of another.

A change that should alter no behaviour must leave every weight and every metric as it was:

    python benchmarks/recorded_runs.py /tmp/before        # at the old commit
    python benchmarks/recorded_runs.py /tmp/after --against /tmp/before

Name runs after the folder to record only those. Both recordings need the same processor and package versions.
"""

import argparse
import contextlib
import io
import json
import shutil
import sys
from pathlib import Path

import torch
from fixed_settings import GRPO
from safetensors.torch import load_file

import treadle

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import tiny

CODE = '''
import zlib

import httpx

PARAMETERS = {"type": "object", "properties": {"on": {"type": "boolean"}}, "additionalProperties": False}
SWITCH = {"type": "function", "function": {"name": "switch", "parameters": PARAMETERS}}


def reward(completion):
    return zlib.crc32(completion.encode()) % 5 / 4


def use_a_tool(episode, row):
    """A model with random weights calls a tool only when it must."""
    messages = [{"role": "user", "content": row["prompt"]}]
    body = {"messages": messages, "tools": [SWITCH], "tool_choice": "required", "parallel_tool_calls": False}
    headers = {"authorization": f"Bearer {episode.api_key}"}
    response = httpx.post(f"{episode.base_url}/chat/completions", json=body, headers=headers, timeout=600)
    message = response.raise_for_status().json()["choices"][0]["message"]
    results = [{"role": "tool", "content": "done"} for _ in message.get("tool_calls") or ()]
    question = {"role": "user", "content": "So?"}
    return reward(episode.chat([*messages, message, *results, question], max_tokens=8).text)


async def take_turns(episode, row):
    first = await episode.role("first").chat(row["prompt"])
    second = await episode.role("second").chat(f"say {first.text}")
    return reward(first.text + second.text)
'''

LANGUAGE = GRPO | {
    "model": "dense",
    "data": "rows.jsonl",
    "prompts_per_step": 2,
    "group_size": 4,
    "max_tokens": 8,
    "lr": 1e-3,
    "dtype": "float32",
    "device": "cpu",
    "steps": 4,
    "threads": 1,
    "inline": True,
}
REWARDED = LANGUAGE | {"reward": "playing.py:reward", "deterministic": True}
CONTROL = {
    "hidden": [16],
    "num_envs": 2,
    "rollout_steps": 32,
    "steps": 5,
    "eval_episodes": 2,
    "deterministic": True,
}
REPLAYING = CONTROL | {"learning_starts": 64, "replay_size": 1000, "minibatch_size": 16}
RUNS = {
    "plain": REWARDED | {"eval_data": "held-out.jsonl", "eval_every": 2},
    "auto": REWARDED | {"algorithm": "auto", "lr": "auto", "reward": "exact", "steps": 6},
    "continuous": REWARDED
    | {"deterministic": False},  # the default batching, which one thread makes repeatable
    "stale": REWARDED | {"staleness": 2, "steps": 6},
    "lora": REWARDED
    | {"lora_rank": 4, "kl_coef": 0.1, "entropy_coef": 0.01, "minibatches": 2, "update_epochs": 2},
    "bfloat16": REWARDED | {"dtype": "bfloat16"},
    "critic": REWARDED | {"algorithm": "ppo"},
    "sft": LANGUAGE | {"algorithm": "sft"},
    "experts": REWARDED | {"model": "experts"},
    "hybrid": REWARDED | {"model": "hybrid", "steps": 2},
    "tools": LANGUAGE
    | {"model": "bytes", "task": "playing.py:use_a_tool", "max_tokens": 100, "steps": 2}
    | {"deterministic": True, "inline": False},
    "team": LANGUAGE
    | {"task": "playing.py:take_turns", "lora_rank": 2, "policies": {"first": {}, "second": {}}}
    | {"prompts_per_step": 1},
    "strategy": REWARDED
    | {"select": "dots", "sampling": "ar3po", "reuse": "replay,successes", "steps": 6},
    "dapo": REWARDED | {"algorithm": "dapo", "high_entropy_share": 0.5},
    "ppo": CONTROL | {"env": "CartPole-v1"},
    "impala": CONTROL | {"env": "Pendulum-v1", "algorithm": "impala"},
    "sac": REPLAYING | {"env": "Pendulum-v1", "algorithm": "sac"},
    "td3": REPLAYING | {"env": "Pendulum-v1", "algorithm": "td3"},
    "dqn": REPLAYING | {"env": "CartPole-v1", "algorithm": "dqn"},
}


def write_inputs() -> None:
    """Write the models, the rows and the code that the runs share into the working directory."""
    Path("playing.py").write_text(CODE)
    for file, letters in {"rows.jsonl": "abcdefgh", "held-out.jsonl": "wxyz"}.items():
        rows = [{"prompt": f"say {letter}", "answer": letter} for letter in letters]
        Path(file).write_text("".join(json.dumps(row) + "\n" for row in rows))
    tiny.save("dense")
    tiny.save("experts", "experts")
    tiny.save("hybrid", "hybrid")
    tiny.model(vocab_size=264, max_position_embeddings=2048).save_pretrained("bytes")
    tiny.byte_tokenizer().save_pretrained("bytes")


def record(folder: Path, names: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(folder), contextlib.redirect_stderr(io.StringIO()):
        write_inputs()
        for name in names:
            shutil.rmtree(f"runs/{name}", ignore_errors=True)
            treadle.train(**RUNS[name], out=f"runs/{name}")


def tensors_of(run: Path) -> dict[str, torch.Tensor]:
    """Return the weights of a run's model, and the weights and the optimiser's state in its checkpoints."""
    return {
        f"{file.relative_to(run)}:{name}": tensor
        for file in run.rglob("*.safetensors")
        for name, tensor in load_file(file).items()
    }


def metrics_of(run: Path) -> dict[str, torch.Tensor]:
    """Return a run's metrics, without those that measure time."""
    metrics = {}
    for text in (run / "metrics.jsonl").read_text().splitlines():
        line = json.loads(text)
        for key, value in line.items():
            if value is not None and "second" not in key.rpartition("/")[2]:
                metrics[f"step {line['step']}:{key}"] = torch.tensor(value, dtype=torch.float64)
    return metrics


def difference(before: dict[str, torch.Tensor], after: dict[str, torch.Tensor]) -> str:
    """Describe the largest difference between two sets of values, or return nothing if they are equal."""
    if before.keys() != after.keys():
        return f"only one has {min(before.keys() ^ after.keys())}"
    unequal = [key for key in before if not torch.equal(before[key], after[key])]
    if not unequal:
        return ""
    gaps = {key: (before[key].double() - after[key].double()).abs().max().item() for key in unequal}
    worst = max(gaps, key=gaps.__getitem__)
    return f"{len(unequal)} of {len(before)} differ, {worst} by {gaps[worst]:.2g}"


def compare(before: Path, after: Path, names: list[str]) -> bool:
    """Print how each run differs, and return whether all are equal."""
    are_equal = True
    for name in names:
        problems = []
        for kind, read in {"tensors": tensors_of, "metrics": metrics_of}.items():
            problem = difference(read(before / "runs" / name), read(after / "runs" / name))
            if problem:
                problems.append(f"{kind}: {problem}")
        print(f"{name:12}{'; '.join(problems) or 'equal bit for bit'}")
        are_equal = are_equal and not problems
    return are_equal


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(RUNS), help=", ".join(RUNS))
    parser.add_argument("--against", type=Path, help="an earlier recording")
    arguments = parser.parse_args()
    record(arguments.folder, arguments.names)
    if arguments.against and not compare(arguments.against, arguments.folder, arguments.names):
        sys.exit(1)


if __name__ == "__main__":
    main()
