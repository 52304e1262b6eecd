import copy
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from gradients import applied_gradient, assert_same, naive_gradient, varied_groups
from runs import episodes

import treadle
from treadle.lm.engine.requests import Request
from treadle.lm.model.parity import check_parity
from treadle.lm.model.routing import Experts, Routing, encode_routes
from treadle.lm.trajectory import codec

PROMPT = [0, 5, 6, 7, 8, 9]
GROUPED = {
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "num_experts_per_tok": 2,
}


def stock_routes(model, tokens):
    scores = model(torch.tensor([tokens]), output_router_logits=True).router_logits
    return torch.stack(scores, 1).topk(2).indices.numpy()


@pytest.mark.parametrize("tree", [True, False], ids=["tree", "stock"])
def test_the_sampler_records_its_routes_and_extends_them_under_new_weights(tree):
    model = tiny.model("experts")
    old = copy.deepcopy(model)
    engine = tiny.engine(model, tree=tree, end_tokens=(), experts=check_parity(model).experts)
    generations = [engine.generate(Request(PROMPT, 9, seed)) for seed in range(3)]
    for _ in range(4):
        engine.step()
    for layer in model.model.layers:
        layer.mlp.gate.weight.data.normal_()
    engine.load(tiny.publish(model, step=1))
    (fresh,) = tiny.finish(engine, [Request(PROMPT, 9, 0)])
    for generation in generations:
        before, after = (
            stock_routes(each, PROMPT + generation.tokens[:-1]) for each in (old, model)
        )
        read = len(PROMPT) + 3
        assert np.array_equal(generation.routes[:read], before[:read])
        assert not np.array_equal(before[:read], after[:read])
        routes = torch.tensor(np.concatenate([generation.routes, generation.routes[-1:]])).long()
        replayed = with_routes_written_out(copy.deepcopy(model), lambda _, routes=routes: routes)
        expected = tiny.stock_logprobs(replayed, PROMPT, generation.tokens)
        assert generation.logprobs[4:] == pytest.approx(expected[4:].tolist(), abs=1e-4)
    assert np.array_equal(fresh.routes, stock_routes(model, PROMPT + fresh.tokens[:-1]))


def with_routes_written_out(model, routes_by_row):
    """Qwen's router by hand: a softmax over all experts, of which the given ones are kept."""

    def overrule(layer, _, __, output):
        chosen = current[0][:, layer]
        return output[0], output[0].softmax(-1).gather(1, chosen), chosen

    current = [None]
    model.register_forward_pre_hook(
        lambda _, args: current.__setitem__(0, routes_by_row(args[0][0].tolist()))
    )
    for index, layer in enumerate(model.model.layers):
        layer.mlp.gate.register_forward_hook(lambda *args, index=index: overrule(index, *args))
    return model


@pytest.mark.parametrize(("pack_tokens", "activation_tokens"), [(4096, 999), (1, 999), (4096, 0)])
def test_the_learner_goes_through_each_calls_own_routes(pack_tokens, activation_tokens):
    model, groups, rng, routes = (
        tiny.model("experts"),
        varied_groups(),
        np.random.default_rng(0),
        {},
    )
    common = rng.random((99, 2, 4)).argsort()[..., :2]
    for episode in (episode for group in groups for episode in group.payload):
        for index, call in enumerate(episode.calls):
            own = common[: len(row := (*call.context, *call.tokens))].copy()
            own[rng.integers(len(own)) :] ^= (
                1  # so equal prefixes differ in their routes from somewhere on
            )
            episode.calls[index] = replace(
                call, routes=encode_routes(routes.setdefault(row, own)[:-1])
            )
    for group in groups:  # as after a checkpoint
        group.payload[:] = codec().decode(codec().encode(group.payload))
    stock = with_routes_written_out(
        copy.deepcopy(model), lambda row: torch.tensor(routes[tuple(row)])
    )
    expected, unreplayed = (
        naive_gradient(stock, groups),
        naive_gradient(copy.deepcopy(model), groups),
    )
    settings = {"max_grad_norm": 1e9, "pack_tokens": pack_tokens}

    free = tiny.learner(copy.deepcopy(model), replay_routes=False, **settings)
    assert_same(applied_gradient(free, groups)[0], unreplayed)
    gradient, _ = applied_gradient(
        tiny.learner(model, activation_tokens=activation_tokens, **settings), groups
    )
    assert_same(gradient, expected)
    router = "model.layers.0.mlp.gate.weight"
    assert min(gradient[router].norm(), (gradient[router] - unreplayed[router]).norm()) > 1e-3


@pytest.mark.parametrize(
    "routes", [np.zeros((3, 2, 2)), np.full((2, 2, 2), 4)], ids=["shape", "range"]
)
def test_routes_that_do_not_fit_are_refused(routes):
    calls = [
        replace(tiny.call([0, 5], [token], [-1.0]), routes=encode_routes(routes))
        for token in (6, 7)
    ]
    with pytest.raises(treadle.RunFailed, match="routes do not fit"):
        tiny.learner(tiny.model("experts")).update(
            [tiny.group([(0.0, calls[:1]), (1.0, calls[1:])])], 1
        )


@pytest.mark.parametrize(
    ("architecture", "sizes", "expected"),
    [
        ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}, Experts(2, 4, 2, 0)),
        ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 3}, Experts(2, 4, 3, 0)),
        ("glm4_moe", GROUPED | {"moe_intermediate_size": 16}, Experts(1, 8, 2, 2)),
    ],
)
def test_other_routers_are_found_and_obey(architecture, sizes, expected):
    model, handed = tiny.model(architecture, **sizes), []
    assert check_parity(model).experts == expected
    routing = Routing(model, expected)
    routing.replayed = torch.rand(len(PROMPT), expected.layers, expected.count).argsort()[
        ..., : expected.per_token
    ]
    model.model.layers[-1].mlp.experts.register_forward_pre_hook(
        lambda _, args: handed.append(args[1])
    )
    model(torch.tensor([PROMPT]))
    assert torch.equal(handed[0], routing.replayed[:, -1])


@pytest.mark.slow
def test_a_run_replays_routes_unless_told_not_to(settings, monkeypatch):
    seen, routes_of = [], Experts.routes_of
    monkeypatch.setattr(
        Experts, "routes_of", lambda self, call: seen.append(call.routes) or routes_of(self, call)
    )
    settings |= {"model": tiny.save("experts", "experts"), "dtype": "bfloat16"}
    treadle.train(**settings | {"out": "free"}, replay_routes=False)
    assert not seen
    assert all(line["logprob_gap"] < 0.05 for line in treadle.train(**settings).metrics)
    assert seen
    assert all(seen)
    assert not any("routes" in call for episode in episodes("run") for call in episode["calls"])
