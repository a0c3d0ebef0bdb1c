import shutil

import numpy as np
import pytest

from siteadapt import adapt, check, evaluate, predict, train_source
from siteadapt.planner.runtime.errors import InputError
from tests.tiny import make_ball_mask, write_case

MASK = make_ball_mask((16, 16, 12), (8, 8, 6), 4).astype(np.uint8)


def make_image(seed):
    return (1 + MASK + np.random.default_rng(seed).normal(0, 0.1, MASK.shape)).astype(np.float32)


def write_cases(site, seeds):
    for name, seed in seeds.items():
        write_case(site, name, make_image(seed), MASK)
    return site


def get_roles(model, site):
    evaluation = evaluate(model, site, site.parent / "out")
    return {row.case: row.role for row in evaluation.rows}, " ".join(evaluation.summary.notes)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    root = tmp_path_factory.mktemp("roles")
    site = write_cases(root / "basel", {f"sub-0{index}_ses-1": index for index in range(3)})
    return train_source(site, root / "model", steps=1)


@pytest.mark.parametrize("site_name", ["basel", "later"])
def test_later_session_of_training_subject_is_trained(model, tmp_path, site_name):
    site = write_cases(tmp_path / site_name, {"sub-00_ses-2": 10, "sub-09_ses-2": 11})
    roles, notes = get_roles(model, site)
    assert roles == {"sub-00_ses-2": "trained", "sub-09_ses-2": "unseen"}
    assert "the same people and are reported separately" in notes
    assert "not checked" not in notes


@pytest.mark.parametrize("names", [("sub-00_ses-1", "sub-01_ses-2"), ("sub-00", "sub-01")])
def test_site_with_same_numbering_is_unseen(model, tmp_path, names):
    site = write_cases(tmp_path / "bern", dict(zip(names, (10, 11), strict=True)))
    roles, notes = get_roles(model, site)
    assert set(roles.values()) == {"unseen"}
    assert "the same numbering" in notes


def test_near_copy_is_trained_and_missing_record_is_noted(model, tmp_path):
    site = tmp_path / "first/site"
    write_case(site, "copy", (make_image(0)[1:] * 1000).astype(np.uint16), MASK[1:])
    assert get_roles(model, site)[0] == {"copy": "trained"}
    moved = shutil.copytree(model, tmp_path / "model")
    assert "not checked" in get_roles(moved, shutil.copytree(site, tmp_path / "second/site"))[1]


def test_adapted_model_inherits_subject_record(model, tmp_path):
    target = write_cases(tmp_path / "bern", {"p7_ses-1": 20, "p8_ses-1": 21})
    adapted = adapt(model, target, tmp_path / "adapted", source_free=True, steps=1, report=False)
    site = write_cases(tmp_path / "later", {"p7_ses-2": 22, "sub-00_ses-2": 23})
    roles, notes = get_roles(adapted, site)
    assert roles == {"p7_ses-2": "adapted", "sub-00_ses-2": "trained"}
    assert "not checked" not in notes


def test_subject_record_permissions_and_rewrite(model):
    path = model.with_name("model-subjects.json")
    expected = path.read_text()
    assert path.stat().st_mode & 0o777 == 0o600
    path.write_text("{}")
    train_source(model.with_name("basel"), model, steps=1)
    assert path.read_text() == "{}"
    path.unlink()
    train_source(model.with_name("basel"), model, steps=1)
    assert path.read_text() == expected


def test_mask_as_input_image_raises(model, tmp_path):
    write_case(tmp_path / "site", "liver", MASK)
    assert not check(tmp_path / "site").problems
    with pytest.raises(InputError, match="looks like a mask"):
        predict(model, tmp_path / "site", tmp_path / "out")
    write_case(tmp_path / "site", "ct", make_image(0))
    (problem,) = check(tmp_path / "site").problems
    assert problem.subject.endswith("liver.nii.gz")
