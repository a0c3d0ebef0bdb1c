import shutil
import threading
import weakref

import nibabel
import numpy as np
import pytest
import torch
from nibabel.orientations import axcodes2ornt

import siteadapt
from siteadapt import InputError
from siteadapt.planner.inference.predictor import Predictor
from siteadapt.planner.inference.sliding_window import SlidingWindowInferer
from tests.tiny import compute_foreground_dice, read_array, write_case, write_site


def test_mask_is_invariant_to_storage_order_spacing_and_padding(model, tmp_path):
    marker = np.zeros((24, 28, 20), np.uint8)
    marker[4:14, 14:24, 9:17] = 1
    noise = np.random.default_rng(0).normal(0, 0.01, marker.shape)
    image = np.pad(np.float32(1 + marker + noise), 3)
    canonical = nibabel.Nifti1Image(image, np.diag([0.7, 0.6, 0.6, 1]))
    stored = canonical.as_reoriented(axcodes2ornt("PIL"))
    nibabel.save(stored, tmp_path / "scan.nii.gz")
    (path,) = siteadapt.predict(model, tmp_path / "scan.nii.gz", tmp_path / "masks")
    np.testing.assert_allclose(nibabel.load(path).affine, stored.affine, atol=1e-5)
    assert compute_foreground_dice(read_array(path), stored.get_fdata() > 1.5) > 0.8


def test_raw_scan_is_freed_before_inference(model, site, tmp_path, monkeypatch):
    scans, is_referenced = {}, []
    prepare_prediction, predict_logits = (
        Predictor.prepare_prediction,
        SlidingWindowInferer.predict_logits,
    )

    def record_scan(self, image, name):
        scans[threading.get_ident()] = weakref.ref(image.array)
        return prepare_prediction(self, image, name)

    def record_liveness(self, *arguments):
        is_referenced.append(scans[threading.get_ident()]() is not None)
        yield from predict_logits(self, *arguments)

    monkeypatch.setattr(Predictor, "prepare_prediction", record_scan)
    monkeypatch.setattr(SlidingWindowInferer, "predict_logits", record_liveness)
    siteadapt.predict(model, site / "images", tmp_path / "masks")
    assert is_referenced == [False] * 4


@pytest.mark.parametrize("max_queued_values", [0, 2**27])
def test_concurrent_scans_get_their_own_masks(
    model, site, tmp_path, monkeypatch, max_queued_values
):
    monkeypatch.setattr("siteadapt.commands.predict_queue._MAX_QUEUED_VALUES", max_queued_values)
    monkeypatch.setattr(Predictor, "count_workers", lambda self: 2)
    paths = siteadapt.predict(model, site / "images", tmp_path / "masks")
    assert [path.name for path in paths] == sorted(p.name for p in (site / "images").iterdir())
    loaded = siteadapt.load_model(model)
    for path in paths:
        expected = loaded.segment_image(nibabel.load(site / "images" / path.name))
        np.testing.assert_array_equal(nibabel.load(path).dataobj, expected.dataobj)


def test_corrupt_scan_fails_alone_and_resumes(model, site, tmp_path):
    data = shutil.copytree(site / "images", tmp_path / "data")
    (data / "patient01.nii.gz").write_bytes(b"broken")
    with pytest.raises(InputError, match="patient01") as error:
        siteadapt.predict(model, data, tmp_path / "masks")
    assert len(error.value.problems) == 1
    assert len(list((tmp_path / "masks").glob("*.nii.gz"))) == 3

    (tmp_path / "masks/patient00.nii.gz").write_bytes(b"corrected by the user")
    shutil.copy(site / "images/patient01.nii.gz", data)
    assert all(path.exists() for path in siteadapt.predict(model, data, tmp_path / "masks"))
    assert (tmp_path / "masks/patient00.nii.gz").read_bytes() == b"corrected by the user"


def test_changed_scan_invalidates_its_mask(model, tmp_path):
    data = write_site(tmp_path / "data", case_count=1)
    siteadapt.predict(model, data, tmp_path / "masks")
    write_case(data, "patient00", np.float32(np.indices((9, 9, 9))[0]))
    with pytest.raises(InputError, match="as it is now"):
        siteadapt.predict(model, data, tmp_path / "masks")


@pytest.mark.parametrize("directory", ["images", "labels"])
def test_input_files_are_not_overwritten(model, site, directory):
    with pytest.raises(InputError, match="exists already"):
        siteadapt.predict(model, site, site / directory)


def test_ensemble_averages_probabilities(model, site, tmp_path):
    other = siteadapt.train_source(site, tmp_path / "other", steps=2, config="2d")

    def predict_probabilities(name, first, **options):
        scan = site / "images/patient00.nii.gz"
        (mask,) = siteadapt.predict(first, scan, tmp_path / name, probabilities=True, **options)
        probabilities = np.load(mask.with_name("patient00.npz"))["probabilities"]
        assert np.array_equal(probabilities.argmax(0), read_array(mask).T)
        return probabilities

    single = predict_probabilities("a", model)
    (streamed,) = siteadapt.predict(
        model, site / "images/patient00.nii.gz", tmp_path / "e", with_models=[other]
    )
    assert np.array_equal(
        read_array(streamed).T, predict_probabilities("f", model, with_models=[other]).argmax(0)
    )
    np.testing.assert_allclose(
        predict_probabilities("c", model, with_models=[other]),
        (single + predict_probabilities("b", other)) / 2,
        atol=1e-6,
    )
    assert not np.allclose(predict_probabilities("d", model, mirror=True), single)


def test_out_of_memory_error_names_each_scan(model, site, tmp_path, monkeypatch):
    monkeypatch.setattr(Predictor, "prepare_prediction", lambda *_: torch.empty(2**58))
    with pytest.raises(InputError, match="more memory") as error:
        siteadapt.predict(model, site, tmp_path)
    assert len(error.value.problems) == 4


def test_invalid_fold_is_refused(model, site, tmp_path):
    with pytest.raises(InputError, match="--folds"):
        siteadapt.predict(model, site, tmp_path, folds=[1])
