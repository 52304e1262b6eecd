"""Real FSDP2 ranks over gloo. Run as a script, this file is one of them."""

import os
import sys
from collections import OrderedDict
from functools import partial
from pathlib import Path

import pytest
import tiny
import torch
import torch.distributed as dist
import transformers
import warm
from gradients import applied_gradient, assert_same, naive_gradient, varied_groups
from torch.distributed.fsdp import FSDPModule
from torch.testing._internal.distributed.fake_pg import FakeStore

import treadle
from treadle.lm.learner.ranks import ShardingRanks
from treadle.lm.learner.tensor_parallel import split_styles
from treadle.lm.model.adapters import with_new_adapter
from treadle.lm.model.hardware import Hardware
from treadle.lm.settings import LearnerSettings
from treadle.runtime.transfer.manifest import Manifest, blobs_of
from treadle.runtime.transfer.publisher import WeightPublisher
from treadle.runtime.transfer.receiver import WeightReceiver

# With 999 tokens a pack the batch is one pack, or is cut anew; with 1, it is many, and not a multiple of the ranks.
CASES = {
    **{name: {"architecture": name} for name in tiny.ARCHITECTURES},
    "many packs": {"pack_tokens": 1},
    "recomputed": {"activation_tokens": 0},
    "adapter": {"lora_rank": 4},
    "idle rank": {"one_pack": True},
    "idle rank, experts": {"one_pack": True, "architecture": "experts"},
}
METHODS = {
    "critic": {"algorithm": "sao", "correction": "truncate", "loss": "clip"},
    "several steps": {
        "algorithm": "gspo",
        "minibatches": 2,
        "high_entropy_share": 0.7,
        "entropy_coef": 0.1,
    },
    "teacher": {"algorithm": "distill"},
    "coarse weights": {"coarse_weights": True},
}
CANNOT_BE_SPLIT = {"gpt2", "stock", "coarse weights"}


def after_methods(name):
    teacher = tiny.model("qwen3").requires_grad_(False) if name == "teacher" else None
    learner = tiny.learner(tiny.model(), teacher=teacher, **METHODS[name])
    for step in (1, 2):
        learner.update(varied_groups(), step)
    return learner


def model_and_groups(architecture="llama", lora_rank=0, one_pack=False, **_):
    model, groups = tiny.model(architecture), varied_groups()
    if lora_rank:
        model = with_new_adapter(model, LearnerSettings(lora_rank=lora_rank), seed=0)
    if one_pack:  # answers of one token share their only row
        groups = [
            tiny.group(
                (float(token), [tiny.call([0, 5, 6], [token], [-3.0])]) for token in range(4, 9)
            )
        ]
    return model, groups


def one_rank(rank, size, tensor_parallel, folder):
    tiny.learner = partial(tiny.learner, tensor_parallel=tensor_parallel)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    results = {}
    for name, case in CASES.items():
        if tensor_parallel > 1 and name in CANNOT_BE_SPLIT:
            continue
        model, groups = model_and_groups(**case)
        sizes = {key: value for key, value in case.items() if key.endswith("tokens")}
        gradient, metrics = applied_gradient(
            tiny.learner(model, max_grad_norm=1e9, **sizes), groups
        )
        results[name] = (
            {name: shard.full_tensor() for name, shard in gradient.items()},
            metrics["grad_norm"],
        )

    for name in METHODS:
        if tensor_parallel > 1 and name in CANNOT_BE_SPLIT:
            continue
        learner = after_methods(name)
        results[name] = {name: shard.full_tensor() for name, shard in learner.tensors().items()}

    # Ranks widen a model that is stored in 16 bits as they shard it.
    learner = tiny.learner(tiny.model().bfloat16(), dtype=torch.bfloat16, dither=True)
    results["widened"] = {name: shard.full_tensor() for name, shard in learner.tensors().items()}

    learner = tiny.learner(tiny.model(), kl_coef=0.1)
    learner.restore(folder / "first")
    learner.update(varied_groups(), 2)
    learner.save(folder / "second")
    learner.exports()["model"](folder / "model")
    publisher = WeightPublisher(torch.float32, 1, rank)
    manifest = publisher.publish(2, learner.tensors())
    results["published"] = (
        manifest,
        {digest: bytes(publisher.read(digest)) for digest in blobs_of([manifest])},
    )
    torch.save(results, folder / f"{rank}.results")
    dist.destroy_process_group()


def after_steps(steps, start=None):
    learner = tiny.learner(tiny.model(), kl_coef=0.1)
    learner.restore(start)
    for step in steps:
        learner.update(varied_groups(), step)
    return learner


def assert_close(tensors, learner):
    for name, expected in learner.tensors().items():
        assert torch.allclose(tensors[name], expected, atol=2e-5), (
            name
        )  # a step moves most weights by 1e-3


@pytest.fixture(scope="module", params=[(2, 1), (3, 1), (4, 2)], ids=str)
def ranks(request, tmp_path_factory):
    """Their folder, and each one's results. Three divide no tensor evenly, and four have two axes."""
    folder, (size, tensor_parallel) = tmp_path_factory.mktemp("ranks"), request.param
    (folder / "first").mkdir(), (folder / "second").mkdir()
    after_steps([1]).save(folder / "first")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {
        "PYTHONPATH": os.pathsep.join(
            [str(Path(tiny.__file__).parent), str(Path(treadle.__file__).parents[1])]
        ),
        "GLOO_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": "1",
    }
    commands = [
        [__file__, str(rank), str(size), str(tensor_parallel), folder] for rank in range(size)
    ]
    processes = [warm.Popen(command, env=os.environ | environment) for command in commands]
    try:
        assert [process.wait(240) for process in processes] == [0] * size
    finally:
        for process in processes:
            process.kill()
    return folder, [
        torch.load(folder / f"{rank}.results", weights_only=False) for rank in range(size)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_sharded_gradient_is_the_naive_one(ranks, case):
    expected = naive_gradient(*model_and_groups(**CASES[case]))
    for results in ranks[1]:
        if case in CANNOT_BE_SPLIT and len(ranks[1]) == 4:
            with pytest.raises(treadle.UserError, match="can be split"):
                split_styles(tiny.model(case), 2)
            continue
        gradient, norm = results[case]
        assert_same(gradient, expected)
        assert norm == pytest.approx(
            torch.nn.utils.get_total_norm(expected.values()).item(), rel=1e-5
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_other_methods_learn_what_they_do_on_one_rank(ranks, name):
    if name in CANNOT_BE_SPLIT and len(ranks[1]) == 4:
        name = "critic"
    assert_close(ranks[1][0][name], after_methods(name))


@pytest.mark.slow
def test_ranks_start_from_the_weights_that_one_rank_would(ranks):
    alone = tiny.learner(tiny.model().bfloat16().float(), dtype=torch.bfloat16, dither=True)
    torch.testing.assert_close(ranks[1][0]["widened"], alone.tensors(), atol=0, rtol=0)


@pytest.mark.slow
def test_a_checkpoint_passes_from_one_rank_to_several_and_back(ranks):
    assert_close(after_steps([3], ranks[0] / "second").tensors(), after_steps([1, 2, 3]))


@pytest.mark.slow
def test_the_export_and_the_published_shards_are_the_whole_model(ranks):
    folder, results = ranks
    manifests, blobs = zip(*(result["published"] for result in results), strict=True)
    (version,) = WeightReceiver().receive(
        [Manifest.joined(manifests)], lambda origin, digest: blobs[origin][digest]
    )
    exported = dict(
        transformers.AutoModelForCausalLM.from_pretrained(folder / "model").named_parameters()
    )
    assert all(torch.equal(version.tensors[name], tensor) for name, tensor in exported.items())
    assert_close(exported, after_steps([1, 2]))


def test_a_torch_that_would_hang_on_a_trained_vision_tower_is_refused(monkeypatch, request):
    def shard(is_trained):
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder).requires_grad_(
            is_trained
        )
        root = torch.nn.Sequential(OrderedDict(model=model))
        ShardingRanks(Hardware(torch.device("cpu"), torch.float32)).shard(root)

    folder = tiny.save_seeing("seeing")
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    request.addfinalizer(dist.destroy_process_group)
    monkeypatch.delattr(
        FSDPModule, "set_reduce_scatter_unused_params", raising=False
    )  # as before torch 2.13
    shard(is_trained=False)
    with pytest.raises(
        treadle.UserError, match=r"train_vision with several learners needs torch 2\.13"
    ):
        shard(is_trained=True)


if __name__ == "__main__":
    one_rank(*map(int, sys.argv[1:4]), Path(sys.argv[4]))
