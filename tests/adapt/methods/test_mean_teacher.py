import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from siteadapt.adaptation.methods.adaptation_data import (
    AdaptationData,
    ReferenceScan,
    ReferenceSite,
)
from siteadapt.adaptation.methods.mean_teacher.method import MeanTeacher, MeanTeacherOptions
from siteadapt.adaptation.methods.mean_teacher.teacher import compute_reference_weight
from siteadapt.planner.data.labels import IGNORE_INDEX
from siteadapt.planner.networks.build import build_network, copy_weights
from siteadapt.planner.planning.profile import SourceProfile
from siteadapt.planner.reference.reference import Reference
from siteadapt.planner.runtime.device import Device
from siteadapt.planner.training.learner import Learner
from siteadapt.planner.training.loop import run_training_step
from siteadapt.planner.training.method import StepContext
from siteadapt.planner.training.optimisers import compute_gaussian_ramp
from tests.tiny import make_ball_mask, make_cached_volume, make_plain_labels, make_tiny_plan

CPU = Device(torch.device("cpu"), torch.float32)
PLAN, LABELS = make_tiny_plan(), make_plain_labels()
MASK = make_ball_mask((6, 14, 14), (3, 6, 8), 4)
PROFILE = SourceProfile(None, (False,), (MASK.sum(),), (1.0,), (True,), (True,))


def make_constant_network(predicts_foreground):
    network = build_network(PLAN, LABELS)
    with torch.no_grad():
        network.heads[0].bias[1] = 99 if predicts_foreground else -99
    return network


def make_method(source, reference_logit):
    target = make_cached_volume(1 + MASK[None])
    logits = torch.tensor([0.0, reference_logit]).view(2, 1, 1, 1).expand(2, 3, 4, 4)
    sites = [ReferenceSite([ReferenceScan(target, logits)], confidence=1)]
    reference = Reference("mind", None, {})
    data = AdaptationData(PLAN, LABELS, PROFILE, source, [[target]], (), reference, sites)
    return MeanTeacher(data, MeanTeacherOptions())


def test_reference_weight_grows_with_disagreement_and_confidence():
    data = make_method([], 0).data
    (site,) = data.reference_sites
    weights = [compute_reference_weight(data, site, each) for each in (0, 0.3, 0.8)]
    assert 1 > weights[0] > 0.9 > weights[1] > weights[2] == 0.5
    assert compute_reference_weight(data, replace(site, confidence=0.7), 0.3) < 0.2
    dependent = replace(data, reference=replace(data.reference, is_independent=False))
    assert compute_reference_weight(dependent, site, 0) == 0


def test_gaussian_ramp():
    assert [compute_gaussian_ramp(fraction) for fraction in (0, 1, 3)] == pytest.approx(
        [math.exp(-5), 1, 1]
    )


def test_batch_pairs_labels_with_domains_and_ignores_padding():
    source = make_cached_volume(np.ones((1, *MASK.shape)), np.zeros(MASK.shape))
    method = make_method([source], reference_logit=9)
    network = make_constant_network(predicts_foreground=True)
    for seed in range(10):
        step = StepContext(network, network, CPU, 0, np.random.default_rng(seed))
        method.prepare_step(step)
        batch = method.sample_batch(step)
        is_labelled = batch.pseudo_labels != IGNORE_INDEX
        assert (batch.labels == 0).all() and (batch.pseudo_labels[is_labelled] == 1).all()
        padding = batch.images[len(batch.labels) :, 0] == 0
        assert padding.any() and not (padding & is_labelled).any()


def test_empty_pseudo_labels_skip_update_and_warn(caplog):
    method = make_method([], reference_logit=-9)
    learner = Learner(make_constant_network(predicts_foreground=False), method, PLAN.training, CPU)
    before = copy_weights(learner.network)
    step = StepContext(learner.network, learner.ema_network, CPU, 0.99, np.random.default_rng(0))
    run_training_step(step, method, learner, PLAN.training, step_fraction=0.1)
    torch.testing.assert_close(copy_weights(learner.ema_network), before, rtol=0, atol=0)
    assert "1 of 1 target scans are empty" in caplog.text
