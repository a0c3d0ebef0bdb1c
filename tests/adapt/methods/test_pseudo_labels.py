import numpy as np
import torch

from siteadapt.adaptation.methods.adaptation_data import AdaptationData, ReferenceScan
from siteadapt.adaptation.methods.mean_teacher.pseudo_labels import make_pseudo_label
from siteadapt.planner.data.labels import IGNORE_INDEX, Labels, Structure
from siteadapt.planner.planning.profile import SourceProfile
from siteadapt.planner.reference.cleaning import find_spurious_components
from tests.tiny import make_ball_mask, make_cached_volume, make_plain_labels, make_tiny_plan

SHAPE = (20, 20, 44)
ORGAN, FALSE_POSITIVE = (
    make_ball_mask(SHAPE, (10, 10, 8), 6),
    make_ball_mask(SHAPE, (10, 10, 30), 9),
)
BRIDGE = make_ball_mask(SHAPE, (10, 10, 18), 5) & (np.abs(np.indices(SHAPE)[:2] - 10) < 1).all(
    axis=0
)


def make_logits(foreground_logits):
    """`foreground_logits` is 0 where background is predicted."""
    foreground = torch.tensor(np.where(foreground_logits, foreground_logits, -9.0)).float()
    return torch.stack([torch.zeros(SHAPE), foreground])


def filter_prediction(
    network, reference=0, weight=0, single_piece=True, single_lobe=True, presence=1.0
):
    profile = SourceProfile(
        None, (False,), (ORGAN.sum(),), (presence,), (single_piece,), (single_lobe,)
    )
    data = AdaptationData(make_tiny_plan(), make_plain_labels(), profile, [], [])
    volume = make_cached_volume(np.zeros((1, *SHAPE)))
    scan = ReferenceScan(volume, make_logits(reference + np.zeros(SHAPE)))
    return make_pseudo_label([make_logits(network)], scan, weight, data)


def test_reference_decides_between_equally_confident_components():
    network = 8 * ORGAN + 8 * FALSE_POSITIVE
    assert np.array_equal(filter_prediction(network).classes, ORGAN | FALSE_POSITIVE)
    label = filter_prediction(network, 8 * ORGAN, weight=0.4)
    assert np.array_equal(label.classes, ORGAN)
    assert np.array_equal(label.corrected_indices, np.flatnonzero(FALSE_POSITIVE))


def test_reference_supplies_a_missed_structure():
    assert np.array_equal(filter_prediction(np.zeros(SHAPE), 8 * ORGAN, 0.9).classes, ORGAN)


def test_empty_mask_is_plausible_only_with_empty_source_masks():
    assert filter_prediction(np.zeros(SHAPE)) is None
    assert not filter_prediction(np.zeros(SHAPE), presence=0.5).classes.any()


def test_most_confident_component_is_kept():
    label = filter_prediction(8 * ORGAN + 4 * FALSE_POSITIVE)
    assert np.array_equal(label.classes, ORGAN)
    assert np.array_equal(label.corrected_indices, np.flatnonzero(FALSE_POSITIVE))


def test_multi_component_structure_is_kept():
    label = filter_prediction(8 * ORGAN + 4 * FALSE_POSITIVE, single_piece=False, single_lobe=False)
    assert np.array_equal(label.classes, ORGAN | FALSE_POSITIVE)


def test_erosion_split_requires_single_lobe_source():
    joined = np.maximum(8 * ORGAN, 4 * (FALSE_POSITIVE | BRIDGE))
    assert not filter_prediction(joined).classes[FALSE_POSITIVE].any()
    assert filter_prediction(joined, single_lobe=False).classes[FALSE_POSITIVE].all()


def test_large_single_component_is_kept():
    assert np.array_equal(filter_prediction(4 * FALSE_POSITIVE).classes, FALSE_POSITIVE)


def test_uncertain_voxels_are_ignored():
    assert np.array_equal(filter_prediction(0.2 * ORGAN).classes == IGNORE_INDEX, ORGAN)


def test_nested_region_is_not_cut_out_of_the_region_around_it():
    labels = Labels((Structure("whole", (1, 2), 1), Structure("core", (2,), 2)), regions=True)
    profile = SourceProfile(None, (False,), (9e3, 900), (1, 1), (True, True), (False, False))
    classes, support = np.uint8(1 + (ORGAN | FALSE_POSITIVE)), 1 + 8 * ORGAN
    assert not find_spurious_components(classes, support, np.ones(3), labels, profile).any()
