from dataclasses import replace

import nibabel as nib
import numpy as np

from siteadapt.planner.data.case import Case
from siteadapt.planner.data.discovery import find_cases
from siteadapt.planner.data.loading import LoadedCase, compute_content_hash, load_case, load_label
from siteadapt.planner.data.records import build_case_record
from siteadapt.planner.io.scan import Scan
from tests.planner.data.samples import add_case, touch_files
from tests.planner.io.samples import (
    AFFINE,
    assert_scans_equal,
    expect_input_error,
    make_scan,
    make_voxels,
    save_volume,
)


def load_first_case(site, with_label=True):
    return load_case(find_cases(site).cases[0], with_label=with_label)


def test_label_is_reoriented_to_image(tmp_path):
    label = make_scan(make_voxels() % 3).to_orientation("RIA")
    save_volume(tmp_path / "labels/a.nrrd", label.array[0].T, label.affine[:, [2, 1, 0, 3]])
    assert_scans_equal(
        load_first_case(add_case(tmp_path, "a", None)).label, make_scan(make_voxels() % 3)
    )


def test_cropped_label_is_padded(tmp_path):
    shifted_affine = AFFINE @ nib.affines.from_matvec(np.eye(3), [2, 1, 0])
    path = save_volume(tmp_path / "labels/a.seg.nrrd", np.ones((3, 3, 3), np.uint8), shifted_affine)
    label = load_first_case(add_case(tmp_path, "a", None)).label.array[0].T
    assert label.sum() == label[2:5, 1:4, :3].sum() == 27
    path.rename(path.with_name("a.nrrd"))
    np.testing.assert_array_equal(load_first_case(tmp_path).label.array[0].T, label)
    save_volume(path.with_name("a.nrrd"), np.ones((3, 3, 3), np.uint8))
    with expect_input_error("has the shape 3 × 3 × 3"):  # a copied header says nothing of the crop
        load_first_case(tmp_path)


def test_label_problems_raise_only_with_label(tmp_path):
    touch_files(add_case(tmp_path, "a", None), "labels/a.nii", "labels/a.mha")
    assert load_first_case(tmp_path, with_label=False).label is None
    with expect_input_error("same case"):
        load_first_case(tmp_path)


def test_content_hash_ignores_storage_order():
    scan = make_scan(make_voxels().astype(np.float32))
    assert compute_content_hash(scan.to_orientation("RIA")) == compute_content_hash(scan)
    assert compute_content_hash(
        scan.replace_array(scan.array.repeat(3, axis=0))
    ) == compute_content_hash(scan)
    assert compute_content_hash(scan.replace_array(scan.array[:, ::-1])) != compute_content_hash(
        scan
    )


def test_channel_order_is_applied_before_the_content_hash(tmp_path):
    paths = tuple(save_volume(tmp_path / f"{seed}.nii", make_voxels(seed)) for seed in range(3))
    expected = load_case(Case("site", "a", paths, None, "a"), with_label=False)
    case = Case("site", "a", (paths[1], paths[2], paths[0]), None, "a", channel_order=(2, 0, 1))
    loaded = load_case(case, with_label=False)
    assert_scans_equal(loaded.image, expected.image)
    assert loaded.content_hash == expected.content_hash
    with expect_input_error("3 are named"):
        load_case(replace(case, images=paths[:2]), with_label=False)


def test_value_map_is_applied_simultaneously(tmp_path):
    image, label = (
        save_volume(tmp_path / "a.nii", make_voxels()),
        save_volume(tmp_path / "b.nii", make_voxels() % 5),
    )
    value_map = ((1, 2), (2, 1), (3, 300), (700, 1))
    case = Case("site", "a", (image,), label, "a", value_map=value_map)
    expected = make_scan(np.array([0, 2, 1, 300, 4])[make_voxels() % 5])
    assert_scans_equal(load_case(case, with_label=True).label, expected)
    assert_scans_equal(load_label(case), expected)


def test_cache_key_depends_on_header_tilt_and_pixel_size():
    case = Case("site", "case", (), None, "subject")
    axis_aligned = Scan(np.ones((1, 4, 4, 4)), np.eye(4))
    rotation = np.eye(4)
    rotation[:2, :2] = [[0.96, -0.28], [0.28, 0.96]]
    scans = [
        axis_aligned,
        replace(axis_aligned, affine=rotation),
        replace(axis_aligned, pixel_size=(1, 1)),
    ]
    assert (
        len({build_case_record(LoadedCase(case, scan, None, "hash")).cache_key for scan in scans})
        == 3
    )
