"""How a step's time and the peak memory grow with rows, prompt length and group size, on a tiny model."""

import tempfile
from pathlib import Path
from statistics import median

import transformers
from fixed_settings import GRPO
from flops import forward_flops
from synthetic import save_model, save_task
from workloads import train

from treadle.lm.model.loading import ModelFiles
from treadle.lm.trajectory import Call

CONFIG = transformers.LlamaConfig(
    vocab_size=8192,
    hidden_size=256,
    intermediate_size=768,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=32768,
)
BASE = {
    "rows": 1000,
    "prompt_tokens": 200,
    "prompts_per_step": 4,
    "group_size": 8,
    "max_tokens": 32,
    "steps": 4,
}
EPISODE = {"rows": 2, "prompts_per_step": 1, "group_size": 2, "steps": 2}
CASES = {
    "base": {},
    "10x rows in the data": {"rows": 10_000},
    "10x rows in a step": {"prompts_per_step": 40},
    "10x prompt length": {"prompt_tokens": 2000},
    "10x group size": {"group_size": 80},
    "episodes of 8,000 tokens": EPISODE | {"prompt_tokens": 7750, "max_tokens": 250},
    "episodes of 16,000 tokens": EPISODE | {"prompt_tokens": 15_500, "max_tokens": 500},
}


def work(model, case):
    """FLOPs of one pass over a step's tree, if no two completions begin alike."""
    context, length = [0] * case["prompt_tokens"], case["max_tokens"]
    group = [
        Call(context, [member] * length, [], [], "truncated")
        for member in range(case["group_size"])
    ]
    return case["prompts_per_step"] * forward_flops(model, group)


def main():
    with tempfile.TemporaryDirectory() as temporary:
        folder, base = Path(temporary), None
        model = save_model(folder / "model", CONFIG)
        skeleton = ModelFiles.find(model).skeleton()
        for name, changes in CASES.items():
            flops, settings = work(skeleton, BASE | changes), BASE | changes
            task = save_task(folder, settings.pop("rows"), settings.pop("prompt_tokens"))
            lines, peak = train(GRPO | settings | task | {"model": model})
            assert all(line["grad_norm"] > 0 for line in lines)
            metrics = (flops, median(line["step_seconds"] for line in lines[1:]), peak)
            base = base or metrics
            times = [figure / first for figure, first in zip(metrics, base, strict=True)]
            print(
                f"{name:<26} work {times[0]:5.1f}x  step {metrics[1]:6.2f} s {times[1]:5.1f}x  "
                f"peak {peak:.2f} GB {times[2]:4.1f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()
