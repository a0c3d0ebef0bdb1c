import math

import pytest
import torch
from torch.nn import functional

from siteadapt.planner.data.labels import IGNORE_INDEX, Labels, Structure
from siteadapt.planner.networks import unet
from siteadapt.planner.networks.build import build_network
from siteadapt.planner.networks.norm import InstanceNorm
from siteadapt.planner.runtime.device import find_device
from siteadapt.planner.tasks.loss import SegmentationLoss
from siteadapt.planner.training.learner import Learner
from siteadapt.planner.training.method import Method
from siteadapt.planner.training.optimisers import Muon, compute_lr_factor, orthogonalise_matrices
from tests.tiny import make_plain_labels, make_tiny_plan

PLAN = make_tiny_plan((4, 4))


def test_loss_of_uniform_logits():
    classes = torch.tensor([[[1, 0, 0, 0, IGNORE_INDEX]]], dtype=torch.uint8)
    loss = SegmentationLoss(PLAN, make_plain_labels())([torch.zeros(1, 2, 1, 5)], classes)
    assert loss.item() == pytest.approx(math.log(2) + 1 - 2 * 0.5 / (4 * 0.5 + 1), abs=1e-4)


@pytest.mark.parametrize(("ignore", "summed_channel_count"), [(None, 1), (3, 2)])
def test_loss_of_nested_regions(ignore, summed_channel_count):
    labels = Labels(
        (Structure("whole", (1, 2), 1), Structure("core", (2,), 2)), regions=True, ignore=ignore
    )
    classes = torch.tensor([[[0, 1, 2, IGNORE_INDEX]]], dtype=torch.uint8)
    loss = SegmentationLoss(PLAN, labels)([torch.zeros(1, 2, 1, 4)], classes)
    assert loss.item() == pytest.approx(
        summed_channel_count * math.log(2) + 1 - (2 / 3.5 + 1 / 2.5) / 2, abs=1e-4
    )


@pytest.mark.parametrize("is_labelled", [True, False])
def test_ignored_voxels_have_no_gradient(is_labelled):
    classes = torch.full((1, 4, 4), IGNORE_INDEX, dtype=torch.uint8)
    classes[0, 0] = 1 if is_labelled else IGNORE_INDEX
    logits = torch.randn(1, 2, 4, 4, requires_grad=True)
    SegmentationLoss(PLAN, make_plain_labels())([logits], classes).backward()
    assert not logits.grad[:, :, 1:].any() and logits.grad.any() == is_labelled


def test_deep_supervision_halves_weights():
    loss, classes = (
        SegmentationLoss(PLAN, make_plain_labels()),
        torch.ones(1, 4, 4, dtype=torch.uint8),
    )
    fine, coarse = torch.randn(1, 2, 4, 4), torch.randn(1, 2, 2, 2)
    expected = (2 * loss([fine], classes) + loss([coarse], classes[:, :2, :2])) / 3
    assert loss([fine, coarse], classes).item() == pytest.approx(expected.item())


def test_ema_update():
    network = build_network(PLAN, make_plain_labels())
    method = Method()
    method.ema_fraction = 0.05
    learner = Learner(network, method, PLAN.training, find_device("cpu"))
    expected = network.heads[0].weight.detach().clone()
    for _ in range(3):
        learner.update_weights(
            lambda: network(torch.randn(2, 1, 4, 4))[0].square().mean(),
            0.1,
            method.compute_ema_decay(0, 0.005),
        )
        expected = 0.9 * expected + 0.1 * network.heads[0].weight.detach()
    torch.testing.assert_close(learner.ema_network.heads[0].weight, expected)
    assert not torch.allclose(expected, network.heads[0].weight)


def test_learning_rate_schedules():
    assert compute_lr_factor(make_tiny_plan(optimiser="sgd").training, 0.5009) == pytest.approx(
        0.5**0.9
    )
    assert [compute_lr_factor(PLAN.training, progress) for progress in (0, 0.5, 1)] == [0.1, 0.5, 0]


def test_instance_norm_matches_pytorch():
    x = torch.randn(3, 8, 12, 12, 12) * torch.tensor([1, 5, 9]).view(3, 1, 1, 1, 1)
    actual = InstanceNorm(8)(x.to(memory_format=torch.channels_last_3d))
    torch.testing.assert_close(actual, functional.instance_norm(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("patch", [(16, 16), (8, 16, 16)])
def test_split_decoder_input_matches_concatenation(patch, monkeypatch):
    network, tiles = (
        build_network(make_tiny_plan(patch), make_plain_labels()),
        torch.randn(2, 1, *patch),
    )
    with torch.no_grad():
        expected = network(tiles)
        monkeypatch.setattr(unet, "_MAX_CONCATENATION_BYTES", 0)
        monkeypatch.delattr(unet, "_concatenate_channels")
        torch.testing.assert_close(network(tiles), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("shape", [(16, 144), (32, 8)])
@pytest.mark.parametrize("scale", [1e-6, 1e3])
def test_orthogonalisation_equalises_singular_values(shape, scale):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    actual = (
        left.T
        @ orthogonalise_matrices([left * scale * torch.logspace(0, -1.5, min(shape)) @ right])[0]
        @ right.T
    )
    assert actual.diag().min() > 0.6 and actual.diag().max() < 1.3
    torch.testing.assert_close(actual, actual.diag().diag(), atol=1e-3, rtol=0)


def test_muon_matches_pytorch():
    torch.manual_seed(0)
    kernel = torch.nn.Parameter(torch.randn(8, 4, 3, 3))
    matrix = torch.nn.Parameter(kernel.detach().flatten(1).clone())
    optimiser = Muon([kernel], 0.05)
    optimiser.param_groups[0]["lr"] = 0.1
    reference_optimiser = torch.optim.Muon(
        [matrix], 0.1, 0.05, ns_steps=4, adjust_lr_fn="match_rms_adamw"
    )
    for _ in range(3):
        kernel.grad = torch.randn_like(kernel)
        matrix.grad = kernel.grad.flatten(1).clone()
        optimiser.step(), reference_optimiser.step()
    torch.testing.assert_close(kernel.flatten(1), matrix, atol=0.005, rtol=0)


def test_batched_orthogonalisation_equals_that_of_each_matrix():
    torch.manual_seed(0)
    matrices = [torch.randn(8, 72), 1e-5 * torch.randn(8, 4), torch.zeros(8, 16)]
    expected = [orthogonalise_matrices([matrix])[0] for matrix in matrices]
    torch.testing.assert_close(orthogonalise_matrices(matrices), expected, atol=1e-3, rtol=0)


def test_norm_saves_only_its_input_and_its_output():
    x, storages = torch.randn(2, 16, 16, 16, 8).movedim(-1, 1).requires_grad_(), {}

    def record_storage(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda _: None):
        record_storage(InstanceNorm(8, slope=0.01)(x))
    assert sum(storage.nbytes() for storage in storages.values()) < 2.1 * x.nbytes
