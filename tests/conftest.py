import gc
import json
import os
import shutil

import interpreted_triton  # noqa: F401
import pytest
import tiny
import torch

from treadle.lm.model.compiled import library

torch.set_num_threads(
    1
)  # tiny models gain nothing from more, and tests that start processes need the cores

ROWS = [{"prompt": f"say {letter}", "answer": letter} for letter in "abcdefgh"]
HELD_OUT_ROWS = [{"prompt": f"say say {letter}", "answer": letter} for letter in "abcdefgh"]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing the tests makes millions of objects and little garbage, so none is looked for."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.fixture(autouse=True, scope="module")
def _freeze_older_objects():
    """Hide the libraries' objects from the garbage collector, which takes a second to visit them."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def without_kernels(monkeypatch):
    """Compute as on a machine that the compiled kernels are not for."""
    monkeypatch.setattr(library, "_why_not_working", lambda dtype: "they are turned off")


@pytest.fixture(params=["compiled", "portable"])
def either_kernels(request):
    """Run a test with the compiled kernels, and with PyTorch's."""
    if request.param == "portable":
        request.getfixturevalue("without_kernels")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def byte_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    tiny.model(vocab_size=264, max_position_embeddings=2048).save_pretrained(
        folder
    )  # a few ids have no token
    tiny.byte_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def sure_model(tmp_path_factory):
    """It answers "1", and only once in some thousand times goes on to "18"."""
    model, tokenizer = tiny.model(), tiny.tokenizer()
    context = tokenizer.encode("<s>u:count</s><s>a:")
    optimiser = torch.optim.Adam(model.parameters(), 3e-2)
    short, long = (tokenizer.encode(text) for text in ("1</s>", "18</s>"))
    for _ in range(150):
        optimiser.zero_grad()
        rare = tiny.stock_logprobs(model, context, long)
        loss = -tiny.stock_logprobs(model, context, short).sum() - rare[2] + (rare[1] + 7) ** 2 / 20
        loss.backward()
        optimiser.step()
    assert tiny.stock_logprobs(model, context, long).sum() < -6
    folder = tmp_path_factory.mktemp("sure")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def bubblewrap():
    if not (shutil.which("bwrap") or os.environ.get("CI")):
        pytest.skip("bubblewrap is not installed")


@pytest.fixture
def settings(model_folder, tmp_path):
    """A run that takes a moment. Its reward is the share of digits in the completion."""
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    (tmp_path / "held-out.jsonl").write_text(
        "".join(json.dumps(row) + "\n" for row in HELD_OUT_ROWS)
    )
    (tmp_path / "reward.py").write_text(
        "def digits(completion):\n    return sum(map(str.isdigit, completion)) / max(1, len(completion))\n"
    )
    return {
        "model": model_folder,
        "data": "rows.jsonl",
        "reward": "reward.py:digits",
        "steps": 3,
        "prompts_per_step": 2,
        "group_size": 4,
        "max_tokens": 6,
        "lr": 1e-2,
        "dtype": "float32",
        "device": "cpu",
        "out": "run",
    }
