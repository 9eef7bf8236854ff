"""Tells glibc's allocator how to treat the large tensors of real weights. Any other C library is left as it is."""

import ctypes
import gc

_LIBC = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_LIBC, "gnu_get_libc_version")
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def reuse_freed_memory() -> None:
    """By default each large tensor is mapped anew, and faulting its pages in takes longer than its arithmetic."""
    if _IS_GLIBC:
        _LIBC.mallopt(_M_MMAP_MAX, 0)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def release_memory() -> None:
    """Models are full of cycles, and another process is about to need what they held."""
    gc.collect()
    close_gaps()


def close_gaps() -> None:
    """Gives back what is free between the tensors that are in use."""
    if _IS_GLIBC:
        _LIBC.malloc_trim(0)
