"""A device whose tensors have shapes and no values, with a count of the memory that they take.

It runs Treadle's GPU path at real sizes. Triton's kernels are not launched, no graph is captured,
and whatever the host reads is made up. So it shows nothing of fragmentation, of a library's own
buffers, or of speed.
"""

import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
import torch.utils.checkpoint
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.nn import Parameter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from treadle.lm.engine.graphs import Capturer
from treadle.lm.learner.advantages import AdvantageEstimator
from treadle.lm.model import experts, hardware, parity, routing
from treadle.lm.model.attention import flash, paged
from treadle.lm.model.attention import triton_kernels as attention
from treadle.lm.model.kernels import quantised as weights
from treadle.lm.model.kernels import triton_experts as experts_kernel

# A build of PyTorch for the CPU has no backward pass for fake tensors on "cuda".
DEVICE = torch.device("lazy")


class Meter(TorchDispatchMode):
    """Counts memory by the kind of device, and what the host asks of the device."""

    def __init__(self):
        super().__init__()
        self.held, self.peak = Counter(), Counter()
        self.launches = Counter()  # by operator, where a graph's replay is one
        self.written_bytes = 0  # on the device, by operators outside graphs
        self.uploaded_bytes = 0
        self.waits = 0
        self._storages = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, FakeTensor)]
        for tensor in outputs:
            self._hold(tensor)
        name = func.overloadpacket.__name__
        is_work = not func.is_view and "empty" not in name and name != "_unsafe_view"
        if is_work and any(tensor.device.type == DEVICE.type for tensor in outputs):
            self.launches[name] += 1
            if not name.endswith("_"):
                self.written_bytes += sum(tensor.nbytes for tensor in outputs)
            if name in ("to", "_to_copy") and args[0].device.type == "cpu":
                self.uploaded_bytes += args[0].nbytes
        return result

    def _hold(self, tensor):
        storage, kind = tensor.untyped_storage(), tensor.device.type
        if storage in self._storages:
            return
        self._storages.add(storage)
        self.held[kind] += storage.nbytes()
        self.peak[kind] = max(self.peak[kind], self.held[kind])
        weakref.finalize(storage, self.held.subtract, {kind: storage.nbytes()})

    def take_peak(self, kind=DEVICE.type):
        peak, self.peak[kind] = self.peak[kind], self.held[kind]
        return peak


class _Kernel:
    def __init__(self, meter, name):
        self._launch = lambda *args, **options: meter.launches.update([name])

    def __getitem__(self, grid):
        return self._launch


@contextmanager
def fake_gpu(*, has_kernels=True):
    """Yield a `Meter`. Without `has_kernels` it is a GPU without flash attention and Triton."""
    meter = Meter()

    def made_up_values(tensor):
        meter.waits += 1
        if tensor.ndim == 1:
            # These are where the experts' rows start. One expert with all of them needs the most.
            return [0] + [tensor.rows] * (len(tensor) - 1)
        # Each row draws a token of its own, with a probability that is above zero.
        return [[4.0 + row % 400] + [0.5] * (tensor.shape[1] - 1) for row in range(len(tensor))]

    def search(ids, *args):
        starts = searchsorted(ids, *args)
        starts.rows = len(ids)
        return starts

    def capture(_, forward):
        return lambda: meter.launches.update(["graph"]), forward()

    def from_numpy(array):
        # A short array would count as a constant, whose values it tries to move for real.
        return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name))

    def convert(root, function, recurse=True):
        # PyTorch would swap the tensors in place, which those that are being counted refuse.
        converted = {}
        for module in root.modules():
            for name, weight in module.named_parameters(recurse=False):
                if weight not in converted:
                    new = function(weight.detach())
                    is_same = (new.dtype, new.device) == (weight.dtype, weight.device)
                    converted[weight] = weight if is_same else Parameter(new, weight.requires_grad)
                setattr(module, name, converted[weight])
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, function(buffer))
        return root

    searchsorted = torch.searchsorted
    weights.bitsandbytes()
    replacements = [
        (flash, "has_kernel", lambda *_: has_kernels),
        (flash, "agrees_with_tiles", lambda *_: True),
        (paged, "why_unusable", lambda *_: None if has_kernels else "it has no Triton"),
        (experts, "why_no_kernel", lambda *_: None),
        (hardware, "has_bfloat16", lambda _: True),
        (parity, "_matches", lambda *_: True),
        (routing, "_is_same_tensor", lambda argument, indices: argument is indices),
        (weights, "_levels", lambda bits, device: torch.empty(2**bits, device=device)),
        (Capturer, "capture", capture),
        (experts_kernel, "product_kernel", _Kernel(meter, "product_kernel")),
        (torch.nn.Module, "_apply", convert),
        (torch, "from_numpy", from_numpy),
        (torch, "searchsorted", search),
        (torch.utils.checkpoint, "_infer_device_type", lambda *_: "cpu"),
        (FakeTensor, "tolist", made_up_values),
        (FakeTensor, "data_ptr", lambda tensor: id(tensor.untyped_storage())),
        (FakeTensor, "is_set_to", lambda a, b: a.untyped_storage() is b.untyped_storage()),
        (FakeTensor, "__deepcopy__", lambda tensor, _: tensor.clone()),
    ]
    for name in ("store_kernel", "attend_kernel", "combine_kernel"):
        replacements.append((attention, name, _Kernel(meter, name)))
    for name in ("advantages", "weights"):  # on the host, with real numbers
        method = unset_fake_temporarily()(getattr(AdvantageEstimator, name))
        replacements.append((AdvantageEstimator, name, method))
    with ExitStack() as stack:
        for owner, name, value in replacements:
            stack.enter_context(patch.object(owner, name, value, create=True))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        stack.enter_context(meter)
        yield meter
