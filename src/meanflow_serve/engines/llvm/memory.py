"""A pooling allocator for float32 tensors, since new memory costs one page fault per page."""

import threading
import weakref
from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CACHE_LINE_WORDS = 16  # a word is 32 bits
MIN_POOLED_WORDS = 2**19  # malloc reuses smaller blocks, and is faster than the pool
_thread_state = threading.local()
_free_buffers: defaultdict[int, list[NDArray[np.float32]]] = defaultdict(list)


def allocate_aligned(word_count: int) -> NDArray[np.float32]:
    """Returns a cache-line-aligned array. NumPy backs large arrays with huge pages."""
    array = np.empty(word_count + CACHE_LINE_WORDS, np.float32)
    return array[-array.ctypes.data // array.itemsize % CACHE_LINE_WORDS :][:word_count]


def allocate_tensor(word_count: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    """Returns a view of `word_count` new words, which are reused once their last view is freed."""
    if word_count < MIN_POOLED_WORDS:
        flat = torch.empty(word_count, dtype=torch.float32)
    else:
        free_list = _free_buffers[size := 1 << (word_count - 1).bit_length()]
        buffer = free_list.pop() if free_list else allocate_aligned(size)
        weakref.finalize(array := buffer[:word_count], free_list.append, buffer)
        flat = torch.from_numpy(array)
    return flat.as_strided(shape, strides)


def release_pool() -> None:
    """Frees the unused buffers, for a process that has finished with an engine."""
    _free_buffers.clear()
    vars(_thread_state).clear()


def get_workspace_address(word_count: int) -> int:
    """Returns the address of this thread's scratch memory, which is valid until the next call."""
    state = _thread_state
    if word_count > getattr(state, "word_count", 0):
        state.buffer, state.word_count = allocate_aligned(word_count), word_count
        state.address = state.buffer.ctypes.data
    return state.address
