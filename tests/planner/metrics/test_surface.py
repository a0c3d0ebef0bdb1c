from dataclasses import astuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import ndimage

from siteadapt.planner.metrics.surface import (
    SurfaceScores,
    compute_diagonal_length,
    compute_surface_scores,
)
from siteadapt.planner.networks.monai_networks import import_monai

masks = arrays(bool, (4, 5, 6), fill=st.nothing()).filter(np.any)
spacings = st.tuples(*[st.sampled_from([0.3, 0.9, 1.7, 5.0])] * 3)


def make_box_mask(shape, *spans):
    mask = np.zeros(shape, bool)
    mask[tuple(slice(*span) for span in spans)] = True
    return mask


def test_distance_uses_anisotropic_spacing():
    first, second = (make_box_mask((9, 8, 8), (z, z + 1), (2, 6), (2, 6)) for z in (2, 4))
    assert compute_surface_scores(first, second, (3, 1, 1)) == SurfaceScores(6, 0, 6, 0)


def test_single_slice_surface_is_contour():
    # Outlines of 8 and 24 pixels, two apart. Only the outer corners and their 8 neighbours are
    # further: the square roots of 8 and 5.
    inner = make_box_mask((1, 9, 9), (0, 1), (3, 6), (3, 6))
    outer = make_box_mask((1, 9, 9), (0, 1), (1, 8), (1, 8))
    scores = compute_surface_scores(inner, outer, (99, 1, 1))
    assert scores.hd95 == pytest.approx(8**0.5)
    assert scores.surface_dice == (8 + 12) / (8 + 24)


def test_nsd_is_weighted_by_area():
    # The shift moves only the two end faces, whose part of the area depends on the spacing.
    first, second = (make_box_mask((9, 8, 8), (z, z + 4), (2, 6), (2, 6)) for z in (2, 3))
    thick, thin = (
        compute_surface_scores(first, second, (step, 1, 1), nsd_tolerance=0.1) for step in (9, 0.2)
    )
    assert thick.nsd > 0.6 > 0.4 > thin.nsd


def test_empty_prediction_scores_diagonal():
    reference = make_box_mask((1, 30, 20), (0, 1), (3, 6), (3, 6))
    scores = compute_surface_scores(np.zeros_like(reference), reference, (99, 1, 2))
    assert scores == SurfaceScores(50, 0, 50, 0)


def test_ignore_border_is_not_surface():
    ignored = make_box_mask((20,), (10, 20))
    scores = compute_surface_scores(
        make_box_mask((20,), (1, 15)), make_box_mask((20,), (5, 10)), (1,), ignored=ignored
    )
    assert scores == SurfaceScores(4, 0, 4, 0)


@given(masks, masks, spacings)
def test_scores_match_distance_transform(first, second, spacing):
    edges = [mask & ~ndimage.binary_erosion(mask) for mask in (first, second)]
    distances = [
        ndimage.distance_transform_edt(~other, spacing)[edge]
        for edge, other in (edges, edges[::-1])
    ]
    scores = compute_surface_scores(first, second, spacing)
    assert scores.hd95 == pytest.approx(max(np.percentile(side, 95) for side in distances))
    assert scores.surface_dice == pytest.approx(np.mean(np.concatenate(distances) <= 2))
    assert scores.assd == pytest.approx(np.concatenate(distances).mean())


@given(masks, masks, spacings)
def test_scores_are_symmetric_and_bounded(first, second, spacing):
    scores = compute_surface_scores(first, second, spacing)
    assert astuple(scores) == pytest.approx(astuple(compute_surface_scores(second, first, spacing)))
    assert scores.hd95 < compute_diagonal_length(first.shape, spacing)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@given(masks, masks, spacings, st.sampled_from([2, 3]))
def test_scores_match_monai(prediction, reference, spacing, ndim):
    if ndim == 2:
        prediction, reference = (mask[mask.any((1, 2))][:1] for mask in (prediction, reference))
    actual = compute_surface_scores(prediction, reference, spacing, nsd_tolerance=1.1)
    batches = [
        torch.tensor(mask).reshape(1, 1, *mask.shape[-ndim:]) for mask in (prediction, reference)
    ]
    options = {"include_background": True, "spacing": spacing[-ndim:]}
    metrics = import_monai().metrics
    hd95 = metrics.compute_hausdorff_distance(*batches, percentile=95, **options)
    surface_dice = metrics.compute_surface_dice(*batches, [2], **options)
    nsd = metrics.compute_surface_dice(*batches, [1.1], use_subvoxels=True, **options)
    assd = metrics.compute_average_surface_distance(*batches, symmetric=True, **options)
    assert (actual.nsd, actual.assd) == pytest.approx((nsd.item(), assd.item()), abs=1e-5)
    assert actual.hd95 == pytest.approx(hd95.item(), abs=1e-5)
    assert actual.surface_dice == pytest.approx(surface_dice.item(), abs=1e-6)
