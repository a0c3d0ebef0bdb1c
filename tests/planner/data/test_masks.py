from dataclasses import replace

import numpy as np
import pytest

from siteadapt.planner.data.case import ModelInput
from siteadapt.planner.data.discovery import find_cases
from siteadapt.planner.data.inspection import inspect_dataset
from siteadapt.planner.data.loading import load_case
from siteadapt.planner.data.masks import is_mask_like
from siteadapt.planner.runtime.errors import InputError
from tests.planner.data.samples import touch_files
from tests.tiny import make_ball_mask, write_case, write_site


def list_scans(root):
    return sorted(case.images[0].name for case in find_cases(root).cases if not case.problems)


@pytest.mark.parametrize(
    ("files", "expected_scans"),
    [
        ("c1/mri.nii c1/segmentations/liver.nii c1/segmentations/spleen.nii", "mri.nii"),
        ("sub-1/anat/sub-1_T2w.nii derivatives/manual/sub-1/anat/sub-1_cord.nii", "sub-1_T2w.nii"),
        ("a.tif a_masks.tif a_flows.tif", "a.tif"),
        ("a.png a_mask.png a_mask_1.png a_brainmask.png", "a.png"),
        ("images/a.png images/a_gt.png labels/a.png", "a.png"),
        ("a.nrrd Segment.seg.nrrd", "a.nrrd"),
        ("ct/a.nii ct/b.nii masks/c.nii", "a.nii b.nii"),
        ("scans/a.nii liver_masks/a.nii", "a.nii"),
        ("A/scans/a.nii A/ground_truth/a.nii", "a.nii"),
    ],
)
def test_masks_are_not_scans(tmp_path, files, expected_scans):
    assert list_scans(touch_files(tmp_path, *files.split())) == expected_scans.split()


@pytest.mark.parametrize(
    "files",
    [
        "liver_seg_001.nii liver_seg_002.nii",
        "liver_seg/001.nii kidney_seg/001.nii",
        "liver_seg/images/a.nii heart/images/a.nii",
        "images/a_seg.nii images/b.nii labels/a_seg.nii labels/b.nii",
        "GT_001.nii HK_002.nii label_free_1.tif masked_t1.nii SegTHOR_1.nii",
    ],
)
def test_scans_with_similar_names_are_accepted(tmp_path, files):
    assert not any(
        case.problems for case in find_cases(touch_files(tmp_path, *files.split())).cases
    )


def test_case_directory_pairs_scan_and_mask(tmp_path):
    touch_files(tmp_path, "c1/imaging.nii", "c1/segmentation.nii", "c2/c2_t2.nii", "c2/c2_seg.nii")
    dataset = find_cases(tmp_path)
    assert dataset.sites == (tmp_path.name,)
    assert [(case.name, case.label.name) for case in dataset.cases] == [
        ("c1", "segmentation.nii"),
        ("c2", "c2_seg.nii"),
    ]


def test_content_distinguishes_masks_from_scans():
    mask = np.zeros((1, 12, 40, 40), np.uint8)
    mask[:, 3:9, 10:30, 10:30] = 1
    mask[:, 4:6, 15:25, 15:25] = 2
    noise = np.random.default_rng(0).integers(0, 9, mask.shape)
    assert is_mask_like(mask) and is_mask_like(255.0 * (mask[0, 4] > 0))
    assert not is_mask_like(mask * (50 + noise))
    assert not is_mask_like(mask * 0.5)
    assert not is_mask_like(np.zeros((8, 8)))


def test_case_directory_pairs_gt_file(tmp_path):
    touch_files(tmp_path, "c1/t2.nii", "c1/GT.nii", "c2/t2.nii", "c2/GT.nii")
    assert [case.label.name for case in find_cases(tmp_path).cases] == ["GT.nii"] * 2


@pytest.mark.parametrize(
    "mask_pattern",
    [
        "derivatives/labels/{subject}/{session}/anat/{subject}_{session}_T2w_label-cord_seg.nii",
        "derivatives/manual/{subject}/{session}/anat/{subject}_{session}_dseg.nii",
        "{subject}/{session}/anat/{subject}_{session}_label-lesion_mask.nii",
    ],
)
def test_bids_scans_are_paired_with_masks(tmp_path, mask_pattern):
    sessions = [("sub-1", "ses-1"), ("sub-1", "ses-2"), ("sub-10", "ses-1")]
    masks = [mask_pattern.format(subject=subject, session=session) for subject, session in sessions]
    scans = [f"{sub}/{ses}/anat/{sub}_{ses}_T2w.nii" for sub, ses in sessions]
    cases = find_cases(touch_files(tmp_path, *scans, *masks)).cases
    assert {case.images[0]: case.label for case in cases} == {
        tmp_path / scan: tmp_path / mask for scan, mask in zip(scans, masks, strict=True)
    }
    assert len({case.subject for case in cases}) == 2
    assert not any(case.problems for case in cases)


@pytest.mark.parametrize(
    ("background", "foreground", "is_mask"),
    [(0, 1, True), (0, 255, True), (1, 2, True), (0, 100, False), (20, 120, False)],
)
def test_phantom_intensities_are_not_label_values(tmp_path, background, foreground, is_mask):
    ball = make_ball_mask((16, 16, 12), (8, 8, 6), 5)
    image = np.where(ball, foreground, background).astype(np.int16)
    write_case(write_site(tmp_path, 2), "phantom", image, ball.astype(np.uint8))
    dataset = find_cases(tmp_path)
    assert bool(inspect_dataset(dataset, "optional").problems) == is_mask
    case = replace(dataset.cases[-1], model_input=ModelInput(1, True, mask_like=False))
    if is_mask:
        with pytest.raises(InputError, match="looks like a mask"):
            load_case(case, with_label=False)
    else:
        assert load_case(case, with_label=False).image.array.max() == foreground


@pytest.mark.parametrize("has_class_intensities", [True, False])
def test_intensity_distinguishes_classes_from_ids(tmp_path, has_class_intensities):
    rng, shape = np.random.default_rng(0), (40, 24, 12)
    for index in range(5):
        label = np.zeros(shape, np.uint8)
        for value, row in enumerate(rng.permutation([7, 20, 33]), 1):
            label[make_ball_mask(shape, (row, rng.uniform(5, 19), 6), rng.uniform(3, 5))] = value
        image = rng.normal(label if has_class_intensities else label > 0, 0.1)
        write_case(tmp_path, f"case_{index}", image.astype(np.float32), label)
    problems = inspect_dataset(find_cases(tmp_path), "required").problems
    assert ["ids of instances" in problem.cause for problem in problems] == (
        [] if has_class_intensities else [True]
    )
