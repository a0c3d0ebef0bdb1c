import shutil

import numpy as np
import pytest

from siteadapt.commands.evaluate import evaluate
from siteadapt.planner.data import loading
from siteadapt.planner.inference.predictor import Predictor
from siteadapt.planner.runtime.errors import InputError
from tests.adapt.evaluation.models import save_model_with_history
from tests.adapt.evaluation.scans import make_bar_mask, read_rows, save_case


@pytest.fixture
def predicted_names(monkeypatch):
    """Make every model mark the bright voxels, and list the scans that it is asked about."""
    names = []

    def predict_mask(self, image, name):
        names.append(name)
        return image.replace_array(self.labels.decode_mask((image.array > 50).astype(np.uint8)))

    monkeypatch.setattr(Predictor, "predict_mask", predict_mask)
    return names


def test_headline_uses_cases_unseen_by_all_models(tmp_path, predicted_names):
    site = tmp_path / "site"
    trained_path = save_case(site, "sub-1_ses-1", make_bar_mask(8), seed=0)
    save_case(site, "sub-1_ses-2", make_bar_mask(8), seed=1)
    adapted_path = save_case(site, "sub-2", make_bar_mask(8), seed=2)
    save_case(site, "sub-3", make_bar_mask(8), seed=3, bright_mask=make_bar_mask(4))
    renamed = shutil.copy(trained_path, tmp_path / "under another name.nii.gz")
    models = [
        save_model_with_history(tmp_path / "before/model", trained_paths=[renamed]),
        save_model_with_history(
            tmp_path / "after/model",
            trained_paths=[renamed],
            adapted_paths=[adapted_path],
            values=[255],
        ),
    ]
    evaluation = evaluate(models, site, tmp_path / "out")
    assert [row.role for row in evaluation.rows] == [
        *("trained", "trained", "unseen", "unseen"),
        *("trained", "trained", "adapted", "unseen"),
    ]
    summary = evaluation.summary
    assert [(item.model, item.cases, item.dice) for item in summary.headline] == [
        ("before/model", 1, 2 / 3),
        ("after/model", 1, 2 / 3),
    ]
    assert summary.select(role="adapted")["before/model"].own_roles == {"unseen": 1}
    assert "reported separately for all models" in evaluation.report.read_text()


def test_unlabelled_training_scan_marks_subject_trained(tmp_path, predicted_names):
    trained_path = save_case(
        tmp_path / "site", "sub-1_ses-1", None, seed=0, bright_mask=make_bar_mask(8)
    )
    save_case(tmp_path / "site", "sub-1_ses-2", make_bar_mask(8), seed=1)
    model = save_model_with_history(tmp_path / "model", trained_paths=[trained_path])
    evaluation = evaluate(model, tmp_path / "site", tmp_path / "out")
    assert [(row.case, row.role) for row in evaluation.rows] == [("sub-1_ses-2", "trained")]
    assert evaluation.summary.unlabelled == ("site/sub-1_ses-1",)
    assert evaluation.summary.headline == ()


def test_unknown_reference_values_are_reported(tmp_path, predicted_names, caplog):
    save_case(tmp_path / "site", "a", make_bar_mask(8) + make_bar_mask(4), seed=0)
    evaluation = evaluate(
        save_model_with_history(tmp_path / "model"), tmp_path / "site", tmp_path / "out"
    )
    assert evaluation.rows[0].reference_voxels == 16
    for text in (caplog.text, evaluation.report.read_text()):
        assert "does not know (2) in site/a" in text


def test_resume_reuses_results_and_deletes_images(tmp_path, predicted_names):
    for seed in range(5):
        save_case(
            tmp_path / "site",
            f"case{seed}",
            make_bar_mask(8),
            seed,
            bright_mask=make_bar_mask(3 + seed),
        )
    arguments = (save_model_with_history(tmp_path / "model"), tmp_path / "site", tmp_path / "out")
    predict_mask = Predictor.predict_mask

    def predict_or_interrupt(self, image, name):
        if "case3" in name:
            raise KeyboardInterrupt
        return predict_mask(self, image, name)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Predictor, "predict_mask", predict_or_interrupt)
        evaluate(*arguments)
    next((tmp_path / "out").rglob("0.result.json")).write_text("damaged")
    resumed = evaluate(*arguments)
    assert len(predicted_names) == 5 + 1
    assert not list((tmp_path / "out").rglob("*.pictures.json"))
    assert resumed.rows == evaluate(*arguments[:2], tmp_path / "uninterrupted").rows


def test_corrupt_case_and_incompatible_model_keep_other_results(tmp_path):
    save_case(tmp_path / "site", "valid", make_bar_mask(8), seed=0)
    save_case(tmp_path / "site", "broken", make_bar_mask(8), seed=1).write_bytes(b"no scan")
    models = [
        save_model_with_history(tmp_path / "compatible"),
        save_model_with_history(tmp_path / "incompatible", channel_count=2),
    ]
    with pytest.raises(InputError, match=r"(?s)broken.*the model takes 2"):
        evaluate(models, tmp_path / "site", tmp_path / "out")
    compatible, incompatible = read_rows(tmp_path / "out/cases.csv")
    assert compatible["case"] == incompatible["case"] == "valid"
    assert compatible["outcome"] != incompatible["outcome"] == "no_prediction"


def test_models_with_different_labels_raise(tmp_path):
    save_case(tmp_path / "site", "a", make_bar_mask(8), seed=0)
    models = [
        save_model_with_history(tmp_path / "one"),
        save_model_with_history(tmp_path / "two", values=(1, 2)),
    ]
    with pytest.raises(InputError, match="other structures"):
        evaluate(models, tmp_path / "site", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_each_image_is_read_once(tmp_path, monkeypatch):
    mask = make_bar_mask(8)
    paths = [
        save_case(tmp_path / "site", name, label, seed, bright_mask=mask)
        for seed, (name, label) in enumerate({"a": mask, "b": mask, "c": None}.items())
    ]
    models = [save_model_with_history(tmp_path / name, trained_paths=paths[:1]) for name in "xy"]
    read_paths, read_image = [], loading.read_image
    monkeypatch.setattr(
        loading,
        "read_image",
        lambda files, *args: read_paths.extend(files) or read_image(files, *args),
    )
    evaluation = evaluate(models, paths, tmp_path / "out")
    assert read_paths == paths
    assert evaluation.to_dataframe()["role"].tolist() == ["trained", "unseen"] * 2
    assert [estimate.cases for estimate in evaluation.summary.estimates] == [1, 1]
