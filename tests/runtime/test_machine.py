import os
import subprocess
import sys

import pytest
import tiny
import torch

from treadle.lm.model.kernels.linear import suits

PRODUCTS = """
import sys, torch, treadle
from treadle.lm.model.kernels.linear import product

treadle.train(model=sys.argv[1], data=[{"prompt": "a", "answer": "b"}] * 8, reward="f1", steps=1, max_tokens=2)
for rows in [*range(2, 402), 2, 401]:
    product(torch.ones(rows, 37), torch.ones(41, 37))
"""


@pytest.mark.skipif(
    not suits(torch.nn.Linear(64, 64)), reason="this build of PyTorch has no oneDNN"
)
def test_after_a_run_has_started_onednn_forgets_old_shapes_and_keeps_new_ones(tmp_path):
    environment = {
        key: value for key, value in os.environ.items() if not key.endswith("_CACHE_CAPACITY")
    }
    log = subprocess.check_output(
        [sys.executable, "-c", PRODUCTS, tiny.save(tmp_path / "model")],
        env=environment | {"ONEDNN_VERBOSE": "profile_create"},
        cwd=tmp_path,
        text=True,
    )
    compiled = [line.split(",")[-2] for line in log.splitlines() if "create:cache_miss" in line]
    assert (compiled.count("mb2ic37oc41"), compiled.count("mb401ic37oc41")) == (2, 1)
