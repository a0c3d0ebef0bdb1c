import threading
from concurrent.futures import CancelledError
from dataclasses import replace
from itertools import count
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from siteadapt.planner.inference import sliding_window, winograd
from siteadapt.planner.inference.sliding_window import SlidingWindowInferer
from siteadapt.planner.inference.threads import map_in_threads, start_workers
from siteadapt.planner.networks.build import build_network
from siteadapt.planner.planning.plan import InferenceConfig
from siteadapt.planner.runtime.device import Device
from tests.tiny import make_plain_labels, make_tiny_plan

CPU = Device(torch.device("cpu"), torch.float32)
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")


@pytest.fixture
def two_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


class LesionDetector:
    """Finds bright voxels. It is more confident in one half of a tile, so mirroring matters."""

    pass_count = 0

    def __call__(self, tiles):
        self.pass_count += len(tiles)
        bias = torch.linspace(-2, 2, tiles.shape[-1]) + 0.5 * tiles.roll(1, -1)
        return [torch.cat([0 * tiles, 10 * tiles - 9 + bias], 1)]


def make_inferer(network, patch=(8, 8, 8), axes=(0, 1, 2), alternate_flips=False, **options):
    plan = make_tiny_plan(patch)
    plan = replace(
        plan,
        training=replace(plan.training, mirror_axes=axes),
        inference=InferenceConfig(mirror=True, alternate_flips=alternate_flips),
    )
    return SlidingWindowInferer(
        [network], plan, make_plain_labels(), options.pop("device", CPU), **options
    )


def predict_logits(inferer, image):
    return torch.cat(list(inferer.predict_logits(image)), 1)


@needs_onednn
@settings(max_examples=40)
@given(
    st.sampled_from([(3, 3), (3, 3, 3), (1, 3, 3), (3, 1, 3), (1, 1, 3)]),
    st.tuples(*[st.integers(1, 13)] * 3),
    st.sampled_from([1, 2**22]),
)
def test_winograd_equals_direct_convolution(kernel, shape, chunk_values):
    x, weight = torch.randn(2, 3, *shape[: len(kernel)]), torch.randn(3, 3, *kernel)
    convolve = functional.conv2d if len(kernel) == 2 else functional.conv3d
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(winograd, "_CHUNK_VALUES", chunk_values)
        actual = winograd.convolve_winograd(x, weight)
    torch.testing.assert_close(actual, convolve(x, weight, padding="same"), atol=2e-4, rtol=0)


@needs_onednn
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3, "padding": 1, "bias": False},
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": 3, "padding": 1, "stride": 2, "bias": False},
        {"kernel_size": 1},
    ],
)
def test_fast_convolutions_equal_layers(options):
    layer, x = nn.Conv3d(32, 32, **options), torch.randn(1, 32, 9, 24, 24)
    with torch.no_grad():
        with winograd.FastConvolutions():
            actual = layer(x)
        torch.testing.assert_close(actual, layer(x), atol=1e-4, rtol=0)


@needs_onednn
def test_unet_predicts_the_same_logits_with_winograd(monkeypatch):
    for name in ("_MIN_WEIGHTS_PER_CHANNEL", "_MIN_VOXELS", "_MIN_MULTIPLICATIONS"):
        monkeypatch.setattr(winograd, name, 0)
    monkeypatch.setattr(
        winograd, "convolve_winograd", spy := Mock(wraps=winograd.convolve_winograd)
    )
    network = build_network(make_tiny_plan((8, 8, 8)), make_plain_labels()).eval()
    image = torch.randn(1, 8, 8, 8)
    actual = predict_logits(make_inferer(network, axes=()), image)
    assert spy.called
    torch.testing.assert_close(actual, network(image[None])[0][0], atol=1e-3, rtol=0)


@settings(max_examples=25)
@given(st.tuples(st.integers(0, 11), st.integers(0, 22), st.integers(0, 22)))
def test_skipping_mirror_passes_keeps_a_one_voxel_lesion(position):
    image = 0.1 * torch.rand(1, 12, 23, 23)
    image[0][position] = 1  # in part of a tile, the first pass alone misses it
    logits = predict_logits(make_inferer(detector := LesionDetector(), is_for_mask=True), image)
    assert (logits[1] > logits[0]).nonzero().tolist() == [list(position)]
    assert detector.pass_count <= 50 + 8 * 7  # 50 tiles, of which at most 8 are mirrored


@pytest.mark.parametrize("options", [{}, {"is_for_mask": True, "device": replace(CPU, exact=True)}])
def test_probabilities_and_exact_masks_get_every_pass(options):
    predict_logits(
        make_inferer(detector := LesionDetector(), **options), 0.1 * torch.rand(1, 8, 8, 16)
    )
    assert detector.pass_count == 3 * 8


def test_constant_tiles_are_predicted_once(monkeypatch):
    image = torch.full((1, 8, 8, 40), 0.3)
    image[0, 3, 3, 1] = 1
    actual = predict_logits(make_inferer(detector := LesionDetector(), axes=(2,)), image)
    assert detector.pass_count == 2 * 2
    monkeypatch.setattr(sliding_window, "_get_constant_value", lambda crop: None)
    assert torch.equal(actual, predict_logits(make_inferer(detector, axes=(2,)), image))


@pytest.mark.parametrize(
    ("shape", "expected_pass_count"),
    [((12, 16, 15), 4), ((12, 12, 15), 2 * 2), ((12, 19, 15), 2 * 6), ((9, 9, 9), 2)],
)
def test_flips_alternate_only_between_mostly_overlapping_tiles(shape, expected_pass_count):
    inferer = make_inferer(detector := LesionDetector(), (12, 12, 12), (2,), alternate_flips=True)
    image = (torch.rand(1, *shape) > 0.5) * 2.0
    logits = predict_logits(inferer, image)
    assert detector.pass_count == expected_pass_count
    assert torch.equal(logits[1] > logits[0], image[0] > 0)


def test_threads_do_not_change_logits(two_threads, monkeypatch):
    monkeypatch.setitem(sliding_window._BATCH_VOXELS, "cpu", 1)
    network = build_network(make_tiny_plan((8, 8, 8)), make_plain_labels()).eval()
    inferer, image = make_inferer(network, axes=(2,)), torch.randn(1, 12, 12, 12)
    assert inferer.count_workers() == 2
    actual = predict_logits(inferer, image)
    assert torch.get_num_threads() == 2
    torch.set_num_threads(1)
    assert torch.equal(actual, predict_logits(inferer, image))


def test_workers_share_threads_and_keep_order(two_threads):
    results = map_in_threads(lambda item: (item, torch.get_num_threads()), range(9), 2)
    assert list(results) == [(item, 1) for item in range(9)]


def test_exit_stops_a_running_job():
    started = threading.Event()
    with start_workers(1) as executor:
        future = executor.submit(any, map_in_threads(lambda _: started.set(), count(), 1))
        started.wait()
    assert isinstance(future.exception(), CancelledError)
