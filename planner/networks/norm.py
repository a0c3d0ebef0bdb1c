"""Instance norm that preserves the channels-last memory format."""

import logging
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

log = logging.getLogger(__name__)

EPSILON = 1e-5
# With fewer values per sample, one call per sample is slower than two layout conversions.
_MIN_VALUES_FOR_PER_SAMPLE_NORM = {"cpu": 2**13, "cuda": 2**21}


class InstanceNorm(nn.Module):
    """Instance norm followed by a leaky ReLU. A `slope` of 1 omits the activation."""

    def __init__(self, channel_count: int, slope: float = 1.0) -> None:
        super().__init__()
        self.slope = slope
        self.weight = nn.Parameter(torch.ones(channel_count))
        self.bias = nn.Parameter(torch.zeros(channel_count))

    def forward(self, x: Tensor) -> Tensor:
        channels_last = x.movedim(1, -1)
        if x.is_cuda and (apply_kernel := load_fused_kernel(x.device)):
            voxels = channels_last.flatten(1, -2).contiguous()
            normalised = apply_kernel(voxels, self.weight, self.bias, self.slope, EPSILON)
            return normalised.view(channels_last.shape).movedim(-1, 1)
        if len(x) > 1 and x.numel() // len(x) < _MIN_VALUES_FOR_PER_SAMPLE_NORM[x.device.type]:
            normalised = functional.instance_norm(
                x, weight=self.weight, bias=self.bias, eps=EPSILON
            )
            normalised = normalised.movedim(1, -1).contiguous()
        else:
            # Batch norm over one sample's voxels is the same function.
            samples = [
                functional.batch_norm(voxels, None, None, self.weight, self.bias, True, eps=EPSILON)
                for voxels in channels_last.flatten(1, -2).unbind()
            ]
            normalised = torch.stack(samples) if len(samples) > 1 else samples[0]
        # The activation comes last, so that it saves the same tensor as the next layer.
        if self.slope != 1:
            functional.leaky_relu_(normalised, self.slope)
        return normalised.view(channels_last.shape).movedim(-1, 1)


@cache
def load_fused_kernel(device: torch.device) -> Callable[..., Tensor] | None:
    """Return `FusedInstanceNorm.apply` if it compiles for `device` and passes a test there.

    PyTorch for Windows has no Triton, and Triton needs a C compiler and a recent GPU.
    """
    try:
        from siteadapt.planner.networks.norm_kernels import FusedInstanceNorm, verify_kernels

        verify_kernels(device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler and launcher raise many types
        log.info("Instance norm uses PyTorch's slower kernels, since Triton failed: %.200r", error)
        return None
    return FusedInstanceNorm.apply
