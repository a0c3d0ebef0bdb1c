import nibabel as nib
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from siteadapt.planner.io.dicom import read_source_slices
from siteadapt.planner.io.reading import read_image
from siteadapt.planner.io.segments import list_segments
from tests.planner.io.dicom_samples import (
    make_segmentation,
    make_series,
    make_structure_set,
    save_dataset,
)
from tests.planner.io.samples import (
    AFFINE,
    assert_scans_equal,
    expect_input_error,
    load_files,
    make_scan,
    make_voxels,
    save_series,
    save_volume,
)

INDICES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 5, 6])
ON_GRID = INDICES % 1 == 0
VOXELS = make_voxels(shape=(9, 7, len(INDICES)))
LABEL = (VOXELS > 100).astype(np.uint8)


def make_ramp_series(indices, affine=AFFINE, **fields):
    """Return slices whose value is 100 times their index."""
    voxels = np.rint(np.ones((3, 2, 1)) * indices * 100).astype(np.int16)
    return make_series(voxels, affine, indices=indices, **fields)


@settings(max_examples=20)
@given(
    first=st.tuples(st.sampled_from([0.4, 0.5, 1, 2.5]), st.integers(4, 7)),
    second=st.tuples(st.sampled_from([0.25, 0.75, 2]), st.integers(4, 7)),
    tilt=st.floats(-0.5, 0.5),
)
def test_resampled_slices_keep_their_positions(tmp_path_factory, first, second, tilt):
    gaps = [first[0]] * first[1] + [(first[0] + second[0]) / 2] + [second[0]] * second[1]
    indices, affine = np.cumsum([0, *gaps]), AFFINE.copy()
    affine[:3, 2] += tilt * affine[:3, 1]
    slices = make_ramp_series(indices, affine)
    directory = save_series(tmp_path_factory.mktemp("series"), slices)
    image, source = read_image([directory]), read_source_slices(directory)
    transform = np.linalg.solve(affine, image.affine)
    np.testing.assert_allclose(transform[:2, [0, 3]], 0, atol=1e-3)
    positions = transform[2, 3] + transform[2, 0] * np.arange(image.shape[0])
    np.testing.assert_allclose(
        image.array[0, :, 0, 0], 100 * positions.clip(0, indices[-1]), atol=1
    )
    assert [frame.instance_uid for frame in source.frames] == [s.SOPInstanceUID for s in slices]
    assert np.abs(positions[source.slice_indices] - indices).max() <= 0.501 * transform[2, 0]


@pytest.mark.parametrize("missing_index", [1, 2, 3, 8, 9, 10, 11])
def test_missing_slice_is_refused_despite_a_change_of_spacing(tmp_path, missing_index):
    indices = np.delete(np.cumsum([0] + [0.5] * 6 + [1] * 6), missing_index)
    with expect_input_error("missing or unevenly spaced"):
        read_image([save_series(tmp_path, make_ramp_series(indices))])


@pytest.mark.parametrize("missing_indices", [[5, 7], [5, 6, 8], [5, 7, 9, 11, 13], [1, 3]])
def test_several_missing_slices_are_not_a_change_of_spacing(tmp_path, missing_indices):
    slices = make_ramp_series(np.arange(20), SliceThickness=2.5)
    kept = [item for index, item in enumerate(slices) if index not in missing_indices]
    with expect_input_error("missing or unevenly spaced"):
        read_image([save_series(tmp_path, kept)])


def test_slice_sent_twice_is_one_slice(tmp_path):
    slices = make_series(make_voxels()) + make_series(make_voxels())[1:3]
    assert_scans_equal(read_image([save_series(tmp_path, slices)]), make_scan(make_voxels()))


@pytest.mark.parametrize("kind", ["wide", "thin", "stacked", "tiff"])
def test_label_of_a_resampled_series(tmp_path, kind):
    series = save_series(tmp_path / "series", make_series(VOXELS, indices=INDICES))
    label, spacing = {
        "wide": (LABEL[:, :, ON_GRID], 1),
        "thin": (LABEL[:, :, np.searchsorted(INDICES, np.arange(0, 6.5, 0.5))], 0.5),
    }.get(kind, (LABEL, INDICES[-1] / (len(INDICES) - 1)))
    if kind == "tiff":
        tifffile.imwrite(path := tmp_path / "a.tif", label.T)
    else:
        path = save_volume(tmp_path / "a.nii", label, AFFINE @ np.diag([1, 1, spacing, 1]))
    loaded = load_files(series, path)
    assert_scans_equal(loaded.image, make_scan(VOXELS[:, :, ON_GRID]))
    assert_scans_equal(loaded.label, make_scan(LABEL[:, :, ON_GRID]))


@pytest.mark.parametrize("shift", [(2, 0, 0), (0, 0, 3)])
def test_shifted_label_of_a_resampled_series_is_refused(tmp_path, shift):
    series = save_series(tmp_path / "series", make_series(VOXELS, indices=INDICES))
    affine = AFFINE @ nib.affines.from_matvec(np.eye(3), shift)
    with expect_input_error("mm from its scan"):
        load_files(series, save_volume(tmp_path / "a.nii", LABEL[:, :, ON_GRID], affine))


@pytest.mark.parametrize("make_label", [make_segmentation, make_structure_set])
def test_dicom_label_of_a_resampled_series(tmp_path, make_label):
    slices = make_series(VOXELS, indices=INDICES)
    image = read_image([save_series(tmp_path / "series", slices)])
    path = save_dataset(tmp_path / "a.dcm", make_label(slices[0], {"a": LABEL}, indices=INDICES))
    actual = list_segments(path)[0].read_mask(lambda: image)
    assert_scans_equal(actual, make_scan(LABEL[:, :, ON_GRID]))
