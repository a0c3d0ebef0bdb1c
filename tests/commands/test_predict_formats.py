"""`predict`'s formats, volumes, --keep-largest, --structures and named mask files."""

import json
import shutil

import highdicom as hd
import nibabel
import numpy as np
import pytest
import SimpleITK

import siteadapt
from siteadapt import InputError
from siteadapt.commands.predict_masks import remove_smaller_components
from siteadapt.planner.data.mask_formats import list_mask_segments, write_segments
from siteadapt.planner.interop.nnunet.description import describe_contents
from siteadapt.planner.io.reading import read_image, read_label
from siteadapt.planner.io.scan import Scan
from siteadapt.planner.io.segments import list_segments
from siteadapt.planner.model.storage import save_model
from siteadapt.planner.planning.fingerprint import DatasetContents
from tests.adapt.evaluation.scans import read_rows
from tests.planner.interop.samples import REGIONS, make_class_labels, make_model, make_plan
from tests.planner.io.samples import (
    AFFINE,
    PATIENT_NAME,
    assert_scans_equal,
    make_dicom_slices,
    make_scan,
    make_voxels,
    save_series,
    save_volume,
)
from tests.tiny import read_array


@pytest.fixture(scope="module")
def random_model(tmp_path_factory):
    """Random weights give both classes, with many components and holes."""
    save_model(
        make_model(make_plan(), make_class_labels(2, 5)), path := tmp_path_factory.mktemp("m")
    )
    return path


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    slices = make_dicom_slices(make_voxels(), StudyInstanceUID="1.2.4", FrameOfReferenceUID="1.2.5")
    return save_series(tmp_path_factory.mktemp("site") / "images" / "case", slices)


@pytest.fixture(scope="module")
def label_map(random_model, series, tmp_path_factory):
    (path,) = siteadapt.predict(random_model, series, tmp_path_factory.mktemp("out"))
    assert set(np.unique(read_array(path))) == {0, 2, 5}
    return path


def test_volumes_are_in_voxels_and_millilitres(label_map):
    rows = read_rows(label_map.parent / "volumes.csv")
    assert [(row["case"], row["structure"]) for row in rows] == [
        ("case", "class 2"),
        ("case", "class 5"),
    ]
    for row, value in zip(rows, (2, 5), strict=True):
        count = np.sum(read_array(label_map) == value)
        assert int(row["voxels"]) == count
        assert float(row["volume_ml"]) == pytest.approx(count * 0.7 * 0.9 * 2.5 / 1000, rel=1e-4)


def test_picture_has_no_physical_volume(tmp_path):
    save_model(make_model(make_plan("2d")), tmp_path / "model")
    image = SimpleITK.GetImageFromArray(make_voxels()[..., 0].astype(np.uint8))
    SimpleITK.WriteImage(image, tmp_path / "a.png")
    siteadapt.predict(tmp_path / "model", tmp_path / "a.png", tmp_path / "out")
    assert {row["volume_ml"] for row in read_rows(tmp_path / "out/volumes.csv")} == {""}


@pytest.mark.parametrize(
    ("mask_format", "name"),
    [
        ("dicom-seg", "case.dcm"),
        ("rtstruct", "case.dcm"),
        ("seg-nrrd", "case.seg.nrrd"),
        ("per-structure", "case"),
    ],
)
def test_format_is_written_once(random_model, series, label_map, tmp_path, mask_format, name):
    def predict_files():
        paths = siteadapt.predict(random_model, series, tmp_path, format=mask_format)
        assert paths == (tmp_path / name,)
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    files = predict_files()
    assert predict_files() == files
    assert files[tmp_path / "volumes.csv"] == (label_map.parent / "volumes.csv").read_bytes()
    with_patient = [path.name for path in files if PATIENT_NAME.encode() in files[path]]
    assert with_patient == [name] * name.endswith(".dcm")
    with pytest.raises(InputError, match="other --format"):
        siteadapt.predict(random_model, series, tmp_path)


@pytest.mark.parametrize("mask_format", ["dicom-seg", "rtstruct", "seg-nrrd", "per-structure"])
@pytest.mark.parametrize("labels", [make_class_labels(2, 5), REGIONS])
def test_score_reads_each_format(series, tmp_path, mask_format, labels):
    save_model(make_model(labels=labels), model := tmp_path / "model")
    shutil.copytree(series.parent, tmp_path / "site/images")
    (reference,) = siteadapt.predict(model, series, tmp_path / "reference")
    save_volume(tmp_path / "site/labels/case.nii.gz", read_array(reference))
    if labels.regions:
        document = describe_contents(DatasetContents(("MRI",), labels, 1), ".nii.gz")
        (tmp_path / "site/dataset.json").write_text(json.dumps(document))
    siteadapt.predict(model, series, tmp_path / "masks", format=mask_format)
    for name in ("site", "site/labels"):
        siteadapt.score(tmp_path / "masks", tmp_path / name, out := tmp_path / f"{name}-scores")
        assert [float(row["dice"]) for row in read_rows(out / "cases.csv")] == [1, 1]


def test_structure_files_are_binary_masks(random_model, series, label_map, tmp_path):
    (directory,) = siteadapt.predict(random_model, series, tmp_path, format="per-structure")
    (directory / "class 5.nii.gz").unlink()
    siteadapt.predict(random_model, series, tmp_path, format="per-structure")
    expected = read_label(label_map)
    for value in (2, 5):
        actual = read_label(directory / f"class {value}.nii.gz")
        assert_scans_equal(actual, expected.replace_array(expected.array == value))
        assert actual.is_unedited_output


@pytest.mark.parametrize("labels", [make_class_labels(1, 2), REGIONS])
def test_slicer_segmentation_has_names_colours_and_geometry(tmp_path, labels):
    mask, path = make_scan(make_voxels().astype(np.uint8) % 3), tmp_path / "a.seg.nrrd"
    write_segments("seg-nrrd", mask, list_mask_segments(labels), tmp_path / "a.nii", path)
    for segment, structure in zip(list_segments(path), labels.structures, strict=True):
        expected = mask.replace_array(np.isin(mask.array, structure.members))
        assert segment.name == structure.name
        assert segment.read_mask(lambda: None).is_unedited_output
        assert_scans_equal(segment.read_mask(lambda: None), expected)
    image = SimpleITK.ReadImage(path)
    assert image.GetMetaData("Segment0_Color") != image.GetMetaData("Segment1_Color")


def test_dicom_format_requires_a_series(random_model, tmp_path):
    scan = save_volume(tmp_path / "a.nii.gz", make_voxels())
    with pytest.raises(InputError, match=r"a\.nii\.gz: is not DICOM"):
        siteadapt.predict(random_model, scan, tmp_path / "out", format="rtstruct")
    with pytest.raises(InputError, match="dicom-seg, rtstruct"):
        siteadapt.predict(random_model, scan, tmp_path / "out", format="stl")
    assert siteadapt.predict(random_model, scan, tmp_path / "out", format="seg-nrrd")[0].exists()


def test_structures_selects_without_relabelling(random_model, series, label_map, tmp_path):
    (path,) = siteadapt.predict(random_model, series, tmp_path, structures=["Class_5"])
    assert np.array_equal(read_array(path), 5 * (read_array(label_map) == 5))
    assert [row["structure"] for row in read_rows(tmp_path / "volumes.csv")] == ["class 5"]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (make_class_labels(1, 2), [1, 1, 1, 0, 0, 2, 2, 0, 0, 0]),
        (REGIONS, [1, 1, 1, 1, 1, 2, 2, 0, 0, 0]),
    ],
)
def test_smaller_components_are_removed(labels, expected):
    mask = Scan(np.array([[[[1, 1, 1, 2, 1, 2, 2, 0, 2, 1]]]], np.uint8), np.eye(4))
    assert remove_smaller_components(mask, labels).array.ravel().tolist() == expected


def test_keep_largest_changes_the_mask_and_its_volume(model, site, tmp_path):
    array = read_array(min((site / "images").iterdir()))
    scan = save_volume(tmp_path / "a.nii.gz", np.concatenate([array, array[:8]]), np.eye(4))
    plain, kept = (
        read_array(siteadapt.predict(model, scan, tmp_path / str(flag), keep_largest=flag)[0])
        for flag in (False, True)
    )
    assert plain[16:].any() and not kept[16:].any() and kept.sum() > 100
    assert read_rows(tmp_path / "True/volumes.csv")[0]["voxels"] == str(kept.sum())


def test_scans_are_added_one_call_at_a_time(random_model, tmp_path):
    out = tmp_path / "out"
    for seed, name in enumerate(["b,1", "=a", "c"]):
        scan = save_volume(tmp_path / f"inbox{seed}" / f"{name}.nii.gz", make_voxels(seed))
        (mask,) = siteadapt.predict(random_model, scan, out)
        shutil.move(mask, tmp_path)
        if name == "=a":
            (out / "volumes.csv").write_text((out / "volumes.csv").read_text() + "my note\n")
    assert [row["case"] for row in read_rows(out / "volumes.csv")][::2] == ["b,1", "'=a", "c"]
    assert "my note" in (out / "volumes.edited-1.csv").read_text()


@pytest.mark.parametrize("suffix", [".nii", ".nrrd", ".seg.nrrd"])
def test_one_mask_is_written_to_a_named_file(random_model, series, label_map, tmp_path, suffix):
    path = tmp_path / f"mask{suffix}"
    assert siteadapt.predict(random_model, series, path) == (path,)
    assert_scans_equal(read_label(path), read_label(label_map))
    assert {file.name for file in tmp_path.iterdir()} == {path.name, "mask.volumes.csv"}
    with pytest.raises(InputError, match="exists already"):
        siteadapt.predict(random_model, series, path)
    path.unlink()
    siteadapt.predict(random_model, series, path, keep_largest=True)
    assert (tmp_path / "mask.volumes.previous-1.csv").exists()


def test_named_file_has_its_companions(random_model, series, tmp_path):
    options = {"format": "dicom-seg", "uncertainty": True, "probabilities": True}
    (path,) = siteadapt.predict(random_model, series, tmp_path / "m.dcm", **options)
    assert hd.seg.segread(path).number_of_segments == 2
    assert np.allclose(nibabel.load(tmp_path / "m.uncertainty.nii.gz").affine, AFFINE, atol=1e-3)
    assert np.load(tmp_path / "m.npz")["probabilities"].shape == (3, *read_image([series]).shape)
    assert len(read_rows(tmp_path / "m.quality.csv")) == 1


@pytest.mark.parametrize(
    ("name", "mask_format"), [("m.dcm", None), ("m.png", None), ("m.nii", "rtstruct")]
)
def test_named_file_must_fit_the_format(random_model, series, tmp_path, name, mask_format):
    with pytest.raises(InputError, match=name):
        siteadapt.predict(random_model, series, tmp_path / name, format=mask_format)
    assert not any(tmp_path.iterdir())


def test_named_file_takes_one_scan(random_model, site, tmp_path):
    with pytest.raises(InputError, match="there are 4 scans"):
        siteadapt.predict(random_model, site, tmp_path / "mask.nii.gz")
