import json
import os
import subprocess
import sys

import pytest
import tiny
import torch

from treadle.lm.model.kernels.linear import suits
from treadle.runtime.system.machine import KEPT_KERNELS

PRODUCTS = """
import json, os, sys, psutil, torch, treadle
from treadle.lm.model.kernels.onednn import product

def megabytes_taken(row_counts):
    before = psutil.Process().memory_info().rss
    for rows in row_counts:
        product(torch.ones(rows, 37), torch.ones(41, 37))
    return (psutil.Process().memory_info().rss - before) / 2**20

rows = [{"prompt": "a", "answer": "b"}] * 8
treadle.train(model=sys.argv[1], data=rows, reward="f1", steps=1, max_tokens=2)
megabytes_taken(range(2, 260))  # fills the caches
growth = megabytes_taken(range(260, 660))
print(json.dumps([growth, int(os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"])]))
"""


@pytest.mark.slow
@pytest.mark.skipif(
    not suits(torch.nn.Linear(64, 64)), reason="this build of PyTorch has no oneDNN"
)
def test_after_a_run_has_started_new_shapes_take_the_memory_of_old_ones(tmp_path):
    environment = {
        key: value for key, value in os.environ.items() if not key.endswith("_CACHE_CAPACITY")
    }
    output = subprocess.check_output(
        [sys.executable, "-c", PRODUCTS, tiny.save(tmp_path / "model")],
        env=environment,
        cwd=tmp_path,
        text=True,
    )
    growth, capacity = json.loads(output.splitlines()[-1])
    assert growth < 50  # kept all at once, 400 shapes take 200 MB
    assert capacity == KEPT_KERNELS  # so the newest are kept, and not compiled each time
