from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from siteadapt.adaptation.reports.overlays import (
    get_channel_names,
    render_change,
    render_errors,
    render_mask,
)
from siteadapt.planner.data.case import Case
from siteadapt.planner.data.labels import IGNORE_INDEX, INSTANCE_LABELS, Labels, Structure
from siteadapt.planner.io.scan import Scan
from tests.adapt.reports.panels import find_elements, read_contour_colours, read_layer, read_texts

LABELS = Labels((Structure("liver", (1,), 1), Structure("spleen", (2,), 2)))


def make_axial_scan(array):
    """Slices of 4 mm run up, rows of 2 mm to the back and columns of 1 mm to the left."""
    affine = np.array([[0, 0, -1, 0], [0, -2, 0, 0], [4, 0, 0, 0], [0, 0, 0, 1.0]])
    return Scan(array.reshape(-1, *array.shape[-3:]), affine)


def make_flat_scan(array):
    return Scan(array[None, None], np.eye(4), has_position=False)


def make_organ():
    mask = np.zeros((20, 32, 64), np.uint8)
    mask[3:9, 4:14, 8:28] = 1
    return mask


@pytest.mark.parametrize(("storage", "number"), [("SPL", 4), ("RAS", 4), ("AIL", 2)])
def test_orientation_aspect_ratio_and_slice_number(storage, number):
    mask = np.zeros((5, 8, 8), np.uint8)
    mask[3, :2, :4] = 1  # anterior, on the patient's right
    scan = make_axial_scan(mask).to_orientation(storage)
    axial, coronal, sagittal = render_mask(scan, scan, LABELS).rows[0]
    assert read_texts(axial) == [f"axial {number}/5", "A", "P", "R", "L", "2 mm"]
    assert (read_texts(coronal)[1:5], read_texts(sagittal)[1:5]) == ([*"SIRL"], [*"SIAP"])
    is_line = read_layer(axial, -1)[..., 3] == 255
    assert is_line.shape == (400, 200)
    assert np.argwhere(is_line).max(axis=0).tolist() == [99, 99]
    assert not is_line[5:95, 5:95].any()
    assert find_elements(axial, "path")[0].get("d").endswith("h37.5")  # 2 of 16 mm


def test_first_plane_is_the_acquired_one():
    scan = Scan(np.ones((1, 3, 8, 8), np.uint8), np.diag([5, 1, 1, 1.0]))
    assert read_texts(render_mask(scan, scan, LABELS).rows[0][0])[0] == "sagittal 2/3"


@pytest.mark.parametrize("island_class", [1, 2])
def test_single_voxel_island_is_shown_beside_a_larger_error(island_class):
    reference, prediction = make_organ(), make_organ()
    prediction[5, 4:12] = 0
    prediction[17, 29, 60] = island_class
    images = render_errors(None, make_axial_scan(reference), [make_axial_scan(prediction)], LABELS)
    largest, *_, island = images.rows[1]
    assert (read_texts(largest)[0], read_texts(island)[0]) == ("axial 6/20", "axial 18/20")
    assert read_contour_colours(island) == {images.legend[LABELS.names[island_class - 1]]}
    y, x = np.argwhere(read_layer(island, -1)[..., 3] == 255).mean(axis=0) * 300 / 400
    marker = find_elements(island, "circle")[0]
    assert (float(marker.get("cy")), float(marker.get("cx"))) == pytest.approx((y, x), abs=1)

    scan = make_axial_scan(np.minimum(prediction, 1))
    assert read_texts(render_mask(scan, scan, LABELS).rows[0][-1])[0] == "axial 18/20"


def test_boundary_errors_and_ignored_voxels_are_not_islands():
    reference, prediction = make_organ(), np.roll(make_organ(), 1, axis=2)
    reference[15:], prediction[16:18] = IGNORE_INDEX, 1
    images = render_errors(None, make_axial_scan(reference), [make_axial_scan(prediction)], LABELS)
    assert not images.has_markers
    assert [read_texts(uri)[0] for uri in images.rows[0]][::3] == ["axial 6/20"]


def test_channel_and_window_follow_the_structure():
    mask = make_organ()
    channels = np.random.default_rng(0).normal(0, 1, (2, *mask.shape))
    channels[1] += 20 * mask
    channels[1, :, 24:] = 3000
    panel = render_mask(make_axial_scan(channels), make_axial_scan(mask), LABELS, ("T1", "<T2>"))
    assert "<T2>" in read_texts(panel.rows[0][0])
    levels = read_layer(panel.rows[0][0], 0)
    assert levels[8, 16, 0] > 170 and levels[18, 48, 0] < 70


def test_channel_names_follow_the_loaded_order():
    case = Case("site", "case", (), None, "case", channel_names=("T1", "T2"))
    assert get_channel_names(replace(case, channel_order=(1, 0))) == ("T2", "T1")


def test_review_shows_the_largest_disagreement_and_a_stack():
    mask, other = make_organ(), make_organ()
    other[9, 4:14, 8:20] = 1
    scan, reference = make_axial_scan(mask), make_axial_scan(other)
    images = render_mask(scan, scan, LABELS, reference=reference, with_stack=True)
    assert read_texts(images.rows[0][0])[0] == "axial 10/20"
    assert [read_texts(uri)[0] for uri in images.stack] == [
        f"axial {number}/20" for number in range(12, 1, -1)
    ]
    assert read_texts(render_change(scan, scan, reference, LABELS).rows[1][0])[0] == "axial 10/20"


def test_objects_have_the_colour_of_their_match():
    reference, prediction = np.zeros((2, 20, 20), np.uint16)
    reference[2:6, 2:6], reference[10:14, 2:6] = 300, 2
    prediction[2:6, 2:6], prediction[10:14, 12:16] = 7, 8
    scans = make_flat_scan(reference), [make_flat_scan(prediction)]
    images = render_errors(None, *scans, INSTANCE_LABELS)
    ((reference_panel,), (panel,)) = images.rows
    expected = {images.legend[name] for name in ("correct", "missed", "false")}
    assert read_contour_colours(panel) == expected
    assert (read_contour_colours(reference_panel), read_texts(panel)) == ({"#ffffff"}, ["5 px"])


@given(
    mask=arrays(np.uint8, array_shapes(min_dims=3, max_dims=3), elements=st.integers(0, 2)),
    spacing=st.tuples(*[st.sampled_from([0.001, 1, 30])] * 3),
    has_position=st.booleans(),
)
def test_any_grid_shows_its_foreground(mask, spacing, has_position):
    scan = Scan(mask[None], np.diag([*spacing, 1]), has_position)
    empty = scan.replace_array(np.zeros_like(scan.array))
    reference_row, predicted_row = render_errors(scan, empty, [scan], LABELS).rows
    assert not read_contour_colours(reference_row[0])
    assert len(reference_row) == len(predicted_row) >= (1 if 1 in mask.shape else 3)
    if len(set(spacing)) == 1:
        assert bool(read_contour_colours(predicted_row[0])) == mask.any()
