"""A transcript as an episode that the model might have sampled, for supervised learning."""

from dataclasses import replace

from treadle.errors import BadRequest, ContextFull
from treadle.lm.chat.rendering import Rendered, Renderer
from treadle.lm.trajectory import DEMONSTRATED, Call, Origin, Trajectory
from treadle.tasks.chat import ChatRequest
from treadle.tasks.data.examples import Example
from treadle.tasks.messages import Message, Prompt, as_messages
from treadle.tasks.rewards.scores import Failure

REASONING_NOTICE = (
    "The transcripts have reasoning, which is not learned because thinking is turned off."
)
THINKING_NOTICE = (
    "The transcripts have thoughts, but this model's chat template asks for none by default. They are learned for "
    "prompts with thinking on. To score and export the model that way, set chat_template_kwargs.enable_thinking=true "
    "(for DeepSeek, chat_template_kwargs.thinking=true)."
)


def supervised_turns(renderer: Renderer, example: Example) -> list[tuple[ChatRequest, Message]]:
    """Return each reply that a transcript teaches, after the request that a task would make for it."""
    if isinstance(example.prompt, str):  # it is rendered already
        exchanges = renderer.exchanges(example.prompt)
        return [(ChatRequest(before, continues=False), reply) for before, reply in exchanges]
    found = []
    lead = example.lead
    for place in example.learned_places():
        chat = example.chat(_before_reply(example.prompt, place))
        found.append((replace(chat, continues=False, lead=lead), example.prompt[place]))
        lead = ""
    return found


def _before_reply(messages: list[Message], place: int) -> Prompt:
    """A single question is text, as a row's prompt would be, so that `plain_text` applies alike."""
    is_question = (
        len(messages) == 2 and messages[0]["role"] == "user" and "images" not in messages[0]
    )
    return messages[0]["content"] if is_question else messages[:place]


def demonstrate(renderer: Renderer, example: Example, version: int) -> Trajectory:
    """Make a call of each reply that is learned. The other replies are only part of the later calls' context."""
    episode = Trajectory(
        messages=as_messages(example.prompt), given_advantage=1.0, origin=Origin.SUPERVISED
    )
    earlier: list[Rendered] = []
    try:
        for chat, reply in supervised_turns(renderer, example):
            prompt, tokens = renderer.taught(chat, reply, earlier)
            length = len(prompt.tokens) + len(tokens)
            if length > renderer.context:
                raise ContextFull(f"has {length} tokens, and the context holds {renderer.context}")
            earlier += renderer.continuations(chat, prompt, tokens, reply)
            logprobs = [0.0] * len(tokens)
            call = Call(
                prompt.tokens, tokens, logprobs, [(0, version)], DEMONSTRATED, images=prompt.images
            )
            episode.calls.append(call)
            if (
                _lacks_reasoning(renderer, reply, tokens)
                and REASONING_NOTICE not in episode.notices
            ):
                episode.notices.append(REASONING_NOTICE)
            if (
                renderer.writer.needs_thinking_on(chat, reply)
                and THINKING_NOTICE not in episode.notices
            ):
                episode.notices.append(THINKING_NOTICE)
    except (BadRequest, ContextFull) as error:
        reason = "bad_prompt" if isinstance(error, BadRequest) else "prompt_too_long"
        episode.failure = Failure(reason, f"the transcript {error}")
    return episode


def _lacks_reasoning(renderer: Renderer, reply: Message, tokens: list[int]) -> bool:
    """Its first words are enough to tell, and a tokenizer may change the spacing between them."""
    words = reply.get("reasoning_content", "").split()[:8]
    return bool(words) and "".join(words) not in "".join(renderer.decode(tokens).split())
