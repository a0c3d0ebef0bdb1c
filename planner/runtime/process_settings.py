"""Process-wide settings: restored after each library call, or set only in processes that we own."""

import ctypes
import logging
import os
import platform
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


@contextmanager
def preserve_process_settings() -> Iterator[None]:
    """Restore logging, warnings filters, cuDNN's flags and the global generators on exit.

    It also restores them after an exception, and works as a decorator. It does not import PyTorch,
    which some commands do not need.
    """
    with warnings.catch_warnings(), preserve_cudnn_flags(), ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        stack.callback(random.setstate, random.getstate())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield


@contextmanager
def preserve_cudnn_flags() -> Iterator[None]:
    """Restore only cuDNN's flags on exit, and so rewind no generator that another thread uses."""
    flags = (False, False)  # PyTorch's defaults
    if torch := sys.modules.get("torch"):
        flags = (torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark)
    try:
        yield
    finally:
        _set_cudnn_flags(*flags)


def enable_deterministic_cudnn() -> None:
    """Make cuDNN reproducible, until the enclosing `preserve_cudnn_flags` exits."""
    _set_cudnn_flags(deterministic=True, benchmark=False)


@contextmanager
def autotune_cudnn() -> Iterator[None]:
    """Let cuDNN time its algorithms for each new input shape, which is not reproducible."""
    with preserve_cudnn_flags():
        _set_cudnn_flags(deterministic=False, benchmark=True)
        yield


def configure_allocator() -> None:
    """Make glibc reuse freed activations, which it otherwise unmaps and faults in at every step.

    The thresholds can be neither read nor reset, so only the command line and the workers of a
    study call this, never the library.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**26)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**29)
        libc.mallopt(_M_ARENA_MAX, 1)  # the arenas of other threads ignore the trim threshold


def configure_openmp() -> None:
    """Make idle OpenMP threads sleep soon, unless the user has set a wait policy.

    By default they spin for milliseconds. On a busy machine, a spinning thread holds the core that
    the thread it waits for needs. This takes effect only before PyTorch is imported.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # GNU's runtime, on Linux
        os.environ.setdefault("KMP_BLOCKTIME", "1")  # Intel's and LLVM's, in milliseconds


def _set_cudnn_flags(deterministic: bool, benchmark: bool) -> None:
    if torch := sys.modules.get("torch"):
        torch.backends.cudnn.deterministic = deterministic
        torch.backends.cudnn.benchmark = benchmark
