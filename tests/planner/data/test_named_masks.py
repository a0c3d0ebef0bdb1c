import json

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st

import siteadapt
from siteadapt.planner.data.discovery import find_cases
from siteadapt.planner.data.labels import Labels, Structure
from siteadapt.planner.data.loading import load_case
from siteadapt.planner.data.matching import match_labels
from siteadapt.planner.data.selection import Selection
from siteadapt.planner.io.grids import pad_to_grid
from tests.planner.data.samples import add_case
from tests.planner.io.samples import (
    AFFINE,
    expect_input_error,
    load_files,
    make_scan,
    make_voxels,
    save_volume,
)

SHAPE = make_voxels().shape


def make_mask(start, stop, value=1):
    """Return a slab that is `value` from `start` to `stop` along the first axis."""
    mask = np.zeros(SHAPE, np.uint8)
    mask[start:stop, 1:-1, 1:-1] = value
    return mask


def add_masks(site, name, **masks):
    for structure, mask in masks.items():
        save_volume(site / "labels" / name / f"{structure}.nii", mask)
    return add_case(site, name, None)


def make_labels(*names):
    return Labels(tuple(Structure(name, (value,), value) for value, name in enumerate(names, 1)))


def load_labels(site, expected=None, **options):
    """Return the matched dataset, and each label's values along the first axis."""
    dataset = match_labels(find_cases(site, selection=Selection.from_options(**options)), expected)
    arrays = [load_case(case, with_label=True).label.array[0].T for case in dataset.cases]
    return dataset, ["".join(map(str, array[:, 3, 2])) for array in arrays]


def test_disjoint_masks_become_classes(tmp_path):
    empty = make_mask(0, 0)
    add_masks(tmp_path, "a", Spleen=make_mask(1, 3, 255), kidney_left=make_mask(4, 6), brain=empty)
    add_masks(tmp_path, "b", spleen=make_mask(1, 2), Kidney_L=empty, brain=empty)
    dataset, rows = load_labels(tmp_path)
    assert dataset.labels == make_labels("kidney_left", "Spleen")
    assert rows == ["022011000", "020000000"]
    assert siteadapt.check(tmp_path).problems == ()


def test_nested_masks_become_regions(tmp_path):
    add_masks(tmp_path, "a", whole=make_mask(1, 7), core=make_mask(2, 5), necrosis=make_mask(3, 4))
    add_masks(tmp_path, "b", whole=make_mask(1, 3), core=make_mask(1, 3), necrosis=make_mask(0, 0))
    dataset, rows = load_labels(tmp_path)
    assert dataset.labels.regions
    assert dataset.labels.describe() == "[whole=1+2+3, core=1+2, necrosis=2]"
    assert rows == ["031213300", "011000000"]
    assert load_labels(tmp_path, make_labels("whole", "core"))[1] == ["012221100", "022000000"]


def test_partial_overlap_names_the_pair(tmp_path):
    add_masks(tmp_path, "a", bladder=make_mask(1, 4), ptv=make_mask(3, 7), rectum=make_mask(7, 8))
    with expect_input_error("overlapping structures bladder and ptv"):
        load_labels(tmp_path)
    assert load_labels(tmp_path, structures=["rectum", "bladder"])[1] == ["022200010"]
    assert load_labels(tmp_path, structures={"both": ["bladder", "ptv"]})[1] == ["011111100"]
    assert load_labels(tmp_path, make_labels("bladder", "rectum"))[1] == ["011100020"]


def test_structure_outside_its_region_is_refused(tmp_path):
    add_masks(tmp_path, "a", liver=make_mask(1, 5), tumour=make_mask(2, 3))
    add_masks(tmp_path, "b", liver=make_mask(1, 5), tumour=make_mask(6, 7))
    with expect_input_error("0 of the 15 voxels of tumour inside liver"):
        load_labels(tmp_path)


def test_other_spelling_needs_an_alias(tmp_path):
    add_masks(tmp_path, "a", Prostate=make_mask(1, 3), bladder=make_mask(4, 5))
    add_masks(tmp_path, "b", Prostata=make_mask(1, 2), bladder=make_mask(4, 5))
    for expected in (None, make_labels("prostate", "bladder")):
        with expect_input_error("no structure named [Pp]rostat., but has Prostat"):
            load_labels(tmp_path, expected)
    dataset, rows = load_labels(tmp_path, structures="gland=prost*,bladder")
    assert (dataset.labels.names, rows) == (("gland", "bladder"), ["011020000", "010020000"])
    with expect_input_error("no structure named rectum, but has .*bladder"):
        load_labels(tmp_path, structures=["bladder", "rectum"])


def test_unnamed_classes_need_an_order(tmp_path):
    add_masks(tmp_path, "a", liver=make_mask(1, 3), aorta=make_mask(4, 5), rib=make_mask(0, 0))
    with expect_input_error("cannot be matched by name"):
        load_labels(tmp_path, make_labels("1", "2"))
    assert load_labels(tmp_path, make_labels("1", "2"), structures="liver,aorta")[1] == [
        "011020000"
    ]
    save_volume(tmp_path / "labels/a/aorta.nii", make_mask(0, 0))
    assert load_labels(tmp_path, make_labels("1"))[1] == ["011000000"]


def test_unnamed_predictions_need_an_order(tmp_path):
    site = add_masks(tmp_path / "site", "a", liver=make_mask(1, 3), aorta=make_mask(4, 5))
    masks = save_volume(tmp_path / "masks/a.nii", make_mask(1, 3) + make_mask(4, 5, 2)).parent
    with expect_input_error("values are ambiguous"):
        siteadapt.score(masks, site, tmp_path / "first")
    scores = siteadapt.score(masks, site, tmp_path / "second", structures=["liver", "aorta"])
    assert scores.to_dataframe()["dice"].tolist() == [1, 1]


def test_single_file_is_named_only_if_binary_and_expected(tmp_path):
    add_masks(tmp_path, "a", spleen=make_mask(1, 3))
    assert load_labels(tmp_path, make_labels("liver", "spleen"))[1] == ["022000000"]
    assert load_labels(tmp_path, make_labels("liver", "lung"))[1] == ["011000000"]
    add_masks(tmp_path, "a", spleen=make_mask(1, 3) + make_mask(2, 3))
    assert load_labels(tmp_path, make_labels("spleen", "cyst"))[1] == ["012000000"]


def test_structures_pick_values_of_a_label_map(tmp_path):
    label = make_mask(1, 2) + make_mask(2, 3, 2) + make_mask(3, 4, 3)
    save_volume(add_case(tmp_path, "a") / "labels/a.nii", label)
    assert load_labels(tmp_path, structures="lung=3|2")[1] == ["001100000"]
    assert "does not apply" in load_labels(tmp_path, structures="lung")[0].warnings[0].cause
    labels = {"background": 0, "liver": 1, "lung_left": 2, "lung_right": 3}
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": labels}))
    dataset, rows = load_labels(tmp_path, structures="left lung")
    assert (dataset.labels.describe(), rows) == ("[left lung=2]", ["002000000"])


def save_segmentation(path, layers, segments):
    """Write a .seg.nrrd. `segments` maps a name to its layer and value."""
    reference = sitk.ReadImage(save_volume(path, layers[0]))
    image = sitk.GetImageFromArray(np.stack([layer.T for layer in layers], -1), isVector=True)
    image.CopyInformation(reference)
    for index, (name, (layer, value)) in enumerate(segments.items()):
        for key, text in (("Name", name), ("Layer", layer), ("LabelValue", value)):
            image.SetMetaData(f"Segment{index}_{key}", str(text))
    sitk.WriteImage(image, path)


def test_slicer_layers_are_matched_with_single_layer_files(tmp_path):
    add_case(add_case(tmp_path, "a", None), "b", None)
    layers = [make_mask(1, 5), make_mask(2, 3)]
    save_segmentation(tmp_path / "labels/a.seg.nrrd", layers, {"liver": (0, 1), "cyst": (1, 1)})
    save_segmentation(tmp_path / "labels/b.seg.nrrd", [make_mask(1, 3, 4)], {"Liver": (0, 4)})
    dataset, rows = load_labels(tmp_path)
    assert (dataset.labels.describe(), rows) == ("[liver=1+2, cyst=1]", ["021220000", "022000000"])


def test_empty_slicer_segmentation_has_one_voxel(tmp_path):
    empty = np.zeros((1, 1, 1), np.uint8)
    save_volume(add_case(tmp_path, "a", None) / "labels/a.seg.nrrd", empty, np.eye(4))
    assert load_labels(tmp_path)[1] == ["000000000"]


def test_masks_of_objects_become_instances(tmp_path):
    add_masks(tmp_path, "a", x7f=make_mask(1, 3), c01=make_mask(3, 4))
    checked = siteadapt.check(tmp_path, task="instance")
    assert (checked.problems, checked.records[0].label_values) == ((), (0, 1, 2))


def test_raters_vote(tmp_path):
    masks = {"rater1": make_mask(1, 4), "rater2": make_mask(2, 6, 255), "rater3": make_mask(3, 8)}
    dataset, rows = load_labels(add_masks(tmp_path, "a", **masks))
    assert rows == ["001111000"] and "majority" in dataset.warnings[0].cause
    assert load_labels(tmp_path, rater="rater3")[1] == ["000111110"]
    (tmp_path / "labels/a/rater2.nii").unlink()
    assert load_labels(tmp_path)[1] == ["011100000"]


def test_raters_vote_on_structures(tmp_path):
    for rater, stop in enumerate((2, 3, 4)):
        masks = {f"liver_reader{rater}": make_mask(1, stop), f"lung_reader{rater}": make_mask(5, 7)}
        add_masks(tmp_path, "a", **masks)
    assert load_labels(tmp_path)[1] == ["011002200"]


@settings(max_examples=25)
@given(st.integers(0, 2**16), st.sampled_from(["RAS", "SPL", "AIR", "LPI"]))
def test_bounding_box_crop_is_restored(seed, orientation):
    rng = np.random.default_rng(seed)
    start = rng.integers([1, 0, 0], np.subtract(SHAPE, 1))
    box = tuple(map(slice, start, rng.integers(start + 1, SHAPE, endpoint=True)))
    label = np.zeros(SHAPE, np.uint8)
    label[box] = rng.integers(1, 4, label[box].shape)
    crop = make_scan(label[box], AFFINE @ nib.affines.from_matvec(np.eye(3), start))
    padded = pad_to_grid(crop.to_orientation(orientation), make_scan(label), trust_origin=False)
    np.testing.assert_array_equal(padded.array, make_scan(label).array)


@pytest.mark.parametrize(("first_slice", "is_crop"), [(0, True), (1, False)])
def test_label_with_fewer_slices_must_begin_with_foreground(tmp_path, first_slice, is_crop):
    label = np.zeros((*SHAPE[:2], 3), np.uint8)
    label[2:4, 2:4, first_slice:] = 1
    save_volume(add_case(tmp_path, "a") / "labels/a.nii", label)
    assert bool(siteadapt.check(tmp_path).problems) != is_crop


def test_metaimage_without_position_takes_nifti_label(tmp_path):
    header = "NDims = 3\nDimSize = 9 7 5\nElementSpacing = 1 1 2\nElementType = MET_SHORT\n"
    voxels = make_voxels().T.astype("<i2").tobytes()
    (tmp_path / "a.mha").write_bytes(f"{header}ElementDataFile = LOCAL\n".encode() + voxels)
    label = save_volume(tmp_path / "a.nii", make_mask(1, 3), np.diag([1.0, 1, 2, 1]))
    loaded = load_files(tmp_path / "a.mha", label)
    np.testing.assert_array_equal(loaded.label.array[0].T, make_mask(1, 3))


@pytest.mark.parametrize("structures", ["a,A", "a=b,b", "a=", "=a"])
def test_invalid_structures_are_refused(structures):
    with expect_input_error("--structures"):
        Selection.from_options(structures=structures)
