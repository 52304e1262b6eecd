"""Tiny models of each family, with tokenizers that are put together as the published ones are."""

import json
from functools import cache

import tiny
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from tokenizers.processors import TemplateProcessing
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from treadle.lm.model.usage import Usage

TEXTS = [
    "Play it again, Sam! I'LL see you at 10:45 on 2027-01-04, won't I?",
    "  two spaces,\ttabs\n\n\nand    runs of them \n",
    "naïve café 東京 🙂 1234567 + 89 = x_y(z)",
    "<s>a marker <think> in the middle</s> of a text",
]
# Long enough to pass the sliding window, and for the slow rotations to matter.
LONG_TEXT = " ".join(TEXTS[:3] * 2)
CHATML = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n"
    "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}"
    "{% endif %}"
)
MARKERS = ["<s>", "</s>", "<end>", "<unk>"]
LLAMA3_REGEX = PRETOKENIZE_REGEX.replace(r"|\p{N}|", r"|\p{N}{1,3}|")


def _split_then_bytes(pattern):
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), bytes_only])


@cache
def _merges(alphabet):
    """Merges that cross every kind of boundary, so that a wrong pre-tokenizer shows."""
    core = Tokenizer(models.BPE())
    if alphabet == "bytes":
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        letters = pre_tokenizers.ByteLevel.alphabet()
    else:
        core.normalizer = normalizers.Replace(" ", "▁")
        letters = []
    # The third text's letters are left to the byte tokens.
    texts = [TEXTS[0], TEXTS[1], "1234567 + 89", "Play it again " * 3]
    trainer = trainers.BpeTrainer(
        vocab_size=len(letters) + 110, initial_alphabet=letters, show_progress=False
    )
    core.train_from_iterator(texts, trainer)
    model = json.loads(core.to_str())["model"]
    return list(model["vocab"]), [tuple(pair) for pair in model["merges"]]


def tokenizer(kind, template=CHATML):
    is_sentencepiece = kind in ("gemma", "llama-2", "mistral")
    names, merges = _merges("letters" if is_sentencepiece else "bytes")
    if is_sentencepiece:
        names = [f"<0x{byte:02X}>" for byte in range(256)] + names
    else:
        # No merge makes this word, so it is used only by a tokenizer that ignores its merges.
        names = [*names, "Ġmarker"]
    vocabulary = {name: index for index, name in enumerate([*MARKERS, *names])}
    options = {"byte_fallback": is_sentencepiece, "ignore_merges": kind == "llama-3"}
    core = Tokenizer(models.BPE(vocabulary, merges, **options))

    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    spaces = normalizers.Replace(" ", "▁")
    digits = pre_tokenizers.Digits(individual_digits=True)
    normalizer, pre_tokenizer = {
        "gpt-2": (None, words),
        "smollm": (None, pre_tokenizers.Sequence([digits, words])),
        "qwen": (normalizers.NFC(), _split_then_bytes(PRETOKENIZE_REGEX)),
        "llama-3": (None, _split_then_bytes(LLAMA3_REGEX)),
        "llama-3-with-merges": (None, _split_then_bytes(LLAMA3_REGEX)),
        "gemma": (spaces, pre_tokenizers.Split(" ", "merged_with_previous")),
        "llama-2": (normalizers.Sequence([normalizers.Prepend("▁"), spaces]), None),
        "mistral": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    }[kind]
    core.normalizer = normalizer
    core.pre_tokenizer = pre_tokenizer
    core.decoder = decoders.ByteLevel()
    if is_sentencepiece:
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        core.decoder = decoders.Sequence(steps)
    if is_sentencepiece or kind == "llama-3":
        core.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])

    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template=template,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        extra_special_tokens=["<end>"],
    )
    made.add_tokens([transformers.AddedToken("<think>", normalized=False)])
    return made


def save(folder, family="llama", kind="gpt-2", template=CHATML, usage=None, **changes):
    """A model whose norms and biases are random too, and which has a few ids without a token."""
    words = tokenizer(kind, template)
    model = tiny.model(family, vocab_size=len(words) + 3, **changes)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
        # The servers give no answer that is half of a character, so those are made unlikely.
        halves = [token for token in range(len(words)) if "\ufffd" in words.decode(token)]
        model.get_output_embeddings().weight[halves] *= 0.1
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    if usage is not None:
        Usage(**{"dtype": "float32", "temperature": 0} | usage).write(folder)
    return folder
