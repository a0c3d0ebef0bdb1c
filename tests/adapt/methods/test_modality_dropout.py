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
from siteadapt.adaptation.methods.mean_teacher.modality_dropout import (
    apply_modality_dropout,
    find_dropout_channels,
)
from siteadapt.planner.networks.build import build_network
from siteadapt.planner.planning.plan import Normalisation
from siteadapt.planner.runtime.device import Device
from siteadapt.planner.training.method import StepContext
from tests.tiny import make_cached_volume, make_plain_labels, make_tiny_plan


def make_plan(*schemes, orientation="SAR"):
    plan, schemes = make_tiny_plan(), tuple(Normalisation(s, clip=(0, 1)) for s in schemes)
    preprocessing = replace(plan.preprocessing, normalisation=schemes, orientation=orientation)
    return replace(plan, preprocessing=preprocessing)


def test_dropout_channels_exclude_ct_and_colours():
    assert find_dropout_channels(make_plan("zscore", "ct", "zscore")) == [0, 2]
    assert find_dropout_channels(make_plan("ct", "zscore")) == []
    assert find_dropout_channels(make_plan("zscore", "zscore", "zscore", orientation=None)) == []


def test_dropped_channel_becomes_kept_channel_or_zeros():
    image, rng = torch.tensor([1.0, 9, 2]), np.random.default_rng(0)
    actual = {tuple(apply_modality_dropout(image, [0, 2], rng).tolist()) for _ in range(300)}
    assert actual == {(1, 9, 2), (1, 9, 1), (2, 9, 2), (1, 9, 0), (0, 9, 2)}


@pytest.mark.parametrize("stand_ins", [True, False])
def test_dropout_applies_to_both_domains(stand_ins):
    plan, labels, rng = make_plan("zscore", "zscore"), make_plain_labels(), np.random.default_rng(0)
    source = make_cached_volume(rng.normal(size=(2, 8, 16, 16)), np.zeros((8, 16, 16)))
    target = make_cached_volume(rng.normal(size=(2, 8, 16, 16)))
    sites = [ReferenceSite([ReferenceScan(target, torch.zeros(2, 8, 4, 4))], confidence=1)]
    data = AdaptationData(plan, labels, None, [source], [[target]], reference_sites=sites)
    method = MeanTeacher(data, MeanTeacherOptions(correction=False, stand_ins=stand_ins))
    network = build_network(plan, labels)
    step = StepContext(network, network, Device(torch.device("cpu"), torch.float32), 0, rng)
    method.prepare_step(step)
    images = torch.stack([method.sample_batch(step).images for _ in range(30)])
    is_copied = (images[:, :, 0] == images[:, :, 1]).flatten(2).all(2)
    assert is_copied.any(0).tolist() == [stand_ins] * 4
