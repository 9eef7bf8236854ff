"""Tells glibc's allocator how to treat the large tensors of real weights. Any other C library is left as it is."""

import ctypes
import gc

_LIBC = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_LIBC, "gnu_get_libc_version")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_USUAL_MMAP_MAX = 65536
_are_large = False


def expect_large_tensors(are_large: bool, come_and_go: bool = False) -> None:
    """By default each is mapped anew, and faulting its pages in takes longer than its arithmetic.

    Weights that `come_and_go` between small allocations, as under FSDP, would leave a heap mostly gaps.
    """
    global _are_large
    _are_large = are_large
    if are_large and _IS_GLIBC:
        _LIBC.mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX if come_and_go else 0)
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 2**20)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def release_memory() -> None:
    """Models are full of cycles, and another process is about to need what large ones held."""
    if _are_large:
        gc.collect()
        close_gaps()


def close_gaps() -> None:
    """Gives back what is free between the large tensors that are in use."""
    if _are_large and _IS_GLIBC:
        _LIBC.malloc_trim(0)
