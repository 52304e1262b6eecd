"""Describes a tokenizer to llama.cpp, which has its own code for each kind that it knows."""

import json
import re
from collections.abc import Collection
from typing import Any

import gguf
from gguf import TokenType

from treadle.lm.gguf.families import refuse
from treadle.lm.templates.template import any_of

SPACE = "\u2581"  # how SentencePiece writes a space
BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
# GGUF has a key for each of three end tokens: those of the text, of a turn and of a message.
MOST_END_TOKENS = 3

# The steps by which byte-level tokenizers cut a text into words.
GPT2_WORDS = "GPT-2's words"
SINGLE_DIGITS = "single digits"
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2_WORDS = LLAMA3_WORDS.replace(r"\p{N}{1,3}", r"\p{N}")
# llama.cpp's names, by those steps and by whether a word that is a token skips the merges.
PRE_TOKENIZERS: dict[tuple[tuple[str, ...], bool], str] = {
    ((GPT2_WORDS,), False): "gpt-2",
    ((SINGLE_DIGITS, GPT2_WORDS), False): "smollm",
    ((QWEN2_WORDS,), False): "qwen2",
    ((LLAMA3_WORDS,), True): "llama-bpe",
    ((LLAMA3_WORDS,), False): "smaug-bpe",
}


class Vocabulary:
    """A tokenizer in llama.cpp's terms. Making one refuses a kind that has not been run there.

    `prompt` is a typical prompt, as the chat template writes it. `size` is the number of the
    model's embeddings, which may be more than the tokenizer has tokens.

    Attributes:
        added_start: The text of the start token, if llama.cpp is to put it before each prompt.
        end_tokens: The ids that end a reply, with the tokenizer's own end token first.
    """

    def __init__(self, tokenizer: Any, size: int, end_tokens: Collection[int], prompt: str) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            refuse(f"the tokenizer {type(tokenizer).__name__}, which has no tokenizer.json")
        self._tokenizer = tokenizer
        self._size = size
        self._source = json.loads(tokenizer.backend_tokenizer.to_str())
        self._model = self._source["model"]
        self._added = {token["id"]: token for token in self._source["added_tokens"]}
        self._check_model(prompt)

        self._is_sentencepiece = self._model["byte_fallback"]
        if self._is_sentencepiece:
            self._pre_tokenizer = "default"
            self._check_sentencepiece()
            self._adds_space = self._adds_space_after_markers(prompt)
        else:
            self._pre_tokenizer = self._byte_level_kind()
            self._adds_space = False

        self.added_start = ""
        adds_start = tokenizer.encode("a")[0] == tokenizer.bos_token_id
        if adds_start and prompt.startswith(tokenizer.bos_token):
            self.added_start = tokenizer.bos_token
        self.end_tokens = sorted(end_tokens, key=lambda end: (end != tokenizer.eos_token_id, end))

    def _check_model(self, prompt: str) -> None:
        model = self._model
        if model["type"] != "BPE":
            refuse(f"{model['type']} tokenizers, but only with BPE")
        if model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
            refuse("BPE tokenizers that mark the starts or the ends of words")
        for token in self._added.values():
            if (token["lstrip"] or token["rstrip"]) and token["content"] in prompt:
                refuse(f"tokens that swallow the spaces beside them, such as {token['content']}")

    def _byte_level_kind(self) -> str:
        """Return llama.cpp's name for the way in which the tokenizer cuts a text into words."""
        for step in _steps(self._source["normalizer"]):
            # llama.cpp leaves NFC out, which changes nothing in text that is composed already.
            if step["type"] != "NFC":
                refuse(f"byte-level tokenizers with the normalizer {step['type']}")

        steps = _steps(self._source["pre_tokenizer"])
        if not any(step["type"] == "ByteLevel" for step in steps):
            refuse("BPE tokenizers that are neither byte-level nor SentencePiece's")
        cuts = tuple(filter(None, map(_describe_cut, steps)))
        kind = PRE_TOKENIZERS.get((cuts, self._model["ignore_merges"]))
        if kind is None:
            refuse(f"the pre-tokenizer {json.dumps(steps)}")
        return kind

    def _check_sentencepiece(self) -> None:
        """Refuse any step that does more than to mark spaces."""
        for step in _steps(self._source["normalizer"]) + _steps(self._source["pre_tokenizer"]):
            is_of_spaces = step.get("pattern") == {"String": " "}
            only_marks_spaces = {
                "Replace": is_of_spaces and step.get("content") == SPACE,
                "Prepend": step.get("prepend") == SPACE,
                "Metaspace": not step.get("split"),
                # Gemma's comes after all spaces have been replaced.
                "Split": is_of_spaces and self._source["normalizer"] is not None,
            }
            if not only_marks_spaces.get(step["type"]):
                refuse(f"SentencePiece tokenizers with the step {json.dumps(step)}")

    def _adds_space_after_markers(self, prompt: str) -> bool:
        """Say whether each stretch of text between added tokens gets a space in front.

        llama.cpp gives one to all of them or to none. Tokenizers have more rules than that, so
        what counts is their effect on this model's prompts.
        """
        markers = any_of(token["content"] for token in self._added.values())
        stretches = [text for text in markers.split(prompt) if text]
        pieces = "".join(self._tokenizer.tokenize(prompt))
        added_spaces = pieces.count(SPACE) - prompt.replace(" ", SPACE).count(SPACE)
        if added_spaces not in (0, len(stretches)):
            refuse("SentencePiece tokenizers that put a space before only some parts of a prompt")
        return added_spaces > 0

    def describe(self, writer: gguf.GGUFWriter) -> None:
        """Add the tokenizer to a file."""
        texts = {token_id: text for text, token_id in self._model["vocab"].items()}
        texts |= {token_id: token["content"] for token_id, token in self._added.items()}
        tokens = [texts.get(token_id, f"[PAD{token_id}]") for token_id in range(self._size)]
        types = [self._type(token_id, texts.get(token_id)) for token_id in range(self._size)]

        writer.add_tokenizer_model("llama" if self._is_sentencepiece else "gpt2")
        writer.add_tokenizer_pre(self._pre_tokenizer)
        writer.add_token_list(tokens)
        writer.add_token_types(types)
        if self._is_sentencepiece:
            writer.add_token_scores(self._scores(tokens))
        else:
            # llama.cpp needs at least one merge. No word holds a raw line break, so this is idle.
            merges = self._model["merges"] or [["\n", "\n"]]
            writer.add_token_merges([" ".join(pair) for pair in merges])
        writer.add_add_space_prefix(self._adds_space)
        self._describe_special_tokens(writer)

    def _type(self, token_id: int, text: str | None) -> TokenType:
        if text is None:
            return TokenType.UNUSED
        added = self._added.get(token_id)
        if added and added["special"]:
            return TokenType.CONTROL
        if self._is_sentencepiece and BYTE_TOKEN.fullmatch(text):
            return TokenType.BYTE
        # llama.cpp prints a user-defined token as it is, so Gemma's runs of spaces must not be.
        if added and not (self._is_sentencepiece and SPACE in text):
            return TokenType.USER_DEFINED
        return TokenType.NORMAL

    def _scores(self, tokens: list[str]) -> list[float]:
        """Return scores by which SentencePiece, which takes the highest first, merges as BPE."""
        merges = self._model["merges"]
        ranks: dict[str, int] = {}
        for rank, pair in enumerate(merges):
            ranks.setdefault("".join(pair), rank)
        return [-float(ranks.get(token, len(merges))) for token in tokens]

    def _describe_special_tokens(self, writer: gguf.GGUFWriter) -> None:
        tokenizer = self._tokenizer
        writer.add_add_bos_token(bool(self.added_start))
        writer.add_add_eos_token(False)
        if tokenizer.bos_token_id is not None:
            writer.add_bos_token_id(tokenizer.bos_token_id)
        if tokenizer.unk_token_id is not None:
            writer.add_unk_token_id(tokenizer.unk_token_id)
        adders = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        for add, token_id in zip(adders, self.end_tokens, strict=False):
            add(token_id)
        # Ollama's own engine reads this list, and not the keys of a turn and a message.
        writer.add_array("tokenizer.ggml.eos_token_ids", self.end_tokens)


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Return the steps of a normalizer or a pre-tokenizer, which may be a sequence of them."""
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    inner = stage.get("normalizers") or stage.get("pretokenizers") or []
    return [step for part in inner for step in _steps(part)]


def _describe_cut(step: dict[str, Any]) -> str:
    """Return how a pre-tokenizer's step cuts a text, or nothing if it only encodes bytes."""
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return GPT2_WORDS if step["use_regex"] else ""
    if step["type"] == "Digits" and step["individual_digits"]:
        return SINGLE_DIGITS
    if step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
        return step["pattern"].get("Regex", "unknown")
    return "unknown"
