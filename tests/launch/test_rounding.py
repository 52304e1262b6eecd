"""Writing a model in 16 bits keeps updates that are smaller than the dtype's steps."""

import json
from pathlib import Path

import pytest
import tiny
import torch
import transformers

import treadle
from treadle.domains.language import build
from treadle.lm.learner.build import build_learner
from treadle.lm.model.kernels import onednn
from treadle.lm.model.rounding import StochasticRounding

pytestmark = pytest.mark.slow


@pytest.fixture
def settings(settings):
    """Its base is in bfloat16, as most are, and its rate is too low for one step to reach the next such number."""
    tiny.model().to(torch.bfloat16).save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    return settings | {"model": "base", "steps": 2, "lr": 3e-5, "inline": True}


def weights(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return torch.cat([tensor.detach().flatten() for tensor in model.parameters()]).double()


def share_kept(exact, rounded):
    update = exact - weights("base")
    return float(update @ (rounded - weights("base")) / (update @ update))


@pytest.mark.parametrize(("dtype", "gap"), [(torch.bfloat16, 2**-7), (torch.float16, 2**-10)])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_weight_becomes_a_neighbour_and_is_right_on_average(dtype, gap, sign):
    exact = torch.full((200, 500), sign * (1 + gap / 8))
    rounded = StochasticRounding()(exact, dtype)
    assert set(rounded.flatten().tolist()) == {sign, sign * (1 + gap)}
    assert float((rounded != sign).float().mean()) == pytest.approx(1 / 8, abs=0.005)
    assert torch.equal(rounded, StochasticRounding()(exact, dtype))


def test_what_the_dtype_holds_is_unchanged_and_what_it_cannot_hold_is_refused():
    exact, rounding = torch.tensor([0.0, -0.5, 3.0, 2.0**20, torch.inf]), StochasticRounding()
    assert torch.equal(rounding(exact, torch.bfloat16).float(), exact)
    with pytest.raises(treadle.UserError, match="too large for float16"):
        rounding(exact, torch.float16)


@pytest.mark.parametrize(
    ("dtype", "more"),
    [("bfloat16", {}), ("float16", {"lr": 1e-5}), ("bfloat16", {"lora_rank": 4, "lr": 2e-4})],
)
def test_an_export_keeps_the_update(settings, capsys, dtype, more):
    treadle.train(**settings | more)
    treadle.export("run", "exported", dtype=dtype)
    exact = weights("run/model")
    assert share_kept(exact, exact.to(getattr(torch, dtype)).double()) < 0.7
    assert share_kept(exact, weights("exported")) == pytest.approx(1, abs=0.1)
    assert "has not been scored: the run has no held-out rows" in capsys.readouterr().err


def test_a_merge_of_bfloat16_models_keeps_changes_that_averaging_makes_small(settings):
    moved = tiny.model().to(torch.bfloat16).requires_grad_(False)
    for tensor in moved.parameters():
        tensor.copy_(torch.nextafter(tensor, torch.ones_like(tensor) * 9))
    moved.save_pretrained("moved")
    treadle.merge(["moved", "base", "base"], "merged", base="base", method="average")
    assert share_kept(weights("moved"), weights("merged")) == pytest.approx(1 / 3, abs=0.05)


def test_an_export_that_rounds_is_scored_on_each_held_out_set(settings, capsys):
    Path("other.jsonl").write_text('{"prompt": "1 2 3"}\n{"prompt": "4 5"}\n')
    Path("held.jsonl").write_text('{"prompt": "say 7"}\n{"prompt": "say z"}\n{"prompt": "9"}\n')
    run = treadle.train(**settings, eval_data=["held.jsonl", "other.jsonl"])
    capsys.readouterr()
    treadle.export("run", "exact")
    treadle.export("run", "unscored", dtype="bfloat16", score=False)
    assert not capsys.readouterr().err

    treadle.export("run", "rounded", dtype="bfloat16")
    said = capsys.readouterr().err
    for name, rows in {"held": 3, "other": 2}.items():
        scoring = {"data": f"{name}.jsonl", "reward": settings["reward"], "inline": True}
        before, after = (
            treadle.evaluate(model, **scoring)["reward"] for model in (run.model_path, "rounded")
        )
        assert (
            f"on {rows} held-out rows ({name}): {before:.3f} before, {after:.3f} with bfloat16 weights."
            in said
        )

    Path("reward.py").unlink()
    treadle.export("run", "without-reward", dtype="bfloat16")
    assert "has not been scored on the run's held-out rows (held)" in capsys.readouterr().err
    assert torch.equal(weights("without-reward"), weights("rounded"))


def test_a_float32_model_is_not_rounded_as_it_is_loaded(settings, monkeypatch, capsys):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    monkeypatch.setattr(onednn, "has_bfloat16_kernels", lambda: True)
    scoring = {"data": "rows.jsonl", "reward": settings["reward"], "inline": True}
    treadle.train(**settings)
    capsys.readouterr()
    for model, dtype in {
        "run/model": "float32",
        treadle.export("run", "small", dtype="bfloat16"): "bfloat16",
    }.items():
        treadle.evaluate(model, **scoring)
        assert f"on cpu, {dtype}" in capsys.readouterr().err
    treadle.train(**settings | {"model": "run", "out": "further", "dtype": "auto", "lr": 0})
    assert torch.equal(weights("further/model"), weights("run/model"))
    treadle.evaluate("run/model", **scoring, dtype="bfloat16")
    assert "can undo a part of what it learned" in capsys.readouterr().err


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_bfloat16_run_scores_again_as_it_did(settings, capsys, lora_rank):
    Path("held.jsonl").write_text(
        "".join(f'{{"prompt": "say {number}"}}\n' for number in range(16))
    )
    changes = {"dtype": "bfloat16", "lr": 1e-3, "lora_rank": lora_rank, "eval_data": "held.jsonl"}
    treadle.train(**settings | changes)
    step = json.loads(Path("run/model/metrics.json").read_text())
    assert treadle.evaluate("run")["reward"] == pytest.approx(step["eval_reward"])

    tiny.save(
        "base", initializer_range=0.1
    )  # the adapter no longer fits, but the merged model stands alone
    capsys.readouterr()
    treadle.evaluate("run")
    assert f"run/model on cpu, {'float32' if lora_rank else 'bfloat16'}" in capsys.readouterr().err


def test_a_float32_teacher_keeps_what_it_learned_in_a_bfloat16_run(settings, monkeypatch):
    treadle.train(**settings | {"out": "teacher"})
    teachers = []

    def learner(*arguments, teacher, **options):
        teachers.append(torch.cat([tensor.flatten() for tensor in teacher.parameters()]).double())
        return build_learner(*arguments, teacher=teacher, **options)

    monkeypatch.setattr(build, "build_learner", learner)
    treadle.train(**settings | {"dtype": "bfloat16", "steps": 1}, teacher="teacher", kl_coef=1)
    assert share_kept(weights("teacher/model"), teachers[0]) == pytest.approx(1, abs=0.1)
