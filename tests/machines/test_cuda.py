"""Tests that need a GPU. If there is one, the command tests use it too."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

import siteadapt
from siteadapt.planner.inference.sliding_window import SlidingWindowInferer
from siteadapt.planner.networks import norm
from siteadapt.planner.networks.build import build_network
from siteadapt.planner.runtime.device import CPU, Device, find_device
from siteadapt.planner.training import intensity
from siteadapt.planner.training.learner import Learner
from siteadapt.planner.training.loop import run_training_step
from siteadapt.planner.training.sampler import Sampler
from siteadapt.planner.training.supervised import Supervised
from tests.tiny import (
    compute_foreground_dice,
    make_ball_mask,
    make_cached_volume,
    make_plain_labels,
    make_tiny_plan,
    read_array,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def make_sampler(plan):
    mask = make_ball_mask((12, 24, 24), (6, 12, 12), 5)
    image = mask + np.random.default_rng(0).normal(1, 0.1, (1, *mask.shape))
    return Sampler([make_cached_volume(image, mask)], plan, make_plain_labels())


@pytest.mark.parametrize("patch", [(8, 16, 16), (16, 16)])
def test_gpu_augmentation_matches_cpu(patch, monkeypatch):
    monkeypatch.setattr(intensity, "_sample_noise", lambda like, rng: torch.ones_like(like))
    cpu_batch, gpu_batch = (
        make_sampler(make_tiny_plan(patch)).sample_batch(60, np.random.default_rng(0), device)
        for device in (CPU, torch.device("cuda"))
    )
    assert gpu_batch.images.is_cuda and gpu_batch.classes.is_cuda
    assert torch.isclose(cpu_batch.images, gpu_batch.images.cpu(), atol=0.02).float().mean() > 0.999
    assert (cpu_batch.classes == gpu_batch.classes.cpu()).float().mean() > 0.999


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_training_converges_without_synchronising_in_bfloat16(precision):
    plan, device = (
        make_tiny_plan(optimiser="muon"),
        replace(find_device("cuda"), precision=precision),
    )
    method = Supervised(make_sampler(plan))
    learner = Learner(build_network(plan, make_plain_labels()), method, plan.training, device)
    losses = []
    try:
        for index in range(100):
            step = learner.make_step_context(0.2, np.random.default_rng(index))
            run_training_step(step, method, learner, plan.training, 0.01)
            losses.append(step.scalars["loss"])
            if precision == torch.bfloat16:
                torch.cuda.set_sync_debug_mode("error")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum(losses[-10:]) < 0.4 * sum(losses[:10])


@pytest.mark.parametrize(
    "shape", [(1, 4, 5, 7), (3, 40, 9, 11, 13), (2, 320, 4, 4), (2, 32, 700, 701)]
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("is_fused", [True, False])
def test_instance_norm_matches_pytorch(shape, dtype, tolerance, is_fused, monkeypatch):
    device = find_device("cuda")
    if not is_fused:
        monkeypatch.setattr(norm, "load_fused_kernel", lambda device: None)
    elif not norm.load_fused_kernel(device.torch_device):
        pytest.skip("needs Triton")
    torch.manual_seed(0)
    layer = device.move_module(norm.InstanceNorm(shape[1], slope=0.01))
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    x, gradient = (device.move_tensor(torch.randn(shape) + mean).to(dtype) for mean in (20, 0.5))
    inputs = x.requires_grad_(), layer.weight, layer.bias
    doubles = [each.detach().double().requires_grad_() for each in inputs]
    expected = functional.leaky_relu(functional.instance_norm(doubles[0], None, None, *doubles[1:]))
    actual = layer(x)
    for first, second in zip(
        [actual, *torch.autograd.grad(actual, inputs, gradient)],
        [expected, *torch.autograd.grad(expected, doubles, gradient.double())],
        strict=True,
    ):
        assert (first - second).norm() < tolerance * second.norm()


def test_inference_recovers_from_out_of_memory():
    plan, labels = make_tiny_plan((32, 32, 32)), make_plain_labels()
    device = Device(find_device("cuda").torch_device, torch.float32)
    inferer = SlidingWindowInferer(
        [device.move_module(build_network(plan, labels))], plan, labels, device
    )
    image = torch.randn(1, 96, 96, 96)
    expected = torch.cat(list(inferer.predict_logits(image)), 1)
    torch.cuda.empty_cache()
    oom_count = torch.cuda.memory_stats()["num_ooms"]
    limit_gb = torch.cuda.memory_reserved() / 2**30 + 0.1
    torch.cuda.set_per_process_memory_fraction(limit_gb / device.memory_gb)
    try:
        actual = torch.cat(list(inferer.predict_logits(image)), 1)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > oom_count
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0.02)


def test_gpu_masks_match_cpu(model, site, tmp_path):
    masks = [siteadapt.predict(model, site, tmp_path / d, device=d) for d in ("cpu", "cuda")]
    assert (
        min(
            compute_foreground_dice(read_array(a), read_array(b))
            for a, b in zip(*masks, strict=True)
        )
        > 0.99
    )
