"""Calls compiled kernels: one at once, or a recorded list of them in a single call from Python.

An argument is a number, None, or a tensor of up to two dimensions whose rows are contiguous. A
kernel writes its results into tensors that it is given, and trusts their shapes and dtypes.
`cpp/kernel.h` is the other side of this file.
"""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Protocol

import numpy as np
import torch

from treadle.native.compiler import compile_and_load, instruction_set

MAX_ARGUMENTS = 14
# An argument is five 64-bit words: its address or value, rows, columns, row stride, element size.
ARGUMENT_WORDS = 5
ADDRESS = 0
ROWS = 1
CALL_WORDS = 1 + MAX_ARGUMENTS * ARGUMENT_WORDS
CALL = struct.Struct(f"{CALL_WORDS}q")
# With fewer elements than this in a call's tensors, waking other threads costs more than it saves.
MIN_PARALLEL_ELEMENTS = 2**15

Argument = torch.Tensor | float | int | None


class Launcher(Protocol):
    """Takes calls of kernels. A `Library` runs them at once, and a `Program` records them."""

    def call(self, kernel: str, *arguments: Argument) -> None:
        """Take a call of the kernel with that name."""


class Library:
    """The kernels of one source file, for one dtype."""

    def __init__(self, source: Path, dtype: torch.dtype, instructions: str) -> None:
        self._functions = compile_and_load(source, dtype, instructions)
        self.run_calls = self._functions.run_calls
        self.run_calls.argtypes = (ctypes.c_void_p, ctypes.c_long, ctypes.c_long)
        self.run_calls.restype = None
        self._addresses: dict[str, int] = {}

    def call(self, kernel: str, *arguments: Argument) -> None:
        """Run a kernel now."""
        encoded = self.encode(kernel, arguments)
        self.run_calls(encoded, 1, _threads_for(_count_elements(arguments)))

    def encode(self, kernel: str, arguments: Sequence[Argument]) -> bytes:
        """Return a call as the C++ struct `Call`."""
        if kernel not in self._addresses:
            function = self._functions[f"call_{kernel}"]
            self._addresses[kernel] = ctypes.cast(function, ctypes.c_void_p).value or 0
        words = [self._addresses[kernel]]
        for argument in arguments:
            words += _argument_words(argument)
        words += [0] * (CALL_WORDS - len(words))
        return CALL.pack(*words)


@cache
def library_of(source: Path, dtype: torch.dtype) -> Library:
    """Return a source file's library for this processor, or raise `CannotCompile`."""
    return Library(source, dtype, instruction_set())


class Program:
    """A list of calls that runs again and again on the same tensors, which it keeps alive."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._encoded = bytearray()
        self._arguments: list[Sequence[Argument]] = []
        self._operands: list[torch.Tensor] = []
        self._most_elements = 0

    def __len__(self) -> int:
        return len(self._arguments)

    def call(self, kernel: str, *arguments: Argument) -> None:
        """Add a call to the end of the list."""
        self._encoded += self._library.encode(kernel, arguments)
        self._arguments.append(arguments)
        self._most_elements = max(self._most_elements, _count_elements(arguments))

    def works_on(self, tensors: Sequence[torch.Tensor]) -> None:
        """Take note of tensors that a call knows only by their addresses."""
        self._operands += tensors
        self._most_elements = max(self._most_elements, _count_elements(tensors))

    def row_counts_of(self, buffers: Sequence[torch.Tensor]) -> "RowCounts":
        """Return a handle on the rows of every argument that is a view of one of these tensors.

        No call can be added after this.
        """
        storages = {buffer.untyped_storage().data_ptr() for buffer in buffers}
        places = []
        for number, arguments in enumerate(self._arguments):
            for position, argument in enumerate(arguments):
                if not isinstance(argument, torch.Tensor):
                    continue
                if argument.untyped_storage().data_ptr() in storages:
                    places.append(number * CALL_WORDS + 1 + position * ARGUMENT_WORDS + ROWS)
        most_rows = min(len(buffer) for buffer in buffers)
        return RowCounts(np.frombuffer(self._encoded, np.int64), np.array(places), most_rows)

    def run(self) -> None:
        """Run all the calls, in order."""
        calls = (ctypes.c_char * len(self._encoded)).from_buffer(self._encoded)
        self._library.run_calls(calls, len(self), _threads_for(self._most_elements))


class RowCounts:
    """Makes a program use only the first rows of some buffers, so that it serves any batch size."""

    def __init__(self, words: np.ndarray, places: np.ndarray, most_rows: int) -> None:
        self._words = words
        self._places = places
        self._most_rows = most_rows

    def set(self, rows: int) -> None:
        """Use this many rows from now on."""
        assert 0 < rows <= self._most_rows
        self._words[self._places] = rows


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor as a matrix that a kernel can take. It is a view where that can be."""
    matrix = tensor.reshape(-1, tensor.shape[-1])
    if matrix.stride(1) != 1:
        return matrix.clone(memory_format=torch.contiguous_format)
    return matrix


def _argument_words(argument: Argument) -> tuple[int, ...]:
    if argument is None:
        return (0, 0, 0, 0, 0)
    if isinstance(argument, int):
        return (argument, 0, 0, 0, 0)
    if isinstance(argument, float):
        (bits,) = struct.unpack("q", struct.pack("d", argument))
        return (bits, 0, 0, 0, 0)

    shape = argument.shape
    strides = argument.stride()
    assert argument.is_cpu
    assert strides[-1] == 1 or shape[-1] == 1, "a row must be contiguous"
    if len(shape) == 1:
        return (argument.data_ptr(), 1, shape[0], 0, argument.element_size())
    rows, columns = shape
    return (argument.data_ptr(), rows, columns, strides[0], argument.element_size())


def _count_elements(arguments: Sequence[Argument]) -> int:
    return sum(argument.numel() for argument in arguments if isinstance(argument, torch.Tensor))


def _threads_for(elements: int) -> int:
    if elements < MIN_PARALLEL_ELEMENTS:
        return 1
    return torch.get_num_threads()
