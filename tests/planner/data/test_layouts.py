import json
from dataclasses import replace

import pytest

from siteadapt.planner.data.case import ModelInput
from siteadapt.planner.data.discovery import find_cases
from siteadapt.planner.data.loading import load_case
from siteadapt.planner.data.manifest import write_manifest
from siteadapt.planner.data.matching import match_channels
from siteadapt.planner.data.selection import Selection
from siteadapt.planner.io.formats import get_stem
from tests.planner.data.samples import touch_files
from tests.planner.io.samples import expect_input_error


def make_layout(tmp_path, files):
    """Create empty files. A name with `#` is created for the cases 1 and 2."""
    names = {name.replace("#", number) for name in files.split() for number in "12"}
    return touch_files(tmp_path / "D", *names)


def describe_case(case):
    """Return "site/name images > label", with each part of a label as structure@rater."""
    parts = [f"{p.structure or ''}{f'@{p.rater}' if p.rater else ''}" for p in case.label_parts]
    label = "+".join(parts) if len(parts) > 1 else case.label and case.label.name
    images = "+".join(case.channel_names or map(get_stem, case.images))
    return f"{case.site}/{case.name} {images}" + (f" > {label}" if label else "")


def describe_cases(data, **options):
    dataset = find_cases(data, selection=Selection.from_options(**options))
    problems = [
        problem for case in dataset.cases for problem in case.problems + case.label_problems
    ]
    assert [*dataset.problems, *dataset.label_problems, *problems] == []
    return list(map(describe_case, dataset.cases))


def expand_cases(expected):
    return sorted({text.replace("#", n) for text in expected.split("; ") for n in "12"})


CASE_DIRECTORIES = [
    ("c#/ct.nii c#/segmentations/liver.nii c#/segmentations/rib_1.nii", "D/c# ct > liver+rib_1"),
    ("#/ct.nii #/masks/rib_1.nii #/masks/rib_2.nii", "D/# ct > rib_1+rib_2"),
    ("c#/ct.nii c#/combined_labels.nii c#/masks/a.nii c#/masks/b.nii", "D/c# ct > a+b"),
    ("c#/c#_t1.nii c#/c#_t1ce.nii c#/c#_seg.nii", "D/c# t1+t1ce > c#_seg.nii"),
    ("B-0#/B-0#-t2f.nii B-0#/B-0#-t1n.nii B-0#/B-0#-seg.nii", "D/B-0# t2f+t1n > B-0#-seg.nii"),
    ("c#/t2.nii c#/adc.nii", "D/c# adc+t2"),
    (
        "c#/ct.nii c#/masks/lung.nii c#/masks/vein_and_portal_vein.nii",
        "D/c# ct > lung+vein_and_portal_vein",
    ),
    ("c#/c#_0000.nii c#/c#_0001.nii c#/label.nii", "D/c# c#_0000+c#_0001 > label.nii"),
    ("c#/image.nii c1/label.nii", "D/c1 image > label.nii; D/c2 image"),
    ("c#/c#.nii c#/c#_mask.nii", "D/c# c# > c#_mask.nii"),
    ("c#/t2.nii c#/t2_seg.nii c#/adc.nii", "D/c# t2 > t2_seg.nii"),
    ("c#/t2.nii c#/roi.nii c#/preview.png", "D/c# t2 > roi.nii"),
    ("c#/CT.nii c#/SUV.nii c#/SEG.nii c#/brain_mask.nii", "D/c# CT+SUV > SEG.nii"),
    ("c#/ct.nii c#/liver.nii c#/kidney_left.nii", "D/c# ct > kidney_left+liver"),
    ("c#/image.nii c#/mask_GTV.nii c#/mask_Cord.nii", "D/c# image > Cord+GTV"),
    ("c#/t2.nii c#/seg.nii c#/seg_old.nii", "D/c# t2 > seg.nii"),
    ("c#/t2.nii c#/seg_rater1.nii c#/seg_rater2.nii", "D/c# t2 > @rater1+@rater2"),
    ("c#/t2.nii c#/reader_A/mask.nii c#/reader_B/mask.nii", "D/c# t2 > @reader_A+@reader_B"),
    ("p#/p#_4d.nii p#/p#_frame01.nii p#/p#_frame01_gt.nii", "D/p# p#_frame01 > p#_frame01_gt.nii"),
    ("p1/ses-#/t2.nii p1/ses-#/seg.nii", "D/p1_ses-# t2 > seg.nii"),
    ("S#/c1/t2.nii S#/c1/seg.nii", "S#/c1 t2 > seg.nii"),
    ("A/images/a.nii B/c#/t2.nii B/c#/seg.nii", "A/a a; B/c# t2 > seg.nii"),
    ("train/c1/t2.nii train/c1/seg.nii test/c2/t2.nii", "D/c1 t2 > seg.nii; D-test/c2 t2"),
    ("c1_t1.nii c1_t2.nii c1_seg.nii", "D/c1 t1+t2 > c1_seg.nii"),
]
ANNOTATION_TOOLS = [
    (
        "c#/4_t2_tra.nrrd c#/Segmentation.seg.nrrd c#/Segmentation-label.nrrd c#/2024-Scene.png",
        "D/c# 4_t2_tra > Segmentation.seg.nrrd",
    ),
    ("a#.nrrd a#.seg.nrrd 2024-Scene.mrml 2024-Scene.png", "D/a# a# > a#.seg.nrrd"),
    ("images/a#.nii labels/a#.nii.seg.nrrd", "D/a# a# > a#.nii.seg.nrrd"),
    ("a#.nii labels/final/a#.nii labels/original/a#.nii", "D/a# a# > a#.nii"),
    ("a#.nii labels/original/a#.nii datastore_v2.json", "D/a# a#"),
    ("a#.tif a#_masks.tif a#_cp_masks.png a#_outlines.png a#_dP.tif", "D/a# a# > a#_masks.tif"),
    ("a#_json/img.png a#_json/label.png a#_json/label_viz.png", "D/a#_json img > label.png"),
    ("JPEGImages/a#.jpg SegmentationClass/a#.png SegmentationObject/a#.png", "D/a# a# > a#.png"),
    ("f#/images/f#.png f#/masks/x.png f#/masks/y.png", "D/f# f# > x+y"),
    ("images/a#.nii labels/a#.nii labels/a1_backup.nii labels/a2_overlay.png", "D/a# a# > a#.nii"),
]
SITES = [
    (
        "images/a#.nii labels/a#/liver.nii labels/a1/spleen.nii",
        "D/a1 a1 > liver+spleen; D/a2 a2 > liver.nii",
    ),
    ("images/a#.nii labels/liver/a#.nii labels/spleen/a#.nii", "D/a# a# > liver+spleen"),
    ("images/a#.nii labels/a#_liver.nii labels/a#_spleen.nii", "D/a# a# > liver+spleen"),
    ("images/a#.nii labels/a#_liver.nii", "D/a# a# > a#_liver.nii"),
    ("images/#.nii labels/class_1/#.nii labels/class_2/#.nii", "D/# # > class_1+class_2"),
    ("images/a#.nii labels/rater1/a#.nii labels/rater2/a#.nii", "D/a# a# > @rater1+@rater2"),
    (
        "images/a#.png 1st_manual/a#.png 2nd_manual/a#.png mask/a#.png",
        "D/a# a# > @1st_manual+@2nd_manual",
    ),
    ("a#.jpg a#_1stHO.png a#_2ndHO.png", "D/a# a# > @1stHO+@2ndHO"),
    ("a#.nii a#_liver_mask.nii a#_lung_mask.nii", "D/a# a# > liver+lung"),
    ("images/a#/t1.nii images/a#/t2.nii labels/a#.nii", "D/a# t1+t2 > a#.nii"),
    ("images/a#_t2.nii labels/a#.nii", "D/a#_t2 a#_t2 > a#.nii"),
    ("images/a_t1.nii images/a_t2.nii", "D/a_t1 a_t1; D/a_t2 a_t2"),
    ("A/p#_t2.nii B/p1_ct.nii B/p2_mri.nii", "A/p#_t2 p#_t2; B/p1_ct p1_ct; B/p2_mri p2_mri"),
    (
        "A/ann_t2.nii A/bob_t2.nii B/cy_ct.nii B/di_mri.nii",
        "A/ann_t2 ann_t2; A/bob_t2 bob_t2; B/cy_ct cy_ct; B/di_mri di_mri",
    ),
    ("A/MR#.nii B/m#.nii", "A/MR# MR#; B/m# m#"),
    ("S#/image_a.png S#/image_b.png", "S#/image_a image_a; S#/image_b image_b"),
    ("S#/DR_001.png S#/normal.png", "S#/DR_001 DR_001; S#/normal normal"),
    ("segmentation/a#.nii", "segmentation/a# a#"),
    ("images/a#.nii labels/a#_pred.nii", "D/a# a#"),
    ("images/a#.nii labels/a#_old_infarct.nii labels/a#_cyst.nii", "D/a# a# > cyst+old_infarct"),
    ("S#/a1.png S#/a1_mask.png", "S#/a1 a1 > a1_mask.png"),
    ("screenshot.png a_overlay.png", "D/a_overlay a_overlay; D/screenshot screenshot"),
]
T1, T2 = "sub-#/anat/sub-#_T1w.nii", "sub-#/anat/sub-#_T2w.nii"
DERIVED = "derivatives/labels/sub-#/anat/sub-#"
BIDS = [
    (f"{T2} sub-#/func/sub-#_task-rest_bold.nii", "D/sub-#_T2w sub-#_T2w"),
    (f"{T1} {T2} {DERIVED}_dseg.nii", "D/sub-# T1w+T2w > sub-#_dseg.nii"),
    (f"{T1} {T2} {DERIVED}_T2w_seg.nii", "D/sub-#_T2w sub-#_T2w > sub-#_T2w_seg.nii"),
    (
        f"{T1} {T2} {DERIVED}_T1w_seg.nii {DERIVED}_T2w_seg.nii",
        "D/sub-#_T1w sub-#_T1w > sub-#_T1w_seg.nii; D/sub-#_T2w sub-#_T2w > sub-#_T2w_seg.nii",
    ),
    (
        f"{T2} {DERIVED}_label-cord_mask.nii {DERIVED}_label-lesion_mask.nii",
        "D/sub-#_T2w sub-#_T2w > cord+lesion",
    ),
    (
        f"{T2} {DERIVED}_desc-rater1_dseg.nii {DERIVED}_desc-rater2_dseg.nii",
        "D/sub-#_T2w sub-#_T2w > @rater1+@rater2",
    ),
    (
        f"{T1} derivatives/fmriprep/sub-#/anat/sub-#_dseg.nii {DERIVED}_space-MNI_mask.nii",
        "D/sub-#_T1w sub-#_T1w",
    ),
    (
        "sub-1/anat/sub-1_run-#_T1w.nii derivatives/sub-1/anat/sub-1_run-1_seg.nii",
        "D/sub-1_run-1_T1w sub-1_run-1_T1w > sub-1_run-1_seg.nii; "
        "D/sub-1_run-2_T1w sub-1_run-2_T1w",
    ),
    (f"S/{T2} U/images/a.nii", "S/sub-#_T2w sub-#_T2w; U/a a"),
]


@pytest.mark.parametrize(("files", "expected"), CASE_DIRECTORIES + ANNOTATION_TOOLS + SITES + BIDS)
def test_layout_gives_its_cases(tmp_path, files, expected):
    assert sorted(describe_cases(make_layout(tmp_path, files))) == expand_cases(expected)


@pytest.mark.parametrize(
    ("files", "options", "expected"),
    [
        ("c#/t1.nii c#/t1ce.nii c#/seg.nii", {"series": "t1"}, "D/c# t1 > seg.nii"),
        ("c#/t1.nii c#/t2.nii c#/adc.nii", {"series": "T2|adc"}, "D/c# adc+t2"),
        ("c#/t2.nii c#/t2_seg.nii c#/adc.nii", {"series": "t2|adc"}, "D/c# adc+t2 > t2_seg.nii"),
        ("images/a#_t1.nii images/a#_t2.nii", {"series": "t2"}, "D/a# a#_t2"),
        (f"{T1} {T2}", {"series": "T1w"}, "D/sub-#_T1w sub-#_T1w"),
        (
            "images/a#.nii labels/a#_rater1.nii labels/a#_rater2.nii",
            {"rater": "2"},
            "D/a# a# > a#_rater2.nii",
        ),
        (
            "images/a#.nii labels/a#_ann.nii labels/a#_bob.nii",
            {"rater": "Bob"},
            "D/a# a# > a#_bob.nii",
        ),
        (
            "images/a#.nii labels/ann/a#.nii labels/bob/a#.nii",
            {"rater": "majority"},
            "D/a# a# > @ann+@bob",
        ),
    ],
)
def test_selection_picks_files(tmp_path, files, options, expected):
    assert describe_cases(make_layout(tmp_path, files), **options) == expand_cases(expected)


@pytest.mark.parametrize(
    ("files", "options", "cause"),
    [
        ("c#/t2.nii c#/seg.nii c#/tumour_seg.nii", {}, "denotes the same case"),
        ("c#/t1.nii c1/t2.nii", {"series": "t2"}, "no sequence that matches --series, only t1"),
        ("images/a#.nii labels/a1_liver.nii labels/a2_lung.nii", {}, "label without an image"),
        ("images/a.nii labels/a_2.nii", {}, "label without an image"),
        ("images/a.nii labels/a_post.nii", {}, "label without an image"),
        ("images/a.nii labels/a_rater#.nii", {"rater": "ann"}, "only by rater1, rater2"),
        ("sub-1/sub-1_run-#_T1w.nii sub-1/sub-1_mask.nii", {}, "may belong to any of"),
    ],
)
def test_ambiguous_layout_is_refused(tmp_path, files, options, cause):
    with pytest.raises(AssertionError, match=cause):
        describe_cases(make_layout(tmp_path, files), **options)


@pytest.mark.parametrize(
    ("files", "subject_count"),
    [
        ("smith/2020-01-0#/t2.nii jones/2020-01-01/t2.nii", 2),
        ("c#/pre.nii c#/post.nii", 2),
        ("c#/c#_ED.nii c#/c#_ED_gt.nii c#/c#_ES.nii c#/c#_ES_gt.nii", 2),
        ("sub-#/ses-1/anat/sub-#_ses-1_T1w.nii sub-1/ses-2/anat/sub-1_ses-2_T1w.nii", 2),
    ],
)
def test_visits_share_their_subject(tmp_path, files, subject_count):
    dataset = find_cases(make_layout(tmp_path, files))
    assert len({case.subject for case in dataset.cases}) == subject_count < len(dataset.cases)
    assert dataset.sites == ("D",)


def test_case_directories_can_be_listed(tmp_path):
    root = make_layout(tmp_path, "c#/c#_t1.nii c#/c#_t2.nii c#/c#_seg.nii")
    assert describe_cases(sorted(root.iterdir())) == describe_cases(root)


def test_channel_names_pick_sequences(tmp_path):
    root = make_layout(tmp_path, "c#/t1n.nii c#/t1c.nii c#/t2f.nii c#/seg.nii")
    dataset = find_cases(root)
    case = match_channels(dataset, ["T1gd", "FLAIR"], "the model takes").cases[0]
    assert [path.name for path in case.images] == ["t1c.nii", "t2f.nii"] and not case.problems
    (problem,) = match_channels(dataset, ["T2", "ADC"], "the model takes").cases[0].problems
    assert "[t2f, t1n, t1c]" in problem.cause and "--series" in problem.remedy
    (root / "dataset.json").write_text(json.dumps({"channel_names": {"0": "T1w", "1": "flair"}}))
    assert [path.name for path in find_cases(root).cases[0].images] == ["t1n.nii", "t2f.nii"]


def test_sequences_are_not_matched_by_position(tmp_path):
    case = find_cases(make_layout(tmp_path, "c#/t2.nii c#/adc.nii")).cases[0]
    with expect_input_error(r"has the sequences \[adc, t2\]"):
        load_case(replace(case, model_input=ModelInput(2, True)), with_label=False)


def test_manifest_keeps_structures_and_raters(tmp_path):
    root = make_layout(
        tmp_path, "c#/t1.nii c#/t2.nii c#/rater1/x.nii c#/rater1/y.nii c#/rater2/x.nii"
    )
    write_manifest(tmp_path / "manifest.csv", find_cases(root).cases)
    assert describe_cases(tmp_path / "manifest.csv") == describe_cases(root)


def test_manifest_accepts_mask_directory_and_slicer_file(tmp_path):
    root = make_layout(tmp_path, "a#.nii m/a1/liver.nii m/a1/lung.nii m/a2.seg.nrrd")
    (root / "list.csv").write_text(
        "site,case,image,label\nS,a1,a1.nii,m/a1\nS,a2,a2.nii,m/a2.nii.gz"
    )
    assert describe_cases(root / "list.csv") == ["S/a1 a1 > liver+lung", "S/a2 a2 > a2.seg.nrrd"]


@pytest.mark.parametrize(
    ("encoding", "site", "directory"),
    [
        ("cp1252", "Besançon", "Prüfung"),
        ("cp1252", "Genève", "scans"),
        ("cp1252", "Tromsø", "Målinger"),
        ("cp1250", "Łódź", "zdjęcia"),
        ("cp1251", "Москва", "снимки"),
        ("cp932", "東京", "画像"),
        ("gbk", "北京", "图像"),
        ("mac_roman", "Besançon", "Prüfung"),
        ("utf-16", "Łódź", "Prüfung"),
        ("utf-8", "±§¶ µ°", "scans"),
        ("utf-8-sig", "Zürich", "scans"),
    ],
)
@pytest.mark.parametrize("row_count", [1, 60])
def test_manifest_encodings(tmp_path, encoding, site, directory, row_count):
    images = [f"{directory}/{index}.nii" for index in range(row_count)]
    rows = [f"{site};{index};{image}" for index, image in enumerate(images)]
    path = touch_files(tmp_path, *images) / "manifest.csv"
    path.write_bytes("\r\n".join(["site;case;image", *rows]).encode(encoding))
    dataset = find_cases(path)
    assert dataset.sites == (site,)
    assert {case.images[0] for case in dataset.cases} == {tmp_path / image for image in images}
