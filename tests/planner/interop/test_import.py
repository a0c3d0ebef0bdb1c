import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import siteadapt
from siteadapt.commands.import_nnunet import import_nnunet
from siteadapt.planner.data.labels import Labels, Structure
from siteadapt.planner.interop.nnunet.importing import read_results
from siteadapt.planner.model.storage import load_model
from siteadapt.planner.planning.plan import Normalisation
from siteadapt.planner.runtime.errors import InputError
from tests.planner.interop.samples import (
    REGIONS,
    edit_file,
    make_class_labels,
    make_model,
    make_plan,
    segment_random_scan,
    write_results,
    write_site,
)

CHECKPOINT = "fold_0/checkpoint_final.pth"
LPS = np.diag([-1.0, -1.0, 1.0, 1.0])


@pytest.fixture
def results(tmp_path):
    return write_results(make_model(fold_count=2), tmp_path / "Dataset001_A" / "trainer__plans__3d")


def read_folds(path):
    return read_results(path).members[0].folds


@pytest.mark.parametrize(
    "model",
    [
        make_model(make_plan("2d"), fold_count=2),
        make_model(make_plan(residual=True), REGIONS),
        make_model(make_plan("3d_cascade_fullres")),
    ],
)
def test_import_reproduces_masks(tmp_path, model):
    directory = write_results(model, tmp_path / "results")
    directory = next(directory.glob("*cascade*"), directory)
    imported = load_model(import_nnunet(directory, tmp_path / "model"))
    assert imported.members[0].plan == model.members[0].plan
    assert imported.labels.ignore == model.labels.ignore
    assert len(np.unique(segment_random_scan(model))) > 1
    assert np.array_equal(segment_random_scan(imported), segment_random_scan(model))


def test_cascade_requires_first_stage(tmp_path):
    write_results(make_model(make_plan("3d_cascade_fullres")), tmp_path)
    shutil.rmtree(next(tmp_path.glob("*lowres")))
    with pytest.raises(InputError, match="nnUNetTrainer__nnUNetPlans__3d_lowres"):
        read_results(tmp_path)


def test_parent_and_child_paths_are_resolved(results):
    assert len(read_folds(results.parent)) == len(read_folds(results.parents[1])) == 2
    assert len(read_folds(results / "fold_1")) == len(read_folds(results / CHECKPOINT)) == 1
    shutil.copytree(results, results.with_name("trainer__plans__2d"))
    with pytest.raises(InputError, match="trainer__plans__2d, trainer__plans__3d"):
        read_results(results.parent)


def test_fold_all_is_a_fallback(results):
    first, second = (fold["heads.0.weight"] for fold in read_folds(results))
    (results / "fold_1").rename(results / "fold_all")
    assert [torch.equal(fold["heads.0.weight"], first) for fold in read_folds(results)] == [True]
    shutil.rmtree(results / "fold_0")
    assert torch.equal(read_folds(results)[0]["heads.0.weight"], second)


def test_best_checkpoint_is_a_fallback(results, caplog):
    (results / CHECKPOINT).rename(results / "fold_0" / "checkpoint_best.pth")
    (results / "fold_1" / "checkpoint_best.pth").write_text("never read")
    assert len(read_folds(results)) == 2
    assert "taking checkpoint_best.pth" in caplog.text


def test_checkpoint_with_training_state_loads(results):
    with edit_file(results / CHECKPOINT) as content:
        weights = content["network_weights"]
        content["network_weights"] = {f"module._orig_mod.{key}": weights[key] for key in weights}
        content["logging"] = {"losses": [np.float32(0.5), np.float64(0.25)]}
        content["init_args"]["device"] = torch.device("cuda")
        content["trainer_name"] = "nnUNetTrainer_250epochs_NoMirroring"
        content["inference_allowed_mirroring_axes"] = None
    assert read_results(results).members[0].plan.training.mirror_axes == ()


def test_checkpoint_executes_no_code(results, tmp_path):
    class Payload:
        def __reduce__(self):
            return shutil.copy, (str(results / "plans.json"), str(tmp_path / "ran"))

    with edit_file(results / CHECKPOINT) as content:
        content["logging"] = Payload()
    with pytest.raises(InputError, match=r"shutil\.copy"):
        read_results(results)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("trainer", ["nnUNetTrainerSkeletonRecall", "MyTrainer", "nnUNetTrainer"])
def test_trainer_is_judged_by_its_tensors(results, tmp_path, trainer):
    expected = read_folds(results)[0]
    with edit_file(results / CHECKPOINT) as content:
        content["trainer_name"] = trainer
        content["logging"] = {"dice_per_class": np.ones(2, np.float32)}
    assert all(torch.equal(expected[key], value) for key, value in read_folds(results)[0].items())

    # Batch norm in place of instance norm.
    content["network_weights"]["encoder.stages.0.0.convs.0.norm.running_mean"] = torch.ones(4)
    torch.save(content, results / CHECKPOINT)
    with pytest.raises(InputError, match=f"running_mean.*{trainer}"):
        import_nnunet(results, tmp_path / "model")
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("labels", "name", "value"), [(make_class_labels(1, 2, 3), "class 2", 2), (REGIONS, "core", 2)]
)
def test_kept_structure_has_the_voxels_of_the_whole_model(tmp_path, labels, name, value):
    plan = make_plan()
    # One tile without resampling, since averaging and the maximum of logits do not commute.
    preprocessing = replace(plan.preprocessing, transpose=(0, 1, 2), spacing=(1.1, 1.2, 1.0))
    plan = replace(plan, preprocessing=preprocessing, patch=(14, 12, 16))
    model = make_model(replace(plan, training=replace(plan.training, mirror_axes=())), labels)
    results = write_results(model, tmp_path / "results")
    subset = load_model(import_nnunet(results, tmp_path / "model", structures=[name]))
    expected = segment_random_scan(model) == value
    assert subset.labels.names == (name,) and expected.any()
    assert np.array_equal(segment_random_scan(subset), value * expected)


def test_model_with_kept_structures_adapts(tmp_path):
    labels = Labels((Structure("liver", (1,), 1), Structure("spleen", (2,), 2)))
    results = write_results(make_model(labels=labels), tmp_path / "results")
    site = write_site(tmp_path / "site", LPS)
    shutil.copy(results / "dataset.json", site)
    with pytest.raises(InputError, match="Choose among liver, spleen"):
        import_nnunet(results, tmp_path / "model", structures=["heart"])
    model = import_nnunet(results, tmp_path / "model", source=site, structures=["spleen"])
    adapted = siteadapt.adapt(
        model, site, tmp_path / "adapted", source_free=True, steps=2, report=False
    )
    assert load_model(adapted).labels.names == ("spleen",)
    with pytest.raises(InputError, match="imported with --structures"):
        siteadapt.export_nnunet(adapted, tmp_path / "export")


def test_legacy_intensity_key_is_read(tmp_path):
    scheme = Normalisation("ct", clip=(-5, 9), mean=1, std=2)
    write_results(make_model(make_plan(normalisation=scheme)), tmp_path)
    with edit_file(tmp_path / "plans.json") as plans:
        statistics = plans.pop("foreground_intensity_properties_per_channel")
        plans["foreground_intensity_properties_by_modality"] = statistics
    assert read_results(tmp_path).members[0].plan.preprocessing.normalisation == (scheme,)


def test_stated_orientation_applies_to_any_storage_order(results, tmp_path):
    model = load_model(import_nnunet(results, tmp_path / "model", orientation="ras"))
    expected = segment_random_scan(read_results(results), "SAR")
    assert np.array_equal(segment_random_scan(model, "SPL")[..., ::-1, ::-1], expected)
    with pytest.raises(InputError, match="--orientation"):
        import_nnunet(results, tmp_path / "other", orientation="RLS")


@pytest.mark.parametrize(
    ("key", "tensor", "cause"),
    [
        ("attention.weight", torch.ones(1), "attention.weight"),
        ("decoder.seg_layers.1.bias", None, "lacks the weights"),
        ("decoder.seg_layers.1.bias", torch.ones(5), r"shape \[5\]"),
        ("decoder.seg_layers.1.bias", torch.full([3], torch.nan), "not finite"),
    ],
)
def test_incompatible_weights_are_rejected(results, key, tensor, cause):
    with edit_file(results / CHECKPOINT) as content:
        content["network_weights"][key] = tensor
    with pytest.raises(InputError, match=cause):
        read_results(results)


@pytest.mark.parametrize("name", [CHECKPOINT, "plans.json", "dataset.json"])
def test_truncated_file_is_reported(results, name):
    (results / name).write_bytes((results / name).read_bytes()[:100])
    with pytest.raises(InputError, match=name):
        read_results(results)


def test_postprocessing_is_imported(results):
    document = {
        "postprocessing_fns": ["remove_all_but_largest_component_from_segmentation"] * 2,
        "postprocessing_kwargs": [{"labels_or_regions": [[1, 2], 2]}, {"labels_or_regions": 2}],
    }
    (results / "crossval_results_folds_0_1").mkdir()
    (results / "crossval_results_folds_0_1" / "postprocessing.json").write_text(
        json.dumps(document)
    )
    assert read_results(results).keep_largest == ((1, 2), (2,))


def test_source_sets_orientation_and_stores_no_names(results, tmp_path):
    output_directory = import_nnunet(
        results, tmp_path / "model", source=write_site(tmp_path / "site", LPS)
    )
    model = load_model(output_directory)
    assert model.members[0].plan.preprocessing.orientation == "SPL"
    assert len(model.history[0].trained) == 2
    assert model.source.presence == (1, 1)
    stored = b"".join(path.read_bytes() for path in output_directory.rglob("*") if path.is_file())
    assert not any(name.encode() in stored for name in ("smith", "Dataset001", str(tmp_path)))


def test_reorienting_reader_overrides_source(results, tmp_path):
    with edit_file(results / "plans.json") as plans:
        plans["image_reader_writer"] = "NibabelIOWithReorient"
    output_directory = import_nnunet(
        results, tmp_path / "model", source=write_site(tmp_path / "site", LPS)
    )
    assert load_model(output_directory).members[0].plan.preprocessing.orientation == "SAR"


def test_source_with_other_labels_is_rejected(results, tmp_path):
    site = write_site(tmp_path / "site", LPS, values=(1,))
    with pytest.raises(InputError, match="other labels"):
        import_nnunet(results, tmp_path / "model", source=site)


def test_import_is_idempotent_and_never_overwrites(results, tmp_path):
    import_nnunet(results, tmp_path / "model")
    import_nnunet(results, tmp_path / "model")
    with pytest.raises(InputError, match="other weights"):
        import_nnunet(results / "fold_1", tmp_path / "model")
