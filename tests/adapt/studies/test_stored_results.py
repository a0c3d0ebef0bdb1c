import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import siteadapt
from siteadapt.adaptation.studies.cohort import Cohort
from siteadapt.adaptation.studies.jobs import Job
from siteadapt.adaptation.studies.outcomes import get_outcome_path, read_outcome
from siteadapt.adaptation.studies.report import read_summary
from siteadapt.planner.data.case import Case, Dataset
from siteadapt.planner.runtime.atomic import write_atomically
from tests.released.test_format_1 import FIXTURES


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(FIXTURES, tmp_path / "format_1")


def run_study(directory, **options):
    return siteadapt.study(directory / "study.toml", directory / "study", **options)


def test_format_1_outcome_recovers_false_positives(tmp_path):
    cases = {Case("s", name, (), None, name): name for name in ("=ill", "alarm", "healthy")}
    job = Job("job", Dataset(Path(), ()), {}, evaluation_cases=cases)
    path = get_outcome_path(tmp_path, job)
    write_atomically(path, json.dumps({"scores": {"s": {"=ill": 0.8}}, "details": {}}))
    assert read_outcome(tmp_path, job).true_negatives is None
    write_atomically(
        path.with_suffix("") / "cases.csv",
        "site,case,reference_voxels,predicted_voxels\n"
        "s,'=ill,5,5\ns,'=ill,0,3\ns,alarm,0,0\ns,alarm,0,2\ns,healthy,0,0\ns,healthy,0,0\n",
    )
    outcome = read_outcome(tmp_path, job)
    assert outcome.scores == {"s": {"=ill": 0.4, "alarm": 0}}
    assert outcome.true_negatives == {"s": ["healthy"]}
    assert (outcome.siteadapt_version, outcome.format_version) == ("0.1.0", 2)


def test_format_1_summary_is_migrated_and_preserved(directory):
    stored = read_summary(directory / "study/summary.json")
    assert (stored.siteadapt_version, stored.format_version) == ("0.1.0", 2)
    assert run_study(directory).summary == read_summary(directory / "study/summary.json")
    assert read_summary(directory / "study/summary.previous-1.json") == stored


def test_lost_evaluation_is_rescored_or_uses_reference_scores(directory):
    (job_directory,) = directory.glob("study/jobs/*-source-seed0-*")
    next(job_directory.glob("scores-*/cases.csv")).unlink()
    (table,) = directory.glob("study/jobs/*-mean-teacher-*/scores-*/cases.csv")
    with table.open("a") as file:
        file.write("model,b,patient11,2,unseen,0,0,0,0,9,0,mm,false_alarm,0,5\n")
    summary = run_study(directory).summary
    assert "no arm's score counts false positives" in summary.notes[0]
    assert summary.overall[-1].score == pytest.approx((0.968661 + 0.982558) / 2)

    shutil.copytree(directory / "calibrated", job_directory / "model")
    result = run_study(directory)
    assert [job.name for job in result.pending_jobs] == [job_directory.name]
    assert result.summary.overall[-1].score == pytest.approx((0.968661 / 2 + 0.982558) / 2)
    note, metrics_note = result.summary.notes
    assert "metrics.csv leaves out 1 transfer" in metrics_note
    assert f"different versions of siteadapt (0.1.0, {siteadapt.__version__})" in note


def test_rerun_preserves_edited_and_previous_files(directory):
    output_directory, study_file = directory / "study", directory / "study.toml"
    run_study(directory)
    for path in output_directory.glob("*.previous-*"):
        path.unlink()
    (output_directory / "tables.tex").write_text("edited")
    format_arm = '[[arms]]\nname = "{}"\n'.format
    original = study_file.read_text()
    study_file.write_text(original + format_arm("mean-teacher") + format_arm("copy"))
    run_study(directory)
    assert (output_directory / "tables.edited-1.tex").read_text() == "edited"
    assert not list(output_directory.glob("*.previous-*"))

    study_file.write_text(original)
    run_study(directory)
    for name in ("cases", "overall", "comparisons", "ranks"):
        with (output_directory / f"{name}.previous-1.csv").open() as file:
            assert "copy" in {row["arm"] for row in csv.DictReader(file)}


def test_subject_change_invalidates_jobs(directory, monkeypatch):
    names = {job.name for job in run_study(directory).jobs}
    make_transfers = Cohort.list_transfers

    def join_training_subjects(cohort, study):
        (transfer,) = make_transfers(cohort, study)
        first, second, *others = transfer.source_training_cases
        joined = replace(second, subject=first.subject)
        cohort.content_digests[joined] = cohort.content_digests[second]
        return [replace(transfer, source_training_cases=(first, joined, *others))]

    monkeypatch.setattr(Cohort, "list_transfers", join_training_subjects)
    result = run_study(directory, dry_run=True)
    (reused,) = set(result.jobs) - set(result.pending_jobs)
    assert "target-trained" in reused.name and not names & {job.name for job in result.pending_jobs}
