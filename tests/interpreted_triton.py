"""Without a GPU, Triton's kernels run on the CPU, in numpy. Import this before transformers."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
