import gzip
import shutil

import nibabel as nib
import numpy as np
import pytest
import tifffile
from pydicom import uid
from pydicom.pixels import get_decoder

from siteadapt.planner.io.reading import read_image, read_label
from siteadapt.planner.io.writing import get_mask_suffix, write_mask
from tests.planner.io.samples import (
    AFFINE,
    PATIENT_NAME,
    assert_scans_equal,
    compute_slice_geometry,
    expect_input_error,
    load_files,
    make_dicom_dataset,
    make_dicom_item,
    make_dicom_slices,
    make_scan,
    make_voxels,
    save_series,
    save_volume,
)


def make_enhanced_dataset(order, slopes=(1,) * 5):
    geometry = compute_slice_geometry(0)
    shared = make_dicom_item(
        PlaneOrientationSequence=[
            make_dicom_item(ImageOrientationPatient=geometry["ImageOrientationPatient"])
        ],
        PixelMeasuresSequence=[make_dicom_item(PixelSpacing=geometry["PixelSpacing"])],
    )
    frames = [
        make_dicom_item(
            PlanePositionSequence=[
                make_dicom_item(
                    ImagePositionPatient=compute_slice_geometry(index)["ImagePositionPatient"]
                )
            ],
            PixelValueTransformationSequence=[
                make_dicom_item(RescaleSlope=slopes[index], RescaleIntercept=-1000)
            ],
        )
        for index in order
    ]
    return make_dicom_dataset(
        make_voxels().T[order] + 1000,
        kind=uid.EnhancedCTImageStorage,
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=frames,
    )


def test_pacs_export_skips_non_image_objects(tmp_path):
    slices = make_dicom_slices(make_voxels() + 1024, RescaleSlope=1, RescaleIntercept=-1024)
    scout = make_dicom_dataset(
        make_voxels()[0], "1.2.4", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]
    )
    screenshot = make_dicom_dataset(make_voxels()[0], "1.2.5", uid.SecondaryCaptureImageStorage)
    dose = make_dicom_dataset(make_voxels()[0], "1.2.6", uid.RTDoseStorage, Modality="RTDOSE")
    directory = save_series(tmp_path / "study" / "series", [*slices, scout, screenshot, dose], "")
    (directory / "README.txt").write_text("Not for diagnosis")
    shutil.copytree(directory, tmp_path / "copy")
    assert_scans_equal(read_image([tmp_path]), make_scan(make_voxels()))


@pytest.mark.parametrize("syntax", [uid.RLELossless, uid.DeflatedExplicitVRLittleEndian])
def test_compressed_slices(tmp_path, syntax):
    slices = make_dicom_slices(make_voxels())
    for dataset in slices:
        if syntax.is_compressed:
            dataset.compress(syntax)
        dataset.file_meta.TransferSyntaxUID = syntax
    assert_scans_equal(read_image([save_series(tmp_path, slices)]), make_scan(make_voxels()))


@pytest.mark.parametrize("kind", [uid.CTImageStorage, uid.MRImageStorage])
def test_per_slice_rescale(tmp_path, kind):
    slices = make_dicom_slices(make_voxels(), kind=kind, RescaleSlope=1, RescaleIntercept=0)
    slices[2].RescaleSlope = 0.5
    expected = make_voxels() * [1, 1, 0.5, 1, 1]
    assert_scans_equal(read_image([save_series(tmp_path, slices)]), make_scan(expected))


def test_enhanced_frames_are_ordered_by_position(tmp_path):
    assert_scans_equal(
        read_image([save_series(tmp_path, [make_enhanced_dataset([3, 0, 4, 1, 2])])]),
        make_scan(make_voxels()),
    )
    with expect_input_error("missing"):
        read_image([save_series(tmp_path, [make_enhanced_dataset([0, 1, 3, 4])])])


@pytest.mark.parametrize("has_plugin", [True, False])
def test_enhanced_frames_have_their_own_slopes(tmp_path, monkeypatch, has_plugin):
    slopes = (1, 2, 0.5, 3, 1.25)
    dataset = make_enhanced_dataset([3, 0, 4, 1, 2], slopes)
    dataset.compress(uid.RLELossless)
    if not has_plugin:
        monkeypatch.setattr(type(get_decoder(uid.RLELossless)), "is_available", False)
    expected = (make_voxels() + 1000) * slopes - 1000
    assert_scans_equal(read_image([save_series(tmp_path, [dataset])]), make_scan(expected))


def test_signed_12_bit_monochrome1_is_inverted(tmp_path):
    stored = make_voxels() - 100
    slices = make_dicom_slices(stored, RescaleSlope=2, RescaleIntercept=5)
    for dataset in slices:
        dataset.update(
            {"PhotometricInterpretation": "MONOCHROME1", "BitsStored": 12, "HighBit": 11}
        )
    assert_scans_equal(
        read_image([save_series(tmp_path, slices)]), make_scan(2 * (-1 - stored) + 5)
    )


def test_gantry_tilt_is_kept_and_mask_is_anonymous(tmp_path):
    tilted = AFFINE.copy()
    tilted[:3, 2] += 0.8 * AFFINE[:3, 1]
    directory = save_series(tmp_path / "a", make_dicom_slices(make_voxels(), tilted))
    image = read_image([directory])
    assert_scans_equal(image, make_scan(make_voxels(), tilted))
    mask = image.replace_array((image.array > 100).astype(np.uint8))
    write_mask(mask, directory, mask_path := tmp_path / f"a{get_mask_suffix(directory)}")
    assert_scans_equal(read_label(mask_path), mask)
    assert PATIENT_NAME.encode() not in gzip.decompress(mask_path.read_bytes())


def test_radiograph_is_2d(tmp_path):
    kind = uid.ComputedRadiographyImageStorage
    save_series(
        tmp_path, [make_dicom_dataset(make_voxels()[0], kind=kind, ImagerPixelSpacing=[0.2, 0.1])]
    )
    image = read_image([tmp_path / "IM0.dcm"])
    assert (image.shape, image.spacing, image.has_position) == ((1, 7, 5), (1, 0.2, 0.1), False)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda slices: slices[:2] + slices[3:], "gaps are 2.5 to 5 mm"),
        (lambda slices: slices + make_dicom_slices(make_voxels(1), series="1.9"), "2 DICOM series"),
        (
            lambda slices: slices + make_dicom_slices(make_voxels(1)),
            "several images at one position",
        ),
        (lambda slices: slices + make_dicom_slices(make_voxels()[1:])[:1], "different size"),
    ],
)
def test_inconsistent_series_is_refused(tmp_path, change, cause):
    with expect_input_error(cause):
        read_image([save_series(tmp_path, change(make_dicom_slices(make_voxels())))])


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("kept_fraction", [0.05, 0.3, 0.55, 0.7, 0.97])
def test_truncated_slice_error_omits_patient_name(tmp_path, kept_fraction, compressed):
    slices = make_dicom_slices(make_voxels())
    if compressed:
        slices[-1].compress(uid.RLELossless)
    save_series(tmp_path, slices[:-1])
    slices[-1].save_as(path := tmp_path / "last.dcm", enforce_file_format=True)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with expect_input_error("last.dcm") as caught:
        read_image([tmp_path])
    assert "Doe" not in str(caught.value)


def save_numbered_series(directory, instance_numbers):
    slices = make_dicom_slices(make_voxels())
    for dataset, number in zip(slices, instance_numbers, strict=True):
        dataset.InstanceNumber = number
    return save_series(directory, slices)


@pytest.mark.parametrize("instance_numbers", [(5, 4, 3, 2, 1), (1, 4, 2, 5, 3)])
def test_unpositioned_label_requires_ordered_instance_numbers(tmp_path, instance_numbers):
    label = make_voxels() % 3
    tifffile.imwrite(tmp_path / "label.tif", label.T)
    nib.Nifti1Image(label, None).to_filename(tmp_path / "label.nii")
    ascending = save_numbered_series(tmp_path / "ascending", (2, 3, 10, 11, 12))
    series = save_numbered_series(tmp_path / "other", instance_numbers)
    for name in ("label.tif", "label.nii"):
        assert_scans_equal(load_files(ascending, tmp_path / name).label, make_scan(label))
        with expect_input_error(f"{name}: has an ambiguous slice order"):
            load_files(series, tmp_path / name)
    assert_scans_equal(
        load_files(series, save_volume(tmp_path / "positioned.nii", label)).label, make_scan(label)
    )
    tifffile.imwrite(tmp_path / "empty.tif", 0 * label.T)
    assert not load_files(series, tmp_path / "empty.tif").label.array.any()


def test_descending_slice_order_is_ambiguous(tmp_path):
    tifffile.imwrite(label_path := tmp_path / "label.tif", make_voxels().T % 3)
    (unnumbered := tmp_path / "unnumbered").mkdir()
    for index, dataset in enumerate(make_dicom_slices(make_voxels())):
        dataset.save_as(unnumbered / f"{12 - index}.dcm", enforce_file_format=True)
    for series in (
        unnumbered,
        save_series(tmp_path / "enhanced", [make_enhanced_dataset([4, 3, 2, 1, 0])]),
    ):
        with expect_input_error("ambiguous slice order"):
            load_files(series, label_path)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("encoding", ["interleaved", "planar", "rle"])
def test_colour_samples(tmp_path, dtype, encoding):
    expected = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (6, 8, 3), dtype)
    dataset = make_dicom_dataset(make_voxels()[0], kind=uid.SecondaryCaptureImageStorage)
    del dataset.PixelData
    dataset.set_pixel_data(expected, "RGB", 8 * expected.itemsize)
    if encoding == "rle":
        dataset.compress(uid.RLELossless)
    elif encoding == "planar":
        dataset.PlanarConfiguration, dataset.PixelData = 1, np.moveaxis(expected, -1, 0).tobytes()
    image = read_image([save_series(tmp_path, [dataset])])
    np.testing.assert_array_equal(image.array[:, 0], np.moveaxis(expected, -1, 0))


@pytest.mark.parametrize("representation", ["US", "OW"])
@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
def test_modality_lut_is_applied(tmp_path, representation, photometric):
    table = np.arange(150, dtype=np.uint16) ** 2
    lut = make_dicom_item()
    lut.add_new("LUTDescriptor", "SS", [len(table), -80, 16])
    lut.add_new(
        "LUTData",
        representation,
        table.tolist() if representation == "US" else table.data.tobytes(),
    )
    slices = make_dicom_slices(make_voxels() - 100, ModalityLUTSequence=[lut])
    for dataset in slices:
        dataset.PhotometricInterpretation = photometric
    expected = table[np.clip(make_voxels() - 20, 0, 149)]
    expected = table.max() - expected if photometric == "MONOCHROME1" else expected
    assert_scans_equal(read_image([save_series(tmp_path, slices)]), make_scan(expected))


@pytest.mark.parametrize(
    ("stored", "padding", "limit", "intercept", "expected_fill"),
    [
        (-2000, -2000, None, -1000, -999),
        (-2000, 63536, None, -1000, -999),
        (4095, 4095, None, -1000, -999),
        (3500, 4000, 3000, -1000, -999),
        (0, 0, None, -1024, -1024),
        (-32768, -32768, None, 0, 0),
        (0, 0, None, 0, 0),
    ],
)
def test_padding_becomes_background(tmp_path, stored, padding, limit, intercept, expected_fill):
    array = make_voxels() + 1
    array[:2], array[5, 5, 2] = stored, 1
    slices = make_dicom_slices(array, RescaleSlope=1, RescaleIntercept=intercept)
    for dataset in slices:
        dataset.add_new("PixelPaddingValue", "SS" if padding < 0 else "US", padding)
        if limit:
            dataset.add_new("PixelPaddingRangeLimit", "SS", limit)
    expected = array + intercept
    expected[:2] = expected_fill
    assert_scans_equal(read_image([save_series(tmp_path, slices)]), make_scan(expected))


@pytest.mark.parametrize(
    "geometry", [{}, compute_slice_geometry(0)], ids=["no position", "position"]
)
def test_zero_spacing_means_uncalibrated(tmp_path, geometry):
    dataset = make_dicom_dataset(make_voxels()[0], **geometry | {"PixelSpacing": [0, 0]})
    image = read_image([save_series(tmp_path / "single", [dataset])])
    assert (image.spacing, image.has_position) == ((1, 1, 1), False)
    slices = make_dicom_slices(make_voxels())
    for dataset in slices:
        dataset.PixelSpacing = [0, 0]
    with expect_input_error("states no pixel spacing"):
        read_image([save_series(tmp_path / "series", slices)])
