import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers

import treadle
from treadle.cli.main import main
from treadle.lm.model import merging

pytestmark = pytest.mark.slow


def weights(folder):
    return dict(transformers.AutoModelForCausalLM.from_pretrained(folder).named_parameters())


def nudged(folder, seed, share):
    model, generator = tiny.model().requires_grad_(False), torch.Generator().manual_seed(seed)
    for tensor in model.parameters():
        is_moved = torch.rand(tensor.shape, generator=generator) < share
        tensor += torch.where(
            is_moved, 0.01 + 0.01 * torch.rand(tensor.shape, generator=generator), 2e-6
        )
    model.save_pretrained(folder, max_shard_size=30_000)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("method", ["ram", "average"])
def test_each_weight_follows_the_formula(model_folder, monkeypatch, method):
    monkeypatch.setattr(merging, "SHARD_BYTES", 20_000)
    monkeypatch.setattr(merging, "ELEMENTS_AT_ONCE", 500)
    models = [
        nudged(name, seed, share)
        for seed, (name, share) in enumerate({"a": 0.5, "b": 0.1, "c": 0.2}.items())
    ]
    assert (
        main(["merge", *models, "--base", model_folder, "--method", method, "--out", "merged"]) == 0
    )
    merged, base, *trained = (
        torch.cat([tensor.flatten() for tensor in weights(own).values()]).tolist()
        for own in ("merged", model_folder, *models)
    )
    changes = [[own - start for own in place] for start, *place in zip(base, *trained, strict=True)]
    movers = [[j for j, change in enumerate(place) if abs(change) > 1e-5] for place in changes]
    boosts = [
        1 + 0.05 * min(1, sum(j in m and len(m) > 1 for m in movers) / movers.count([j]))
        for j in range(3)
    ]

    def expected(place, moved):
        if method == "average":
            return sum(place) / 3
        if len(moved) == 1:
            return boosts[moved[0]] * place[moved[0]]
        return sum(place[j] for j in moved) / (len(moved) or 1)

    wanted = [
        start + expected(place, moved)
        for start, place, moved in zip(base, changes, movers, strict=True)
    ]
    torch.testing.assert_close(torch.tensor(merged), torch.tensor(wanted), atol=3e-7, rtol=0)
    assert len(list(Path("merged").glob("*.safetensors"))) > 2
    assert transformers.AutoTokenizer.from_pretrained("merged")


def test_runs_know_their_base_and_other_bases_are_refused(settings, model_folder):
    settings |= {"steps": 1, "inline": True, "lr": 1e-3}
    shutil.copytree(model_folder, "copy")
    for out, changes in {
        "a": {},
        "b": {"model": "copy", "lora_rank": 2},
        "c": {"model": nudged("near", 0, 0.5)},
    }.items():
        treadle.train(**settings | changes | {"out": out})
    assert weights(treadle.merge(["a", "b"], "merged")).keys() == weights(model_folder).keys()
    tiny.save("unrelated", initializer_range=0.1)
    tiny.save("wider", intermediate_size=32)
    for models, more, message in [
        (["a", "c"], {}, "one base can be merged: .* comes from .*near"),
        (["a", "b"], {"base": "near"}, "one base, here"),
        (["a", "unrelated"], {}, "unrelated was not trained from"),
        (["a", "wider"], {}, "differ in model.layers.0.mlp"),
        (["near", "copy"], {}, "Name it with --base"),
        (["a", "b/adapter"], {}, "is an adapter"),
        (["a"], {}, "two or more"),
    ]:
        with pytest.raises(treadle.UserError, match=message):
            treadle.merge(models, "refused", **more)
    assert not Path("refused").exists()


def test_a_merge_takes_the_hub_revision_that_its_runs_had(settings, monkeypatch):
    cache = Path("hub/models--someone--model").resolve()
    first = "a" * 40
    same_weights = "b" * 40
    retrained = "c" * 40
    tiny.save(cache / "snapshots" / first)
    tiny.save(cache / "snapshots" / same_weights)
    nudged(cache / "snapshots" / retrained, 0, 0.5)
    (cache / "refs").mkdir()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for out, commit in {"a": first, "b": same_weights, "c": retrained}.items():
        (cache / "refs/main").write_text(commit)
        treadle.train(
            **settings
            | {"model": "someone/model", "out": out, "steps": 1, "inline": True, "lr": 1e-3}
        )

    treadle.merge(["a", "b"], "merged")
    treadle.merge(["merged", "a"], "again")
    treadle.merge(["merged", "a"], "expected", base=cache / "snapshots" / first)
    torch.testing.assert_close(weights("again"), weights("expected"), atol=0, rtol=0)
    assert json.loads(Path("again/merge.json").read_text())["revisions"] == {"someone/model": first}
    with pytest.raises(treadle.UserError, match=r"a/model comes from commit aaaaaaa; .*ccccccc"):
        treadle.merge(["a", "c"], "refused")
