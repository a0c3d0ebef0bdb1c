import shutil

import numpy as np
import pytest

import siteadapt
from siteadapt import InputError
from siteadapt.planner.model.storage import load_model
from tests.tiny import (
    UNGUARDED,
    compute_foreground_dice,
    make_ball_mask,
    read_array,
    read_weight_files,
    write_case,
)


def test_target_labels_are_unused_and_input_model_is_unchanged(model, site, other_site, tmp_path):
    before = {path: path.read_bytes() for path in model.rglob("*") if path.is_file()}
    corrupt = shutil.copytree(other_site, tmp_path / "corrupt")
    for label in (corrupt / "labels").iterdir():
        label.write_bytes(b"not a label")
    first = siteadapt.adapt(
        model, other_site, tmp_path / "a", source=site, steps=8, settings=UNGUARDED
    )
    second = siteadapt.adapt(
        model, corrupt, tmp_path / "b", source=site, steps=8, settings=UNGUARDED
    )
    assert read_weight_files(first) == read_weight_files(second) != read_weight_files(model)
    assert before == {path: path.read_bytes() for path in model.rglob("*") if path.is_file()}
    event = load_model(first).history[-1]
    assert (len(event.trained), len(event.adapted)) == (4, 3)


def test_target_labels_inside_source_directory_are_not_opened(model, site, other_site, tmp_path):
    shutil.copytree(site, tmp_path / "sites/home")
    copy = shutil.copytree(other_site, tmp_path / "sites/away")
    for label in (copy / "labels").iterdir():
        label.write_bytes(b"not a label")
    adapted = siteadapt.adapt(model, other_site, tmp_path / "a", source=tmp_path / "sites", steps=1)
    assert len(load_model(adapted).history[-1].trained) == 4


def test_adaptation_removes_false_positives(model, site, tmp_path):
    rng, shape = np.random.default_rng(0), (16, 24, 12)
    for index in range(4):
        organ = make_ball_mask(shape, rng.normal((8, 6, 6), 0.8), 3.5)
        artefact = make_ball_mask(shape, rng.normal((8, 18, 6), 0.8), 4)
        image = 1 + organ + 0.45 * artefact + rng.normal(0, 0.1, shape)
        write_case(
            tmp_path / ("seen" if index else "new"),
            f"c{index}",
            np.float32(image),
            np.uint8(organ),
        )
    adapted = siteadapt.adapt(model, tmp_path / "seen", tmp_path / "a", source=site, steps=150)
    scores = siteadapt.evaluate([model, adapted], tmp_path / "new", tmp_path / "scores")
    before, after = (metrics.dice for metrics in scores.summary.headline)
    assert after > before + 0.1


def test_imported_model_adapts_and_exports(model, site, other_site, tmp_path):
    siteadapt.export_nnunet(model, tmp_path / "nnunet")
    imported = siteadapt.import_nnunet(tmp_path / "nnunet", tmp_path / "imported")
    for name, options in (("a", {"source": site}), ("b", {"source_free": True})):
        adapted = siteadapt.adapt(
            imported, other_site, tmp_path / name, steps=3, settings=UNGUARDED, **options
        )
        assert (load_model(adapted).source is not None) == ("source" in options)
        assert read_weight_files(adapted) != read_weight_files(imported)
        siteadapt.export_nnunet(adapted, tmp_path / f"{name}-back")
        assert (tmp_path / f"{name}-back/fold_0/checkpoint_final.pth").exists()


def test_held_out_source_cases_are_excluded(site, other_site, plan_file, tmp_path):
    model = siteadapt.train_source(site, tmp_path / "m", steps=1, plan=plan_file, fold=0)
    adapted = siteadapt.adapt(model, other_site, tmp_path / "a", source=site, steps=1)
    trained, retrained = (event.trained for event in load_model(adapted).history)
    assert trained == retrained


@pytest.mark.parametrize("labelled_count", [1, 3])
def test_labelled_target_cases_count_as_trained(model, site, other_site, tmp_path, labelled_count):
    target = shutil.copytree(other_site, tmp_path / "target")
    for label in sorted((target / "labels").iterdir())[labelled_count:]:
        label.unlink()
    adapted = siteadapt.adapt(model, target, tmp_path / "a", source=site, steps=2, use_labels=True)
    event = load_model(adapted).history[-1]
    assert (len(event.trained), len(event.adapted)) == (4 + labelled_count, 3 - labelled_count)


def test_source_free_adaptation(model, other_site, tmp_path):
    adapted = siteadapt.adapt(
        model, other_site, tmp_path / "a", source_free=True, steps=30, settings=UNGUARDED
    )
    mask = siteadapt.predict(adapted, other_site, tmp_path / "masks")[0]
    assert read_weight_files(adapted) != read_weight_files(model)
    assert (
        compute_foreground_dice(read_array(mask), read_array(other_site / "labels" / mask.name))
        > 0.8
    )


def test_incompatible_scans_are_all_reported_before_training(model, site, tmp_path):
    rng = np.random.default_rng(0)
    write_case(tmp_path / "t/a", "flat", rng.random((16, 16, 1), np.float32))
    for channel in ("0000", "0001"):
        write_case(tmp_path / "t/b", f"two_{channel}", rng.random((9, 9, 9), np.float32))
    with pytest.raises(InputError, match=r"(?s)flat.*2D slice.*two.*2 channels"):
        siteadapt.adapt(model, tmp_path / "t", tmp_path / "a", source=site, steps=1)
    assert not (tmp_path / "a").exists()


def test_invalid_arguments_are_rejected(model, site, other_site, tmp_path):
    for out, options, message in [
        (tmp_path, {}, "exactly one"),
        (tmp_path, {"source": site, "source_free": True}, "exactly one"),
        (tmp_path, {"source": site, "method": "unknown"}, "mean-teacher"),
        (tmp_path, {"source": other_site}, "only the target's"),
        (model / "inside", {"source": site}, "would change the model"),
    ]:
        with pytest.raises(InputError, match=message):
            siteadapt.adapt(model, other_site, out, steps=1, **options)
