"""Renders a sample of the rows before the run, to find prompts that are wrong or too long."""

import itertools
from collections.abc import Sequence

from treadle.domains.base import Warn
from treadle.errors import BadRequest, ContextFull, UserError
from treadle.lm.chat.demonstrations import supervised_turns
from treadle.lm.chat.rendering import Renderer
from treadle.tasks.chat import ChatRequest
from treadle.tasks.data.examples import Example

# So many rows of each split are rendered. A later row's problem is counted when its turn comes.
SAMPLE_ROWS = 2000
SAMPLE_ROWS_WITH_IMAGES = 32


def longest_chat(renderer: Renderer, example: Example, *, is_transcript: bool) -> ChatRequest:
    """Return a row's prompt. For a transcript, that is all that comes before its last reply."""
    if not is_transcript:
        return example.chat()
    last_chat, _ = supervised_turns(renderer, example)[-1]
    return last_chat


def measure_prompts(
    renderer: Renderer,
    examples: Sequence[Example],
    warn: Warn,
    *,
    are_transcripts: bool,
    has_images: bool,
) -> list[int]:
    """Return the first prompts' lengths in tokens. A task's rows have no prompts."""
    sample_size = SAMPLE_ROWS_WITH_IMAGES if has_images else SAMPLE_ROWS
    with_prompts = (example for example in examples if example.prompt)
    sample = list(itertools.islice(with_prompts, sample_size))
    lengths = [_length(renderer, example, is_transcript=are_transcripts) for example in sample]

    too_long = [index for index, length in enumerate(lengths) if length >= renderer.context]
    if too_long:
        first = too_long[0]
        problem = (
            f"{len(too_long)} of {len(lengths)} prompts are too long for the context of "
            f"{renderer.context} tokens; the first is {sample[first].place}, with at least "
            f"{lengths[first]}. Shorten them, raise max_context if you set it, or choose a model "
            "with a longer context."
        )
        if len(too_long) == len(lengths):
            raise UserError(problem)
        warn(f"{problem} Until then they are skipped and counted.")
    return lengths


def _length(renderer: Renderer, example: Example, *, is_transcript: bool) -> int:
    try:
        # A transcript's reply can be at fault too.
        if is_transcript:
            renderer.supervised_tokens(*supervised_turns(renderer, example)[-1])
        chat = longest_chat(renderer, example, is_transcript=is_transcript)
        return len(renderer.render(chat).tokens)
    except ContextFull:
        return renderer.context
    except BadRequest as error:
        subject = "transcript" if is_transcript else "prompt"
        raise UserError(f"{example.place}: the {subject} {error}.") from None
