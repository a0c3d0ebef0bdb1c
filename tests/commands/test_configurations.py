"""Each configuration and kind of label, from training through adaptation to a mask."""

import json
import shutil

import numpy as np
import pytest
from scipy import ndimage

import siteadapt
from siteadapt.planner.model.storage import load_model
from tests.tiny import compute_foreground_dice, read_array, write_site


def convert_to_nnunet_dataset(site, description):
    (site / "images").rename(site / "imagesTr")
    (site / "labels").rename(site / "labelsTr")
    for path in list((site / "imagesTr").iterdir()):
        path.rename(path.with_name(path.name.replace(".nii", "_0000.nii")))
    common = {"channel_names": {"0": "MR"}, "numTraining": 4, "file_ending": ".nii.gz"}
    (site / "dataset.json").write_text(json.dumps(common | description))
    return site


def adapt_and_predict(model, source, target, tmp_path):
    adapted = siteadapt.adapt(
        model, target, tmp_path / "adapted", source=source, steps=3, settings={"guard": False}
    )
    before, after = load_model(model), load_model(adapted)
    for old, new in zip(
        before.members[0].iterate_stages(), after.members[0].iterate_stages(), strict=True
    ):
        for first, second in zip(old.folds, new.folds, strict=True):
            assert not first["heads.0.weight"].equal(second["heads.0.weight"])
    mask = siteadapt.predict(adapted, target, tmp_path / "masks")[0]
    return read_array(mask), read_array(target / "labels" / mask.name)


def test_nested_regions(plan_file, other_site, tmp_path):
    site = write_site(
        tmp_path / "d", make_label=lambda ball: np.uint8(ball) + ndimage.binary_erosion(ball)
    )
    labels = {"background": 0, "whole": [1, 2], "core": 2}
    convert_to_nnunet_dataset(site, {"labels": labels, "regions_class_order": [1, 2]})
    model = siteadapt.train_source(site, tmp_path / "m", steps=200, plan=plan_file)
    mask, reference = adapt_and_predict(model, site, other_site, tmp_path)
    assert (
        compute_foreground_dice(mask, reference) > 0.75
        and compute_foreground_dice(mask == 2, ndimage.binary_erosion(reference)) > 0.5
    )


def test_sparse_annotation(plan_file, other_site, tmp_path):
    def label_every_third_slice(ball):
        return np.uint8(np.where(np.arange(ball.shape[2]) % 3, 2, ball))

    site = write_site(tmp_path / "d", make_label=label_every_third_slice)
    convert_to_nnunet_dataset(site, {"labels": {"background": 0, "ball": 1, "ignore": 2}})
    model = siteadapt.train_source(site, tmp_path / "m", steps=150, plan=plan_file)
    mask, reference = adapt_and_predict(model, site, other_site, tmp_path)
    assert mask.max() == 1 and compute_foreground_dice(mask, reference) > 0.75


def test_cascade_with_small_memory_budget(tmp_path):
    site = write_site(tmp_path / "d", case_count=2, shape=(32, 32, 24))
    target = write_site(tmp_path / "t", case_count=1, seed=1, shape=(32, 32, 24))
    options = {"config": "3d_cascade_fullres", "gpu_memory": 0.008}
    model = siteadapt.train_source(site, tmp_path / "m", steps=40, **options)
    low, full = load_model(model).members[0].iterate_stages()
    assert len(low.folds) == 2 and low.plan.preprocessing.spacing[0] > 1.1
    assert full.folds[0]["encoder.0.0.conv.weight"].shape[1] == 2
    assert compute_foreground_dice(*adapt_and_predict(model, site, target, tmp_path)) > 0.8


def test_select_uses_splits_file(site, other_site, tmp_path):
    data = shutil.copytree(site, tmp_path / "d")
    first, second = ["patient00", "patient01"], ["patient02", "patient03"]
    folds = [{"train": first, "val": second}, {"train": second, "val": first}]
    (data / "splits_final.json").write_text(json.dumps(folds))
    rows = siteadapt.select(data, tmp_path / "m", steps=25)
    assert [row.candidate for row in rows[:3]] == ["2d", "3d_fullres", "2d + 3d_fullres"]
    (best,) = (row for row in rows if row.chosen)
    assert best.dice == max(row.dice for row in rows) > 0.7
    model = load_model(tmp_path / "m")
    assert " + ".join(member.plan.configuration for member in model.members) == best.candidate
    assert len(model.members[0].folds) == 2
    assert (
        compute_foreground_dice(*adapt_and_predict(tmp_path / "m", data, other_site, tmp_path))
        > 0.7
    )


def test_select_needs_two_subjects(tmp_path):
    with pytest.raises(siteadapt.InputError, match="second subject"):
        siteadapt.select(write_site(tmp_path / "d", case_count=1), tmp_path / "m", steps=1)
