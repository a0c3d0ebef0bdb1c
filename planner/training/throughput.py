"""Measuring the training throughput of a device."""

import time

import torch

from siteadapt.planner.networks.unet import UNet
from siteadapt.planner.planning.budget import REFERENCE_WIDTH, Throughput, compute_relative_cost
from siteadapt.planner.planning.plan import Architecture
from siteadapt.planner.runtime.device import Device
from siteadapt.planner.runtime.time_budget import NETWORK_TIME_FRACTION

_PROBE_SECONDS = 0.3
_MIN_GPU_STEP_SECONDS = 0.025  # Python launches about a thousand kernels for a step


def measure_throughput(device: Device, process_count: int = 1) -> Throughput:
    """Time a U-Net in this process. The other processes are assumed to be as fast."""
    stage_count = 4
    # A GPU's plans are wide, and narrow layers would leave its matrix units idle.
    width = 2 * REFERENCE_WIDTH if device.memory_gb else REFERENCE_WIDTH
    architecture = Architecture(
        features=tuple(width * 2**stage for stage in range(stage_count)),
        kernels=((3, 3, 3),) * stage_count,
        strides=((1, 1, 1),) + ((2, 2, 2),) * (stage_count - 1),
        encoder_depths=(2,) * stage_count,
        decoder_depths=(2,) * (stage_count - 1),
    )
    patch_size = 40 if not device.memory_gb else 128 if device.memory_gb > 12 else 80
    with torch.random.fork_rng(devices=[]):
        network = device.move_module(UNet(architecture, input_channels=1, output_channels=2))
        images = device.move_tensor(
            torch.randn(2, 1, patch_size * 2 // 3 // 8 * 8, patch_size, patch_size)
        )
    durations: list[float] = []
    while len(durations) < 3 or sum(durations[1:]) < _PROBE_SECONDS:
        start_time = time.monotonic()
        with device.autocast():
            loss = network(images)[0].float().square().mean()
        loss.backward()
        loss.item()  # synchronises with the GPU
        durations.append(time.monotonic() - start_time)
    work = images.numel() * compute_relative_cost(width, residual=False, is_shallow=False)
    work_per_second = process_count * NETWORK_TIME_FRACTION * work / min(durations)
    return Throughput(work_per_second, _MIN_GPU_STEP_SECONDS if device.memory_gb else 0)
