"""The compute device and its floating-point precision."""

import errno
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from siteadapt.planner.runtime.distributed import get_local_rank
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.process_settings import enable_deterministic_cudnn

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
PRECISION_VARIABLE = "SITEADAPT_PRECISION"

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
# Only PyTorch's CUDA allocator has an error class. The others raise RuntimeError or OSError.
_MEMORY_ERROR_PATTERN = re.compile(
    "can('t|not) allocate memory|not enough memory|out of memory|bad[_ ]alloc|alloc(ation)?_failed",
    re.IGNORECASE,
)
_WINDOWS_MEMORY_ERROR_CODES = (8, 14, 1455)  # the last is "the paging file is too small"


@dataclass(frozen=True)
class Device:
    """A PyTorch device and the dtype for autocast.

    With `exact`, inference falls back to float32 if half precision changes the masks.
    """

    torch_device: torch.device
    precision: torch.dtype
    exact: bool = False

    def __str__(self) -> str:
        return f"{self.torch_device} in {str(self.precision).removeprefix('torch.')}"

    @property
    def memory_gb(self) -> float | None:
        if self.torch_device.type != "cuda":
            return None
        return torch.cuda.get_device_properties(self.torch_device).total_memory / 2**30

    def get_free_bytes(self) -> int:
        """Return the free GPU memory, including PyTorch's unused cache."""
        gpu = self.torch_device
        cached_bytes = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
        return torch.cuda.mem_get_info(gpu)[0] + cached_bytes

    def autocast(self) -> torch.autocast:
        is_mixed = self.precision != torch.float32
        return torch.autocast(
            self.torch_device.type, self.precision if is_mixed else None, is_mixed
        )

    def move_module[Network: nn.Module](self, network: Network) -> Network:
        for parameter in network.to(self.torch_device).parameters():
            if parameter.ndim in _CHANNELS_LAST:
                parameter.data = self.move_tensor(parameter.data)
        return network

    def move_tensor(self, images: Tensor) -> Tensor:
        return images.to(self.torch_device, memory_format=_CHANNELS_LAST[images.ndim])


def upload_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` from the CPU to `device`, without synchronising with the GPU."""
    if device.type == "cpu" or not tensor.is_cpu:
        return tensor
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
    return pinned.to(device, non_blocking=True)


def has_onednn() -> bool:
    """Return whether PyTorch computes convolutions on the CPU with oneDNN."""
    return torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def find_device(name: str = "auto") -> Device:
    """Return the device for `name`: "auto", "cpu", "cuda" or "cuda:N".

    A GPU must run a test kernel; if it fails, "auto" selects the CPU with a warning. The precision
    is the fastest that the device supports, unless SITEADAPT_PRECISION is "float32".
    """
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return Device(CPU, _select_precision(CPU))
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    choices = ["auto", "cpu", *(["cuda"] if gpus else []), *gpus]
    if name not in choices:
        raise InputError("--device", f"this machine has no {name!r}", f"Use {', '.join(choices)}")
    gpu = torch.device(name if name in gpus else gpus[get_local_rank() % len(gpus)])
    enable_deterministic_cudnn()  # so that --steps and --seed fix the weights
    try:
        _run_test_kernel(gpu)
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        cause = f"{gpu} cannot run PyTorch {torch.__version__} ({str(error).partition('\n')[0]})"
        remedy = "Install a build for this GPU and driver from pytorch.org/get-started"
        if is_memory_error(error):
            cause, remedy = f"{gpu} has no free memory", "Free some, or select another GPU"
        # Under torchrun, one process on the CPU could not join the others.
        if name != "auto" or torch.distributed.is_torchelastic_launched():
            raise InputError("--device", cause, f"{remedy}, or use --device cpu") from error
        log.warning("Using the CPU, since %s. %s.", cause, remedy)
        return Device(CPU, _select_precision(CPU))
    return Device(gpu, _select_precision(gpu))


def _run_test_kernel(gpu: torch.device) -> None:
    """Run kernels of PyTorch and of cuDNN, each of which supports its own range of GPUs."""
    ones = torch.ones(1, 8, 4, 4, device=gpu)
    torch.nn.functional.conv2d(ones, ones).item()


def _select_precision(device: torch.device) -> torch.dtype:
    requested = os.environ.get(PRECISION_VARIABLE, "").strip().lower() or "auto"
    if requested not in ("auto", "float32"):
        raise InputError(PRECISION_VARIABLE, f"is {requested!r}", "Use auto or float32")
    if requested == "float32":
        return torch.float32
    if device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        has_bfloat16 = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
        return torch.bfloat16 if has_bfloat16 and has_onednn() else torch.float32
    with torch.cuda.device(device):
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bfloat16 else torch.float16


def is_memory_error(error: BaseException) -> bool:
    """Return whether `error` reports exhausted CPU or GPU memory, on any operating system."""
    if isinstance(error, OSError):
        windows_code = getattr(error, "winerror", None)
        return error.errno == errno.ENOMEM or windows_code in _WINDOWS_MEMORY_ERROR_CODES
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and bool(_MEMORY_ERROR_PATTERN.search(str(error)))
    )


@contextmanager
def explain_memory_errors(name: str, remedy: str) -> Iterator[None]:
    """Convert an out-of-memory error to an `InputError` about `name`."""
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        if not is_memory_error(error):
            raise
        raise InputError(name, "needs more memory than is free", remedy) from error
