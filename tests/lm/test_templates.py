"""Turn ends, thoughts and rendered text, with a small template for each way in which real ones write them."""

import pytest
import scripted
import tiny
import transformers

from treadle.errors import BadRequest
from treadle.lm.chat.rendering import Renderer
from treadle.lm.engine.requests import Sampling
from treadle.lm.model.loading import ModelFiles
from treadle.lm.rollout.recorder import Recorder
from treadle.lm.settings import PromptSettings
from treadle.tasks.chat import ChatRequest

MARKERS = [
    "<|open|>",
    "<|close|>",
    "<|stop|>",
    "<|user|>",
    "<|bot|>",
    "<|inner|>",
    "<|outer|>",
    "<think>",
    "</think>",
]


def turns(content="{{ m.content }}", preamble="", start=""):
    return (
        start
        + "{% for m in messages %}<|open|>{{ m.role }}\n"
        + content
        + "<|close|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|open|>assistant\n" + preamble + "{% endif %}"
    )


def channels(last_end):
    """Thoughts are a message of their own, which ends as other messages do."""
    return (
        "{% for m in messages %}<|open|>{{ m.role }}{% if m.role != 'assistant' %}:{{ m.content }}<|close|>{% else %}"
        "{% if m.thinking %}<|inner|>{{ m.thinking }}<|close|><|open|>assistant{% endif %}<|outer|>{{ m.content }}"
        "{{ '" + last_end + "' if loop.last else '<|close|>' }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|open|>assistant{% endif %}"
    )


DROPS = "{{ m.content.split('</think>')[-1].lstrip() }}"
REPLY_HAS = "{% if m.role == 'assistant' %}"
TEMPLATES = {
    "plain": turns(),
    "with a start": turns(start="{{ bos_token }}"),
    "wants parts": turns("{% for part in m.content %}{{ part.text }}{% endfor %}"),
    "eos after the last turn": turns()
    + "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}",
    "always asks": turns().replace("if add_generation_prompt", "if true"),
    "ends at the next turn": (
        "{% for m in messages %}{{ '<|bot|>' if m.role == 'assistant' else '<|user|>' }}{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}<|bot|>{% endif %}"
    ),
    "markers are not tokens": turns().replace("<|open|>", "### ").replace("<|close|>", " ###"),
    "opens and drops": turns(DROPS, "<think>\n"),
    "opens and keeps": turns(
        REPLY_HAS + "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}", "<think>"
    ),
    "opens the last reply": turns(
        "{% if m.role == 'assistant' %}<think>\n{% endif %}{{ m.content }}", "<think>\n"
    ),
    "writes empty thoughts": turns(
        REPLY_HAS + "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    ),
    "needs a field": turns(
        REPLY_HAS + "{{ '<think>' + m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    ),
    "off by default": turns(DROPS, "<think>{% if not enable_thinking %}</think>{% endif %}"),
    "own tags": turns("{{ m.content.split('[/THINK]')[-1] }}"),
    "channels": channels("<|stop|>"),
    "channels with one end": channels("<|close|>"),
}
QUESTION = "<|open|>user\nhi<|close|>\n"
PROMPT = f"{QUESTION}<|open|>assistant\n"
THINKING = "<think>\nhm\n</think>\n\nyes"


def renderer_for(name, **settings):
    """A base model, whose files declare only </s> as its end."""
    tokenizer = tiny.byte_tokenizer(TEMPLATES[name], MARKERS)
    tokenizer.save_pretrained("model")
    transformers.LlamaConfig(
        vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=tiny.END
    ).save_pretrained("model")
    return Renderer(ModelFiles.find("model"), PromptSettings(**settings))


def supervised_tokens(renderer, content, prompt="hi", **fields):
    context, tokens = renderer.supervised_tokens(
        ChatRequest(prompt), {"role": "assistant", "content": content, **fields}
    )
    return renderer.decode(context.tokens), renderer.decode(tokens)


@pytest.mark.parametrize(
    ("name", "turn_ends", "target"),
    [
        ("plain", ["<|close|>"], "yes<|close|>"),
        ("wants parts", ["<|close|>"], "yes<|close|>"),
        ("eos after the last turn", ["<|close|>"], "yes<|close|>"),
        ("always asks", ["<|close|>"], "yes<|close|>"),
        ("ends at the next turn", ["<|user|>"], "yes<|user|>"),
        ("markers are not tokens", [], "yes</s>"),
        ("opens and drops", ["<|close|>"], "\n</think>\n\nyes<|close|>"),
        ("opens and keeps", ["<|close|>"], "</think>yes<|close|>"),
        ("opens the last reply", ["<|close|>"], "\n</think>\n\nyes<|close|>"),
        ("writes empty thoughts", ["<|close|>"], "<think></think>yes<|close|>"),
        ("needs a field", ["<|close|>"], "<think></think>yes<|close|>"),
        ("off by default", ["<|close|>"], "yes<|close|>"),
        ("channels", ["<|stop|>"], "<|outer|>yes<|stop|>"),
        ("channels with one end", [], "<|outer|>yes</s>"),
    ],
)
def test_a_reply_is_taught_up_to_a_token_at_which_the_model_stops(name, turn_ends, target):
    renderer = renderer_for(name)
    assert {renderer.decode([token]) for token in renderer.end_tokens} == {"</s>", *turn_ends}
    assert supervised_tokens(renderer, "yes") == (renderer.render(ChatRequest("hi")).text, target)


@pytest.mark.parametrize(
    ("name", "prompt_end", "target"),
    [
        ("plain", "assistant\n", f"{THINKING}<|close|>"),
        ("opens and drops", "assistant\n<think>\n", "hm\n</think>\n\nyes<|close|>"),
        ("opens and keeps", "assistant\n<think>", "hm</think>yes<|close|>"),
        ("opens the last reply", "assistant\n<think>\n", "hm\n</think>\n\nyes<|close|>"),
        ("writes empty thoughts", "assistant\n", "<think>hm</think>yes<|close|>"),
        ("off by default", "assistant\n<think>", "\nhm\n</think>\n\nyes<|close|>"),
        ("own tags", "assistant\n", "[THINK]\nhm\n[/THINK]yes<|close|>"),
        ("channels", "assistant", "<|inner|>hm<|close|><|open|>assistant<|outer|>yes<|stop|>"),
        (
            "channels with one end",
            "assistant",
            "<|inner|>hm<|close|><|open|>assistant<|outer|>yes</s>",
        ),
    ],
)
def test_thoughts_are_taught_once_in_the_templates_tags_wherever_the_row_has_them(
    name, prompt_end, target
):
    renderer = renderer_for(name)
    for prompt, reply in [
        supervised_tokens(renderer, THINKING),
        supervised_tokens(renderer, "yes", reasoning_content="hm"),
    ]:
        assert prompt.endswith(prompt_end)
        assert reply == target


def test_thoughts_are_not_taught_when_thinking_is_turned_off():
    renderer = renderer_for("off by default", chat_template_kwargs={"enable_thinking": False})
    assert supervised_tokens(renderer, THINKING) == (f"{PROMPT}<think></think>", "yes<|close|>")


def test_a_later_reply_is_taught_after_the_history_that_the_template_writes():
    history = [
        {"role": "user", "content": "hi"},
        {"role": "assistant", "content": THINKING},
        {"role": "user", "content": "hi"},
    ]
    prompt, reply = supervised_tokens(renderer_for("opens and drops"), THINKING, history)
    assert prompt == f"{PROMPT}yes<|close|>\n{PROMPT}<think>\n"
    assert reply == "hm\n</think>\n\nyes<|close|>"


@pytest.mark.parametrize("answer", ["yes<|close|>", "yes<|close|>\n</s>", "yes</s>"])
def test_an_end_token_in_the_data_is_not_taught_twice(answer):
    assert supervised_tokens(renderer_for("plain"), answer) == (PROMPT, "yes<|close|>")


def reply_to(prompt, template, sampled):
    sampler = scripted.sampler(
        [sampled], tiny.byte_tokenizer(template, [*MARKERS, "<answer>", "</answer>"])
    )
    replies = []
    sampler.ask(Recorder(Sampling(), "seed"), ChatRequest(prompt), replies.append)
    while not replies:
        sampler.step()
    return replies[0]


@pytest.mark.parametrize(
    ("name", "sampled", "text", "starts_in_thoughts"),
    [
        (
            "plain",
            "<think>hm</think><answer>4</answer>",
            "<think>hm</think><answer>4</answer>",
            False,
        ),
        ("plain", "4<s><|open|>5", "45", False),
        ("opens and drops", "hm</think>4", "hm</think>4", True),
        ("off by default", "4", "4", False),
    ],
)
def test_a_replys_text_keeps_special_tokens_but_those_that_divide_turns(
    name, sampled, text, starts_in_thoughts
):
    reply = reply_to("hi", TEMPLATES[name], sampled)
    assert (reply.text, reply.starts_in_thoughts) == (text, starts_in_thoughts)


def test_a_question_that_names_the_tag_does_not_open_the_thoughts():
    assert not reply_to("Begin with <think>", TEMPLATES["plain"], "4").starts_in_thoughts


@pytest.mark.parametrize(
    "text",
    [
        f"<s>{PROMPT}",
        f"<s>{PROMPT}".strip(),
        PROMPT,
        f"<s><s>{PROMPT}",
        f"<s>{QUESTION}",
        f"<s>{QUESTION}".strip(),
    ],
)
@pytest.mark.parametrize("as_message", [False, True])
def test_a_rendered_prompt_gives_the_tokens_of_its_question(text, as_message):
    renderer = renderer_for("with a start")
    prompt = [{"role": "user", "content": text}] if as_message else text
    assert renderer.render(ChatRequest(prompt)).tokens == renderer.tokenizer.encode(f"<s>{PROMPT}")


def test_a_rendered_prompt_gets_the_recipes_system_message_only_if_it_has_none():
    renderer = renderer_for("plain", system="be brief")
    with_own = f"<|open|>system\nbe kind<|close|>\n{PROMPT}"
    assert (
        renderer.render(ChatRequest(PROMPT)).text == f"<|open|>system\nbe brief<|close|>\n{PROMPT}"
    )
    assert renderer.render(ChatRequest(with_own)).text == with_own


def test_a_conversation_goes_on_from_a_rendered_prompt():
    messages = [
        {"role": "user", "content": f"{PROMPT}<think>\n"},
        {"role": "assistant", "content": "hm</think>yes"},
        {"role": "user", "content": "hi"},
    ]
    rendered = renderer_for("opens and drops").render(ChatRequest(messages))
    assert rendered.text == f"{PROMPT}yes<|close|>\n{PROMPT}<think>\n"


@pytest.mark.parametrize("answer", ["yes", "yes<|close|>\n"])
def test_a_rendered_prompt_is_taught_with_its_answer(answer):
    assert supervised_tokens(renderer_for("plain"), answer, PROMPT) == (PROMPT, "yes<|close|>")


def test_a_rendered_transcript_teaches_each_reply_and_no_question():
    renderer = renderer_for("plain")
    first_exchange = f"{PROMPT}yes<|close|>\n"
    exchanges = renderer.exchanges(f"{first_exchange}{PROMPT}no")
    pairs = [supervised_tokens(renderer, reply["content"], before) for before, reply in exchanges]
    assert pairs == [(PROMPT, "yes<|close|>"), (first_exchange + PROMPT, "no<|close|>")]


def test_a_question_that_quotes_a_marker_is_rendered_and_stays_one_turn():
    renderer = renderer_for("plain")
    rendered = renderer.render(ChatRequest("What does <|close|> mean?"))
    assert rendered.text.replace("\u200b", "") == PROMPT.replace("hi", "What does <|close|> mean?")
    assert rendered.tokens.count(renderer.tokenizer.convert_tokens_to_ids("<|close|>")) == 1


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (
            "<start_of_turn>user\nhi<end_of_turn>\n<start_of_turn>model\n",
            "another model's chat template",
        ),
        ("<s>[INST] hi [/INST]", "another model's chat template"),
        (f"{PROMPT}yes<|close|>\n", "ends with a finished turn"),
    ],
)
def test_rendered_text_that_is_no_prompt_for_this_model_is_refused(text, problem):
    with pytest.raises(BadRequest, match=problem):
        renderer_for("plain").render(ChatRequest(text))


@pytest.mark.parametrize("text", [QUESTION, f"{PROMPT}yes<|close|>\n", "[INST] hi [/INST]"])
def test_plain_text_leaves_rendered_text_as_it_is(text):
    assert renderer_for("plain", plain_text=True).render(ChatRequest(text)).text == text
