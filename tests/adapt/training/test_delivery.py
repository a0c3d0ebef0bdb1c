import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import siteadapt
from siteadapt.adaptation.training.inputs import read_inputs
from siteadapt.adaptation.training.retuning import match_resolution
from siteadapt.adaptation.training.schedule import split_target
from siteadapt.planner.io.grids import make_unpositioned_scan
from siteadapt.planner.model.storage import load_model
from siteadapt.planner.planning.image_statistics import ImageStatistics
from siteadapt.planner.preprocessing.spatial_transform import SpatialTransform
from siteadapt.planner.reference.reference import Reference, StackGeometry
from siteadapt.planner.training import loop
from tests.tiny import compute_foreground_dice, make_tiny_plan, read_array, write_case, write_site


def read_site_report(model):
    report = json.loads(model.with_name(f"{model.name}-report.json").read_text())
    (site,) = report["sites"].values()
    return site


def read_network_weights(model):
    return load_model(model).members[0].folds[0]


@pytest.mark.parametrize("guard", [True, False])
def test_harmful_weights_are_not_delivered(model, site, other_site, tmp_path, monkeypatch, guard):
    def run_harmful_step(step, *others):
        step.ema_network.heads[0].bias.data[1] = -999
        return 0.0

    monkeypatch.setattr(loop, "run_training_step", run_harmful_step)
    adapted = siteadapt.adapt(
        model, other_site, tmp_path / "m", source=site, steps=2, settings={"guard": guard}
    )
    biases = (read_network_weights(each)["heads.0.bias"] for each in (adapted, model))
    assert torch.equal(*biases) == guard
    assert load_model(adapted).history[-1].details["guard"] == ("reverted" if guard else None)
    assert ("kept the weights" in (tmp_path / "m-report.html").read_text("utf-8")) == guard
    report = read_site_report(adapted)
    assert report["verdict"] != "helped"
    assert (report["estimated_after"] == report["estimated_before"]) == guard


@pytest.fixture(scope="module")
def inverted_site(other_site, tmp_path_factory):
    directory = tmp_path_factory.mktemp("data") / "inverted"
    for path in (other_site / "images").iterdir():
        write_case(directory, path.name.removesuffix(".nii.gz"), 4 - read_array(path))
    return directory


def test_inverted_site_is_repaired_with_or_without_the_source(
    model, site, other_site, inverted_site, tmp_path
):
    # Adapting to the source itself changes nothing, but gives the model an independent head.
    headed = siteadapt.adapt(model, other_site, tmp_path / "headed", source=site, steps=60)
    assert load_model(headed).reference.is_independent
    adapted = siteadapt.adapt(headed, inverted_site, tmp_path / "m", source_free=True, steps=80)
    torch.testing.assert_close(*(load_model(each).reference.head for each in (headed, adapted)))
    scores = [
        np.mean(
            [
                compute_foreground_dice(
                    read_array(mask), read_array(other_site / "labels" / mask.name)
                )
                for mask in siteadapt.predict(each, inverted_site, tmp_path / f"masks-{each.name}")
            ]
        )
        for each in (headed, adapted)
    ]
    assert scores[0] < 0.5 and scores[1] > 0.75
    assert read_site_report(adapted)["verdict"] == "helped"


def test_head_from_own_masks_never_reports_helped(model, inverted_site, tmp_path):
    adapted = siteadapt.adapt(model, inverted_site, tmp_path / "m", source_free=True, steps=5)
    assert not load_model(adapted).reference.is_independent
    assert read_site_report(adapted)["verdict"] != "helped"


def test_deleted_json_report_is_written_again(model, site, other_site, tmp_path):
    arguments = model, other_site, tmp_path / "m"
    options = {"source": site, "steps": 2, "settings": {"guard": False}}
    expected = read_site_report(siteadapt.adapt(*arguments, **options))
    (tmp_path / "m-report.json").unlink()
    assert read_site_report(siteadapt.adapt(*arguments, **options)) == expected


@pytest.mark.parametrize(
    ("case_count", "is_cross_fitted", "is_disjoint"),
    [(4, False, False), (4, True, True), (16, False, True)],
)
def test_validation_subjects_do_not_teach(
    model, tmp_path, case_count, is_cross_fitted, is_disjoint
):
    shutil.rmtree(write_site(tmp_path / "site", case_count, seed=5) / "labels")
    inputs = read_inputs(load_model(model), tmp_path / "site", None, None, use_labels=False)
    (site,) = split_target(inputs.target, is_cross_fitted)
    assert {*site.teaching, *site.validation} == set(inputs.target)
    assert set(site.teaching).isdisjoint(site.validation) == is_disjoint


@pytest.mark.parametrize(("target_side", "expected_side"), [(36, None), (96, 32)])
def test_finer_images_are_scaled_to_the_source(model, target_side, expected_side):
    loaded, plan = load_model(model), make_tiny_plan((16, 16))
    look = ImageStatistics((1, 1, 1), (1, 32, 32), ())
    reference = Reference("mind", StackGeometry(168, None, 1, 4), {})
    loaded = replace(loaded, reference=reference, source=replace(loaded.source, look=look))
    shape = (1, target_side, target_side)
    record = SimpleNamespace(shape=shape, spacing=(1, 1, 1), pixel_size=None)
    preprocessing = match_resolution(plan, loaded, [record]).preprocessing
    assert preprocessing.image_side == expected_side
    scan = make_unpositioned_scan(np.ones((1, *shape), np.float32))
    transform = SpatialTransform.from_scan(scan, replace(preprocessing, orientation=None), "scan")
    assert transform.resizer.target_shape[1:] == (expected_side or target_side,) * 2
