import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import siteadapt
from siteadapt.planner.model.storage import load_model, save_model
from siteadapt.planner.pipeline import reference_fitting
from siteadapt.planner.reference import weights_file
from siteadapt.planner.reference.agreement import blend_logits, compute_agreement
from siteadapt.planner.reference.encoders import load_encoder
from siteadapt.planner.reference.reference import Blend, HoldoutScores, StackGeometry
from siteadapt.planner.reference.views import ViewSampler
from siteadapt.planner.runtime.device import CPU
from tests.adapt.evaluation.scans import read_rows
from tests.tiny import (
    compute_foreground_dice,
    make_ball_mask,
    make_cached_volume,
    make_plain_labels,
    read_array,
)

LABELS = make_plain_labels()


@pytest.fixture(scope="module")
def headed_model(tmp_path_factory, site, plan_file):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reference_fitting, "MIN_REFERENCE_WORK", 0)
        directory = tmp_path_factory.mktemp("models") / "headed"
        return siteadapt.train_source(site, directory, steps=120, plan=plan_file)


def make_logits(mask):
    return torch.stack([torch.zeros(mask.shape), torch.where(torch.tensor(mask), 20.0, -20.0)])


def test_short_budget_leaves_the_reference_out(model, headed_model):
    assert load_model(model).reference is None
    reference = load_model(headed_model).reference
    assert reference.encoder == "mind" and reference.holdout.reference_dice > 0.6


def test_estimates_come_from_the_reference(headed_model, other_site, tmp_path):
    loaded = load_model(headed_model)
    weights = loaded.members[0].folds[0]
    # A model that marks everything is confident, and agrees with itself under augmentation.
    broken = weights | {"heads.0.bias": torch.tensor([0.0, 99.0])}
    members = (replace(loaded.members[0], folds=(broken,)),)
    reference = replace(loaded.reference, blend=None)
    save_model(replace(loaded, members=members, reference=reference), tmp_path / "broken")
    for directory, is_good in ((headed_model, True), (tmp_path / "broken", False)):
        output_directory = tmp_path / f"masks-{is_good}"
        siteadapt.predict(directory, other_site, output_directory, quality=True)
        for row in read_rows(output_directory / "quality.csv"):
            assert (float(row["estimated_dice"]) > 0.5) == is_good
            assert is_good or "disagrees with the reference model" in row["reason"]


def test_weak_reference_gives_no_estimate(headed_model, site, tmp_path):
    loaded = load_model(headed_model)
    head = loaded.reference.head | {"classifier.bias": torch.tensor([20.0, 0.0])}
    weak = replace(loaded.reference, head=head, holdout=HoldoutScores(0.1, 0.1, 0.9), blend=None)
    save_model(replace(loaded, reference=weak), tmp_path / "weak")
    siteadapt.predict(tmp_path / "weak", site, tmp_path / "masks", quality=True)
    rows = read_rows(tmp_path / "masks/quality.csv")
    assert min(float(row["estimated_dice"]) for row in rows) > 0.6


def test_blend_predicts_and_export_warns(headed_model, site, tmp_path, caplog):
    loaded = load_model(headed_model)
    empty = loaded.members[0].folds[0] | {"heads.0.bias": torch.tensor([20.0, 0.0])}
    reference = replace(loaded.reference, blend=Blend(loaded.reference.head, 0.95))
    members = (replace(loaded.members[0], folds=(empty,)),)
    save_model(replace(loaded, members=members, reference=reference), tmp_path / "blended")
    for path in siteadapt.predict(tmp_path / "blended", site, tmp_path / "masks"):
        expected = read_array(site / "labels" / path.name)
        assert compute_foreground_dice(read_array(path), expected) > 0.6
    siteadapt.export_nnunet(tmp_path / "blended", tmp_path / "export")
    assert "holds only the U-Net" in caplog.text


def test_damaged_head_is_refused(headed_model, tmp_path):
    shutil.copytree(headed_model, tmp_path / "copy")
    (tmp_path / "copy/reference-head.safetensors").write_bytes(b"")
    with pytest.raises(siteadapt.InputError, match="checksum differs"):
        load_model(tmp_path / "copy")


@given(st.integers(1, 3), st.integers(0, 4))
def test_agreement_is_dice_on_any_grid(factor, shift):
    mask = np.zeros((2, 8, 12), bool)
    mask[:, 2:6, 2:6] = True
    classes = torch.tensor(np.roll(mask, shift, 2).repeat(factor, 1).repeat(factor, 2)).byte()
    assert compute_agreement(classes, make_logits(mask), LABELS) == pytest.approx(
        1 - shift / 4, abs=1e-4
    )


def test_agreement_of_two_empty_masks_is_undefined():
    empty = np.zeros((1, 4, 4), bool)
    assert compute_agreement(torch.tensor(empty).byte(), make_logits(empty), LABELS) is None


@given(st.floats(0.01, 1), st.integers(1, 6))
def test_blend_averages_logits_and_keeps_other_channels(weight, slab_depth):
    first, second = torch.randn(2, 3, 6, 5, 4, generator=torch.Generator().manual_seed(0))
    slabs = blend_logits(first.split(slab_depth, 1), second[:2], (6, 5, 4), weight)
    expected = torch.cat([(1 - weight) * first[:2] + weight * second[:2], first[2:]])
    torch.testing.assert_close(torch.cat(list(slabs), 1), expected)


@given(st.integers(0, 99), st.sampled_from([(), (1,), (0, 1)]))
def test_views_keep_image_and_label_aligned(seed, mirror_axes):
    mask = make_ball_mask((1, 56, 84), (0, 20, 50), 10)
    sampler = ViewSampler(StackGeometry(56, 1.0, 1.0, 14), mirror_axes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("siteadapt.planner.reference.views._augment_appearance", lambda x, _: x)
        image, classes = sampler.sample_view(
            make_cached_volume(mask[None], mask), np.random.default_rng(seed)
        )
    assert ((image[0] > 0.5) != classes.bool()).float().mean() < 0.01


def test_wrong_encoder_file_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("SITEADAPT_ENCODER", str(tmp_path))
    with pytest.raises(siteadapt.InputError, match="download-encoder"):
        weights_file.find_encoder_file()
    (tmp_path / weights_file.ENCODER_FILE).write_bytes(b"other weights")
    with pytest.raises(siteadapt.InputError, match="checksum differs"):
        weights_file.find_encoder_file()


def test_failed_download_falls_back(monkeypatch, caplog):
    def refuse_connection(*arguments, **options):
        raise ConnectionError

    monkeypatch.delenv("SITEADAPT_ENCODER")
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *arguments: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse_connection)
    monkeypatch.setattr(weights_file, "_try_download", weights_file._try_download.__wrapped__)
    assert weights_file.find_encoder_file() is None
    assert "cannot be downloaded" in caplog.text


def test_pretrained_encoder_matches_the_library(tmp_path, monkeypatch):
    try:
        path = siteadapt.download_encoder(to=tmp_path)
    except siteadapt.InputError:
        pytest.skip("Hugging Face cannot be reached")
    from safetensors.torch import load_file
    from transformers import Dinov2Config, Dinov2Model

    monkeypatch.setenv("SITEADAPT_ENCODER", str(tmp_path))
    assert weights_file.find_encoder_file() == path
    encoder, weights = load_encoder(path, CPU), load_file(path)
    config = Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
    library_model = Dinov2Model.from_pretrained(None, config=config, state_dict=weights)
    images = torch.rand(2, 3, 28, 42, generator=torch.Generator().manual_seed(0))
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    states = library_model((images - mean) / std, output_hidden_states=True).hidden_states
    expected = [torch.layer_norm(states[block][:, 1:], [384]) for block in (3, 6, 9, 12)]
    expected = torch.cat(expected, dim=2).mT.unflatten(2, (2, 3))
    torch.testing.assert_close(encoder(images), expected, atol=1e-3, rtol=1e-3)
