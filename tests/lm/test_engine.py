import random
from collections import Counter
from dataclasses import replace

import pytest
import tiny
import torch

from treadle import RunFailed
from treadle.experimental.drafts import DraftingEngine
from treadle.lm.engine import build, trie
from treadle.lm.engine.requests import Generation, Request, Sampling, StopChecker
from treadle.lm.engine.sampling import sample
from treadle.lm.engine.versioned import VersionedModel
from treadle.lm.model.adapters import with_new_adapter
from treadle.lm.model.attention.cached import KVStore
from treadle.lm.model.attention.cpu_decode import DecodeKVBuffer
from treadle.lm.model.compute_paths import choose_paths
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.kernels import onednn
from treadle.lm.model.loading import trainable
from treadle.lm.model.parity import check_parity
from treadle.lm.settings import LearnerSettings
from treadle.runtime.weights import Version

PROMPT = [0, 5, 6, 7, 8, 9, 10, 11, 12, 13]
both_caches = pytest.mark.parametrize("tree", [True, False], ids=["tree", "stock"])


def assert_sampled_from(model, generations):
    for done in generations:
        expected = tiny.stock_logprobs(
            model, done.request.context, done.tokens, done.request.sampling.temperature or 1
        )
        assert (expected - torch.tensor(done.logprobs)).abs().max() < 1e-4


def count_tokens(model):
    """A list that grows by the size of each forward pass, also of copies of the model."""
    counts = []
    model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: counts.append(inputs[0].numel())
    )
    return counts


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@pytest.mark.usefixtures("either_kernels")
def test_greedy_sampling_is_transformers_generate(architecture):
    model, prompts = tiny.model(architecture), [PROMPT, [*PROMPT[:4], 30], [20, 21, 22, 23, 24]]
    done = tiny.finish(
        tiny.engine(model), [Request(prompt, 15, 0, Sampling(0)) for prompt in prompts]
    )
    for prompt, generation in zip(prompts, done, strict=True):
        expected = model.generate(
            torch.tensor([prompt]), max_new_tokens=15, do_sample=False, pad_token_id=tiny.END
        )
        assert prompt + generation.tokens == expected[0].tolist()


@pytest.mark.parametrize(
    ("architecture", "seed"),
    [("llama", 0), ("llama", 1), ("gemma", 2), ("hybrid", 3), ("stock", 4)],
)
@pytest.mark.slow
@pytest.mark.usefixtures("either_kernels")
def test_requests_that_join_and_leave_at_random_under_a_small_cache(
    architecture, seed, monkeypatch
):
    monkeypatch.setattr(trie, "FIRST_CAPACITY", 16)
    monkeypatch.setattr(tiny, "PREFILL_TOKENS", 9)
    rng, model = random.Random(seed), tiny.model(architecture)
    engine, generations = tiny.engine(model, cache_tokens=120), []
    for index in range(80):
        earlier = rng.choice(generations) if generations else None
        stem = earlier.request.context + earlier.tokens if earlier else PROMPT
        context = stem[: rng.randint(1, 40)] + [
            rng.randrange(4, 8) for _ in range(rng.choice([0, 0, 3, 20]))
        ]
        request = Request(context, rng.randint(1, 9), index, Sampling(rng.choice([0, 0.3, 1])))
        generations.append(engine.generate(request))
        for _ in range(rng.randint(0, 3)):
            engine.step()
        if rng.random() < 0.1:
            engine.abort(rng.choice(generations[-5:]))
        if rng.random() < 0.03:
            engine.sleep()
    tiny.finish(engine, [])
    assert sum(bool(generation.end_reason) for generation in generations) > 65
    assert_sampled_from(model, [generation for generation in generations if generation.tokens])


@both_caches
@pytest.mark.slow
def test_a_full_cache_preempts_the_youngest_which_go_on_unchanged(tree, monkeypatch):
    model, requests = (
        tiny.model(),
        [Request([*PROMPT, 20 + seed // 2], 100, seed) for seed in range(6)],
    )
    expected = tiny.finish(tiny.engine(model, tree=tree, end_tokens=()), requests)
    capacities, write = [0], KVStore.write
    monkeypatch.setattr(
        KVStore, "write", lambda s, *args: capacities.append(s.capacity) or write(s, *args)
    )
    engine, paused = tiny.engine(model, tree=tree, end_tokens=(), cache_tokens=250), set()
    generations = [engine.generate(request) for request in requests]
    while engine.busy:
        before = [len(generation.tokens) for generation in generations]
        engine.step()
        paused |= {
            i
            for i, g in enumerate(generations)
            if not g.end_reason and 0 < before[i] == len(g.tokens)
        }
    assert paused
    assert 0 not in paused
    assert max(capacities) == (250 if tree else 0)
    assert [generation.tokens for generation in generations] == [
        generation.tokens for generation in expected
    ]


@pytest.mark.parametrize(
    ("architecture", "sizes"), [("llama", {}), ("mistral", {"sliding_window": 50})]
)
@pytest.mark.usefixtures("without_kernels")
def test_long_answers_to_uneven_groups_decode_from_keys_that_are_gathered_once(
    architecture, sizes, monkeypatch
):
    used, attend = [], DecodeKVBuffer.attend
    monkeypatch.setattr(
        DecodeKVBuffer, "attend", lambda *args: used.append(attend(*args)) or used[-1]
    )
    model, prompts = tiny.model(architecture, **sizes), [PROMPT] * 3 + [[*PROMPT, 20, 21, 22]] * 2
    engine = tiny.engine(model, end_tokens=())
    early = [
        engine.generate(Request(prompt, 50 + 9 * seed, seed)) for seed, prompt in enumerate(prompts)
    ]
    for _ in range(7):
        engine.step()
    assert_sampled_from(
        model, early + tiny.finish(engine, [Request(PROMPT, 30, 9, Sampling(0))] * 2)
    )
    assert sum(out is not None for out in used) > (20 if sizes else 120)


def test_the_prefix_that_was_used_longest_ago_is_evicted_first():
    model = tiny.model()
    counts = count_tokens(model)
    engine = tiny.engine(model, tree=True, cache_tokens=60)
    for first in (4, 5, 6, 4, 7, 4, 5):
        tiny.finish(engine, [Request([first] * 20, 1, 0)])
    assert counts == [20, 20, 20, 1, 20, 1, 20]


@both_caches
@pytest.mark.usefixtures("either_kernels")
def test_a_seed_decides_a_sample_whatever_else_is_running(tree):
    engine, request = (
        tiny.engine(tiny.model(), tree=tree, end_tokens=()),
        Request(PROMPT, 20, seed=7),
    )
    (alone,) = tiny.finish(engine, [request])
    other, _, in_company = tiny.finish(
        engine, [Request(PROMPT, 20, 8), Request([4, 4], 5, 9), request]
    )
    assert alone.tokens == in_company.tokens != other.tokens


def test_common_prefixes_and_equal_continuations_are_computed_once():
    model = tiny.model()
    counts = count_tokens(model)
    engine = tiny.engine(model, tree=True, end_tokens=())
    first, *_ = tiny.finish(
        engine, [Request([*PROMPT, last], 3, 0, Sampling(0)) for last in [20] * 8 + [21] * 8]
    )
    assert counts == [len(PROMPT) + 2, 2, 2]
    tiny.finish(engine, [Request([*PROMPT, 20, *first.tokens, 30], 1, 0)])
    assert counts[3:] == [2]  # a later turn: the last sampled token and the new one


@both_caches
def test_each_end_token_finishes_and_only_the_limit_truncates(tree):
    engine = tiny.engine(tiny.model(), tree=tree, end_tokens=(1, 2))
    done = tiny.finish(engine, [Request(PROMPT, 12, seed, Sampling(3.0)) for seed in range(60)])
    assert {g.tokens[-1] for g in done if g.end_reason == "finished"} == {1, 2}
    assert {len(g.tokens) for g in done if g.end_reason == "truncated"} == {12}
    assert all((g.end_reason == "finished") == bool({1, 2} & set(g.tokens)) for g in done)
    assert not any({1, 2} & set(g.tokens[:-1]) for g in done)


def test_a_stop_string_of_several_tokens_ends_the_sample_where_it_first_stands():
    engine, decode = tiny.engine(tiny.model(), end_tokens=()), tiny.tokenizer().decode
    (free,) = tiny.finish(engine, [Request(PROMPT, 20, 1)])
    (stopped,) = tiny.finish(
        engine, [Request(PROMPT, 20, 1, stop=("never", decode(free.tokens[5:8])))]
    )
    assert (stopped.tokens, stopped.end_reason) == (free.tokens[:8], "stop")


@both_caches
@pytest.mark.parametrize("architecture", ["llama", "qwen3"], ids=["tied", "untied"])
@pytest.mark.usefixtures("either_kernels")
def test_new_weights_reach_warm_prefixes_and_running_generations(architecture, tree):
    model = tiny.model(architecture)
    engine = tiny.engine(model, tree=tree, end_tokens=())
    running = engine.generate(Request(PROMPT, 8, 0))
    for _ in range(3):
        engine.step()
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    engine.load(tiny.publish(model, step=1))
    assert_sampled_from(model, tiny.finish(engine, [Request(PROMPT, 8, 1)]))
    assert running.versions == [(0, 0), (3, 1)]
    expected = tiny.stock_logprobs(model, PROMPT, running.tokens)
    assert expected[3:].tolist() == pytest.approx(running.logprobs[3:], abs=1e-4)


def test_a_version_with_missing_or_unknown_tensors_is_refused_whole():
    model = tiny.model()
    engine, zeros = (
        tiny.engine(model),
        {name: torch.zeros_like(p) for name, p in trainable(model).items()},
    )
    for tensors in (dict(list(zeros.items())[1:]), zeros | {"stranger": torch.zeros(1)}):
        with pytest.raises(KeyError, match="differ in these tensors"):
            engine.load(Version(1, tensors))
    assert_sampled_from(model, tiny.finish(engine, [Request(PROMPT, 5, 0)]))


@both_caches
@pytest.mark.usefixtures("either_kernels")
def test_an_adapter_reaches_the_sampler(tree):
    model = with_new_adapter(tiny.model(), LearnerSettings(lora_rank=4), seed=0)
    engine, request = (
        tiny.engine(model, tree=tree, end_tokens=()),
        Request(PROMPT, 10, 0, Sampling(0)),
    )
    (before,) = tiny.finish(engine, [request])
    for parameter in trainable(model).values():
        parameter.data.normal_(std=0.3)
    engine.load(tiny.publish(model, step=1))
    (after,) = tiny.finish(engine, [request])
    assert before.tokens != after.tokens
    assert_sampled_from(model, [after])


def test_new_weights_are_copied_into_place_but_never_into_a_version():
    model = tiny.model()
    weights = VersionedModel(model, torch.bfloat16)
    loaded = weights.model.lm_head.weight
    shared = tiny.publish(model, dtype=torch.bfloat16)
    shared_head = shared.tensors["model.embed_tokens.weight"]
    original = shared_head.clone()
    weights.load(shared)
    assert loaded.data_ptr() == shared_head.data_ptr()

    addresses = set()
    for step in (1, 2):
        model.lm_head.weight.data += 1
        weights.load(tiny.publish(model, step, torch.float32))
        addresses.add(loaded.data_ptr())
        assert torch.equal(loaded, model.lm_head.weight.bfloat16())
    assert len(addresses) == 1
    assert torch.equal(shared_head, original)


@both_caches
def test_a_fork_reads_only_its_last_token_and_outlives_its_parent(tree):
    model = tiny.model()
    counts = count_tokens(model)
    engine = tiny.engine(model, tree=tree, end_tokens=())
    parent = engine.generate(Request(PROMPT, 5, 0))
    engine.step()
    child = Generation(parent.request, tokens=[30])
    engine.cache.fork(parent, child)
    engine.abort(parent)
    with torch.inference_mode():
        due, batch = engine.cache.extend([child])
        logits = engine.runner.run(batch)
    assert due == [child]
    assert counts == [len(PROMPT), 1]
    expected = model(torch.tensor([[*PROMPT, 30]])).logits[:, -1]
    assert torch.allclose(logits, expected, atol=1e-4)


@pytest.mark.parametrize(("tree", "needed"), [(True, 10 + 3 * 4), (False, 3 * (10 + 4))])
def test_a_cache_counts_a_prompt_once_only_if_it_shares_it(tree, needed):
    generations = [Generation(Request(list(PROMPT), 4, seed)) for seed in range(3)]
    for budget in (needed, needed - 1):
        cache = tiny.engine(tiny.model(), tree=tree, cache_tokens=budget).cache
        assert cache.can_allocate(generations, ahead=64) == (budget == needed)


@pytest.mark.usefixtures("without_kernels")
def test_sampling_works_where_onednn_does_not_and_the_choice_says_why(monkeypatch):
    def missing(_):
        raise AttributeError("no mkldnn in this build")

    model = tiny.model()
    monkeypatch.setattr(onednn, "pack", missing)
    onednn.works.cache_clear()
    try:
        hardware = Hardware(model.device, torch.float32)
        line = choose_paths(model, check_parity(model), hardware, prepacks=True).describe()
        generations = tiny.finish(tiny.engine(model), [Request(PROMPT, 5, 0)])
    finally:
        onednn.works.cache_clear()
    assert line.startswith("With shared prefixes, fused norms. Without bfloat16 (")
    assert "oneDNN (it failed a probe in this dtype), prepacked weights (they need oneDNN)" in line
    assert_sampled_from(model, generations)


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(1.0), [0, 0.1, 0.6, 0.3, 0]),
        (Sampling(0.5), [0, 1 / 46, 36 / 46, 9 / 46, 0]),
        (Sampling(1.0, top_k=2), [0, 0, 2 / 3, 1 / 3, 0]),
        (Sampling(1.0, top_p=0.7), [0, 0, 2 / 3, 1 / 3, 0]),
    ],
)
@pytest.mark.usefixtures("either_kernels")
def test_tokens_are_drawn_with_the_probabilities_that_are_reported(sampling, expected):
    draws = [index / 1000 for index in range(1000)] + [1 - 2**-53]
    logits = torch.tensor([0, 0.1, 0.6, 0.3, 0]).log().expand(len(draws), -1)
    tokens, logprobs, *_ = zip(*sample(logits, [sampling] * len(draws), draws), strict=True)
    assert [Counter(tokens)[token] / 1000 for token in range(5)] == pytest.approx(
        expected, abs=0.003
    )
    assert torch.tensor(logprobs).exp().tolist() == pytest.approx(
        [expected[token] for token in tokens], abs=1e-6
    )
    assert all(expected[token] for token in tokens)


@pytest.mark.usefixtures("either_kernels")
def test_logits_that_are_not_finite_stop_the_run():
    with pytest.raises(RunFailed, match="not finite"):
        sample(torch.tensor([[0.0, torch.nan]]), [Sampling()], [0.5])


@pytest.mark.parametrize("architecture", ["llama", "gemma", "hybrid", "stock"])
def test_drafts_save_passes_and_change_no_token(architecture):
    model = tiny.model(architecture)
    engine = build.build_local_engine(
        model,
        choose_paths(model, check_parity(model), Hardware(model.device, torch.float32)),
        stop_checker=StopChecker((), tiny.tokenizer().decode),
        limits=build.EngineLimits(10**6, 128, 1024),
        engine_class=DraftingEngine,
    )
    engine.load(tiny.publish(model))
    plain = tiny.finish(engine, [Request([0, 5, 6 + seed % 2], 30, seed) for seed in range(4)])
    right = plain[0].tokens
    drafts = [right, plain[1].tokens[:12] + right, right, plain[3].tokens + right]
    requests = [
        replace(done.request, extras={"draft": draft})
        for done, draft in zip(plain, drafts, strict=True)
    ]
    drafted = tiny.finish(engine, requests)
    for done, expected in zip(drafted, plain, strict=True):
        assert done.tokens == expected.tokens
        assert done.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    passes = [30 - done.extras.get("drafted", 0) for done in drafted]
    if architecture in ("hybrid", "stock"):
        assert passes == [30] * 4
    else:
        assert passes[0] == passes[3] == 4 < passes[1] < 21 < passes[2]
