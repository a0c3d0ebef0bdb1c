import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from siteadapt.planner.data.labels import IGNORE_INDEX, Labels, Structure
from siteadapt.planner.metrics.overlap import Overlap, compute_overlap
from siteadapt.planner.metrics.structures import score_structures
from siteadapt.planner.metrics.surface import compute_surface_scores

TWO_LABELS = Labels((Structure("a", (1,), 1), Structure("b", (2,), 2)))
blocks = arrays(np.uint8, (1, 3, 4), elements=st.integers(0, 2), fill=st.nothing())


def make_row_mask(*classes):
    return np.array([[classes]], np.uint8)


def test_overlapping_region_scores():
    labels = Labels((Structure("whole", (1, 2), 1), Structure("core", (2,), 2)), regions=True)
    whole, core = score_structures(
        make_row_mask(0, 1, 1, 2), make_row_mask(0, 2, 2, 2), labels, (1, 1, 1)
    )
    assert (whole.overlap, core.overlap) == (Overlap(3, 0, 0), Overlap(1, 0, 2))


def test_ignored_voxels_are_excluded():
    reference = make_row_mask(0, 1, 1, 0, IGNORE_INDEX, IGNORE_INDEX)
    scores = score_structures(make_row_mask(0, 1, 1, 0, 2, 1), reference, TWO_LABELS, (1, 1, 1))
    assert scores == score_structures(
        make_row_mask(0, 1, 1, 0, 0, 0), reference, TWO_LABELS, (1, 1, 1)
    )
    assert (scores[0].overlap.dice, scores[0].surface.hd95) == (1, 0)
    assert scores[1].overlap.is_empty


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(blocks, blocks, st.tuples(*[st.tuples(st.integers(0, 3), st.integers(0, 3))] * 3))
def test_cropping_changes_no_score(prediction, reference, margins):
    prediction, reference = np.pad(prediction, margins), np.pad(reference, margins)
    spacing = (3.0, 1.0, 0.5)
    for index, scores in enumerate(score_structures(prediction, reference, TWO_LABELS, spacing), 1):
        whole = compute_surface_scores(prediction == index, reference == index, spacing)
        assert scores.overlap == compute_overlap(prediction == index, reference == index)
        assert scores.surface.hd95 == pytest.approx(whole.hd95)
        assert scores.surface.surface_dice == whole.surface_dice
        assert (scores.surface.nsd, scores.surface.assd) == pytest.approx((whole.nsd, whole.assd))
