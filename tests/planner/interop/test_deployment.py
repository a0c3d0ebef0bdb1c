"""Exports for ONNX Runtime and MONAI give the masks of `predict`."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import PIL.Image
import pytest
import SimpleITK
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import siteadapt
from siteadapt import InputError
from siteadapt.planner.data.labels import Labels, Structure
from siteadapt.planner.inference.predictor import Predictor
from siteadapt.planner.interop.deployment.contents import describe_model
from siteadapt.planner.interop.deployment.scripts import geometry, image_files, pipeline
from siteadapt.planner.interop.deployment.scripts.modality import convert_modality
from siteadapt.planner.interop.nnunet.subset import keep_structures
from siteadapt.planner.io.grids import make_unpositioned_scan
from siteadapt.planner.io.reading import read_image, read_label
from siteadapt.planner.io.scan import Scan
from siteadapt.planner.model.storage import save_model
from siteadapt.planner.planning.intensity_units import SOFT_TISSUE_WINDOW, ChannelUnit
from siteadapt.planner.planning.length_units import SpacingMetadata
from siteadapt.planner.planning.orientation import map_scan_axes
from siteadapt.planner.planning.plan import Normalisation, ReferenceFrame
from siteadapt.planner.preprocessing.input_spec import InputSpec
from tests.planner.interop.samples import REGIONS, make_model, make_plan
from tests.tiny import compute_foreground_dice, read_array

REPOSITORY = Path(__file__).parents[3]
ANGLES = st.tuples(*[st.sampled_from([0, 0, 10, -30, 45, 60, 90, 180])] * 3)
SPACINGS = st.tuples(*[st.sampled_from([0.9, 1.0, 1.5, 4.0])] * 3)
SIGNS = st.tuples(*[st.sampled_from([1, -1])] * 3)
CT = Normalisation("ct", clip=(0.5, 3.0), mean=2.0, std=0.7)


def change_preprocessing(plan, **changes):
    return replace(plan, preprocessing=replace(plan.preprocessing, **changes))


def make_ensemble(labels=None):
    members = [make_model(make_plan(name), labels).members[0] for name in ("2d", "3d_fullres")]
    return replace(make_model(labels=labels), members=tuple(members))


MODELS = {
    "folds": make_model(make_plan(orientation="SPL"), fold_count=2),
    "2d": make_model(make_plan("2d", normalisation=Normalisation("zscore", masked=True))),
    "residual regions": make_model(make_plan(residual=True, normalisation=CT), REGIONS),
    "subset": keep_structures(make_model(), [0]),
    "cascade": make_model(make_plan("3d_cascade_fullres")),
    "linear": make_model(
        change_preprocessing(
            make_plan(orientation="IAR", normalisation=Normalisation("rescale")),
            interpolation="linear",
            frame=ReferenceFrame((20, 0, 5), 0, "SPL"),
        ),
        Labels(
            (Structure("cup", (255,), 255), Structure("rim", (128,), 128))[::-1], background=255
        ),
    ),
    "ensemble": replace(make_ensemble(), keep_largest=((1,), (1, 2))),
    "region ensemble": make_ensemble(REGIONS),
}


def make_affine(angles, spacing, signs):
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_euler("xyz", angles, degrees=True).as_matrix() * spacing * signs
    return affine


def run_pipeline(model, image):
    document, networks = describe_model(model)
    modules = [network.build_module().requires_grad_(False) for network in networks]
    functions = [lambda patch, m=module: m(torch.from_numpy(patch)).numpy() for module in modules]
    return pipeline.segment_image(image, json.loads(json.dumps(document)), functions)


def run_without_siteadapt(code, directory, blocked=()):
    blocker = f"import sys; sys.modules.update(dict.fromkeys({['siteadapt', *blocked]}))"
    subprocess.run([sys.executable, "-c", f"{blocker}\n{code}"], cwd=directory, check=True)


def assert_no_local_path(directory):
    stored = b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())
    assert not any(str(path).encode() in stored for path in (REPOSITORY, sys.prefix, directory))


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=2)
@given(angles=ANGLES, spacing=SPACINGS, signs=SIGNS)
def test_pipeline_matches_predictor(name, angles, spacing, signs):
    array = np.random.default_rng(0).normal(2, 1, (1, 7, 9, 10)).astype(np.float32)
    array[:, :4, :4] = 0
    array = np.pad(array, [(0, 0), (1, 0), (0, 2), (1, 1)])
    affine, model = make_affine(angles, spacing, signs), MODELS[name]
    mask = Predictor([model], "cpu").predict_mask(Scan(array, affine), "scan").array[0]
    actual = run_pipeline(model, geometry.Image(array, affine))
    assert len(np.unique(mask)) > 1
    assert np.mean(actual == model.labels.to_file_values(mask)) > 0.998


def test_pipeline_alternates_flips_like_predictor():
    plan = change_preprocessing(make_plan(orientation="SAR"), transpose=(0, 1, 2))
    plan = replace(
        plan,
        training=replace(plan.training, mirror_axes=(2,)),
        inference=replace(plan.inference, alternate_flips=True),
    )
    model, shape = make_model(plan), np.add(plan.patch, 2)
    array = np.random.default_rng(0).normal(2, 1, (1, *shape)).astype(np.float32)
    affine = np.eye(4)[[2, 1, 0, 3]] * [*plan.preprocessing.spacing, 1]
    mask = Predictor([model], "cpu").predict_mask(Scan(array, affine), "scan").array[0]
    actual = run_pipeline(model, geometry.Image(array, affine))
    assert np.mean(actual == model.labels.to_file_values(mask)) > 0.998


@settings(max_examples=120)
@given(ANGLES, SPACINGS, SIGNS, ANGLES, st.sampled_from([None, 0, 2]), st.sampled_from([1, 5]))
def test_axis_map_matches_predictor(angles, spacing, signs, rotation, slice_axis, depth):
    frame = ReferenceFrame(np.divide(rotation, 3).tolist(), slice_axis, "PIL")
    model = MODELS["2d"]
    plan = change_preprocessing(model.members[0].plan, orientation="SAL", frame=frame)
    model = replace(model, members=(replace(model.members[0], plan=plan),))
    orientation = describe_model(model)[0]["members"][0]["orientation"]
    array, affine = np.empty((1, depth, 5, 5)), make_affine(angles, spacing, signs)
    for scan, image in (
        (Scan(array, affine), geometry.Image(array, affine)),
        (make_unpositioned_scan(array), geometry.Image(array)),
    ):
        expected = map_scan_axes(scan, "SAL", frame).transpose(plan.preprocessing.transpose)
        assert np.array_equal(geometry.find_axis_map(image, orientation), expected.matrix)


@pytest.mark.filterwarnings("ignore:The image is not CT")
@pytest.mark.parametrize(
    ("unit", "windows"),
    [
        (ChannelUnit("zscore", False, (0, 900)), {"for_ct": SOFT_TISSUE_WINDOW}),
        (ChannelUnit("ct", True, (-1000, 900), (-50, 200)), {"for_non_ct": (-50, 200)}),
    ],
)
@given(
    peaks=st.tuples(*[st.sampled_from([-1000, 0, 60, 300, 700, 1050, 5000])] * 2),
    width=st.sampled_from([5, 40, 300]),
)
def test_modality_conversion_matches_predictor(unit, windows, peaks, width):
    rng = np.random.default_rng(0)
    array = np.float32(rng.choice(peaks, (1, 9, 9, 9)) + width * rng.exponential(size=(9, 9, 9)))
    spec = InputSpec((unit,), True, SpacingMetadata(None, None))
    try:
        expected = spec.conform_scan(Scan(array, np.eye(4)), "scan")
    except InputError:
        with pytest.raises(ValueError, match="Hounsfield"):
            convert_modality(array, np.ones(3), windows)
    else:
        assert np.allclose(convert_modality(array, np.ones(3), windows), expected.array)


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha", ".png", ".jpg"])
def test_image_files_match_our_readers(tmp_path, suffix):
    path = tmp_path / f"image{suffix}"
    array = np.random.default_rng(0).integers(0, 255, (6, 7, 3), np.uint8)
    if suffix in image_files.RASTER_SUFFIXES:
        PIL.Image.fromarray(array).save(path)
    else:
        volume = SimpleITK.GetImageFromArray(array)
        volume.SetSpacing((1, 2, 3))
        volume.SetOrigin((4, 5, 6))
        volume.SetDirection(make_affine((10, 20, 30), 1, 1)[:3, :3].ravel().tolist())
        SimpleITK.WriteImage(volume, path)
    expected, image = read_image([path]), image_files.read_image([path], {})
    assert np.array_equal(image.array, expected.array)
    assert np.allclose(image.affine, expected.affine) if expected.has_position else not image.affine

    mask, mask_path = np.uint8(image.array[0] > 99), tmp_path / f"m{suffix.replace('jpg', 'png')}"
    image_files.write_mask(mask, path, mask_path)
    assert np.array_equal(read_label(mask_path).array[0], mask)
    assert np.allclose(read_label(mask_path).affine, expected.affine, atol=1e-5)
    with pytest.raises(FileExistsError):
        image_files.write_mask(mask, path, path)


@pytest.mark.parametrize(
    ("shape", "spacing", "cause"),
    [
        ((2, 5, 5, 5), 1, "2 channel"),
        ((1, 1, 5, 5), 1, "single slice"),
        ((1, 5, 5, 5), 1e3, "unit"),
    ],
)
def test_pipeline_rejects_other_input(shape, spacing, cause):
    image = geometry.Image(np.random.default_rng(0).random(shape), np.diag([spacing] * 3 + [1]))
    with pytest.raises(ValueError, match=cause):
        run_pipeline(MODELS["folds"], image)


@pytest.fixture(scope="module")
def scan_and_mask(model, other_site, tmp_path_factory):
    """A scan that needs reorienting and resampling, and its mask from `predict`."""
    directory = tmp_path_factory.mktemp("scans")
    array = read_array(min((other_site / "images").iterdir()))
    affine = make_affine((90, 0, 10), (1.2, 0.9, 1.4), (1, -1, 1))
    nibabel.Nifti1Image(array, affine).to_filename(path := directory / "scan.nii.gz")
    (mask_path,) = siteadapt.predict(model, path, tmp_path_factory.mktemp("masks"))
    assert read_array(mask_path).any()
    return path, read_array(mask_path)


def test_onnx_export_runs_alone(model, scan_and_mask, tmp_path):
    scan, expected = scan_and_mask
    directory = siteadapt.export_model(model, tmp_path / "export", to="onnx")
    assert_no_local_path(directory)
    arguments = ["predict.py", str(scan), "--out", str(tmp_path / "mask.nii.gz")]
    run_without_siteadapt(f"sys.argv = {arguments}; import predict", directory, ["onnx", "monai"])
    assert compute_foreground_dice(read_array(tmp_path / "mask.nii.gz"), expected) >= 0.995


def test_monai_bundle_runs_alone(model, scan_and_mask, tmp_path):
    scan, expected = scan_and_mask
    directory = siteadapt.export_model(model, tmp_path / "export", to="monai")
    assert_no_local_path(directory)
    save_model(MODELS["cascade"], tmp_path / "cascade")
    siteadapt.export_model(tmp_path / "cascade", tmp_path / "cascade_export", to="monai")
    code = f"""
import runpy
for name in ("export", "cascade_export"):
    sys.argv = ["predict.py", {str(scan.parent)!r}, f"{{name}}_masks"]
    runpy.run_path(f"{{name}}/predict.py")
    del sys.modules["scripts"], sys.modules["scripts.bundle"]
"""
    run_without_siteadapt(code, tmp_path)
    actual = read_array(tmp_path / "export_masks" / scan.name)
    assert compute_foreground_dice(actual, expected) >= 0.995
    (cascade_mask,) = siteadapt.predict(tmp_path / "cascade", scan, tmp_path / "cascade_masks")
    actual = read_array(tmp_path / "cascade_export_masks" / scan.name)
    assert np.mean(actual == read_array(cascade_mask)) > 0.998


def test_unknown_target_is_rejected(model, tmp_path):
    with pytest.raises(InputError, match="onnx or monai"):
        siteadapt.export_model(model, tmp_path / "export", to="tensorrt")
    assert not (tmp_path / "export").exists()
