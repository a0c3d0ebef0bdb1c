import errno
from contextlib import nullcontext

import pytest
import torch

from siteadapt.planner.runtime import device as device_module
from siteadapt.planner.runtime.device import CPU, explain_memory_errors, find_device
from siteadapt.planner.runtime.errors import InputError


@pytest.mark.parametrize(
    ("value", "expected"),
    [("", torch.bfloat16), ("auto", torch.bfloat16), ("Float32 ", torch.float32)],
)
def test_precision_variable_forces_float32(value, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    monkeypatch.setenv("SITEADAPT_PRECISION", value)
    device = find_device("cpu")
    with device.autocast():
        assert torch.nn.Conv2d(1, 1, 1)(torch.ones(1, 1, 2, 2)).dtype == expected


def test_unknown_precision_is_refused(monkeypatch):
    monkeypatch.setenv("SITEADAPT_PRECISION", "int4")
    with pytest.raises(InputError, match=r"SITEADAPT_PRECISION.*int4"):
        find_device("cpu")


def test_cpu_without_onednn_computes_in_float32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert find_device("cpu").precision == torch.float32


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("CUDA error: no kernel image is available for execution on the device", "pytorch.org"),
        ("CUDA error: out of memory", "no free memory"),
    ],
)
def test_gpu_that_fails_a_kernel_is_not_used(message, expected, monkeypatch, caplog):
    def run_failing_kernel(gpu):
        raise RuntimeError(message)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(device_module, "enable_deterministic_cudnn", nullcontext)
    monkeypatch.setattr(device_module, "_run_test_kernel", run_failing_kernel)
    assert find_device("auto").torch_device == CPU and expected in caplog.text
    with pytest.raises(InputError, match=expected):
        find_device("cuda")


def make_windows_error(code):
    error = OSError(errno.EINVAL, "The paging file is too small for this operation to complete")
    error.winerror = code
    return error


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        torch.OutOfMemoryError(),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes."),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes."),
        RuntimeError("bad allocation"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        OSError(errno.ENOMEM, "Cannot allocate memory"),
        make_windows_error(1455),
    ],
)
def test_memory_errors_are_explained(error):
    with pytest.raises(InputError, match="more memory"), explain_memory_errors("scan", "Free some"):
        raise error


@pytest.mark.parametrize("error", [RuntimeError("shape mismatch"), OSError(errno.ENOSPC, "full")])
def test_other_errors_are_not_explained_as_memory_errors(error):
    with pytest.raises(type(error)), explain_memory_errors("scan", "Free some"):
        raise error
