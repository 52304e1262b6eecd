"""Train a 0.5B model for a few steps with no network, and print a step's time, its memory and `logprob_gap`."""

import argparse
import tempfile
from pathlib import Path
from statistics import median

import torch
import transformers
from fixed_settings import GRPO
from synthetic import save_model, save_task

import treadle

# The sizes of Qwen2.5-0.5B, in Llama's architecture.
SHAPE = {
    "vocab_size": 151_936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "tie_word_embeddings": True,
}
HEADS = {"num_attention_heads": 14, "num_key_value_heads": 2}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--prompts-per-step", type=int, default=32)
    parser.add_argument("--max-tokens", type=int, default=512)
    sizes = vars(parser.parse_args())
    config = transformers.LlamaConfig(**SHAPE, **HEADS, num_hidden_layers=sizes.pop("layers"))
    is_gpu = sizes["device"].startswith("cuda")
    print(torch.cuda.get_device_name() if is_gpu else "CPU")

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        settings = (
            GRPO
            | sizes
            | save_task(folder, 1000, 256)
            | {"model": save_model(folder / "model", config), "steps": 4}
        )
        for name, own in {"all weights": {}, "LoRA": {"lora_rank": 16}}.items():
            lines = treadle.train(**settings, **own, out=folder / name).metrics
            step, sampling, learning, length = (
                median(line[key] for line in lines[1:])
                for key in ("step_seconds", "sample_seconds", "learn_seconds", "completion_tokens")
            )
            print(
                f"{name}: {step:.2f} s a step, {learning:.2f} s learning, "
                f"{sizes['prompts_per_step'] * 8 * length / sampling:.0f} tokens a second sampling, "
                f"logprob_gap at most {max(line['logprob_gap'] for line in lines):.2g}"
            )
            if is_gpu:
                print(f"  peak {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")
                torch.cuda.reset_peak_memory_stats()


if __name__ == "__main__":
    main()
