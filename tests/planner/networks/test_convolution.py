import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from siteadapt.planner.networks.build import build_network
from siteadapt.planner.networks.convolution import convolve
from tests.tiny import make_plain_labels, make_tiny_plan

AXES = st.tuples(st.integers(1, 7), st.sampled_from([1, 3, 3, 5]), st.integers(1, 2))
COUNTS = st.integers(1, 3)


@pytest.fixture(scope="module", autouse=True)
def disable_onednn():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends.mkldnn, "enabled", False)
        yield


@given(st.lists(AXES, min_size=2, max_size=3), st.booleans(), COUNTS, COUNTS, COUNTS)
def test_convolution_matches_pytorch(axes, is_strided, sample_count, in_channels, out_channels):
    shape, kernel, stride = zip(*axes, strict=True)
    stride = stride if is_strided else (1,) * len(shape)
    torch.manual_seed(0)
    x = torch.randn(sample_count, in_channels, *shape).double().requires_grad_()
    weight = torch.randn(out_channels, in_channels, *kernel).double().requires_grad_()
    function = functional.conv2d if len(shape) == 2 else functional.conv3d
    expected = function(x, weight, None, stride, [size // 2 for size in kernel])
    actual, gradient = convolve(x, weight, stride), torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(output, (x, weight), gradient) for output in (actual, expected))
    )


def test_network_avoids_the_slow_3d_fallback(monkeypatch):
    network = build_network(make_tiny_plan(), make_plain_labels())
    monkeypatch.setattr(network, "_apply_head", lambda x, stage: x)
    monkeypatch.delattr(functional, "conv3d")
    assert network(torch.randn(2, 1, 4, 6, 8))[0].shape == (2, 4, 4, 6, 8)


def test_operation_count_does_not_depend_on_onednn():
    with FlopCounterMode(display=False) as counter:
        convolve(torch.ones(1, 2, 4, 4, 4), torch.ones(5, 2, 3, 3, 3), (1, 1, 1))
    assert counter.get_total_flops() == 2 * 4**3 * 2 * 5 * 3**3
