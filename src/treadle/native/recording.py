"""Records the operators that a function of tensors runs, and replays them without Python.

It does for the CPU what a CUDA graph does for a GPU. The function stays the only definition, and
may take gradients and step an optimiser. It must keep to three rules:

- All that changes between calls is an argument, or a tensor that is changed in place.
- It does not read a tensor's value into Python, nor select by a mask.
- It has no effect but on tensors.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from treadle.native.operators import RULES, Declined, Emitter, operator_kernels
from treadle.native.program import Library, Program

Result = TypeVar("Result")

# For a function whose shapes keep changing, so that its recordings do not fill the memory.
MAX_RECORDINGS = 8


class Recorded(Generic[Result]):
    """A function that is recorded once for each shape of its arguments.

    An argument is a tensor, a dictionary of tensors, a generator, or a hashable value that may
    steer the function. The tensors in the result are valid until the next call, so only one thread
    may use it. On a machine without the kernels, the function is called as it is.
    """

    def __init__(self, function: Callable[..., Result]) -> None:
        self._function = function
        self._recordings: dict[Hashable, Recording[Result]] = {}

    def __call__(self, *arguments: Any) -> Result:
        """Return the function's result."""
        kernels = operator_kernels()
        if kernels is None:
            return self._function(*arguments)
        key = tuple(_kind_of(argument) for argument in arguments)
        if key not in self._recordings:
            if len(self._recordings) == MAX_RECORDINGS:
                del self._recordings[next(iter(self._recordings))]
            self._recordings[key] = Recording(kernels, self._function, arguments)

        recording = self._recordings[key]
        for own, argument in zip(recording.arguments, arguments, strict=True):
            if isinstance(argument, torch.Tensor):
                own.copy_(argument)
            elif isinstance(argument, dict):
                for name, tensor in argument.items():
                    own[name].copy_(tensor)
            elif isinstance(argument, torch.Generator):
                recording.generator = argument
        recording.replay()
        return recording.result


def _kind_of(argument: Any) -> Hashable:
    if isinstance(argument, torch.Tensor):
        return (argument.shape, argument.dtype)
    if isinstance(argument, dict):
        return tuple((name, _kind_of(tensor)) for name, tensor in argument.items())
    if isinstance(argument, torch.Generator):
        return torch.Generator
    return argument


class Recording(Generic[Result]):
    """One call of a function. Write into `arguments`, `replay`, and read `result`.

    Recording changes no tensor from outside the function and draws no random number. So even a
    first call goes through `replay`, and a resumed run rounds as the run before it did.
    """

    def __init__(
        self, kernels: Library, function: Callable[..., Result], arguments: Sequence[Any]
    ) -> None:
        self.generator: torch.Generator | None = None  # for all operators that take one
        self._kernels = kernels
        self._memory = _Memory()
        self._steps: list[Callable[[], None]] = []
        self._open_program: Program | None = None
        # In inference mode, operators would arrive whole that PyTorch otherwise takes apart.
        has_gradients = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(has_gradients):
            self.arguments = tree_map_only(torch.Tensor, torch.clone, list(arguments))
            with _ReadGuard(), _Interceptor(self._record):
                result = function(*self.arguments)
            self.result: Result = tree_map_only(torch.Tensor, torch.detach, result)

    def replay(self) -> None:
        """Run the recorded operators on the present values of their tensors."""
        for step in self._steps:
            step()

    def _record(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Add an operator to the recording, and return what stands for its result."""
        name = operator.overloadpacket.__name__
        if name == "lift_fresh":
            # A constant is copied at each replay, since the function may change it.
            return self._record(torch.ops.aten.clone.default, args, {})
        if operator.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        if _depends_on_values(operator, args):
            raise _value_error(name)

        is_in_place = name.endswith("_")
        assert is_in_place or not operator._schema.is_mutable, f"{name} has an `out` argument"
        if is_in_place:
            result = args[0] if operator._schema.returns else None
        else:
            # This gives the result's shape and layout, and values that are fit to be indices.
            trial_kwargs = _with_generator(kwargs, torch.Generator())
            trial = operator(*args, **trial_kwargs)
            result = tree_map_only(torch.Tensor, self._memory.copy_of, trial)

        lasting = partial(tree_map_only, torch.Tensor, self._memory.lasting)
        rule = RULES.get(name) or RULES.get(name.removesuffix("_"))
        if not (rule and self._add_kernels(rule, *lasting((result, args, kwargs)))):
            targets = [] if is_in_place else tree_leaves(result)
            self._open_program = None
            self._steps.append(
                partial(self._run_in_torch, operator, *lasting((targets, args, kwargs)))
            )
        return result

    def _add_kernels(self, rule: Any, result: Any, args: Any, kwargs: Any) -> bool:
        """Add the calls of an operator's rule, and return True, unless the rule declines."""
        tensors = [leaf for leaf in tree_leaves((result, args)) if isinstance(leaf, torch.Tensor)]
        if not all(tensor.numel() for tensor in tensors):
            return False
        temporaries: list[torch.Tensor] = []

        def new_tensor(shape: Sequence[int]) -> torch.Tensor:
            temporaries.append(self._memory.copy_of(torch.zeros(shape)))
            return self._memory.lasting(temporaries[-1])

        emit = Emitter(new_tensor)
        try:
            rule(emit, result, *args, **kwargs)
        except Declined:
            return False
        finally:
            temporaries.clear()
        if self._open_program is None:
            self._open_program = Program(self._kernels)
            self._steps.append(self._open_program.run)
        for kernel, arguments in emit.calls:
            self._open_program.call(kernel, *arguments)
        self._open_program.works_on(emit.operands)
        return True

    def _run_in_torch(self, operator: Any, targets: Any, args: Any, kwargs: Any) -> None:
        results = operator(*args, **_with_generator(kwargs, self.generator))
        if isinstance(results, torch.Tensor):
            results = [results]
        # An operator that works in place has no targets.
        for target, result in zip(targets, results or (), strict=False):
            if target is not None:
                target.copy_(result)


def _depends_on_values(operator: Any, args: tuple[Any, ...]) -> bool:
    """Return whether an operator gives Python a value, or a shape that follows from values."""
    if operator is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return not tags.isdisjoint(operator.tags)


def _value_error(name: str) -> RuntimeError:
    return RuntimeError(f"A recorded function must not depend on values, as {name} does.")


def _with_generator(kwargs: dict[str, Any], generator: torch.Generator | None) -> dict[str, Any]:
    if kwargs.get("generator") is None:
        return kwargs
    return kwargs | {"generator": generator}


class _ReadGuard(TorchFunctionMode):
    """Refuses the ways of reading a tensor that are no operators, and so are not intercepted."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__):
            raise _value_error(func.__name__)
        return func(*args, **(kwargs or {}))


class _Interceptor(TorchDispatchMode):
    """Hands every operator to a function, below autograd. So it sees backward passes too."""

    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self._handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Spare the process the import of torch's compiler, which takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(func, args, kwargs or {})


class _Memory:
    """The memory of a recording's intermediate tensors.

    When the function drops a tensor, a later one gets its block. A replay runs in the same order,
    so that is safe there too, and it keeps the replay within the processor's cache.
    """

    def __init__(self) -> None:
        self._blocks: dict[int, torch.Tensor] = {}  # of bytes, by address
        self._free: dict[int, list[torch.Tensor]] = defaultdict(list)  # by size

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a copy with the same strides, whose block is free again once it is dropped."""
        size = tensor.untyped_storage().nbytes()
        if size == 0:
            return tensor
        free = self._free[size]
        block = free.pop() if free else torch.empty(size, dtype=torch.uint8)
        self._blocks[block.data_ptr()] = block
        # The copy's storage, and so each view of it, holds on to this array.
        array: np.ndarray = block.numpy()
        weakref.finalize(array, free.append, block).atexit = False
        return _laid_out_like(tensor, torch.from_numpy(array)).copy_(tensor)

    def lasting(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a view of the same memory for a replay, which does not keep a block in use."""
        block = self._blocks.get(tensor.untyped_storage().data_ptr())
        if block is None:
            return tensor.detach()
        return _laid_out_like(tensor, block)


def _laid_out_like(tensor: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
    storage = memory.untyped_storage()
    empty = torch.empty(0, dtype=tensor.dtype)
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
