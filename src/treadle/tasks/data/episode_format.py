"""The format of the episodes that `treadle rollout` writes and serves. `docs/rollouts.md` has it.

Each field has one type in every episode, since Arrow takes a file's types from its first lines.
So what has no fixed shape, such as a row or a conversation, is a text that holds JSON.
"""

import hashlib
import json
from typing import Any, Literal

from pydantic import BaseModel, FiniteFloat, NonNegativeInt, model_validator

FORMAT: Literal["treadle-episode-1"] = "treadle-episode-1"
CHECKSUM_BYTES = 8

JsonText = str


class ReplySpan(BaseModel):
    """Where one of the model's replies stands in a context."""

    # Its index among the episode's model calls, and among the context's messages.
    call: NonNegativeInt
    message: NonNegativeInt
    # Its tokens are `tokens[start:end]`.
    start: NonNegativeInt
    end: NonNegativeInt
    end_reason: str


class Context(BaseModel):
    """One sequence of tokens that the model read and added to, with its conversation."""

    role: str
    policy: str
    frozen: bool
    model: str
    model_id: str
    tokenizer_id: str
    version: int
    temperature: float
    messages: JsonText
    tools: JsonText
    chat_template_kwargs: JsonText
    images: JsonText
    # These three are equally long. They are empty for another provider's model.
    tokens: list[int]
    mask: list[int]
    logprobs: list[float]
    replies: list[ReplySpan]
    # It shows whether the messages and the tokens are still those that were written together.
    checksum: str = ""

    def current_checksum(self) -> str:
        """Return the checksum of what the context holds now."""
        spans = [[reply.message, reply.start, reply.end] for reply in self.replies]
        text = json.dumps([self.messages, self.tools, self.tokens, self.mask, spans])
        return hashlib.blake2b(text.encode(), digest_size=CHECKSUM_BYTES).hexdigest()

    @model_validator(mode="after")
    def _has_a_mask_for_each_token(self) -> "Context":
        if len(self.mask) != len(self.tokens):
            raise ValueError("its tokens and its mask differ in length")
        return self


class SamplingRecord(BaseModel):
    """The settings that an episode was sampled with."""

    samples: int
    temperature: float
    top_p: float
    top_k: int
    max_tokens: int
    seed: int


class RolloutEpisode(BaseModel):
    """One line of the file."""

    # This comes first, so that even the beginning of a line shows whose it is.
    format: Literal["treadle-episode-1"] = FORMAT
    row_number: NonNegativeInt
    sample: NonNegativeInt
    place: str
    task: str
    row: JsonText
    # In hexadecimal. The first is that of the whole row, and the others those of its prompt.
    row_ids: list[str]
    held_out: bool
    # It is None for an episode that is excluded, and `excluded` then has the cause.
    reward: FiniteFloat | None
    passed: bool
    pass_threshold: float
    excluded: str
    error: str
    end_reason: str
    reply: str
    parts: JsonText
    logged: JsonText
    role_rewards: JsonText
    call_rewards: JsonText
    events: JsonText
    version: int
    contexts: list[Context]
    sampling: SamplingRecord
    # How the rows were read and the model was prompted, which a model that imitates them takes on.
    usage: JsonText
    # The fingerprints that a command must have to go on in the episode's file.
    inputs: JsonText

    def as_line(self) -> bytes:
        """Return it as a line of JSON, with its line break."""
        return json.dumps(self.model_dump(), separators=(",", ":")).encode() + b"\n"


def to_json_text(value: Any) -> JsonText:
    """Return JSON for a value that has only JSON's types."""
    text = json.dumps(value, ensure_ascii=False)
    try:
        text.encode()
    except UnicodeEncodeError:
        # Half of a surrogate pair can only be written as an escape.
        return json.dumps(value)
    return text
