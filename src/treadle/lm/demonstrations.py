"""A transcript as an episode that the model might have sampled, for supervised learning."""

from treadle.errors import BadRequest, ContextFull
from treadle.lm.episodes import DEMONSTRATED, Call, Origin, Trajectory
from treadle.lm.rendering import Rendered, Renderer
from treadle.tasks.chat import ChatRequest
from treadle.tasks.data.examples import Example
from treadle.tasks.messages import Prompt, as_messages
from treadle.tasks.rewards.scores import Failure


def before_reply(example: Example, place: int) -> Prompt:
    """A single question is text, as a row's prompt would be, so that `plain_text` applies alike."""
    messages = as_messages(example.prompt)
    is_question = len(messages) == 2 and messages[0]["role"] == "user" and "images" not in messages[0]
    return messages[0]["content"] if is_question else messages[:place]


def demonstrate(renderer: Renderer, example: Example, version: int) -> Trajectory:
    """Each of the assistant's messages is a call, in the context that a task would give it."""
    messages, earlier = as_messages(example.prompt), list[Rendered]()
    episode = Trajectory(messages=messages, given_advantage=1.0, origin=Origin.SUPERVISED)
    try:
        for place, message in enumerate(messages):
            if place and message["role"] == "assistant":
                chat = ChatRequest(before_reply(example, place), tools=example.answer, continues=False)
                tokens = renderer.demonstrated(chat, prompt := renderer.render(chat, earlier), message)
                if (length := len(prompt.tokens) + len(tokens)) > renderer.context:
                    raise ContextFull(f"has {length} tokens, and the context holds {renderer.context}")
                earlier += renderer.continuations(chat, prompt, tokens, message)
                logprobs = [0.0] * len(tokens)
                call = Call(prompt.tokens, tokens, logprobs, [(0, version)], DEMONSTRATED, images=prompt.images)
                episode.calls.append(call)
    except (BadRequest, ContextFull) as error:
        reason = "bad_prompt" if isinstance(error, BadRequest) else "prompt_too_long"
        episode.failure = Failure(reason, f"the transcript {error}")
    return episode
