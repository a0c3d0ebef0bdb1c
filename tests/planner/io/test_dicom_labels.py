import nibabel as nib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage.draw import polygon2mask

from siteadapt.planner.io.contours import fill_contours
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
    make_dicom_item,
    make_scan,
    make_voxels,
    save_series,
    save_volume,
)

MASK = make_voxels(1) > 80
MASK[:, :, [0, 2]] = False
SOURCE = make_series(make_voxels())[0]
each_label_format = pytest.mark.parametrize("make_label", [make_segmentation, make_structure_set])


def read_masks(directory, dataset, image):
    path = save_dataset(directory / "label.dcm", dataset)
    return {segment.name: segment.read_mask(lambda: image) for segment in list_segments(path)}


def make_square(start, stop):
    return np.array([[start, start], [start, stop], [stop, stop], [stop, start]], float)


@each_label_format
@settings(max_examples=20)
@given(
    angles=st.tuples(*[st.floats(-np.pi, np.pi)] * 3),
    tilt=st.floats(-0.6, 0.6),
    slice_spacing=st.sampled_from([-4, -0.6, 0.6, 4]),
    seed=st.integers(0, 99),
)
def test_label_is_exact_for_any_orientation_tilt_and_slice_order(
    tmp_path_factory, make_label, angles, tilt, slice_spacing, seed
):
    axes = [[0.7, 0, 0], [0, 0.9, tilt * slice_spacing], [0, 0, slice_spacing]]
    affine = nib.affines.from_matvec(nib.eulerangles.euler2mat(*angles) @ axes, [31, -120, 7])
    voxels, directory = make_voxels(seed), tmp_path_factory.mktemp("case")
    mask = (voxels > 70) & [True, True, False, True, False]
    slices = make_series(voxels, affine)
    image = read_image([save_series(directory / "series", slices)])
    actual = read_masks(directory, make_label(slices[0], {"a": mask}, affine), image)["a"]
    if slice_spacing < 0:
        flip = nib.affines.from_matvec(np.diag([1, 1, -1]), [0, 0, 4])
        voxels, mask, affine = voxels[:, :, ::-1], mask[:, :, ::-1], affine @ flip
    assert_scans_equal(image, make_scan(voxels, affine))
    assert_scans_equal(actual, make_scan(mask, affine))


@each_label_format
@pytest.mark.parametrize("orientation", ["SAR", "LPI", "AIL"])
def test_label_is_drawn_on_a_converted_scan(tmp_path, make_label, orientation):
    image = read_image([save_volume(tmp_path / "a.nii", make_voxels())]).to_orientation(orientation)
    actual = read_masks(tmp_path, make_label(SOURCE, {"a": MASK}), image)["a"]
    assert_scans_equal(actual, make_scan(MASK).to_orientation(orientation))


@each_label_format
@pytest.mark.parametrize("offset", [0.5, 2])
def test_label_off_the_slices_is_refused(tmp_path, make_label, offset):
    dataset = make_label(SOURCE, {"a": MASK}, indices=np.arange(5) + offset)
    with expect_input_error("mm from the nearest slice"):
        read_masks(tmp_path, dataset, make_scan(make_voxels()))


def test_segmentation_of_another_pixel_spacing_is_refused(tmp_path):
    dataset = make_segmentation(SOURCE, {"a": MASK}, AFFINE @ np.diag([0.5, 0.5, 1, 1]))
    with expect_input_error("another origin, spacing or direction"):
        read_masks(tmp_path, dataset, make_scan(make_voxels()))


@each_label_format
@pytest.mark.parametrize("is_undefined_length", [False, True])
@pytest.mark.parametrize("kept_fraction", [0.5, 0.8, 0.995])
def test_truncated_label_is_refused(tmp_path, make_label, is_undefined_length, kept_fraction):
    dataset = make_label(SOURCE, {"a": MASK, "b": ~MASK})
    for element in dataset.iterall():
        element.is_undefined_length = is_undefined_length and element.VR == "SQ"
    path = save_dataset(tmp_path / "label.dcm", dataset)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with expect_input_error("label.dcm: is (a damaged|truncated)"):
        list_segments(path)[0].read_mask(lambda: make_scan(make_voxels()))


@pytest.mark.parametrize("segmentation_type", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_segmentation_written_by_highdicom(tmp_path, segmentation_type):
    import highdicom
    from pydicom.sr.coding import Code

    required = ("PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate")
    fields = dict.fromkeys((*required, "StudyTime", "ReferringPhysicianName"), "")
    slices = make_series(make_voxels(), SliceThickness=2.5, **fields)
    masks = {"Leber": MASK, "Milz": make_voxels(1) < 30}
    pixels = np.stack([mask.T for mask in masks.values()], axis=-1)
    code = Code("1", "99X", "Organ")
    dataset = highdicom.seg.Segmentation(
        slices,
        np.where(pixels, 0.6, 0.4) if segmentation_type == "FRACTIONAL" else pixels,
        segmentation_type,
        [
            highdicom.seg.SegmentDescription(number, name, code, code, "MANUAL")
            for number, name in enumerate(masks, 1)
        ],
        *("1.9", 9, "1.9.1", 1, "maker", "model", "1", "1"),
    )
    actual = read_masks(tmp_path, dataset, make_scan(make_voxels()))
    assert list(actual) == list(masks)
    for name, mask in masks.items():
        assert_scans_equal(actual[name], make_scan(mask))


def test_points_are_not_structures_and_contours_need_a_scan(tmp_path):
    dataset = make_structure_set(SOURCE, {"a": MASK, "empty": 0 * MASK, "isocentre": MASK})
    dataset.ROIContourSequence[2].ContourSequence = [
        make_dicom_item(ContourGeometricType="POINT", ContourData=[0, 0, 0])
    ]
    masks = read_masks(tmp_path, dataset, make_scan(make_voxels()))
    assert {name: mask.array.sum() for name, mask in masks.items()} == {"a": MASK.sum(), "empty": 0}
    with expect_input_error("need the grid of a scan"):
        read_masks(tmp_path, dataset, None)


def test_segmentation_without_a_scan_spans_its_frames(tmp_path):
    actual = read_masks(tmp_path, make_segmentation(SOURCE, {"a": MASK}), None)["a"]
    shift = nib.affines.from_matvec(np.eye(3), [0, 0, 1])
    assert_scans_equal(actual, make_scan(MASK[:, :, 1:], AFFINE @ shift))


@given(st.integers(0, 999), st.integers(3, 12))
def test_polygon_fill_agrees_with_scikit_image(seed, vertex_count):
    polygon = np.random.default_rng(seed).uniform(-5, 25, (vertex_count, 2))
    actual = fill_contours([polygon], (20, 17), is_xor=False)
    expected = polygon2mask((20, 17), polygon)
    # A centre may lie within the boundary tolerance of an edge.
    assert actual[expected].all()
    assert (actual & ~expected).sum() <= 2


@pytest.mark.parametrize(
    ("squares", "is_xor", "expected_area"),
    [
        ([(3.5, 5.5), (0.5, 8.5), (2.5, 6.5)], False, 64 - 16 + 4),
        ([(0.5, 4.5), (0.5, 4.5)], False, 16),
        ([(0.5, 4.5), (2.5, 6.5)], False, 32 - 4),
        ([(0.5, 4.5), (2.5, 6.5)], True, 32 - 8),
        ([(1, 7), (2, 6)], False, 49 - 9),
        ([(-9.5, -2.5)], False, 0),
    ],
    ids=["island in hole", "duplicate", "overlap", "xor", "through centres", "outside"],
)
def test_several_contours_on_a_slice(squares, is_xor, expected_area):
    polygons = [make_square(*square) for square in squares]
    assert fill_contours(polygons, (10, 10), is_xor=is_xor).sum() == expected_area
