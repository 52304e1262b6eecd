"""bfloat16 on a processor that lacks it, where PyTorch's own emulation would take hours. As a script, it is `treadle`.

As in hardware, a product is summed in float32 and rounded once.
"""

import sys
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.nn.functional import linear

from treadle.cli.main import main
from treadle.lm.model.kernels.onednn import product


def _linear(x, weight, bias=None):
    function = linear if torch.is_grad_enabled() else product
    return function(x.float(), weight.float(), bias if bias is None else bias.float()).to(x.dtype)


def _matmul(left, right):
    return torch.matmul(left.float(), right.float()).to(left.dtype)


@contextmanager
def quick_bfloat16():
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        yield
    else:
        with (
            patch("torch.nn.functional.linear", _linear),
            patch("torch.Tensor.__matmul__", _matmul),
        ):
            yield


if __name__ == "__main__":
    with quick_bfloat16():
        sys.exit(main(sys.argv[1:]))
