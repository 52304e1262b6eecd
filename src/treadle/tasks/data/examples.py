"""Defines an example, which is a row as a run uses it, and a sequence of examples."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from treadle.errors import UserError, did_you_mean
from treadle.tasks.chat import ChatRequest, Schema
from treadle.tasks.data.answers import answer_text
from treadle.tasks.data.calls import FunctionCall, calls_in, calls_text
from treadle.tasks.data.rows import PlacedRow, Row
from treadle.tasks.data.sequences import ChainedSequence
from treadle.tasks.messages import Message, Prompt, as_messages, images_in


class SampledReply(NamedTuple):
    """Where a reply stands among a transcript's messages, and among its tokens."""

    message: int
    start: int
    end: int


class SampledTranscript(NamedTuple):
    """What a transcript from `treadle rollout` has besides its messages."""

    # The identities of the row that it was sampled on.
    row_identities: tuple[int, ...]
    tokenizer_id: str
    # These are empty if they no longer belong to the messages.
    tokens: list[int]
    # For each token, 1 if the model chose it.
    mask: list[int]
    # The replies that are learned.
    replies: list[SampledReply]


@dataclass(frozen=True)
class Example:
    """One row, with the prompt, the answer and all else that was found in it.

    Attributes:
        place: Where the row stands, for messages: "train.jsonl, line 3".
        row: All of its columns.
        prompt: Text or messages. It is empty for a task, which writes its own prompts, and a whole
            transcript for supervised learning.
        answer: The answer as the row has it, which is how the user's rewards get it.
        task: The name of the row's task in a mix.
        system: A system message from a column. It takes the place of the recipe's.
        tools: The schemas of the tools that the model is shown.
        template_kwargs: The row's variables for the chat template.
        parsed_answer: What the answer means, where the row wraps it in messages or holds it in
            Python's spelling.
        accepts_any_item: The rewards read an answer that is a list as a choice of right answers.
        unlearned: The indices of a transcript's replies that are only context.
        lead: The beginning of a transcript's first learned reply, which belongs to its prompt.
        remarks: Notes for the user on what the row holds and the model does not see.
        column_images: The contents of the row's column of images, which a task shows by itself.
        sampled: The tokens and the origin of a transcript that a model has sampled.
    """

    place: str
    row: Row
    prompt: Prompt = ""
    answer: Any = None
    task: str = ""
    system: str = ""
    tools: tuple[Schema, ...] = ()
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    parsed_answer: Any = None
    accepts_any_item: bool = False
    unlearned: frozenset[int] = frozenset()
    lead: str = ""
    remarks: tuple[str, ...] = ()
    column_images: Sequence[Any] = ()
    sampled: SampledTranscript | None = None

    def chat(self, prompt: Prompt | None = None) -> ChatRequest:
        """Return the request for the row's prompt, or for another one in its place.

        Either way, the request has the row's system message, tools and template variables.
        """
        if prompt is None:
            prompt = self.prompt
        return ChatRequest(
            prompt, tools=self.tools, system=self.system, template_kwargs=self.template_kwargs
        )

    def learned_indices(self) -> list[int]:
        """Return the indices, among a transcript's messages, of the replies that are learned."""
        indices = []
        for index, message in enumerate(as_messages(self.prompt)):
            # A reply that opens the transcript has no prompt to be learned after.
            is_reply = message["role"] == "assistant" and index > 0
            if is_reply and index not in self.unlearned:
                indices.append(index)
        return indices

    @property
    def image_files(self) -> list[str]:
        """The paths of the row's images, without those that are in the row itself or on the web."""
        images = (*images_in(self.prompt), *self.column_images)
        paths = [image for image in images if isinstance(image, str) and image.startswith("/")]
        return list(dict.fromkeys(paths))

    def with_answer(self, answer: Any) -> "Example":
        """Return a copy with another answer."""
        return replace(self, answer=answer, parsed_answer=None)

    def with_remark(self, remark: str) -> "Example":
        """Return a copy with one more remark."""
        return replace(self, remarks=(*self.remarks, remark))

    @property
    def reference(self) -> Any:
        """The answer, as the built-in rewards compare a reply with it."""
        calls = self.reference_calls
        if calls:
            return calls_text(calls)
        return self._answer_value

    @property
    def reference_calls(self) -> list[FunctionCall]:
        """The calls to the row's tools that its answer consists of, if it does."""
        if not self.tools:
            return []
        tool_names = [tool["function"]["name"] for tool in self.tools]
        return calls_in(self._answer_value, tool_names)

    @property
    def _answer_value(self) -> Any:
        if self.parsed_answer is None:
            return self.answer
        return self.parsed_answer

    def reference_message(self) -> Message:
        """Return the message of a model that gives the row's answer."""
        calls = self.reference_calls
        if calls:
            tool_calls = [{"type": "function", "function": call} for call in calls]
            return {"role": "assistant", "content": "", "tool_calls": tool_calls}
        return {"role": "assistant", "content": self.reference_text()}

    def reference_text(self) -> str:
        """Return the answer as a model is to write it. From a choice of answers, take the first."""
        answer = self.reference
        if self.accepts_any_item and _is_choice(answer):
            answer = answer[0]
        return answer_text(answer)


def _is_choice(answer: Any) -> bool:
    if not isinstance(answer, list) or not answer:
        return False
    return not any(isinstance(item, dict | list) for item in answer)


def missing_column_error(place: str, row: Row, name: str, remedy: str) -> UserError:
    """Return the error for a row that has no value in a column which it needs."""
    if name in row:
        return UserError(f"{place}: '{name}' is empty. Fill it in, or remove the row.")
    columns = ", ".join(repr(column[:40]) for column in row)
    hint = did_you_mean(name, row)
    return UserError(f"{place} has no column '{name}'; its columns are {columns}.{hint} {remedy}")


# It takes a row's place and the row.
MakeExample = Callable[[str, Row], Example]


class _ExamplePart(NamedTuple):
    """Some rows, how to make examples of them, and the ascending indices of those that are used."""

    rows: Sequence[PlacedRow]
    make_example: MakeExample
    kept: Sequence[int]


class ExampleSequence(ChainedSequence[Example]):
    """Examples that take no memory, since each is built from its row whenever it is asked for."""

    def __init__(self, parts: Iterable[_ExamplePart]) -> None:
        self._parts = list(parts)
        super().__init__(len(part.kept) for part in self._parts)

    @classmethod
    def over(cls, rows: Sequence[PlacedRow], make_example: MakeExample) -> "ExampleSequence":
        """Return a sequence with one example for each row."""
        return cls([_ExamplePart(rows, make_example, kept=range(len(rows)))])

    @classmethod
    def joined(cls, sequences: Iterable["ExampleSequence"]) -> "ExampleSequence":
        """Chain several sequences."""
        parts: list[_ExamplePart] = []
        for sequence in sequences:
            parts += sequence._parts
        return cls(parts)

    def without(self, is_left_out: Sequence[bool]) -> "ExampleSequence":
        """Take a truth value for each example, and leave out those for which it is true."""
        parts = []
        for part, start in zip(self._parts, self._starts, strict=False):
            kept = array("q")
            for index, row_index in enumerate(part.kept, start):
                if not is_left_out[index]:
                    kept.append(row_index)
            parts.append(part._replace(kept=kept))
        return ExampleSequence(parts)

    def _build(self, part_index: int, offset: int) -> Example:
        part = self._parts[part_index]
        place, row = part.rows[part.kept[offset]]
        return part.make_example(place, row)

    def __iter__(self) -> Iterator[Example]:
        # Rows are built faster in turn than by index, even if some are then passed over.
        for part in self._parts:
            kept = iter(part.kept)
            next_kept = next(kept, None)
            for row_index, (place, row) in enumerate(part.rows):
                if row_index == next_kept:
                    yield part.make_example(place, row)
                    next_kept = next(kept, None)
