"""Train the quickstart from a cold start with several seeds, and check each model in plain transformers."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path
from statistics import fmean

import torch
import transformers
from fixed_settings import ORDERS, as_flags

import treadle
from treadle.runtime.storage.folder import RunFolder


def same_answers(run, step):
    """How many of a step's held-out answers plain transformers gives too, with the run's model."""
    max_tokens = tomllib.loads((run.path / "recipe.toml").read_text())["max_tokens"]
    model = transformers.AutoModelForCausalLM.from_pretrained(run.model_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model_path, padding_side="left")
    evaluated = RunFolder(run.path).episodes.evaluated(step)
    records = [record for record in evaluated if record.split == "eval"]
    same = 0
    for start in range(0, len(records), 25):
        batch = records[start : start + 25]
        prompts = [record.detail["messages"][:-1] for record in batch]
        inputs = tokenizer.apply_chat_template(
            prompts, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        with torch.inference_mode():
            outputs = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
        answers = tokenizer.batch_decode(
            outputs[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True
        )
        same += sum(
            answer == record.completion for answer, record in zip(answers, batch, strict=True)
        )
    return f"{same}/{len(records)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--staleness", type=int, default=0)
    parser.add_argument("--grpo", action="store_true", help="with a tuned rate, for 45 steps")
    parser.add_argument("flags", nargs="*", help="for `treadle train`, after `--`")
    arguments = parser.parse_args()
    settings = ORDERS if arguments.grpo else {}
    scores = []
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as folder:
            recipe, run = treadle.init("orders", folder), treadle.Run(Path(folder, "run"))
            flags = [
                f"--seed={seed}",
                f"--staleness={arguments.staleness}",
                f"--out={run.path}",
                *as_flags(settings),
                *arguments.flags,
            ]
            started = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "treadle", "train", recipe, *flags],
                check=True,
                stdout=sys.stderr,
            )
            wall, (first, *steps) = time.perf_counter() - started, run.metrics
            delivered = json.loads((run.model_path / "metrics.json").read_text())
            scores.append(delivered["eval_reward/exact"])
            result = {
                "seed": seed,
                "steps": len(steps),
                "rollouts": sum(line["rollouts"] for line in steps),
                "exact_before": first["eval_reward/exact"],
                "exact_after": scores[-1],
                "reward_by_5_steps": [
                    round(fmean(s["reward"] for s in steps[i : i + 5]), 2)
                    for i in range(0, len(steps), 5)
                ],
                "training_seconds": round(sum(line["step_seconds"] for line in steps)),
                "wall_seconds": round(wall),
                "dropped_as_stale": sum(line.get("dropped/stale", 0) for line in steps),
                "mean_staleness": round(fmean(line["staleness_mean"] for line in steps), 2),
                "largest_logprob_gap": max(line["logprob_gap"] or 0 for line in steps),
                "same_in_transformers": same_answers(run, delivered["step"]),
            }
            print(json.dumps(result), flush=True)
    print(f"mean held-out exact match: {fmean(scores):.3f}")


if __name__ == "__main__":
    main()
