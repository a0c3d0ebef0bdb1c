import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from siteadapt.adaptation.methods.adaptation_data import ReferenceScan
from siteadapt.adaptation.methods.mean_teacher.correction import (
    INTENSITY_TRANSFORMS,
    AgreementProbe,
    Correction,
    choose_correction,
    choose_scan_zoom,
)
from siteadapt.planner.data.labels import IGNORE_INDEX
from siteadapt.planner.inference.sliding_window import SlidingWindowInferer
from siteadapt.planner.planning.profile import SourceProfile
from siteadapt.planner.runtime.device import CPU, Device
from tests.tiny import make_cached_volume, make_plain_labels, make_tiny_plan

PROFILE = SourceProfile(None, (False,), (500,), (1.0,), (False,), (False,), (0.15,))
INVERTED = frozenset(["inverted"])


def make_inferer(network, plan=None):
    return SlidingWindowInferer(
        [network], plan or make_tiny_plan((48, 48)), make_plain_labels(), Device(CPU, torch.float32)
    )


def detect_ridges(images):
    """Detect bright lines of about two pixels."""
    ridges = images - functional.avg_pool2d(images, 7, 1, 3)
    return [torch.cat([torch.zeros_like(images), 4 * (ridges - 1)], dim=1)]


def make_striped_probe(width, sign=1):
    """Return a probe of lines that are `width` pixels wide, which the reference finds."""
    mask = np.broadcast_to(np.arange(48 * width) // width % 7 == 3, (1, 1, 48 * width, 48 * width))
    volume = make_cached_volume(sign * (mask - mask.mean()) / mask.std())
    logits = torch.tensor(np.concatenate([0 * mask, np.where(mask, 9, -9)]), dtype=torch.float32)
    return AgreementProbe([ReferenceScan(volume, logits)], PROFILE)


def test_source_like_site_gets_no_correction():
    correction, agreement = choose_correction(
        make_inferer(detect_ridges), make_striped_probe(2), 99
    )
    assert not correction and agreement > 0.9


@pytest.mark.parametrize("sign", [1, -1])
def test_zoom_and_inversion_are_selected(sign):
    correction, _ = choose_correction(make_inferer(detect_ridges), make_striped_probe(6, sign), 99)
    assert correction.zoom <= 0.5
    assert correction.intensity_transforms == (INVERTED if sign < 0 else frozenset())


def test_confident_masks_that_contradict_the_reference_score_low():
    def make_constant_inferer(logit):
        return make_inferer(lambda x: [torch.cat([0 * x, 0 * x + logit], dim=1)])

    probe = make_striped_probe(2)
    assert probe.compute_agreement(make_constant_inferer(-20)) == 0
    assert probe.compute_agreement(make_constant_inferer(20)) == pytest.approx(0.25, abs=0.02)


def test_zoom_is_selected_per_scan():
    inferer, site = make_inferer(detect_ridges), Correction(INVERTED)
    fine, coarse = (choose_scan_zoom(inferer, make_striped_probe(w, -1), site) for w in (2, 6))
    assert fine.zoom >= 1.9 * coarse.zoom
    assert fine.intensity_transforms == coarse.intensity_transforms == INVERTED


@given(
    st.frozensets(st.sampled_from(list(INTENSITY_TRANSFORMS))),
    st.sampled_from([0.35, 1, 2]),
    st.integers(30, 70),
)
def test_corrected_logits_are_on_input_grid(transforms, zoom, side):
    image = torch.zeros(1, 1, side, 50)
    image[..., 9:21, 30:42] = torch.linspace(1, 2, 12)
    before = image.clone()
    inferer = make_inferer(lambda x: [torch.cat([x, x.abs()], dim=1)])
    logits = torch.cat(
        list(Correction(transforms, zoom).predict_logits(inferer, image, None)), dim=1
    )[1, 0]
    assert torch.equal(image, before) and logits.shape == (side, 50)
    centre = (logits > 0.1).nonzero().float().mean(0)
    assert centre.tolist() == pytest.approx([14.5, 35.5], abs=1.2)


def test_unannotated_voxels_of_a_label_do_not_count():
    (scan,) = make_striped_probe(2).scans
    classes = np.uint8(scan.logits[1] > 0)
    classes[:, 20:] = IGNORE_INDEX
    logits = torch.stack([scan.logits[0], torch.where(torch.tensor(classes == 1), 9.0, -9.0)])
    volume = make_cached_volume(scan.volume.read_image().numpy(), classes)
    probe = AgreementProbe([ReferenceScan(volume, logits)], PROFILE)
    assert probe.compute_agreement(make_inferer(detect_ridges)) > 0.9
