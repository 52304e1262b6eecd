"""Turns a transcript into an episode that the model might have sampled, for supervised learning."""

from dataclasses import replace

from treadle.errors import BadRequest, ContextFull
from treadle.lm.chat.rendering import RenderedPrompt, Renderer
from treadle.lm.chat.sampled_transcripts import TOKENIZED_AGAIN, sampled_calls
from treadle.lm.trajectory import DEMONSTRATED, Call, Origin, Trajectory
from treadle.tasks.chat import ChatRequest
from treadle.tasks.data.examples import Example
from treadle.tasks.messages import Message, Prompt, as_messages
from treadle.tasks.rewards.scores import Failure

REASONING_NOTICE = (
    "The transcripts have reasoning, which is not learned because thinking is turned off."
)
THINKING_NOTICE = (
    "The transcripts have thoughts, but this model's chat template asks for none by default. They "
    "are learned for prompts with thinking on. To score and export the model that way, set "
    "chat_template_kwargs.enable_thinking=true (for DeepSeek, chat_template_kwargs.thinking=true)."
)


def demonstrate(renderer: Renderer, example: Example, version: int) -> Trajectory:
    """Return an episode with one model call for each reply that is learned.

    The transcript's other replies are only part of the later calls' context.
    """
    episode = Trajectory(
        messages=as_messages(example.prompt), given_advantage=1.0, origin=Origin.SUPERVISED
    )
    earlier: list[RenderedPrompt] = []
    try:
        turns = supervised_turns(renderer, example)
        if example.sampled:
            first_chat, _ = turns[0]
            episode.calls = sampled_calls(renderer, example.sampled, first_chat, version)
            if episode.calls:
                return episode
            episode.notices.append(TOKENIZED_AGAIN)
        for chat, reply in turns:
            prompt, tokens = renderer.supervised_tokens(chat, reply, earlier)
            length = len(prompt.tokens) + len(tokens)
            if length > renderer.context:
                raise ContextFull(f"has {length} tokens, and the context holds {renderer.context}")
            earlier += renderer.continuations(chat, prompt, tokens, reply)
            episode.calls.append(_demonstrated_call(prompt, tokens, version))
            for notice in _notices(renderer, chat, reply, tokens):
                if notice not in episode.notices:
                    episode.notices.append(notice)
    except BadRequest as error:
        episode.failure = Failure("bad_prompt", f"the transcript {error}")
    except ContextFull as error:
        episode.failure = Failure("prompt_too_long", f"the transcript {error}")
    return episode


def supervised_turns(renderer: Renderer, example: Example) -> list[tuple[ChatRequest, Message]]:
    """Return each reply that is learned, after the request that a task would make for it."""
    if isinstance(example.prompt, str):
        # The transcript is rendered already.
        exchanges = renderer.exchanges(example.prompt)
        return [(ChatRequest(prompt, continues=False), reply) for prompt, reply in exchanges]
    turns = []
    lead = example.lead
    for index in example.learned_indices():
        chat = example.chat(_prompt_before(example.prompt, index))
        chat = replace(chat, continues=False, lead=lead)
        turns.append((chat, example.prompt[index]))
        # Only the first reply has a lead.
        lead = ""
    return turns


def _prompt_before(messages: list[Message], index: int) -> Prompt:
    """Return the prompt of the reply at `index`.

    A single question is returned as text, as a row's prompt is, so that `plain_text` applies alike.
    """
    first = messages[0]
    if len(messages) == 2 and first["role"] == "user" and "images" not in first:
        return first["content"]
    return messages[:index]


def _demonstrated_call(prompt: RenderedPrompt, tokens: list[int], version: int) -> Call:
    return Call(
        context=prompt.tokens,
        tokens=tokens,
        logprobs=[0.0] * len(tokens),
        versions=[(0, version)],
        end_reason=DEMONSTRATED,
        images=prompt.images,
    )


def _notices(renderer: Renderer, chat: ChatRequest, reply: Message, tokens: list[int]) -> list[str]:
    """Return what the user is to be told about this reply's thoughts."""
    notices = []
    if _lacks_reasoning(renderer, reply, tokens):
        notices.append(REASONING_NOTICE)
    if renderer.supervised_writer.needs_thinking_on(chat, reply):
        notices.append(THINKING_NOTICE)
    return notices


def _lacks_reasoning(renderer: Renderer, reply: Message, tokens: list[int]) -> bool:
    """Return whether the reply has reasoning that its tokens leave out."""
    # Its first words are enough to tell, and a tokenizer may change the spacing between them.
    first_words = reply.get("reasoning_content", "").split()[:8]
    if not first_words:
        return False
    decoded_words = renderer.decode(tokens).split()
    return "".join(first_words) not in "".join(decoded_words)
