import shutil
from collections import Counter

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid

from siteadapt.planner.data.checksums import hash_input
from siteadapt.planner.data.dicom_series import choose_by_channels
from siteadapt.planner.data.discovery import find_cases
from siteadapt.planner.data.loading import load_case
from siteadapt.planner.data.matching import match_cases
from siteadapt.planner.data.selection import Selection
from siteadapt.planner.io.dicom_writing import write_dicom_seg, write_rtstruct
from siteadapt.planner.io.mask_segments import MaskSegment
from siteadapt.planner.runtime.workspace import STATE_DIRECTORY
from tests.planner.io.dicom_samples import (
    make_non_image,
    make_segmentation,
    make_series,
    make_structure_set,
    save_dataset,
)
from tests.planner.io.samples import (
    AFFINE,
    assert_scans_equal,
    expect_input_error,
    make_scan,
    make_voxels,
    save_series,
    save_volume,
)

SAGITTAL_AFFINE = AFFINE[:, [1, 2, 0, 3]]
LAYOUTS = {
    "site": "images/p{patient}/study/s{series}/{file}",
    "patients": "p{patient}/study/s{series}/{file}",
    "disc": "DICOM/PA{patient}/ST1/SE{series}/{file}",
    "flat studies": "p{patient}/{series}_{file}.dcm",
    "flat site": "images/{patient}_{series}_{file}.dcm",
    "flat": "{patient}_{series}_{file}",
}
each_label_format = pytest.mark.parametrize("make_label", [make_segmentation, make_structure_set])


def make_mask(patient):
    return make_voxels(patient) > 120


def make_study(patient, study=1):
    """Return a localizer, a T2 series with an overview, an ADC series, captures and a report."""
    ids, voxels = {"patient": patient, "study": study}, make_voxels(patient)
    localizer = make_series(voxels, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], **ids)
    t2 = make_series(voxels, number=2, description="T2W_TSE", **ids)
    t2 += make_series(voxels[:, :, :1], SAGITTAL_AFFINE, number=2, description="T2W_TSE", **ids)
    adc_affine = AFFINE @ np.diag([2, 2, 1, 1])
    adc = make_series(voxels[::2, ::2], adc_affine, number=3, description="ep2d_ADC", **ids)
    overview = make_series(voxels[:, :, :1], SAGITTAL_AFFINE, number=4, **ids)
    captures = make_series(voxels, number=5, kind=uid.SecondaryCaptureImageStorage, **ids)
    report = make_non_image(t2[0], uid.BasicTextSRStorage, "SR")
    return [localizer, t2, adc, overview, captures, [report]]


def save_export(root, layout="site", make_label=None, patients=(1, 2)):
    for patient in patients:
        study = make_study(patient)
        if make_label:
            study.append([make_label(study[1][0], {"prostate": make_mask(patient)})])
        for series, datasets in enumerate(study, 1):
            for file, dataset in enumerate(datasets):
                name = LAYOUTS[layout].format(patient=patient, series=series, file=file)
                save_dataset(root / name, dataset)
    return root


def load_cases(root, **options):
    dataset = find_cases(root, selection=Selection.from_options(**options))
    dataset = match_cases(dataset, with_labels=True)
    assert not dataset.problems + dataset.label_problems
    return [load_case(case, with_label=True) for case in dataset.cases]


def assert_t2_cases(cases, *, is_labelled=True):
    assert len({loaded.case.site for loaded in cases}) == 1
    for patient, loaded in zip((1, 2), cases, strict=True):
        assert_scans_equal(loaded.image, make_scan(make_voxels(patient)))
        if is_labelled:
            assert_scans_equal(loaded.label, make_scan(make_mask(patient)))


@each_label_format
@pytest.mark.parametrize("layout", LAYOUTS)
def test_label_within_the_export_chooses_its_series(tmp_path, layout, make_label):
    assert_t2_cases(load_cases(save_export(tmp_path, layout, make_label)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_series_option_chooses_among_the_listed_candidates(tmp_path, layout):
    save_export(tmp_path, layout)
    with expect_input_error(r'holds 2 DICOM series: 2 "T2W_TSE" \(MR, 5 slices.*3 "ep2d_ADC"'):
        load_cases(tmp_path)
    assert_t2_cases(load_cases(tmp_path, series="t2"), is_labelled=False)
    assert_t2_cases(load_cases(tmp_path, series="2"), is_labelled=False)
    with expect_input_error("no series that matches 'flair'.*T2W_TSE"):
        load_cases(tmp_path, series="flair")


@pytest.mark.parametrize("layout", ["site", "patients", "flat site"])
def test_label_grid_chooses_the_series(tmp_path, layout):
    save_export(tmp_path, layout)
    for patient in (1, 2):
        name = f"id{patient}" if layout == "flat site" else f"p{patient}"
        save_volume(tmp_path / "labels" / f"{name}.nii", make_mask(patient).astype(np.uint8))
    assert_t2_cases(load_cases(tmp_path))


def test_mask_in_a_patient_directory_chooses_the_series(tmp_path):
    save_export(tmp_path, "patients")
    for patient in (1, 2):
        save_volume(tmp_path / f"p{patient}/seg.nii", make_mask(patient).astype(np.uint8))
    assert_t2_cases(load_cases(tmp_path))


@pytest.mark.parametrize(
    ("layout", "picture_path"), [("disc", "VIEWER/logo.png"), ("site", "images/p1/study/a.png")]
)
def test_pictures_of_an_export_are_not_cases(tmp_path, layout, picture_path):
    save_export(tmp_path, layout, make_segmentation)
    (tmp_path / "DICOMDIR").touch()
    (tmp_path / picture_path).parent.mkdir(exist_ok=True)
    Image.new("L", (8, 8)).save(tmp_path / picture_path)
    assert_t2_cases(load_cases(tmp_path))


def test_export_as_a_list_of_patients_and_beside_another_site(tmp_path):
    export = save_export(tmp_path / "north", "patients", make_segmentation)
    assert_t2_cases(load_cases(sorted(export.iterdir())))
    save_export(tmp_path / "south", "site", make_segmentation, patients=[3])
    assert [case.site for case in find_cases(tmp_path).cases] == ["north", "north", "south"]


@pytest.mark.parametrize("write_result", [write_dicom_seg, write_rtstruct])
def test_own_prediction_in_the_export_is_not_a_reference(tmp_path, write_result):
    slices, mask = make_series(make_voxels()), make_mask(1)
    series = save_series(tmp_path / "a/series", slices)
    prediction = make_scan((~mask).astype(np.uint8))
    write_result(prediction, [MaskSegment("liver", (1,), 0)], series, tmp_path / "a/result.dcm")
    with expect_input_error("own unedited prediction"):
        load_cases(tmp_path)
    (case,) = match_cases(find_cases(tmp_path, accept_predictions=True), with_labels=True).cases
    assert_scans_equal(load_case(case, with_label=True).label, prediction)
    save_dataset(tmp_path / "a/manual.dcm", make_segmentation(slices[0], {"liver": mask}))
    assert_scans_equal(load_cases(tmp_path)[0].label, make_scan(mask))


def test_labels_choose_nothing_if_they_may_not_be_read(tmp_path):
    cases = find_cases(save_export(tmp_path, "site", make_segmentation), with_labels=False).cases
    assert [(case.label, len(case.problems)) for case in cases] == [(None, 1)] * 2


def test_incomplete_series_is_not_replaced_by_another_on_its_grid(tmp_path):
    save_series(tmp_path / "images/a/t1", make_series(make_voxels(), description="t1"))
    save_series(
        tmp_path / "images/a/t2", make_series(make_voxels(), number=2, indices=[0, 1, 2, 4, 5])
    )
    save_volume(tmp_path / "labels/a.nii", make_mask(1).astype(np.uint8))
    with expect_input_error("holds 2 DICOM series"):
        load_cases(tmp_path)


@pytest.mark.parametrize(
    ("channels", "expected"), [(["T2"], ["s2"]), (["ADC", "t2w"], ["s3", "s2"]), (["T1"], None)]
)
def test_channel_names_choose_the_series(tmp_path, channels, expected):
    dataset = find_cases(save_export(tmp_path, patients=[1]))
    (case,) = choose_by_channels(dataset, channels, [False] * len(channels)).cases
    assert (None if case.problems else [path.name for path in case.images]) == expected


def test_modality_chooses_the_series(tmp_path):
    for number, modality in enumerate(["PT", "CT"]):
        save_series(
            tmp_path / modality, make_series(make_voxels(), number=number, Modality=modality)
        )
    (case,) = choose_by_channels(find_cases(tmp_path), ["image", "SUV"], [True, False]).cases
    assert case.images == (tmp_path / "CT", tmp_path / "PT")


def test_each_study_is_a_case_of_its_patient(tmp_path):
    for patient, study, description in [(1, 1, "t2"), (1, 2, "t2"), (1, 3, "knee"), (2, 1, "t2")]:
        slices = make_series(make_voxels(), patient=patient, study=study, description=description)
        save_series(tmp_path / f"p{patient}" / f"2020{study}" / "series", slices)
    dataset = find_cases(tmp_path, selection=Selection.from_options("t2"))
    assert [case.name for case in dataset.cases] == ["p1_20201", "p1_20202", "p2"]
    assert sorted(Counter(case.subject for case in dataset.cases).values()) == [1, 2]
    assert "knee" in str(*dataset.warnings)


def test_series_with_labels_of_their_own_stay_separate_cases(tmp_path):
    for number, name in enumerate(["t1", "t2"]):
        save_series(tmp_path / "images/p" / name, make_series(make_voxels(), number=number))
        save_volume(tmp_path / f"labels/p_{name}.nii", make_mask(1).astype(np.uint8))
    assert [loaded.case.name for loaded in load_cases(tmp_path)] == ["p_t1", "p_t2"]


@each_label_format
@pytest.mark.parametrize(
    "paths",
    [
        ("labels/RS.1.dcm", "labels/RS.2.dcm"),
        ("labels/p2.dcm", "labels/p1.dcm"),
        ("a/b/1", "2"),
        ("labels/p1/1.dcm", "labels/p2/1.dcm"),
    ],
)
def test_reference_outranks_name_and_location(tmp_path, make_label, paths):
    save_export(tmp_path)
    for patient, path in enumerate(paths, 1):
        label = make_label(make_study(patient)[1][0], {"prostate": make_mask(patient)})
        save_dataset(tmp_path / path, label)
    assert_t2_cases(load_cases(tmp_path))


@each_label_format
def test_label_of_an_absent_series_needs_a_manifest(tmp_path, make_label):
    save_series(tmp_path / "images/a", make_series(make_voxels()))
    other_slice = make_series(make_voxels(), study=2)[0]
    save_dataset(tmp_path / "labels/a.dcm", make_label(other_slice, {"a": make_mask(1)}))
    with expect_input_error("refers to another series"):
        load_cases(tmp_path)
    (tmp_path / "cases.csv").write_text("site,case,image,label\nx,a,images/a,labels/a.dcm\n")
    assert_scans_equal(load_cases(tmp_path / "cases.csv")[0].label, make_scan(make_mask(1)))


def test_several_labels_of_one_series(tmp_path):
    slices, mask = make_series(make_voxels()), make_mask(1)
    save_series(tmp_path / "a/series", slices)
    save_dataset(tmp_path / "a/liver.dcm", make_segmentation(slices[0], {"liver": mask}))
    shutil.copy(tmp_path / "a/liver.dcm", tmp_path / "a/copy.dcm")
    save_dataset(tmp_path / "a/spleen.dcm", make_segmentation(slices[0], {"spleen": ~mask}))
    second = make_segmentation(slices[0], {"Liver": ~mask})
    save_dataset(tmp_path / "predictions/a.dcm", second)
    (tmp_path / "predictions" / STATE_DIRECTORY).mkdir()
    assert_scans_equal(load_cases(tmp_path)[0].label, make_scan(2 - mask))
    save_dataset(tmp_path / "a/second.dcm", second)
    with expect_input_error("has the same structures"):
        load_cases(tmp_path)
    assert_scans_equal(load_cases(tmp_path, rater="second")[0].label, make_scan(~mask))


@each_label_format
def test_nested_structures_become_regions_and_others_are_named(tmp_path, make_label):
    voxels = make_voxels()
    slices = make_series(voxels)
    masks = {"liver": voxels > 100, "tumour": voxels > 150, "dose": voxels % 2 == 0}
    save_series(tmp_path / "images/a", slices)
    save_dataset(tmp_path / "labels/a.dcm", make_label(slices[0], masks))
    with expect_input_error("overlapping structures (liver and dose|dose and liver)"):
        load_cases(tmp_path)
    (loaded,) = load_cases(tmp_path, structures=["liver", "tumour"])
    assert loaded.case.declared_labels.regions
    assert_scans_equal(loaded.label, make_scan(masks["liver"] * 1 + masks["tumour"]))


def test_series_in_a_shared_directory_is_hashed_by_its_own_files(tmp_path):
    cases = find_cases(save_export(tmp_path, "flat"), selection=Selection.from_options("t2")).cases
    before = [hash_input(case.images[0]) for case in cases]
    (tmp_path / "2_2_0").write_bytes((tmp_path / "2_2_0").read_bytes()[:-2] + b"ab")
    is_unchanged = [hash_input(case.images[0]) in before for case in cases]
    assert is_unchanged == [True, False]


@pytest.mark.parametrize("layout", ["patients", "flat"])
def test_discovery_parses_each_header_once_and_no_pixels(tmp_path, monkeypatch, layout):
    save_export(tmp_path, layout, patients=(1, 2, 3))
    read_counts, read_dataset = Counter(), pydicom.filereader.read_partial

    def count_reads(file, stop_when=None, **options):
        assert stop_when or options["defer_size"]
        read_counts[file.name] += 1
        return read_dataset(file, stop_when, **options)

    monkeypatch.setattr(pydicom.filereader, "read_partial", count_reads)
    assert len(find_cases(tmp_path, selection=Selection.from_options("t2")).cases) == 3
    # A few files of each case are parsed again, for the patient's fields.
    assert len(read_counts) == 69
    assert read_counts.total() <= len(read_counts) + 3 * 3
