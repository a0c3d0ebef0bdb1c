import csv
import json
import shutil

import numpy as np
import pandas
import pytest

import siteadapt
from siteadapt import InputError
from siteadapt.planner.model.storage import load_model
from tests.tiny import make_sphere_instances, write_case, write_site

STUDY = """
title = "<b>Tiny</b>"
budget.steps = 5

[[collections]]
data = "balls"
sources = ["a"]
targets = ["b"]

[[arms]]
name = "=default_1"

[[arms]]
name = "one label"
labels = 1

[[arms]]
name = "larger batch"
method = "none"
plan.training.batch = 3
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    for seed, site in enumerate("abc"):
        write_site(directory / "balls" / site, seed=seed)
    (directory / "study.toml").write_text(STUDY)
    return directory


@pytest.fixture(scope="module")
def study_result(directory):
    return siteadapt.study(directory / "study.toml", directory / "out")


def run_variant(directory, tmp_path, text, **options):
    (tmp_path / "study.toml").write_bytes(text.encode())
    return siteadapt.study(tmp_path / "study.toml", tmp_path / "out", data=directory, **options)


def test_study_writes_controls_and_outputs(study_result, directory):
    arms = [row.arm for row in study_result.summary.overall]
    assert arms == [
        *("source", "source-only", "ema-only", "target-trained"),
        *("=default_1", "one label", "larger batch"),
    ]
    output_directory = directory / "out"
    rows = list(csv.DictReader((output_directory / "cases.csv").open()))
    split_sites = {row["part"]: row["site"] for row in rows}
    assert split_sites == {"held-out": "b", "seen": "b", "source": "a"}
    assert "'=default_1" in {row["arm"] for row in rows}
    assert r"=default\_1" in (output_directory / "tables.tex").read_text()
    assert "&lt;b&gt;Tiny" in (output_directory / "report.html").read_text()
    assert "patient" not in (output_directory / "summary.json").read_text()


def test_every_metric_is_compared(study_result, directory):
    rows = pandas.read_csv(directory / "out/metrics.csv")
    primary = pandas.read_csv(directory / "out/comparisons.csv")
    assert {"hd95", "nsd", "absolute_volume_error", "lesion_f1"} < set(rows.metric)
    pandas.testing.assert_frame_equal(rows[rows.metric == "dice"][primary.columns], primary)
    (table,) = directory.glob("out/jobs/*-target-trained-*/scores-*/cases.csv")
    cases = pandas.read_csv(table).query("site == 'b'")
    row = rows.query("metric == 'hd95' and arm == 'target-trained' and part == 'held-out'").iloc[0]
    assert (row.score, row.unit) == (pytest.approx(cases.hd95.mean(), abs=1e-5), "mm")
    methods = (directory / "out/methods.txt").read_text()
    assert "7 arms on 1 transfer" in methods and "Tarvainen and Valpola 2017. Mean" in methods
    assert {path.suffix for path in directory.glob("out/scores.*")} == {".png", ".svg", ".pdf"}


def test_held_out_cases_are_unseen(study_result, directory):
    rows = csv.DictReader((directory / "out" / "cases.csv").open())
    held_out = {row["case"] for row in rows if row["part"] in ("held-out", "source")}
    roles = {
        row["role"]
        for table in directory.glob("out/jobs/*/scores-*/cases.csv")
        for row in csv.DictReader(table.open())
        if row["case"] in held_out
    }
    assert len(held_out) == 3 and roles == {"unseen"}


def test_arm_labels_and_plan_overrides_are_applied(study_result, directory):
    models = [load_model(directory / "out/jobs" / job.name / "model") for job in study_result.jobs]
    plain, one_label, larger = models[-3:]
    assert (len(plain.history[-1].trained), len(plain.history[-1].adapted)) == (3, 2)
    assert (len(one_label.history[-1].trained), len(one_label.history[-1].adapted)) == (4, 1)
    assert larger.members[0].plan.training.batch == 3 != plain.members[0].plan.training.batch


def test_moved_study_runs_only_new_jobs(study_result, directory, tmp_path):
    copied_directory = shutil.copytree(directory, tmp_path / "copy", copy_function=shutil.copy)
    (copied_directory / "study.toml").write_text(
        STUDY + '[[arms]]\nname = "dann"\nmethod = "dann"\n'
    )
    result = siteadapt.study(copied_directory / "study.toml", copied_directory / "out")
    assert [job.options["method"] for job in result.pending_jobs] == ["dann"]
    assert result.summary.overall[:-1] == study_result.summary.overall


def test_submitit_local_executor(study_result, directory, tmp_path):
    shutil.copytree(directory / "out", tmp_path / "out")
    shutil.rmtree(tmp_path / "out/jobs" / study_result.jobs[-2].name)
    result = run_variant(directory, tmp_path, STUDY + '[cluster]\nexecutor = "local"\n')
    assert len(result.pending_jobs) == 1 and list(tmp_path.glob("out/submitit/*_result.pkl"))
    assert result.summary == study_result.summary


def test_failed_job_does_not_block_others(study_result, directory, tmp_path):
    shutil.copytree(directory / "out", tmp_path / "out")
    with pytest.raises(InputError, match="no field bacth"):
        run_variant(directory, tmp_path, STUDY.replace("batch = 3", "bacth = 3"), workers=2)
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert len(summary["overall"]) == 6 and "larger batch" in summary["notes"][-1]


@pytest.mark.parametrize(
    ("protocol", "job_count"),
    [
        ("pairs", 3 * 3 + 3 + 6),  # source, control and EMA by source; one trained at each target
        ("one-against-all", 3 * 5),
        ("leave-one-out", 3 * 5 + 5),
    ],
)
def test_dry_run_deduplicates_jobs_without_writing(protocol, job_count, directory, tmp_path):
    text = f'\ufeffseeds = [0, 1]\r\n[[collections]]\r\ndata = "balls"\r\nprotocol = "{protocol}"'
    result = run_variant(directory, tmp_path, text, dry_run=True)
    assert len(result.pending_jobs) == 2 * job_count and not (tmp_path / "out").exists()
    assert {job.options["minutes"] for job in result.jobs if "source-only" in job.name} == {10}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('["b"]', '["x"]', "no site named x"),
        ('["b"]', '["a"]', "no two labelled sites"),
        ("labels = 1", "labels = 3", "has only 2"),
        ("labels = 1", "lables = 1", "lables: there is no such field"),
        ("labels = 1", 'method = "magic"', "arm one label, method"),
        ("labels = 1", "settings.speed = 1", "speed: there is no such field"),
        ("one label", "source-only", "belongs to a control"),
        ("steps = 5", "steps = ", "not valid TOML"),
    ],
)
def test_invalid_study_is_rejected_before_any_job(old, new, message, directory, tmp_path):
    with pytest.raises(InputError, match=message):
        run_variant(directory, tmp_path, STUDY.replace(old, new))
    assert not (tmp_path / "out").exists()


def test_deleted_source_model_is_retrained(study_result, directory, tmp_path):
    shutil.copytree(directory / "out", tmp_path / "out")
    (source,) = tmp_path.glob("out/jobs/*-source-seed0-*/model")
    shutil.rmtree(source)
    result = run_variant(directory, tmp_path, STUDY + '[[arms]]\nname = "free"\nsource_free = true')
    assert result.summary.overall[-1].arm == "free" and source.exists()


def test_stated_semantic_task_overrides_task_inference(tmp_path):
    for seed, site in enumerate("aaabbb"):
        label = make_sphere_instances((40, 40, 20), seed, count=20 + 2 * seed)
        noise = np.random.default_rng(seed).normal(0, 0.1, label.shape)
        write_case(tmp_path / "balls" / site, f"p{seed}", np.float32((label > 0) + noise), label)
    text = '[[collections]]\ndata = "balls"'
    with pytest.raises(InputError, match="instance"):
        run_variant(tmp_path, tmp_path, text, dry_run=True)
    result = run_variant(tmp_path, tmp_path, f'task = "semantic"\n{text}', dry_run=True)
    assert {(job.data.task, len(job.data.labels.structures)) for job in result.jobs} == {
        ("semantic", 30)
    }
