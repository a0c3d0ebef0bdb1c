"""SEG and RTSTRUCT files come back through other programs' readers."""

import highdicom as hd
import nibabel as nib
import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from matplotlib.path import Path as Polygon
from scipy.spatial.transform import Rotation

from siteadapt.planner.io.contour_tracing import trace_polygons
from siteadapt.planner.io.dicom_provenance import is_unedited_output
from siteadapt.planner.io.dicom_writing import write_dicom_seg, write_rtstruct
from siteadapt.planner.io.mask_segments import MaskSegment
from siteadapt.planner.io.reading import read_image
from tests.planner.io.samples import (
    AFFINE,
    compute_slice_geometry,
    expect_input_error,
    make_dicom_dataset,
    make_dicom_item,
    make_dicom_slices,
    save_series,
)

CLASSES = [
    MaskSegment("wątroba", (1,), 0),
    MaskSegment("a\\b", (2,), 1),
    MaskSegment("no", (7,), 2),
]
REGIONS = [MaskSegment("whole", (1, 2), 0), MaskSegment("core", (2,), 1)]
FIELDS = {
    "SpecificCharacterSet": "ISO_IR 100",
    "PatientName": "Müller^Jörg",
    "PatientID": "123",
    "StudyInstanceUID": "1.2.4",
    "FrameOfReferenceUID": "1.2.5",
}


@st.composite
def draw_affines(draw):
    """Any orientation and gantry tilt, with the slices in either order."""
    angles = draw(st.tuples(*[st.sampled_from([0, 90, 180, 17, -45, 63])] * 3))
    matrix = np.diag([0.7, 0.9, draw(st.sampled_from([2.5, -2.5]))])
    matrix[1, 2] = draw(st.sampled_from([0, 0.8]))
    rotation = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
    return nib.affines.from_matvec(rotation @ matrix, [31, -120, 407])


def make_values(shape=(9, 7, 5)):
    values = np.random.default_rng(0).choice(3, shape, p=[0.2, 0.6, 0.2]).astype(np.uint16)
    values[..., 1] = 0
    return values


def write_result(write, slices, directory, segments=CLASSES):
    """Write the mask that equals the pixels of `slices`, and return the file's path."""
    series = save_series(directory / "series", slices)
    scan = read_image([series])
    write(scan.replace_array(scan.array.astype(np.uint8)), segments, series, directory / "out.dcm")
    return directory / "out.dcm"


def fill_by_pixel_centres(polygons, shape):
    centres = np.indices(shape).reshape(2, -1).T
    filled = [Polygon([*points, points[0]]).contains_points(centres) for points in polygons]
    return sum(filled, np.zeros(len(centres), int)).reshape(shape)


def fill_roi(roi, image):
    """Fill the contours that refer to `image`, and check that they lie in its plane."""
    along_row, along_column = np.reshape(image.ImageOrientationPatient, (2, 3))
    polygons = []
    for contour in roi.ContourSequence:
        if contour.ContourImageSequence[0].ReferencedSOPInstanceUID == image.SOPInstanceUID:
            offsets = np.reshape(contour.ContourData, (-1, 3)) - image.ImagePositionPatient
            assert np.abs(offsets @ np.cross(along_row, along_column)).max() < 1e-3
            polygons.append(offsets @ np.transpose([along_column, along_row]) / image.PixelSpacing)
    return fill_by_pixel_centres(polygons, image.pixel_array.shape)


@settings(max_examples=150)
@given(arrays(bool, (8, 9), fill=st.booleans()))
def test_polygons_cover_each_foreground_pixel_once(plane):
    assert np.array_equal(fill_by_pixel_centres(trace_polygons(plane), plane.shape), plane)


def test_island_in_a_hole_is_its_own_polygon():
    distance = np.abs(np.indices((11, 11)) - 5).max(axis=0)
    polygons = trace_polygons(plane := distance % 2 == 1)
    assert len(polygons) == 3
    assert np.array_equal(fill_by_pixel_centres(polygons, plane.shape), plane)


@settings(max_examples=8)
@given(affine=draw_affines(), segments=st.sampled_from([CLASSES, REGIONS]))
def test_seg_comes_back_through_highdicom(tmp_path_factory, affine, segments):
    slices = make_dicom_slices(make_values(), affine, **FIELDS)
    path = write_result(write_dicom_seg, slices, tmp_path_factory.mktemp("seg"), segments)
    seg = hd.seg.segread(path)
    actual = seg.get_pixels_by_source_instance([image.SOPInstanceUID for image in slices])
    expected = [np.isin(make_values().T, segment.values) for segment in segments]
    assert np.array_equal(actual, np.stack(expected, axis=-1))
    positions = {image.SOPInstanceUID: image.ImagePositionPatient for image in slices}
    for frame in seg.PerFrameFunctionalGroupsSequence:
        uid = frame.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID
        assert np.allclose(frame.PlanePositionSequence[0].ImagePositionPatient, positions[uid])


@settings(max_examples=8)
@given(affine=draw_affines(), segments=st.sampled_from([CLASSES, REGIONS]))
def test_rtstruct_comes_back_by_pixel_centres(tmp_path_factory, affine, segments):
    slices = make_dicom_slices(make_values(), affine, **FIELDS)
    path = write_result(write_rtstruct, slices, tmp_path_factory.mktemp("rtstruct"), segments)
    for roi, segment in zip(pydicom.dcmread(path).ROIContourSequence, segments, strict=True):
        assert tuple(roi.ROIDisplayColor) == segment.colour
        for image in slices:
            assert np.array_equal(fill_roi(roi, image), np.isin(image.pixel_array, segment.values))


def test_rtstruct_opens_in_rt_utils(tmp_path):
    rt_utils = pytest.importorskip("rt_utils", exc_type=ImportError)  # OpenCV needs libGL
    values = np.zeros((12, 12, 4), np.uint16)
    values[1:9, 3:11, 1:], values[3:6, 5:8, 2] = 1, 2
    # rt-utils assumes square images and pixels.
    affine = AFFINE * [1, 7 / 9, 1, 1]
    path = write_result(write_rtstruct, make_dicom_slices(values, affine, **FIELDS), tmp_path)
    structure_set = rt_utils.RTStructBuilder.create_from(str(tmp_path / "series"), str(path))
    for name, segment in zip(structure_set.get_roi_names(), CLASSES, strict=True):
        expected = values.transpose(1, 0, 2) == segment.values[0]
        assert np.array_equal(structure_set.get_roi_mask_by_name(name), expected)


@pytest.mark.parametrize("write", [write_dicom_seg, write_rtstruct])
def test_result_is_filed_with_its_series_and_marked_as_automatic(tmp_path, write):
    path = write_result(write, make_dicom_slices(make_values(), **FIELDS), tmp_path)
    assert is_unedited_output(pydicom.dcmread(path))
    dataset = pydicom.dcmread(path)
    assert all(dataset.get(key) == FIELDS[key] for key in FIELDS if key != "SpecificCharacterSet")
    values = {}
    for element in dataset.iterall():
        values.setdefault(element.keyword, []).append(element.value)
    assert values["SeriesInstanceUID"].count("1.2.3") == 1 and dataset.SeriesInstanceUID != "1.2.3"
    assert (values.get("SegmentLabel") or values["ROIName"]) == ["wątroba", "a_b", "no"]
    algorithm_types = values.get("SegmentAlgorithmType") or values["ROIGenerationAlgorithm"]
    assert set(algorithm_types) == {"AUTOMATIC"}

    if write is write_rtstruct:
        del dataset.ROIContourSequence[0].ContourSequence[0]
    else:
        dataset.PixelData = bytes([dataset.PixelData[0] ^ 1]) + dataset.PixelData[1:]
    dataset.save_as(path)
    assert not is_unedited_output(pydicom.dcmread(path))


@pytest.mark.parametrize("frame_lists", [[[3, 0, 4, 1, 2]], [[3, 0], [4, 1, 2]]])
def test_seg_of_multi_frame_files_has_each_frame_in_position(tmp_path, frame_lists):
    files, values = [], make_values()
    for indices in frame_lists:
        geometries = [compute_slice_geometry(index) for index in indices]
        shared = make_dicom_item(
            PixelMeasuresSequence=[
                make_dicom_item(PixelSpacing=geometries[0]["PixelSpacing"], SliceThickness=2.5)
            ],
            PlaneOrientationSequence=[
                make_dicom_item(ImageOrientationPatient=geometries[0]["ImageOrientationPatient"])
            ],
        )
        positions = [
            make_dicom_item(ImagePositionPatient=item["ImagePositionPatient"])
            for item in geometries
        ]
        frames = [make_dicom_item(PlanePositionSequence=[position]) for position in positions]
        groups = {"SharedFunctionalGroupsSequence": [shared]}
        groups["PerFrameFunctionalGroupsSequence"] = frames
        kind = pydicom.uid.EnhancedCTImageStorage
        files.append(make_dicom_dataset(values.T[indices], kind=kind, **FIELDS, **groups))
    seg = hd.seg.segread(write_result(write_dicom_seg, files, tmp_path))
    volume = seg.get_volume(combine_segments=True)
    positions = volume.map_indices_to_reference(np.argwhere(volume.array >= 0)) * [-1, -1, 1]
    indices = np.rint(nib.affines.apply_affine(np.linalg.inv(AFFINE), positions)).astype(int)
    assert np.array_equal(values[tuple(indices.T)], volume.array.ravel())
    assert np.count_nonzero(volume.array) == np.count_nonzero(values)


@pytest.mark.parametrize("write", [write_dicom_seg, write_rtstruct])
def test_empty_mask_is_written(tmp_path, write):
    slices = make_dicom_slices(make_values(), **FIELDS)
    assert is_unedited_output(pydicom.dcmread(write_result(write, slices, tmp_path, CLASSES[2:])))


def test_radiograph_has_a_seg_but_no_contours(tmp_path):
    pixels, kind = make_values()[..., 0], pydicom.uid.DigitalXRayImageStorageForPresentation
    image = make_dicom_dataset(pixels, kind=kind, Modality="DX", StudyInstanceUID="1.2.4")
    seg = hd.seg.segread(write_result(write_dicom_seg, [image], tmp_path))
    (actual,) = seg.get_pixels_by_source_instance([image.SOPInstanceUID], combine_segments=True)
    assert np.array_equal(actual, pixels)
    with expect_input_error("no position"):
        write_result(write_rtstruct, [image], tmp_path)


def test_series_without_a_study_is_rejected(tmp_path):
    with expect_input_error("no StudyInstanceUID"):
        write_result(write_dicom_seg, make_dicom_slices(make_values()), tmp_path)
    assert not (tmp_path / "out.dcm").exists()
