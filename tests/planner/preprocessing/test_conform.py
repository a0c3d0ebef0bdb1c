import json
from dataclasses import replace

import numpy as np
import pytest
import tifffile
from scipy import ndimage

import siteadapt
from siteadapt.planner.io.grids import make_unpositioned_scan
from siteadapt.planner.io.reading import read_image
from siteadapt.planner.io.scan import Scan
from siteadapt.planner.model.storage import load_model, save_model
from siteadapt.planner.planning.image_statistics import ImageStatistics
from siteadapt.planner.planning.intensity_units import is_ct_name, summarise_channels
from siteadapt.planner.planning.plan import Normalisation
from siteadapt.planner.planning.profile import SourceProfile
from siteadapt.planner.planning.source import analyse_source
from siteadapt.planner.preprocessing.input_spec import InputSpec
from siteadapt.planner.preprocessing.spatial_transform import SpatialTransform
from tests.planner.interop.samples import make_model, make_plan
from tests.planner.io.samples import expect_input_error
from tests.tiny import make_ball_mask, make_tiny_plan, write_case

NOISE = np.random.default_rng(0).normal(size=(8, 32, 32)).astype(np.float32)
CT = 10 * NOISE + np.repeat([-1000, 40, -90, 700], 8)
LESION = make_ball_mask(NOISE.shape, (4, 16, 16), 3)
HEALTHY_SUV = np.abs(1 + 0.2 * NOISE) * make_ball_mask(NOISE.shape, (4, 16, 16), 13)
SUV = HEALTHY_SUV + LESION * (8 + NOISE)
IMAGE_2D = np.rint(np.clip(120 + 60 * NOISE[:1], 0, 255))
SUV_WINDOW = Normalisation("ct", clip=(6, 12))
HU_WINDOW = Normalisation("ct", clip=(-20, 200))
PROFILE = SourceProfile(None, (False,), (1.0,), (1.0,), (True,), (True,))


def conform_values(values, scheme, profile=None):
    plan = make_tiny_plan((16, 16))
    plan = replace(plan, preprocessing=replace(plan.preprocessing, normalisation=(scheme,)))
    return (
        InputSpec.from_plan(plan, profile)
        .conform_scan(make_unpositioned_scan(values[None]), "scan")
        .array[0]
    )


def conform_spacing(spacing, array=None):
    """Return the spacing for a model of 32 × 128 × 128 voxels of 3 × 1.2 × 1.2 mm."""
    statistics = ImageStatistics((3, 1.2, 1.2), (96, 153.6, 153.6), ((0, 1, 2),))
    profile = replace(PROFILE, spacing=statistics.spacing, look=statistics)
    array = np.ones((32, 128, 128)) if array is None else array
    scan = Scan(array[None], np.diag([*spacing, 1.0]))
    return InputSpec.from_plan(make_tiny_plan(), profile).conform_scan(scan, "scan").spacing


def write_named_site(directory, channel_name, images):
    for index, image in enumerate(images):
        write_case(directory, f"case{index}", np.float32(image), np.uint8(LESION))
    description = {"channel_names": {"0": channel_name}, "labels": {"background": 0, "lesion": 1}}
    (directory / "dataset.json").write_text(json.dumps(description))
    return directory


@pytest.mark.parametrize(
    "values",
    [
        CT + 1024,
        np.where(NOISE > 1, -2000, CT + 1024),
        CT[..., 8:16] + 1024,
        CT / 1000,
        CT * 10,
        np.clip(CT + 128, 0, 255),
        np.abs(NOISE) * 300,
    ],
    ids=["no intercept", "padded", "crop", "normalised", "no slope", "windowed", "MRI"],
)
def test_other_units_are_refused_for_ct(values):
    assert not summarise_channels(make_unpositioned_scan(values[None]))[0].is_hounsfield
    with expect_input_error("Hounsfield"):
        conform_values(values, HU_WINDOW)


@pytest.mark.parametrize(
    "values",
    [
        np.where(NOISE > 1, -3024, CT),
        CT[..., 8:],
        CT.clip(-160, 240),
        np.where(LESION, 700, 45) + 10 * NOISE,
        35 + 2 * NOISE,
    ],
    ids=["padded", "no air", "clipped", "muscle and bone", "brain"],
)
def test_true_ct_passes(values):
    np.testing.assert_array_equal(conform_values(values, HU_WINDOW), values)


@pytest.mark.parametrize("profile", [None, replace(PROFILE, value_ranges=((0, 12),))])
def test_pet_unit_check_accepts_healthy_scan(profile):
    for values in (SUV, HEALTHY_SUV, 3 * SUV, 0 * SUV):
        conform_values(values, SUV_WINDOW, profile)
    for values in (4000 * SUV, 4000 * SUV + np.abs(NOISE), SUV / 4000):
        with expect_input_error("Bq/ml to SUV"):
            conform_values(values, SUV_WINDOW, profile)


def test_bit_depth_is_converted_or_refused():
    rgb, no_normalisation = Normalisation("rgb"), Normalisation("none")
    for values in (IMAGE_2D, IMAGE_2D * 257, IMAGE_2D / 255):
        np.testing.assert_allclose(conform_values(values, rgb), IMAGE_2D, atol=1e-3)
    with expect_input_error("bit depth"):
        conform_values(IMAGE_2D * 16, rgb)
    profile = replace(PROFILE, value_ranges=((0, 255),))
    conform_values(IMAGE_2D // 128, no_normalisation, profile)
    for values in (IMAGE_2D * 257, IMAGE_2D / 255):
        with expect_input_error("bit depth"):
            conform_values(values, no_normalisation, profile)


def test_training_case_in_another_unit_is_named(tmp_path):
    site = write_named_site(tmp_path, "CT", [SUV, 4000 * SUV, 1.5 * SUV])
    with pytest.raises(siteadapt.InputError) as raised:
        siteadapt.plan(site, steps=1)
    (problem,) = raised.value.problems
    assert "case1" in problem.subject


def test_ct_names():
    ct_names = ["CTA", "CECT", "ct_venous", "NCCT", "arterialCT", "CTvenous", "CT-AP", "CCTA"]
    assert all(map(is_ct_name, ct_names))
    assert not any(map(is_ct_name, ["OCT", "SPECT", "PET_CT", "T1ce", "contact", "Actin"]))


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("CTA", CT.clip(-125, 275), "ct"),
        ("venous", CT, "ct"),
        ("zscore", CT, "zscore"),
        ("CTA", np.clip(CT + 128, 0, 255), "zscore"),
    ],
)
def test_ct_is_detected_except_in_nnunet_plans(tmp_path, name, values, expected):
    site = write_named_site(tmp_path, name, [values])
    assert siteadapt.plan(site, steps=1)[0].preprocessing.normalisation[0].scheme == expected
    nnunet_plan = siteadapt.plan(site, like_nnunet=True)[0]
    assert nnunet_plan.preprocessing.normalisation[0].scheme == "zscore"


@pytest.mark.parametrize("factor", [1e-3, 1, 1e3])
def test_metres_and_micrometres_are_converted(factor):
    spacing = (4, 0.6, 0.6)
    np.testing.assert_allclose(conform_spacing(np.multiply(spacing, factor)), spacing)


def test_centimetres_and_placeholders_are_refused():
    with expect_input_error("training scans have 3 × 1.2 × 1.2 mm"):
        conform_spacing((0.3, 0.12, 0.12))
    with expect_input_error("placeholder"):
        conform_spacing((1, 1, 1))
    volume = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(80, 64, 64)), 3)
    with expect_input_error("placeholder"):
        conform_spacing((1, 1, 1), volume[::4])
    assert conform_spacing((1, 1, 1), volume[:20]) == (1, 1, 1)


@pytest.mark.parametrize(
    ("spacing", "shape"),
    [((1, 1, 1), (96, 154, 154)), ((0.5, 0.15, 0.15), (8, 512, 512)), ((8, 4, 4), (200, 99, 99))],
)
def test_other_resolutions_and_fields_of_view_pass(spacing, shape):
    assert conform_spacing(spacing, np.ones(shape, np.float32)) == spacing


def test_training_site_in_metres_does_not_change_the_plan(tmp_path):
    for index, factor in enumerate([1, 1e-3, 1, 1e-3]):
        spacing = np.multiply((3, 1, 1), factor)
        write_case(tmp_path, f"case{index}", np.float32(SUV + index), np.uint8(LESION), spacing)
    np.testing.assert_allclose(
        siteadapt.plan(tmp_path, steps=1)[0].preprocessing.spacing, (3, 1, 1)
    )
    np.testing.assert_allclose(
        analyse_source(tmp_path).profile.volumes, 3 * LESION.sum(), rtol=1e-5
    )


def write_2d_image(directory, name, side, micrometres=None):
    label = np.uint8(make_ball_mask((side, side), (side / 2, side / 2), side / 4))
    sizes = dict.fromkeys(["PhysicalSizeX", "PhysicalSizeY"], micrometres) if micrometres else {}
    for subdirectory, array in (("images", 50 + 100 * label), ("labels", label)):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
        path = directory / subdirectory / f"{name}.tif"
        tifffile.imwrite(path, array, ome=True, metadata={"axes": "YX", **sizes})
    return read_image([directory / "images" / f"{name}.tif"])


def test_2d_images_are_resampled_by_pixel_size(tmp_path):
    def get_network_shape(scan, profile):
        conformed = InputSpec.from_plan(plan, profile).conform_scan(scan, "scan")
        return SpatialTransform.from_scan(
            conformed, plan.preprocessing, "scan"
        ).resizer.target_shape

    for side, micrometres in ((32, 1.0), (33, 1.0), (64, 0.5)):
        write_2d_image(tmp_path / "train", f"case{side}", side, micrometres)
    source, (plan,) = (
        analyse_source(tmp_path / "train"),
        siteadapt.plan(tmp_path / "train", steps=1),
    )
    assert source.fingerprint.spacings[2][1:] == pytest.approx((0.5, 0.5))
    stated = write_2d_image(tmp_path / "test", "stated", 128, 0.25)
    unstated = write_2d_image(tmp_path / "test", "unstated", 128)
    assert get_network_shape(stated, source.profile) == (1, 32, 32)
    assert get_network_shape(unstated, source.profile) == (1, 128, 128)
    assert get_network_shape(stated, replace(source.profile, pixel_size=None)) == (1, 128, 128)


@pytest.mark.parametrize("format_version", [1, 2])
def test_imported_2d_model_ignores_declared_spacing(tmp_path, format_version):
    plan = make_plan("2d")
    plan = replace(plan, preprocessing=replace(plan.preprocessing, spacing=(1, 1)))
    save_model(make_model(plan, file_ending=".png", flat=True), tmp_path / "model")
    results = siteadapt.export_nnunet(tmp_path / "model", tmp_path / "results")
    path = siteadapt.import_nnunet(results, tmp_path / "imported") / "model.json"
    if format_version == 1:
        document = json.loads(path.read_bytes()) | {"format_version": 1}
        del document["members"][0]["plan"]["preprocessing"]["spacing_in_pixels"]
        path.write_text(json.dumps(document))
    model = load_model(path.parent)
    radiograph = Scan(IMAGE_2D[None], np.diag([1, 0.14, 0.14, 1]))
    conformed = InputSpec.from_plan(model.members[0].plan, model.source).conform_scan(
        radiograph, "scan"
    )
    assert conformed.spacing == pytest.approx((1, 1, 1))


def conform_volume(values, scheme, profile):
    plan = make_tiny_plan()
    plan = replace(plan, preprocessing=replace(plan.preprocessing, normalisation=(scheme,)))
    scan = make_unpositioned_scan(values[None].astype(np.float32))
    return InputSpec.from_plan(plan, profile).conform_scan(scan, "scan").array[0]


def test_mr_fills_the_window_of_a_ct_model():
    profile = replace(PROFILE, hounsfield=(True,), value_ranges=((-1000, 1500),))
    converted = conform_volume(300 * np.abs(NOISE), HU_WINDOW, profile)
    assert (converted.min(), converted.max()) == HU_WINDOW.clip
    assert np.corrcoef(converted.ravel(), np.abs(NOISE).ravel())[0, 1] > 0.99
    for wrong_unit in (CT + 1024, np.interp(CT, (-160, 240), (0, 255))):
        with expect_input_error("Hounsfield"):
            conform_volume(wrong_unit, HU_WINDOW, profile)


@pytest.mark.parametrize(
    ("source_range", "expected_minimum"), [((0, 900), -160), ((-1000, 900), CT.min())]
)
def test_ct_is_windowed_only_for_a_model_of_another_modality(source_range, expected_minimum):
    profile = replace(PROFILE, value_ranges=(source_range,))
    converted = conform_volume(CT, Normalisation("zscore"), profile)
    assert converted.min() == pytest.approx(expected_minimum)
