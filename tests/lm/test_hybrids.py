"""Models with recurrent layers or attention sinks on trees, against transformers' own forward."""

import copy
import random

import pytest
import tiny
import torch
from families import FAMILIES, model_of
from gradients import applied_gradient, assert_same, naive_gradient

from treadle.lm.engine import trie
from treadle.lm.engine.requests import Request, Sampling
from treadle.lm.model.adapters import with_new_adapter
from treadle.lm.model.compute_paths import choose_paths
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.parity import check_parity
from treadle.lm.model.recurrent import layout, mixers
from treadle.lm.settings import LearnerSettings

PROMPT = [0, 5, 6, 7, 8, 9, 10, 11, 12, 13]


def random_tree(seed):
    """Return one group whose calls branch off each other anywhere."""
    rng = random.Random(seed)
    texts = [[]]
    for _ in range(10):
        stem = rng.choice(texts)
        tail = rng.choices(range(2, tiny.VOCABULARY), k=rng.choice([2, 3, 25]))
        texts.append(stem[: rng.randint(len(stem) // 2, len(stem))] + tail)
    calls = [tiny.call(text[:1], text[1:], [-3.0] * (len(text) - 1)) for text in texts[1:]]
    return [tiny.group((rng.random(), [call]) for call in calls)]


def assert_sampled_from(model, generations):
    for done in generations:
        expected = tiny.stock_logprobs(model, done.request.context, done.tokens)
        assert done.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_every_known_mixer_is_tried_here():
    models = [model_of(family) for family in FAMILIES]
    tried = {type(mixer).__name__ for model in models for mixer in mixers.known_mixers(model)}
    assert tried == set(mixers.MIXERS)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("chunk_tokens", "activation_tokens"), [(64, 999), (5, 0)])
def test_a_packed_tree_has_the_gradient_of_its_rows(
    family, chunk_tokens, activation_tokens, monkeypatch
):
    monkeypatch.setattr(layout, "CHUNK_TOKENS", chunk_tokens)
    model, groups = model_of(family), random_tree(chunk_tokens)
    expected = naive_gradient(copy.deepcopy(model), groups)
    learner = tiny.learner(model, max_grad_norm=1e9, activation_tokens=activation_tokens)
    gradient, metrics = applied_gradient(learner, groups)
    assert_same(gradient, expected)
    prefixes = {
        tuple((call.context + call.tokens)[:end])
        for episode in groups[0].payload
        for call in episode.calls
        for end in range(1, len(call.tokens) + 1)
    }
    assert metrics["packed_tokens"] == len(prefixes)


@pytest.mark.usefixtures("either_kernels")
def test_sinks_get_their_gradient():
    model, groups = model_of("gpt_oss"), random_tree(0)
    expected = naive_gradient(copy.deepcopy(model), groups)
    gradient, _ = applied_gradient(tiny.learner(model, max_grad_norm=1e9), groups)
    for name in ("model.layers.0.self_attn.sinks", "model.layers.1.self_attn.sinks"):
        torch.testing.assert_close(gradient[name], expected[name], rtol=1e-3, atol=1e-8)


@pytest.mark.parametrize("family", FAMILIES)
def test_requests_that_branch_off_earlier_ones_under_a_small_cache(family, monkeypatch):
    monkeypatch.setattr(trie, "FIRST_CAPACITY", 16)
    monkeypatch.setattr(layout, "CHUNK_TOKENS", 4)
    monkeypatch.setattr(tiny, "PREFILL_TOKENS", 9)
    rng, model = random.Random(family), model_of(family)
    engine, generations = tiny.engine(model, cache_tokens=200, end_tokens=()), []
    for seed in range(25):
        earlier = rng.choice(generations) if generations else None
        stem = earlier.request.context + earlier.tokens if earlier else PROMPT
        context = stem[: rng.randint(1, 40)] + rng.choices(range(4, 8), k=rng.choice([0, 3, 12]))
        generations.append(engine.generate(Request(context, rng.randint(1, 6), seed)))
        for _ in range(rng.randint(0, 2)):
            engine.step()
    tiny.finish(engine, [])
    assert_sampled_from(model, generations)


def tokens_of_each_pass(model):
    counts = []
    embeddings = model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, inputs, __: counts.append(inputs[0].numel()))
    return counts


def test_unequal_rows_share_each_pass_and_a_next_turn_goes_on_from_the_last():
    model = model_of("qwen3_5_text")
    stock, counts = copy.deepcopy(model), tokens_of_each_pass(model)
    engine = tiny.engine(model, end_tokens=())
    counts.clear()
    prompts = [PROMPT, PROMPT, [*PROMPT[:6], 20], [21, 22]]
    first = tiny.finish(engine, [Request(prompt, 4, 0, Sampling(0)) for prompt in prompts])
    assert counts == [10 + 1 + 2, 3, 3, 3]

    counts.clear()
    second = tiny.finish(engine, [Request([*PROMPT, *first[0].tokens, 30, 31], 2, 0)])
    assert counts == [1 + 2, 1]
    assert_sampled_from(stock, first + second)


def test_decoding_rows_are_not_padded_to_the_length_of_a_prompt_beside_them():
    parents = [layout.stored(state) for state in range(2, 12)] + [-1, *range(10, 49)]
    levels = layout.lay_out_scan(parents, {}, torch.device("cpu")).levels
    assert [tuple(level.rows.shape) for level in levels] == [(10, 1), (1, 40)]


def test_states_count_against_the_caches_budget():
    model = model_of("qwen3_5_text")
    # 4 heads of 8 x 8 numbers, and 3 inputs of 64 channels, against keys and values of 2 x 2 x 32.
    for dtype, tokens in ((torch.float32, 4), (torch.bfloat16, 7)):
        paths = choose_paths(model, check_parity(model), Hardware(model.device, dtype))
        assert paths.state_tokens == tokens
    engine = tiny.engine(model, cache_tokens=2 * 5 * 4, end_tokens=())
    for seed in range(8):
        engine.generate(Request(PROMPT, 1, seed))
    assert len(engine.step()) == 5


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "granitemoehybrid", "gpt_oss"])
def test_sampler_and_learner_agree_in_bfloat16(family):
    model = model_of(family)
    groups = tiny.sampled_groups(tiny.engine(model, dtype=torch.bfloat16), 1.0)
    metrics = tiny.learner(model, dtype=torch.bfloat16).update(groups, 1).metrics
    assert metrics["logprob_gap"] < 0.02
    assert metrics["grad_norm"] > 0


def test_an_adapter_in_a_recurrent_layer_acts_on_a_tree():
    model = with_new_adapter(model_of("qwen3_5_text"), LearnerSettings(lora_rank=2), seed=0)
    for name, parameter in model.named_parameters():
        if "linear_attn" in name and "lora_B" in name:
            parameter.data.normal_(std=0.1)
    assert check_parity(model).tree
    assert_sampled_from(model, tiny.finish(tiny.engine(model), [Request(PROMPT, 8, 0)]))


def test_a_mixer_that_is_computed_wrongly_keeps_the_models_own_path(monkeypatch):
    monkeypatch.setattr(mixers, "UNIT_LENGTH_EPSILON", 1.0)
    assert "laid out as a tree" in check_parity(model_of("qwen3_5_text")).why_not_tree
