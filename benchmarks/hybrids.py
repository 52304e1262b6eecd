"""Time a hybrid's `orders` step on a tree, and with transformers' own cache and unpacked rows.

The model has Qwen3.5's layers, about the size of SmolLM2-135M, that model's tokenizer, and random
weights. Its replies run to their limit, and every group has a gradient.
"""

import tempfile
from contextlib import nullcontext
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch
import transformers
from fixed_settings import GRPO
from synthetic import REWARD

import treadle
from treadle.lm.model.recurrent import mixers

SHAPE = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 28}
HEADS = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
LINEAR = {"linear_num_key_heads": 6, "linear_num_value_heads": 6}
LINEAR |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}


def main():
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            "HuggingFaceTB/SmolLM2-135M-Instruct"
        )
        config = transformers.Qwen3_5TextConfig(
            **SHAPE, **HEADS, **LINEAR, vocab_size=len(tokenizer), tie_word_embeddings=True
        )
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
        tokenizer.save_pretrained(folder / "model")
        (folder / "noise.py").write_text(REWARD)
        data = treadle.init("orders", folder / "orders").with_name("train.jsonl")
        settings = GRPO | {"model": folder / "model", "data": data, "max_tokens": 12, "lr": 1e-6}
        settings |= {"reward": f"{folder / 'noise.py'}:noise", "steps": 4, "holdout": 0}

        seconds = {}
        paths = {"tree": nullcontext(), "stock": patch.dict(mixers.MIXERS, clear=True)}
        for name, path in paths.items():
            with path:
                lines = treadle.train(**settings, out=folder / name).metrics[1:]
            seconds[name] = median(line["step_seconds"] for line in lines)
            sampling = median(line["sample_seconds"] for line in lines)
            print(f"{name}: {seconds[name]:.1f} s a step, of which sampling takes {sampling:.1f} s")
    print(f"The tree is {seconds['stock'] / seconds['tree']:.1f} times as fast.")


if __name__ == "__main__":
    main()
