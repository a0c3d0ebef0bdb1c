import json
from dataclasses import replace

import edt
import numpy as np
import pytest
import tifffile
from PIL import Image

import siteadapt
from siteadapt import InputError
from siteadapt.planner.inference.object_table import write_object_table
from siteadapt.planner.io.grids import make_unpositioned_scan
from siteadapt.planner.io.writing import write_prediction
from siteadapt.planner.model.storage import load_model
from siteadapt.planner.planning.plan import InstanceConfig
from siteadapt.planner.planning.plan_file import make_plan_document
from tests.adapt.evaluation.scans import read_rows, save_array
from tests.tiny import make_sphere_instances, make_tiny_plan, read_array, write_case

SPACING = (1, 1, 2)


def render_image(ids, seed):
    """Each sphere is darker at its rim, as a nucleus is."""
    depth = edt.edt(ids, anisotropy=SPACING)
    noise = np.random.default_rng(seed).normal(0, 0.1, ids.shape)
    return np.float32(1 + np.minimum(depth, 3) / 3 + (ids > 0) / 2 + noise)


def write_spheres(site, seeds):
    for seed in seeds:
        ids = make_sphere_instances((32, 32, 12), seed, 18 + seed % 4, SPACING)
        write_case(site, f"stack{seed}", render_image(ids, seed), np.uint16(ids), SPACING)
    return site


@pytest.fixture(scope="module")
def source_site(tmp_path_factory):
    return write_spheres(tmp_path_factory.mktemp("spheres") / "source_site", range(5))


@pytest.fixture(scope="module")
def target_site(source_site):
    return write_spheres(source_site.with_name("target_site"), (10, 11))


@pytest.fixture(scope="module")
def instance_model(source_site, private_cache):
    plan = replace(make_tiny_plan(spacing=(2, 1, 1)), objects=InstanceConfig("flows", 11, 1, 10))
    path = source_site.parent.with_name("objects.json")
    path.write_text(json.dumps(make_plan_document((plan,))))
    out = path.with_name("instance_model")
    return siteadapt.train_source(source_site, out, steps=300, plan=path, task="instance")


def test_instance_task_must_match_labels_and_plan(source_site, site, plan_file, tmp_path):
    with pytest.raises(InputError, match="--task instance"):
        siteadapt.train_source(source_site, tmp_path / "a", steps=1)
    assert not siteadapt.check(source_site, task="instance").problems
    for data, options, message in [
        (site, {}, "no label has two ids"),
        (source_site, {"like_nnunet": True}, "no plan of nnU-Net"),
        (source_site, {"plan": plan_file}, "same --task"),
    ]:
        with pytest.raises(InputError, match=message):
            siteadapt.train_source(data, tmp_path / "a", steps=1, task="instance", **options)


def test_object_sizes_determine_plan(source_site):
    (plan,) = siteadapt.plan(source_site, task="instance", steps=2000)
    assert 9 <= plan.objects.length <= 12 and 0 < plan.objects.smallest < 200
    (sliced,) = siteadapt.plan(source_site, task="instance", steps=2000, config="2d")
    assert (plan.objects.representation, sliced.objects.representation) == ("flows", "boundary")


def test_concave_objects_use_boundary_representation(tmp_path):
    ids = np.zeros((20, 40), np.uint8)
    ids[2:18, 2:18], ids[2:18, 22:38], ids[5:18, 5:15] = 1, 2, 0
    for name, array in (("a", ids), ("empty", 0 * ids)):
        save_array(tmp_path / f"labels/{name}.png", array)
        save_array(
            tmp_path / f"images/{name}.png", np.uint8(9 * array + np.indices(ids.shape)[0] + 1)
        )
    (plan,) = siteadapt.plan(tmp_path, task="instance", steps=10)
    assert plan.objects.representation == "boundary"


def test_touching_spheres_in_thick_slices_are_separated(instance_model, target_site, tmp_path):
    masks = siteadapt.predict(instance_model, target_site, tmp_path / "masks", quality=True)
    ids, table = read_array(masks[0]), read_rows(tmp_path / "masks/stack10.objects.csv")
    assert ids.dtype == np.uint16 and len(table) == ids.max()
    assert float(table[0]["size"]) == 2 * (ids == 1).sum() and table[0]["size_unit"] == "mm3"
    centre = np.argwhere(ids == 1).mean(axis=0) * SPACING
    assert [float(table[0][axis]) for axis in "xyz"] == pytest.approx(centre, abs=1e-4)
    assert float(read_rows(tmp_path / "masks/quality.csv")[0]["estimated_ap50"]) > 0.6

    evaluation = siteadapt.evaluate(instance_model, target_site, tmp_path / "evaluation")
    assert evaluation.summary.objects[0].ap[0] > 0.8
    assert len(read_rows(tmp_path / "evaluation/matching.csv")) == 2 * 10
    scored = siteadapt.score(tmp_path / "masks", target_site / "labels", tmp_path / "score")
    assert scored.summary.objects[0].ap == evaluation.summary.objects[0].ap


@pytest.mark.parametrize("method", ["mean-teacher", "perone", "dann"])
def test_adaptation_keeps_instances_separate(
    instance_model, source_site, target_site, tmp_path, method
):
    options = {"method": method, "settings": {"guard": False} if method == "mean-teacher" else {}}
    adapted = siteadapt.adapt(
        instance_model, target_site, tmp_path / "a", source=source_site, steps=12, **options
    )
    assert (
        load_model(adapted).members[0].compute_digest()
        != load_model(instance_model).members[0].compute_digest()
    )
    assert siteadapt.evaluate(adapted, target_site, tmp_path / "e").summary.objects[0].ap[0] > 0.7


def test_binary_labels_are_not_used_as_instances(instance_model, tmp_path):
    ids = make_sphere_instances((32, 32, 12), 20, 18, SPACING)
    write_case(tmp_path / "site", "binary", render_image(ids, 0), np.uint8(ids > 0), SPACING)
    evaluation = siteadapt.evaluate(instance_model, tmp_path / "site", tmp_path / "scores")
    assert evaluation.summary.objects == () and evaluation.rows[0].dice > 0.9
    assert any(
        "No reference has more than one instance id" in note for note in evaluation.summary.notes
    )
    with pytest.raises(InputError, match="no label has two ids"):
        siteadapt.adapt(
            instance_model,
            tmp_path / "site",
            tmp_path / "a",
            source_free=True,
            use_labels=True,
            steps=1,
        )


def test_instances_are_suggested_and_embedded(instance_model, target_site, tmp_path):
    siteadapt.suggest(instance_model, target_site, 1, out=tmp_path / "to label")
    (draft,) = (tmp_path / "to label/drafts").iterdir()
    assert read_array(draft).max() > 10
    points = siteadapt.embed(
        instance_model, target_site, tmp_path / "map", method="pca", colour="dice"
    ).points
    assert min(point.dice for point in points) > 0.9


def test_instance_study_reports_ap(source_site, target_site, tmp_path):
    file = tmp_path / "study.toml"
    file.write_text(
        f'task = "instance"\nbudget.steps = 2\n[[collections]]\ndata = "{source_site.parent}"\n'
        'sources = ["source_site"]\n[[arms]]\nname = "default"\n'
    )
    summary = siteadapt.study(file, tmp_path / "out").summary
    assert summary.metric == "AP at IoU 0.5" and len(summary.overall) == 5


def test_instance_model_refuses_export_and_ensembling(instance_model, target_site, tmp_path):
    with pytest.raises(InputError, match="nnU-Net cannot"):
        siteadapt.export_nnunet(instance_model, tmp_path / "a")
    with pytest.raises(InputError, match="cannot average"):
        siteadapt.predict(instance_model, target_site, tmp_path / "b", with_models=[instance_model])


@pytest.mark.parametrize(("count", "name", "bits"), [(9, "m.png", 16), (70_000, "m.tif", 32)])
def test_mask_bit_depth_fits_instance_ids(tmp_path, count, name, bits):
    ids = np.minimum(np.arange(300 * 300), count).reshape(1, 1, 300, 300)
    reference_path = save_array(tmp_path / "image.png", np.zeros((300, 300), np.uint8))
    path = write_prediction(
        make_unpositioned_scan(ids), reference_path, tmp_path / "m.png", instances=True
    )
    stored = np.asarray(Image.open(path))
    assert (path.name, 8 * stored.itemsize) == (name, bits) and np.array_equal(stored, ids[0, 0])


def test_object_table_uses_pixel_size_in_micrometres(tmp_path):
    reference_path, ids = (
        tmp_path / "cells.tif",
        np.pad(np.ones((2, 3), np.uint16), ((4, 0), (1, 0))),
    )
    tifffile.imwrite(reference_path, ids, imagej=True, resolution=(2, 2), metadata={"unit": "um"})
    write_object_table(
        make_unpositioned_scan(ids[None, None]), reference_path, tmp_path / "table.csv"
    )
    (row,) = read_rows(tmp_path / "table.csv")
    assert [row[name] for name in ("x", "y", "size", "size_unit")] == ["1.0", "2.25", "1.5", "um2"]
