"""A model with random weights and rows of random words, for benchmarks that need no download."""

import json
import random

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

# Every group gets a gradient, whatever the model says.
REWARD = (
    "import zlib\n\n\ndef noise(completion):\n    return zlib.crc32(completion.encode()) / 2**32\n"
)


def save_model(folder, config):
    """One token a word. It has no end token, so every completion runs to its limit."""
    config.bos_token_id = config.eos_token_id = None
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = Tokenizer(
        models.WordLevel({f"w{index}": index for index in range(config.vocab_size)}, "w0")
    )
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0").save_pretrained(
        folder
    )
    return str(folder)


def save_task(folder, rows, prompt_tokens):
    """The settings that name it."""
    rng, words = random.Random(0), [f"w{index}" for index in range(1000)]
    lines = (
        json.dumps({"prompt": " ".join(rng.choices(words, k=prompt_tokens))}) + "\n"
        for _ in range(rows)
    )
    (folder / "rows.jsonl").write_text("".join(lines))
    (folder / "reward.py").write_text(REWARD)
    return {"data": str(folder / "rows.jsonl"), "reward": f"{folder / 'reward.py'}:noise"}
