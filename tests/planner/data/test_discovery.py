import json
from pathlib import Path

import pytest
from pydicom import uid

from siteadapt.planner.data.discovery import find_cases
from siteadapt.planner.data.labels import Labels, Structure
from siteadapt.planner.data.pairing import check_numbered_images
from tests.planner.data.samples import touch_files
from tests.planner.io.samples import (
    expect_input_error,
    make_dicom_dataset,
    make_dicom_slices,
    make_voxels,
    save_series,
)


def summarise_cases(data):
    dataset = find_cases(data)
    assert not dataset.problems + dataset.label_problems
    assert not any(case.problems + case.label_problems for case in dataset.cases)
    return {c.name: (len(c.images), c.label and c.label.name) for c in dataset.cases}


@pytest.mark.parametrize(
    ("files", "cases"),
    [
        ("images/a_0000.nii images/a_0001.nii labels/a.mha", {"a": (2, "a.mha")}),
        ("images/a_0000.nii labels/a_0000.nii", {"a": (1, "a_0000.nii")}),
        ("a_0000.nii a_0001.nii b_0000.nii b_0001.nii", {"a": (2, None), "b": (2, None)}),
        ("a_0001.nii a_0002.nii", {"a_0001": (1, None), "a_0002": (1, None)}),
        (
            "images/a_0000.png images/a_0001.png labels/a_0000.png labels/a_0001.png",
            {"a_0000": (1, "a_0000.png"), "a_0001": (1, "a_0001.png")},
        ),
        ("Images/A_img.JPG Masks/a_mask.png", {"A_img": (1, "a_mask.png")}),
        ("images/volume-1.nii labels/segmentation-1.nii", {"volume-1": (1, "segmentation-1.nii")}),
        ("images/a.nhdr images/a.raw labels/a.seg.nrrd", {"a": (1, "a.seg.nrrd")}),
        ("images/v1.0.hdr images/v1.0.img images/._b.nii images/v1.0.json", {"v1.0": (1, None)}),
        ("images/p1/scan.nii labels/p1/drawn.nii", {"p1": (1, "drawn.nii")}),
        ("A/images/a.nii A/labels/a.nii A/labels/.siteadapt/lock", {"a": (1, "a.nii")}),
        ("A/images/a.nii A/.siteadapt/lock out/b.nii out/.siteadapt/lock", {"a": (1, None)}),
        ("scans/a.nii masks/a.nii", {"a": (1, "a.nii")}),
        ("a.png a_mask.png out/a.png out/.siteadapt/lock", {"a": (1, "a_mask.png")}),
    ],
)
def test_layouts(tmp_path, files, cases):
    assert summarise_cases(touch_files(tmp_path, *files.split())) == cases


def test_numbered_frames_are_not_channels(tmp_path):
    assert (
        len(
            summarise_cases(
                touch_files(tmp_path, *(f"frame_{number:04d}.png" for number in range(9)))
            )
        )
        == 9
    )


def test_single_file_includes_sibling_channels(tmp_path):
    touch_files(tmp_path, "a_0000.nii", "a_0001.nii", "b_0000.nii")
    assert summarise_cases(tmp_path / "a_0000.nii") == {"a": (2, None)}


def test_dicom_series_and_radiographs(tmp_path):
    for name in "ab":
        save_series(
            tmp_path / "ct" / name / "study" / "series", make_dicom_slices(make_voxels()), ""
        )
    assert summarise_cases(tmp_path / "ct") == {"a": (1, None), "b": (1, None)}
    assert summarise_cases(tmp_path / "ct/a/study/series") == {"series": (1, None)}
    radiographs = [
        make_dicom_dataset(make_voxels()[0], series, uid.ComputedRadiographyImageStorage)
        for series in "12"
    ]
    assert summarise_cases(save_series(tmp_path / "xray", radiographs)) == {
        "IM0": (1, None),
        "IM1": (1, None),
    }
    assert find_cases(tmp_path).sites == ("ct", "xray")


def test_discovery_opens_no_label_file(tmp_path, monkeypatch):
    touch_files(tmp_path, "images/a.nii", "labels/a.dcm", "labels/b.dcm", "labels/notes")
    monkeypatch.setattr(Path, "open", lambda path, *_: pytest.fail(f"opened {path}"))
    assert find_cases(tmp_path, with_labels=False).cases[0].label.name == "a.dcm"


def test_problems_are_attached_to_their_case(tmp_path):
    images = ["a_0000.nii", "a_0001.nii", "b_0001.nii", "c_0000.nii", "c_0000.mha", "c_0001.nii"]
    touch_files(tmp_path / "images", *images, "d.npy")
    touch_files(tmp_path / "labels", "a.nii", "a.nrrd", "z.nii")
    dataset = find_cases(tmp_path)
    a, b, c = dataset.cases
    assert not a.problems and "same case" in a.label_problems[0].cause
    assert b.problems[0].cause == "lacks the channel _0000"
    assert "same case" in c.problems[0].cause
    assert [Path(problem.subject).name for problem in dataset.label_problems] == ["z.nii"]
    assert [Path(warning.subject).name for warning in dataset.warnings] == ["d.npy"]


def test_site_selection_drops_problems_of_other_sites(tmp_path):
    touch_files(tmp_path, "A/images/x.nii", "B/images/x.nii", "B/labels/y.nii", "overview.png")
    assert len({case.subject for case in find_cases(tmp_path).cases}) == 2
    dataset = find_cases(tmp_path, ["a"])
    assert (dataset.sites, dataset.label_problems) == (("A",), ())
    with expect_input_error("no site named C. Choose from A, B"):
        find_cases(tmp_path, ["C"])


def test_empty_or_missing_directory_is_refused(tmp_path):
    with expect_input_error("holds no scans"):
        find_cases(tmp_path)
    with expect_input_error("does not exist"):
        find_cases(tmp_path / "absent")


def write_dataset_json(root, **content):
    (root / "dataset.json").write_text(json.dumps(content))
    return root


def test_nnunet_regions_and_test_set(tmp_path):
    root = touch_files(
        tmp_path / "D", "imagesTr/a_0000.nii", "labelsTr/a.nii", "imagesTs/b_0000.nii"
    )
    labels = {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}
    write_dataset_json(root, labels=labels, regions_class_order=[1, 2], channel_names={"0": "CT"})
    dataset = find_cases(root)
    assert [(c.site, c.name, c.held_out) for c in dataset.cases] == [
        ("D", "a", False),
        ("D-test", "b", True),
    ]
    assert dataset.channel_names == ("CT",)
    assert dataset.labels == Labels(
        (Structure("whole", (1, 2), 1), Structure("core", (2,), 2)), True, 3
    )


@pytest.mark.parametrize(
    "listing",
    [
        {"dataset": {"a": {"images": ["x/a.nii"], "label": "y/b.nii"}}},
        {"training": [{"image": "./x/a.nii", "label": "./y/b.nii"}], "test": []},
    ],
)
def test_listed_cases(tmp_path, listing):
    write_dataset_json(
        touch_files(tmp_path, "x/a.nii", "y/b.nii"),
        labels={"0": "background", "1": "lung"},
        **listing,
    )
    assert summarise_cases(tmp_path) == {"a": (1, "b.nii")}
    assert find_cases(tmp_path).labels == Labels((Structure("lung", (1,), 1),))


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ({"whole": [1, 2]}, "regions_class_order"),
        ({"a": 1, "b": 1}, "one value to two labels"),
        ({"liver": 1, "background": 1}, "one value to two labels"),
        ({"a": "one"}, "labels.a"),
        ({f"class {value}": value for value in range(300)}, "limit of 254"),
    ],
)
def test_invalid_declarations_are_refused(tmp_path, labels, cause):
    with expect_input_error(cause):
        find_cases(write_dataset_json(touch_files(tmp_path, "images/a.nii"), labels=labels))


@pytest.mark.parametrize(
    ("files", "expected_sites"),
    [
        ("train/images/a.png train/masks/a.png test/images/b.png test/masks/b.png", "D D-test"),
        ("Training/a.png Training/a_mask.png Testing/b.png val/c.png", "D D-test D-val"),
        ("A/train/images/a.png A/test/images/b.png B/images/c.png", "A A-test B"),
        ("train/A/images/a.png train/B/images/b.png test/A/images/c.png", "A A-test B"),
        ("images/train/a.png images/test/b.png labels/train/a.png labels/test/b.png", "D D-test"),
        ("train/a.png testA/b.png testB/b.png", "D D-testA D-testB"),
    ],
)
def test_test_directories_are_held_out(tmp_path, files, expected_sites):
    dataset = find_cases(touch_files(tmp_path / "D", *files.split()))
    assert dataset.sites == tuple(expected_sites.split())
    assert all(case.held_out == ("-" in case.site) for case in dataset.cases)
    assert not dataset.problems + dataset.label_problems


def test_numbered_colour_channels_require_label(tmp_path):
    touch_files(tmp_path, *(f"images/scan_000{index}.png" for index in range(3)))
    with expect_input_error("three images or one image's colour channels"):
        check_numbered_images(find_cases(tmp_path).cases[0])
    (case,) = find_cases(touch_files(tmp_path, "labels/scan.png")).cases
    check_numbered_images(case)
    assert len(case.images) == 3


def test_numbered_slices_are_not_channels(tmp_path):
    assert (
        len(
            summarise_cases(
                touch_files(tmp_path, *(f"p1_slice_000{index}.png" for index in range(3)))
            )
        )
        == 3
    )
