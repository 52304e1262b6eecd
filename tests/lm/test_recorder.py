import pytest
import tiny
import transformers

from treadle import LimitReached
from treadle.lm.engine.requests import Generation, Sampling
from treadle.lm.learner.packing import pack_calls
from treadle.lm.models import ModelFiles
from treadle.lm.recorder import PromptTooLong, Recorder
from treadle.lm.rendering import Renderer
from treadle.lm.settings import PromptSettings
from treadle.tasks.episode import ChatRequest

# Like thinking models' templates: an earlier reply loses what stands before its "?".
STRIPPING = tiny.TEMPLATE.replace("m.content", "m.content.split('?')[-1]")
ids = tiny.tokenizer().convert_tokens_to_ids


def recorder(template=tiny.TEMPLATE, **settings):
    files = ModelFiles("tiny", None, 0, tiny.model().config, tiny.tokenizer(template), frozenset({tiny.END}))
    prompts = PromptSettings(**settings)
    return Recorder(Renderer(files, prompts), prompts, Sampling(), "seed")


def say(recorder, prompt, tokens, **options):
    """One model call, with the sampler scripted."""
    chat, rendered = ChatRequest(prompt, **options), recorder.render(prompt)
    done = Generation(recorder.request(chat, rendered), tokens, [-1.0] * len(tokens), [(0, 0)], "finished")
    return recorder.record(chat, rendered, done)


def converse(recorder, replies):
    messages = []
    for tokens in replies:
        messages = say(recorder, [*messages, {"role": "user", "content": "go"}], tokens).messages
    return recorder.trajectory.calls


def trained(calls):
    """(context, token) for each token that carries loss, read back out of the packs."""
    pairs = []
    for pack in pack_calls(calls, 999, branching=True):
        paths = {row: span.path for span in pack.spans for row in span.path[-span.new :]}
        for row, target in zip(pack.rows, pack.targets, strict=True):
            pairs.append(([pack.tokens[index] for index in paths[row] if index <= row], target))
    return sorted(pairs)


def as_sampled(calls):
    return sorted((call.context + call.tokens[:i], token) for call in calls for i, token in enumerate(call.tokens))


def test_a_non_canonical_spelling_is_kept_over_three_turns_and_inserted_tokens_carry_no_loss():
    replies = [ids(["a", "b", "</s>"]), ids(["Ġ", "Ġ", "a", "b"]), ids(["ab", "</s>"])]  # the second is cut off
    assert tiny.tokenizer().encode("ab") == ids(["ab"])
    calls = converse(recorder(), replies)
    assert [call.tokens for call in calls] == replies
    between = ids(["<s>", "u", ":", "g", "o", "</s>", "<s>", "a", ":"])
    assert calls[2].context == between + replies[0] + between + replies[1] + [tiny.END] + between
    assert trained(calls) == as_sampled(calls)
    assert len(pack_calls(calls, 999, branching=False)) == 1


def test_a_template_that_rewrites_history_trains_each_token_once_in_its_own_context():
    calls = converse(recorder(STRIPPING), [ids(["x", "?", "y", "</s>"]), ids(["z", "</s>"])])
    assert tiny.tokenizer().decode(calls[1].context) == "<s>u:go</s><s>a:y</s><s>u:go</s><s>a:"
    assert trained(calls) == as_sampled(calls)


def test_a_reply_omits_its_end_token_and_stop_string():
    assert say(recorder(), "go", ids(["h", "i", "</s>"])).text == "hi"
    assert say(recorder(stop="i."), "go", ids(["h", "i", "."])).text == "h"


@pytest.mark.parametrize(
    ("template", "settings", "prompt", "text"),
    [
        (tiny.TEMPLATE, {"system": "be"}, "go", "<s>s:be</s><s>u:go</s><s>a:"),
        (tiny.TEMPLATE, {"system": "be"}, [{"role": "system", "content": "own"}], "<s>s:own</s><s>a:"),
        (tiny.TEMPLATE, {"plain_text": True}, "go", "go"),
        (
            tiny.TEMPLATE,
            {},
            [{"role": "user", "content": "go"}, {"role": "assistant", "content": "so"}],
            "<s>u:go</s><s>a:so",
        ),
        (None, {"system": "be"}, "go", "be\n\ngo"),
        ("{{ mood }}", {"chat_template_kwargs": {"mood": "calm"}}, "go", "calm"),
    ],
)
def test_prompts(template, settings, prompt, text):
    assert tiny.tokenizer().decode(recorder(template, **settings).render(prompt).tokens) == text


def test_limits():
    limited = recorder(max_context=20, max_tokens=15, max_calls=1)
    with pytest.raises(PromptTooLong):
        limited.render("x" * 30)
    assert recorder(max_tokens=5).request(ChatRequest("go", max_tokens=99), limited.render("go")).max_tokens == 5
    assert recorder(max_context=20).request(ChatRequest("go"), limited.render("go")).max_tokens == 20 - 9
    say(limited, "go", [5])
    with pytest.raises(LimitReached, match="context holds 20"):
        limited.render("x" * 30)
    with pytest.raises(LimitReached, match="max_calls"):
        say(limited, "go", [5])


def test_every_declared_end_token_is_found(tmp_path):
    folder = tiny.save(tmp_path / "model", eos_token_id=[7, 8])
    transformers.GenerationConfig(eos_token_id=[2]).save_pretrained(folder)
    assert ModelFiles.find(folder).end_tokens == {tiny.END, 2, 7, 8}


def test_a_long_rope_model_keeps_to_the_length_at_which_its_positions_are_stable(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
    folder = tiny.save(tmp_path / "model", "phi3", rope_parameters=rope, original_max_position_embeddings=64)
    assert ModelFiles.find(folder).context == 64
