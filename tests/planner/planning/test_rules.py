import json
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import siteadapt
from siteadapt.planner.planning.budget import BudgetPlanner, StepBudget, Throughput
from siteadapt.planner.planning.fingerprint import (
    DatasetContents,
    Fingerprint,
    ForegroundIntensities,
)
from siteadapt.planner.planning.memory import MemoryBudget
from siteadapt.planner.planning.nnunet_plans import make_nnunet_plans
from siteadapt.planner.planning.rules import compute_target_spacing, compute_topology
from tests.tiny import make_plain_labels

INTENSITIES = (ForegroundIntensities(80, 75, 30, -200, 900, -50, 210),)
CONTENTS = DatasetContents(("MR",), make_plain_labels(2), cases=260)

spacings = st.tuples(*[st.floats(0.2, 8)] * 3)
shapes = st.tuples(*[st.integers(1, 400)] * 3)


def make_fingerprint(spacing, shape, **fields):
    return Fingerprint((spacing,), (shape,), 1.0, INTENSITIES, **fields)


def test_coarse_axis_is_pooled_last():
    topology = compute_topology(np.array([4.0, 1, 1]), np.array([18, 60, 64]))
    assert topology.strides == ((1, 1, 1), (1, 2, 2), (1, 2, 2), (2, 2, 2), (2, 2, 2))
    assert topology.kernels == ((1, 3, 3), (1, 3, 3), (3, 3, 3), (3, 3, 3), (3, 3, 3))
    assert topology.patch == (20, 64, 64)


def test_anisotropic_spacing_uses_tenth_percentile():
    case_spacings = tuple((float(thickness), 0.5, 0.5) for thickness in range(2, 13))
    target_spacing = compute_target_spacing(
        Fingerprint(case_spacings, ((20, 300, 300),) * 11, 1.0, INTENSITIES)
    )
    assert target_spacing.tolist() == [3, 0.5, 0.5]


def test_batch_is_capped_by_dataset_size():
    plans = make_nnunet_plans(make_fingerprint((1, 1, 1), (36, 48, 34)), CONTENTS, MemoryBudget())
    assert list(plans) == ["2d", "3d_fullres"]
    assert plans["3d_fullres"].patch == (40, 48, 40)
    assert plans["3d_fullres"].training.batch == round(36 * 48 * 34 * 260 / 20 / (40 * 48 * 40))


def test_large_ct_uses_cascade_and_clipping():
    ct_contents = DatasetContents(("ct",), make_plain_labels(2), cases=100)
    plans = make_nnunet_plans(
        make_fingerprint((1, 1, 1), (500, 500, 500)), ct_contents, MemoryBudget()
    )
    assert plans["3d_cascade_fullres"].patch == plans["3d_fullres"].patch == (128, 128, 128)
    assert 128**3 / math.prod(500 / s for s in plans["3d_lowres"].preprocessing.spacing) >= 0.25
    assert plans["2d"].preprocessing.normalisation[0].clip == (-50, 210)


def test_patch_grows_with_memory():
    large_fingerprint = make_fingerprint((1, 1, 1), (400, 400, 400))
    for memory_budgets in (
        [MemoryBudget(None, gb) for gb in (2, 8, 24)],
        map(MemoryBudget, ("M", "L", "XL")),
    ):
        plans = [
            make_nnunet_plans(large_fingerprint, CONTENTS, memory)["3d_fullres"]
            for memory in memory_budgets
        ]
        small, middle, big = (math.prod(plan.patch) for plan in plans)
        assert small < middle < big
    assert plans[0].network.encoder_depths == (1, 3, 4, 6, 6, 6)


@settings(max_examples=25)
@given(spacings, shapes, st.sampled_from([1, 300, 3000, 100_000]))
def test_budgeted_plan_fits_step_budget(spacing, shape, steps):
    budget = StepBudget(steps)
    fingerprint = make_fingerprint(spacing, shape, thickness=(20, 20, 20))
    planner = BudgetPlanner(fingerprint, CONTENTS, budget, MemoryBudget())
    plan = planner.make_plan(planner.choose_default_configuration())
    # Rounding a batch of 2.5 patches up to 3 is the largest excess.
    assert plan.training.batch * math.prod(plan.patch) <= 1.2 * planner.voxels_per_step + 1
    assert all(plan.reasons.values())


@settings(max_examples=25)
@given(spacings, shapes, st.sampled_from([0.5, 8]))
def test_nnunet_plan_fits_memory(spacing, shape, gigabytes):
    memory = MemoryBudget(None, gigabytes)
    for plan in make_nnunet_plans(make_fingerprint(spacing, shape), CONTENTS, memory).values():
        assert memory.can_fit_patch(plan.network, plan.patch, CONTENTS.label_count)


@given(st.floats(1e3, 1e13), st.floats(1, 10), st.sampled_from([0, 0.025]))
def test_longer_budget_has_more_and_larger_steps(work, factor, min_step_seconds):
    throughput = Throughput(1e8, min_step_seconds)
    short, long = (throughput.compute_step_budget(work * each / 1e8) for each in (1, factor))
    assert long.steps >= short.steps and long.work_per_step >= short.work_per_step
    assert short.steps * short.work_per_step == pytest.approx(work, abs=short.work_per_step)


def test_fast_gpu_plans_full_resolution_and_then_a_residual_encoder():
    fingerprint = make_fingerprint((1, 0.77, 0.77), (482, 512, 512), thickness=(30, 30, 30))

    def make_plan(minutes, gigabytes=60):
        budget = Throughput(1e8, 0.025).compute_step_budget(60 * minutes)
        planner = BudgetPlanner(fingerprint, CONTENTS, budget, MemoryBudget(None, gigabytes))
        return planner.make_plan(planner.choose_default_configuration())

    short, hour, night = make_plan(5), make_plan(60), make_plan(600)
    assert (short.configuration, hour.configuration) == ("3d_lowres", "3d_fullres")
    assert math.prod(night.patch) > math.prod(hour.patch) == 128**3
    assert night.network.residual and not hour.network.residual
    small = make_plan(600, gigabytes=6)
    assert MemoryBudget(None, 6).can_fit_patch(small.network, small.patch, CONTENTS.label_count)


def test_thin_structures_limit_spacing():
    def make_plan(thickness):
        fingerprint = make_fingerprint((1, 1, 1), (200, 200, 200), thickness=(thickness,) * 3)
        planner = BudgetPlanner(fingerprint, CONTENTS, StepBudget(2000), MemoryBudget())
        return planner.make_plan(planner.choose_default_configuration())

    assert make_plan(3).preprocessing.spacing == (1, 1, 1)
    assert make_plan(24).configuration == "3d_lowres"
    assert make_plan(24).preprocessing.spacing == pytest.approx((3, 3, 3), rel=0.03)


def test_plans_match_nnunet(request, tmp_path):
    path = request.config.getoption("--nnunet-plans") or Path(__file__).with_name(
        "nnunet_plans.json"
    )
    for case in json.loads(path.read_bytes()):
        directory = tmp_path / case["name"]
        directory.mkdir()
        (directory / "dataset.json").write_text(json.dumps(case["input"]["dataset_json"]))
        (directory / "dataset_fingerprint.json").write_text(
            json.dumps(case["input"]["fingerprint"])
        )
        siteadapt.plan(
            directory, like_nnunet=True, out=directory / "plans.json", **case.get("options", {})
        )
        actual_plans, expected_plans = (
            json.loads((directory / "plans.json").read_bytes()),
            case["expected"],
        )
        assert actual_plans["transpose_forward"] == expected_plans["transpose_forward"]
        assert actual_plans["configurations"].keys() == expected_plans["configurations"].keys()
        for name, expected in expected_plans["configurations"].items():
            entry = actual_plans["configurations"][name]
            entry |= entry.get("architecture", {}).get("arch_kwargs", {})
            for key, value in expected.items():
                expected_value = pytest.approx(value, rel=1e-6) if key == "spacing" else value
                assert entry[key] == expected_value, (case["name"], name, key)
