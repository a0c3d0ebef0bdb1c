"""Merging models with random weights, whose expected mean is known."""

from dataclasses import replace

import pytest
import torch

import siteadapt
from siteadapt import InputError
from siteadapt.planner.model.calibration import Calibration, FeatureStatistics
from siteadapt.planner.model.history import HistoryEvent
from siteadapt.planner.model.storage import compute_model_digest, load_model, save_model
from siteadapt.planner.networks.build import copy_weights
from siteadapt.planner.planning.plan import InstanceConfig
from siteadapt.planner.reference.reference import Blend, Reference, StackGeometry, build_head
from tests.planner.interop.samples import make_class_labels, make_model, make_plan

PARENT = make_model()
GEOMETRY = StackGeometry(28, None, 1.0, 4)
HEAD = copy_weights(build_head("mind", GEOMETRY, PARENT.labels))
REFERENCE = Reference("mind", GEOMETRY, HEAD, origin="parent")


def offset_weights(weights, offset):
    return {name: tensor + offset for name, tensor in weights.items()}


def offset_member(member, offset):
    folds = tuple(offset_weights(fold, offset) for fold in member.folds)
    previous = member.previous and offset_member(member.previous, offset)
    return replace(member, folds=folds, previous=previous)


def make_adapted(offset, parent=PARENT, parents=("parent",), details=None, **changes):
    event = HistoryEvent("adapt", details or {}, adapted=(f"scan {offset}",), parents=parents)
    members = tuple(offset_member(member, offset) for member in parent.members)
    return replace(parent, members=members, history=(*parent.history, event), **changes)


@pytest.fixture
def save_models(tmp_path):
    def save_models(*models):
        paths = [tmp_path / f"site-{index}" for index in range(len(models))]
        for model, path in zip(models, paths, strict=True):
            save_model(model, path)
        return paths

    return save_models


@pytest.fixture
def merge_models(save_models, tmp_path):
    return lambda *models: load_model(
        siteadapt.merge_models(save_models(*models), tmp_path / "out")
    )


def test_every_member_stage_and_fold_is_averaged(merge_models):
    cascade = make_model(make_plan("3d_cascade_fullres"), fold_count=2)
    parent = replace(cascade, members=cascade.members + make_model(make_plan("2d")).members)
    merged = merge_models(*(make_adapted(offset, parent) for offset in (1, 2, 6)))
    assert [stage.plan for stage in merged.stages] == [stage.plan for stage in parent.stages]
    torch.testing.assert_close(
        [stage.folds for stage in merged.stages],
        [offset_member(stage, 3).folds for stage in parent.stages],
    )
    assert {merged.get_scan_role(f"scan {offset}") for offset in (1, 2, 6)} == {"adapted"}


def test_order_and_note_do_not_change_checksum(save_models, tmp_path):
    paths = save_models(*map(make_adapted, (0.1, 0.7, 1e-4)))
    first = siteadapt.merge_models(paths, tmp_path / "first")
    second = siteadapt.merge_models(paths[::-1], tmp_path / "second", note="Round 1")
    assert compute_model_digest(first) == compute_model_digest(second)
    assert siteadapt.merge_models(paths[::-1], first) == first
    with pytest.raises(InputError, match="other models"):
        siteadapt.merge_models(paths[:2], first)
    assert not list(tmp_path.glob("*-subjects.json"))


def test_model_reverted_by_guard_counts_as_parent(merge_models, caplog):
    merged = merge_models(make_adapted(0, details={"guard": "reverted"}), make_adapted(2))
    torch.testing.assert_close(merged.members[0].folds, make_adapted(1).members[0].folds)
    assert "site-0 has its parent's weights" in caplog.text


def test_image_scaling_and_longest_objects_are_kept(merge_models, caplog):
    plan = replace(make_plan("2d"), objects=InstanceConfig("boundary", 10, 1, 0))
    parent = make_model(plan, replace(make_class_labels(1), instances=True))
    plans = [
        replace(plan, objects=replace(plan.objects, length=25)),
        replace(plan, preprocessing=replace(plan.preprocessing, image_side=64)),
    ]
    parents = [replace(parent, members=(replace(parent.members[0], plan=p),)) for p in plans]
    merged_plan = merge_models(*map(make_adapted, (1, 2), parents)).members[0].plan
    assert (merged_plan.objects.length, merged_plan.preprocessing.image_side) == (25, 64)
    assert "site-0" in caplog.text


def test_feature_statistics_are_pooled(merge_models):
    calibrations = [Calibration({}, 3, 9, FeatureStatistics((m,), (4.0,))) for m in (0.0, 6.0)]
    merged = merge_models(*(make_adapted(1, calibration=each) for each in calibrations))
    assert merged.calibration == Calibration({}, 3, 9, FeatureStatistics((3.0,), (5.0,)))


def test_heads_of_one_origin_are_averaged(merge_models):
    references = [
        replace(REFERENCE, blend=Blend(offset_weights(HEAD, 1), 0.4), corroboration=0.8),
        replace(REFERENCE, blend=Blend(offset_weights(HEAD, 3), 0.5), corroboration=0.3),
        replace(REFERENCE, head=offset_weights(HEAD, 3)),  # as after --use-labels
    ]
    merged = merge_models(*(make_adapted(1, reference=each) for each in references)).reference
    torch.testing.assert_close(merged.head, offset_weights(HEAD, 1))
    torch.testing.assert_close(merged.blend.head, offset_weights(HEAD, 2))
    assert merged.blend.weight == pytest.approx(0.3)
    assert (merged.corroboration, merged.origin) == (0.3, "parent")


def test_negligible_blend_is_dropped(merge_models):
    references = [replace(REFERENCE, blend=Blend(HEAD, 0.3)), *[REFERENCE] * 3]
    merged = merge_models(*(make_adapted(i, reference=r) for i, r in enumerate(references)))
    assert merged.reference.blend is None


def test_separately_fitted_heads_are_not_averaged(merge_models, caplog):
    shared = replace(REFERENCE, origin=None)
    separate = replace(shared, head=offset_weights(HEAD, 5), blend=Blend(HEAD, 0.9))
    references = [separate, shared, shared, None]
    merged = merge_models(*(make_adapted(i, reference=r) for i, r in enumerate(references)))
    torch.testing.assert_close(merged.reference.head, HEAD, rtol=0, atol=0)
    assert merged.reference.blend is None
    assert "site-0 was fitted separately" in caplog.text


@pytest.mark.parametrize(("origin", "is_kept"), [(None, False), ("parent", True)])
def test_head_fitted_on_own_masks_is_kept_only_if_shared(merge_models, origin, is_kept):
    dependent = replace(REFERENCE, is_independent=False, origin=origin)
    references = [replace(dependent, head=offset_weights(HEAD, i)) for i in range(2)]
    merged = merge_models(*(make_adapted(1, reference=each) for each in references))
    assert (merged.reference is not None) == is_kept


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (PARENT, "was made by train-source"),
        (make_adapted(3, parents=("other",)), "adapted from another model"),
        (make_adapted(3, make_adapted(1), parents=("child",)), "adapted from another model"),
        (make_adapted(3, parents=()), "did not record"),
        (make_adapted(3, make_model(training_seconds=5), ()), "adapted from another model"),
        (make_adapted(3, channels=("CT",)), "other channels"),
        (make_adapted(3, make_model(fold_count=2)), "other channels, structures or plans"),
        (make_adapted(float("nan")), "not finite"),
    ],
)
def test_other_model_is_refused_by_name(save_models, tmp_path, other, cause):
    paths = save_models(make_adapted(1), other, make_adapted(2))
    with pytest.raises(InputError, match=cause) as error:
        siteadapt.merge_models(paths, tmp_path / "out")
    assert [problem.subject for problem in error.value.problems] == [str(paths[1])]
    assert siteadapt.merge_models(paths[::2], tmp_path / "out").exists()


def test_repeated_and_damaged_models_are_refused_together(save_models, tmp_path):
    first, copy, damaged = save_models(*map(make_adapted, (1, 1, 2)))
    next(damaged.glob("*.safetensors")).write_bytes(b"truncated")
    with pytest.raises(InputError) as error:
        siteadapt.merge_models([first, first, copy, damaged], tmp_path / "out")
    assert [problem.cause for problem in error.value.problems] == [
        "is given twice",
        f"is the same model as {first}",
        "is damaged: its checksum differs",
    ]
    with pytest.raises(InputError, match="at least 2"):
        siteadapt.merge_models(first, tmp_path / "out")
    with pytest.raises(InputError, match="would change"):
        siteadapt.merge_models([first, damaged], first / "out")
