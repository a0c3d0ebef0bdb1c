from dataclasses import replace

import numpy as np
import pytest
import torch

from siteadapt.planner.planning.plan import Normalisation
from siteadapt.planner.training.intensity import (
    apply_random_convolution,
    augment_intensity,
    blend_random_convolution,
)
from tests.tiny import make_tiny_plan


def make_square_image(channels=1):
    image = torch.ones(channels, 8, 24, 24)
    image[..., 6:18, 6:18] = 3
    return image


@pytest.mark.parametrize("seed", range(8))
def test_receptive_field_is_bounded_and_in_plane(seed):
    impulse = torch.zeros(2, 3, 21, 21)
    impulse[:, 1, 10, 10] = 5
    response = apply_random_convolution(impulse, True, np.random.default_rng(seed))
    is_changed = ~torch.isclose(response, response[:, :1, :1, :1], atol=1e-4)
    assert is_changed[:, 1, 10, 10].any()
    is_changed[:, 1, 6:15, 6:15] = False
    assert not is_changed.any()


def test_blend_can_invert_contrast_and_preserves_padding():
    image = make_square_image()
    image[..., -2:] = 0
    blends = [
        blend_random_convolution(image, False, np.random.default_rng(seed)) for seed in range(40)
    ]
    assert {bool(blend[0, 4, 12, 12] > blend[0, 4, 0, 0]) for blend in blends} == {True, False}
    assert not any(blend[..., -2:].any() for blend in blends)


@pytest.mark.parametrize(("probability", "inverted"), [(0, [False, False]), (1, [True, True])])
def test_inversion_needs_convolved_share_and_includes_ct(probability, inverted):
    plan = make_tiny_plan(convolved_share=probability)
    schemes = (Normalisation("ct", clip=(0, 1)), Normalisation("zscore"))
    plan = replace(plan, preprocessing=replace(plan.preprocessing, normalisation=schemes))
    rngs = np.random.default_rng(0).spawn(40)
    patches = torch.stack([augment_intensity(make_square_image(2), plan, rng) for rng in rngs])
    inside, outside = (patches[..., start : start + 2, 11:13].mean((2, 3, 4)) for start in (11, 3))
    assert (inside < outside).any(0).tolist() == inverted
