import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import ndimage
from skimage.measure import label

from siteadapt.planner.metrics.lesions import LesionCounts, count_lesions
from siteadapt.planner.networks.monai_networks import import_monai

sparse_masks = arrays(bool, (2, 5, 7), elements=st.booleans(), fill=st.just(False))


def parse_mask(text):
    return np.array([[[character == "#" for character in text]]])


@pytest.mark.parametrize(
    ("prediction", "reference", "expected"),
    [
        ("##....#.", "###.#...", LesionCounts(2, 2, 1)),
        ("#####...", "##.##...", LesionCounts(2, 1, 1)),  # merged lesions are one detection
        ("#" * 10, "#" + "." * 9, LesionCounts(1, 1, 0)),  # an IoU of exactly 0.1
        ("....", "#..#", LesionCounts(2, 0, 0)),
        ("....", "....", LesionCounts(0, 0, 0)),
    ],
)
def test_known_counts(prediction, reference, expected):
    assert count_lesions(parse_mask(prediction), parse_mask(reference)) == expected


@given(sparse_masks, sparse_masks)
def test_counts_are_invariant_to_storage_order(prediction, reference):
    counts = count_lesions(prediction, reference)
    assert counts == count_lesions(prediction.T[::-1], reference.T[::-1])
    assert counts.detected <= min(counts.expected, counts.predicted)


@pytest.mark.parametrize("seed", range(5))
def test_counts_match_monai(seed):
    shared, *noises = np.random.default_rng(seed).normal(size=(3, 12, 24, 24))
    fields = (ndimage.gaussian_filter(shared + 0.6 * noise, 1) for noise in noises)
    masks = [field > np.quantile(field, 0.97) for field in fields]
    detected, false_count, missed_count, _ = import_monai().metrics.compute_panoptic_quality(
        *(torch.tensor(label(mask)) for mask in masks),
        match_iou_threshold=0.1,
        output_confusion_matrix=True,
    )
    assert min(detected, false_count, missed_count) > 0
    expected = LesionCounts(detected + missed_count, detected + false_count, detected)
    assert count_lesions(*masks) == expected
