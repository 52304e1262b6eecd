"""A row as a run uses it, and sequences of them that are built on demand."""

import bisect
import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from treadle.errors import UserError, did_you_mean
from treadle.tasks.chat import ChatRequest, Schema
from treadle.tasks.data.answers import answer_text
from treadle.tasks.data.calls import Call, calls_in, calls_text
from treadle.tasks.data.rows import PlacedRow, Row
from treadle.tasks.messages import Message, Prompt, as_messages, images_in


@dataclass(frozen=True)
class Example:
    place: str
    row: Row
    prompt: Prompt = ""  # empty for a task, which writes its own prompts; for supervised learning a whole transcript
    answer: Any = None  # as the row has it, which is how the user's rewards get it
    task: str = ""  # its name in a mix
    system: str = ""  # from a column. It takes the place of the recipe's
    tools: tuple[Schema, ...] = ()
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    meaning: Any = None  # of an answer that the row wraps in messages or holds in Python's spelling
    accepts_any_item: bool = (
        False  # the rewards read an answer that is a list as a choice of right answers
    )
    unlearned: frozenset[int] = (
        frozenset()
    )  # the places of a transcript's replies that are only context
    lead: str = (
        ""  # the beginning of a transcript's first learned reply, which belongs to its prompt
    )
    remarks: tuple[str, ...] = ()  # on what the row holds and the model does not see
    column_images: Sequence[
        Any
    ] = ()  # what the row's column of images holds, which a task shows by itself

    def chat(self, prompt: Prompt | None = None) -> ChatRequest:
        """Ask the row's prompt, or another in its place, with the row's system message, tools and variables."""
        prompt = self.prompt if prompt is None else prompt
        return ChatRequest(
            prompt, tools=self.tools, system=self.system, template_kwargs=self.template_kwargs
        )

    def learned_places(self) -> list[int]:
        """Return the places, among a transcript's messages, of the replies that are learned."""
        replies = [
            place
            for place, message in enumerate(as_messages(self.prompt))
            if message["role"] == "assistant"
        ]
        return [place for place in replies if place > 0 and place not in self.unlearned]

    @property
    def image_files(self) -> list[str]:
        """The paths of the row's images, but for those that are in the row itself or on the web."""
        images = (*images_in(self.prompt), *self.column_images)
        return list(
            dict.fromkeys(
                image for image in images if isinstance(image, str) and image.startswith("/")
            )
        )

    def with_answer(self, answer: Any) -> "Example":
        return replace(self, answer=answer, meaning=None)

    def with_remark(self, remark: str) -> "Example":
        return replace(self, remarks=(*self.remarks, remark))

    @property
    def _meant(self) -> Any:
        return self.answer if self.meaning is None else self.meaning

    @property
    def reference_calls(self) -> list[Call]:
        """The calls to the row's tools that its answer consists of, if it does."""
        if not self.tools:
            return []
        return calls_in(self._meant, [tool["function"]["name"] for tool in self.tools])

    @property
    def reference(self) -> Any:
        """The answer, as the built-in rewards compare a reply with it."""
        calls = self.reference_calls
        return calls_text(calls) if calls else self._meant

    def right_reply(self) -> Message:
        """Return the message of a model that gives the row's answer."""
        calls = self.reference_calls
        if calls:
            tool_calls = [{"type": "function", "function": call} for call in calls]
            return {"role": "assistant", "content": "", "tool_calls": tool_calls}
        return {"role": "assistant", "content": self.right_text()}

    def right_text(self) -> str:
        """Spell the answer as a model is to write it. Of a choice of answers, that is the first."""
        answer = self.reference
        if self.accepts_any_item and _is_choice(answer):
            answer = answer[0]
        return answer_text(answer)


def _is_choice(answer: Any) -> bool:
    return (
        isinstance(answer, list)
        and bool(answer)
        and not any(isinstance(item, dict | list) for item in answer)
    )


def no_column(place: str, row: Row, name: str, remedy: str) -> UserError:
    if name in row:
        return UserError(f"{place}: '{name}' is empty. Fill it in, or remove the row.")
    columns = ", ".join(repr(column[:40]) for column in row)
    return UserError(
        f"{place} has no column '{name}'; its columns are {columns}.{did_you_mean(name, row)} {remedy}"
    )


class _Part(NamedTuple):
    rows: Sequence[PlacedRow]
    read: Callable[[str, Row], Example]
    kept: Sequence[int]  # positions among the rows, in order


class ExampleSequence(Sequence[Example]):
    """Examples that are built from their rows each time that they are asked for, so that they take no memory."""

    def __init__(self, parts: Iterable[_Part]) -> None:
        self._parts = list(parts)
        self._starts = [0, *itertools.accumulate(len(part.kept) for part in self._parts)]

    @classmethod
    def over(
        cls, rows: Sequence[PlacedRow], read: Callable[[str, Row], Example]
    ) -> "ExampleSequence":
        return cls([_Part(rows, read, range(len(rows)))])

    @classmethod
    def joined(cls, sequences: Iterable["ExampleSequence"]) -> "ExampleSequence":
        return cls(part for sequence in sequences for part in sequence._parts)

    def without(self, is_left_out: Sequence[bool]) -> "ExampleSequence":
        """Take a truth value for each example, and leave out those for which it is true."""
        parts = []
        for part, start in zip(self._parts, self._starts, strict=False):
            kept = array(
                "q",
                (
                    position
                    for index, position in enumerate(part.kept, start)
                    if not is_left_out[index]
                ),
            )
            parts.append(part._replace(kept=kept))
        return ExampleSequence(parts)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        position = range(len(self))[
            index
        ]  # counts a negative index from the end, and raises IndexError
        number = bisect.bisect_right(self._starts, position) - 1
        part = self._parts[number]
        return part.read(*part.rows[part.kept[position - self._starts[number]]])

    def __iter__(self) -> Iterator[Example]:
        """Rows are built faster in turn than one by one, so those that are left out are passed over."""
        for part in self._parts:
            kept = iter(part.kept)
            wanted = next(kept, None)
            for position, (place, row) in enumerate(part.rows):
                if position == wanted:
                    yield part.read(place, row)
                    wanted = next(kept, None)
