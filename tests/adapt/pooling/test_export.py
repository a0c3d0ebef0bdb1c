import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import siteadapt
from siteadapt import InputError
from siteadapt.adaptation.pooling.export_file import read_export_file
from tests.adapt.evaluation.scans import read_rows
from tests.adapt.pooling.samples import (
    MODELS,
    OTHER,
    SOURCE,
    export_rows,
    make_site_rows,
    pool_tables,
    write_results,
)
from tests.tiny import write_site

RELEASED = Path(__file__).parents[2] / "released/format_1"
PLANTED = ("Mustermann", "Okonkwo", "Lindqvist", "MRN774201", "1961-04-23", "Ward7b", "Dubois")


def list_strings(value):
    """Return the text values of a JSON document."""
    if isinstance(value, dict | list):
        children = value.values() if isinstance(value, dict) else value
        return {text for child in children for text in list_strings(child)}
    return {value} if isinstance(value, str) else set()


@pytest.fixture(scope="module")
def hospital(tmp_path_factory):
    """Return a directory with real outputs, whose every name and path holds a planted word."""
    root = tmp_path_factory.mktemp("Ward7b")
    for seed, (site, case_count) in enumerate((("north", 13), ("Lindqvist Eva", 1)), 3):
        write_site(root / "data" / site, case_count, seed)
        for path in sorted((root / "data" / site).glob("*/*")):
            number = int(path.name[8:-7])
            name = f"sub-Mustermann{number // 2 if number < 2 else number}_ses-{number}_MRN774201"
            path.rename(path.with_name(f"{name}_1961-04-23.nii.gz"))
    labels = sorted(root.glob("data/north/labels/*"))
    for path in labels[7:]:
        path.unlink()
    labels[6].write_bytes(b"Dubois")
    sorted(root.glob("data/north/images/*"))[-1].write_bytes(b"Dubois")
    models = [
        shutil.copytree(RELEASED / name, root / f"{name} for Okonkwo")
        for name in ("calibrated", "adapted")
    ]
    with pytest.raises(InputError, match="Mustermann"):
        siteadapt.evaluate(models, root / "data", root / "results", figures=False)
    with pytest.raises(InputError, match="Mustermann"):
        siteadapt.embed(models[0], root / "data", root / "map", method="pca")
    return root


@pytest.mark.parametrize("aggregate_only", [False, True])
def test_file_holds_no_name_id_or_path(hospital, tmp_path, aggregate_only):
    results = [hospital / "results", hospital / "map"]
    summary = siteadapt.export_results(results, tmp_path / "x.json", aggregate_only=aggregate_only)
    local_text = "".join(path.read_text() for path in hospital.glob("results/*.[cj]s*"))
    assert all(word in local_text for word in PLANTED[:5])
    text = summary.out.read_text("utf-8")
    assert [word for word in PLANTED if word.lower() in text.lower()] == []
    assert list(tmp_path.iterdir()) == [summary.out]

    document = json.loads(text)
    generated = r"[cs]-[0-9a-f]{16}|model-[0-9a-f]{8}|site-[0-9a-f]{6}|[0-9a-f]{32}"
    words = {w for w in list_strings(document["sites"]) if not re.fullmatch(generated, w)}
    metrics = {item["metric"] for s in document["sites"] for item in list_statistics(s)}
    assert words - metrics <= {
        *("north", "1", "unseen", "compared", "missed", "mm", "mL"),
        *("unchecked_overlap", "failed_cases"),
    }
    content_hashes = re.findall(r"\b[0-9a-f]{32,}", (RELEASED / "adapted/model.json").read_text())
    assert content_hashes and not any(item in text for item in content_hashes)
    north = document["sites"][-1]
    assert north["estimates"] and "failed_cases" in north["caveats"]
    assert bool(north["case_scores"]) == bool(north["case_features"]) != aggregate_only
    assert ("pseudonymous, not anonymous" in str(summary)) != aggregate_only


def list_statistics(site):
    return site["aggregates"]["statistics"] if site["aggregates"] else ()


def test_real_outputs_pool_to_the_same_estimates_and_scores(hospital, tmp_path):
    path = siteadapt.export_results(hospital / "results", tmp_path / "x.json").out
    models = [hospital / f"{name} for Okonkwo" for name in ("calibrated", "adapted")]
    pool_tables([path], models=models)
    actual, expected = (
        json.loads((directory / "summary.json").read_text())
        for directory in (tmp_path / "pooled", hospital / "results")
    )
    for name in ("estimates", "statistics", "comparisons"):
        tables = [[i for i in s[name] if i["site"] in ("north", None)] for s in (actual, expected)]
        assert tables[0] == tables[1] != []
    with pytest.raises(InputError, match="in none of the files"):
        pool_tables([path], models=RELEASED / "instances")


def test_estimates_of_one_model_join_the_scores_of_two(hospital, tmp_path):
    models = [hospital / f"{name} for Okonkwo" for name in ("calibrated", "adapted")]
    labelled, unlabelled = (write_site(tmp_path / name, 2, len(name)) for name in ("a", "bb"))
    shutil.rmtree(unlabelled / "labels")
    siteadapt.evaluate(models, labelled, tmp_path / "scores", figures=False)
    siteadapt.evaluate(models[:1], unlabelled, tmp_path / "estimates", figures=False)
    results = [tmp_path / "scores", tmp_path / "estimates"]
    path = siteadapt.export_results(results, tmp_path / "x.json", site_name="East").out
    summary = pool_tables([path]).summary
    assert [item.model for item in summary.estimates] == [summary.models[0]]
    assert [item.cases for item in summary.headline] == [2, 2]


def test_key_resolves_pseudonyms_and_is_never_changed(tmp_path):
    rows = make_site_rows("east", 20)
    results = write_results(tmp_path / "results", rows)
    first = siteadapt.export_results(results, tmp_path / "first.json")
    (key_path,), content = first.key_files, first.out.read_bytes()
    key_content, key = key_path.read_bytes(), read_rows(key_path)
    assert key_path.stat().st_mode & 0o077 == 0
    names = {row["case_pseudonym"]: row["case"] for row in key}
    exported = read_export_file(first.out).sites[0].case_scores
    assert {(names[r.case], r.model, r.dice) for r in exported} == {
        (row.case, row.model, row.dice) for row in rows
    }
    assert [row.subject for row in exported] == sorted(row.subject for row in exported)
    assert len({row.subject for row in exported}) == 20

    assert siteadapt.export_results(results, first.out).out.read_bytes() == content
    write_results(results, make_site_rows("east", 21))
    for path in (first.out, key_path, tmp_path):
        with pytest.raises(InputError, match="nothing is ever overwritten"):
            siteadapt.export_results(results, path)
    second = siteadapt.export_results(results, tmp_path / "second.json")
    assert [len(read_rows(path)) for path in second.key_files] == [22, 1]
    assert (key_path.read_bytes(), first.out.read_bytes()) == (key_content, content)

    key_path.write_bytes(b"\xff edited")
    assert len(siteadapt.export_results(results, tmp_path / "third.json").key_files) == 3
    assert key_path.read_bytes() == b"\xff edited"
    elsewhere = export_rows(tmp_path, rows).read_text("utf-8")
    assert not any(pseudonym in elsewhere for pseudonym in names)


@pytest.mark.parametrize(
    ("site", "subject_count", "is_disclosed"),
    [
        ("Hospital 2", 3, True),
        ("Dataset501_Prostate", 6, True),
        ("John Smith", 2, False),
        ("Smith^John", 6, False),
        ("patient07", 6, False),
        ("0048213", 6, False),
        ("export 2024-03-01", 6, False),
        ("OkonkwoFollowUp", 6, False),
    ],
)
def test_site_name_is_withheld_if_it_may_be_a_patients(tmp_path, site, subject_count, is_disclosed):
    rows = [
        replace(row, case=row.case.replace("scan3", "okonkwo"))
        for row in make_site_rows(site, subject_count)
    ]
    assert (site in export_rows(tmp_path, rows).read_text("utf-8")) == is_disclosed
    assert site in export_rows(tmp_path, rows, name="named", site_name=site).read_text("utf-8")


def test_personal_structure_name_is_withheld_and_still_matched(tmp_path):
    models, labels = {"masks": None}, ("liver", "GTV Dubois", "cyst")
    rows = [
        row if row.label == "liver" or row.case == "scan5" else replace(row, reference_voxels=0)
        for row in make_site_rows("east", models=models, labels=labels)
    ]
    paths = [export_rows(tmp_path, rows, models)]
    assert not re.search("Dubois|cyst", paths[0].read_text("utf-8"))
    rows = make_site_rows("west", models=models, labels=("Cyst", "liver"))
    liver, alias, cyst = pool_tables([*paths, export_rows(tmp_path, rows, models)]).summary.labels
    assert (liver, alias[:10], cyst) == ("liver", "structure-", "Cyst")


def list_released_groups(directory, rows):
    (site,) = read_export_file(export_rows(directory, rows, aggregate_only=True)).sites
    tables = vars(site.aggregates).values()
    assert not site.case_rows
    return {(item.site, item.role, item.label) for table in tables for item in table}


def test_aggregates_omit_groups_of_four_subjects_and_all_totals(tmp_path):
    rows = make_site_rows("east", 9) + make_site_rows("west", 4)
    small_group = {f"east/person{index}" for index in range(4)}  # six scans
    rows = [replace(row, role="trained") if row.subject in small_group else row for row in rows]
    expected = {("east", "unseen", None), ("east", "unseen", "liver")}
    assert list_released_groups(tmp_path, rows) == expected


@pytest.mark.parametrize(
    ("absent_count", "expected"),
    [(0, {"liver", "spleen"}), (1, {"liver"}), (5, {"liver", "spleen"}), (9, set())],
)
def test_structure_means_cannot_be_differenced_with_the_case_mean(tmp_path, absent_count, expected):
    absent = {f"east/person{index}" for index in range(absent_count)}
    rows = [
        replace(row, dice=None, reference_voxels=0)
        if row.label == "spleen" and row.subject in absent
        else row
        for row in make_site_rows("east", 10, labels=("liver", "spleen"))
    ]
    assert {label for _, _, label in list_released_groups(tmp_path, rows)} == {None, *expected}


def test_site_name_merges_sites_and_separate_results_combine(tmp_path):
    def write_batch(name, site, models):
        return write_results(tmp_path / name, make_site_rows(site, models=models), models)

    results = [
        write_batch("a", "2023", {"x": SOURCE}),
        write_batch("b", "2023", {"x": OTHER}),
        write_batch("c", "2024", MODELS),
    ]
    path = siteadapt.export_results(results, tmp_path / "x.json", site_name="East").out
    totals = [s for s in pool_tables([path]).summary.statistics if s.metric == "dice"]
    assert [(s.site, s.cases, s.subjects) for s in totals] == [("East", 16, 12)] * 2
    renamed = siteadapt.export_results(results, tmp_path / "z.json", site_name="2023=Old, 2024=New")
    assert list(renamed.contents) == ["New", "Old"]
    with pytest.raises(InputError, match="sites are 2023, 2024"):
        siteadapt.export_results(results, tmp_path / "y.json", site_name="2025=New")
    with pytest.raises(InputError, match="another model of its site lacks"):
        siteadapt.export_results(results[1:], tmp_path / "y.json", site_name="East")
    with pytest.raises(InputError, match="repeats one model's scores"):
        siteadapt.export_results([*results, write_batch("d", "2024", MODELS)], tmp_path / "y.json")


def test_unusable_results_are_refused_by_name(tmp_path):
    edited = write_results(tmp_path / "edited", make_site_rows("east"))
    table = edited / "cases.csv"
    table.write_text(table.read_text().replace(",unseen,", ",Dubois,", 1))
    released = next(RELEASED.glob("study/jobs/*/scores-*/cases.csv")).parent
    for path, message in (
        (edited, "invalid role"),
        (released, "earlier version.*Repeat the command"),
        (RELEASED / "study", "not a summary of evaluate"),
        (RELEASED / "adapted", "has no adapted-report.json"),
        (RELEASED / "calibrated", "a model that adapt did not write"),
        (RELEASED / "data", "holds no results"),
        (tmp_path / "missing", "does not exist"),
    ):
        with pytest.raises(InputError, match=message) as raised:
            siteadapt.export_results(path, tmp_path / "x.json")
        assert raised.value.problems[0].subject.startswith(str(path))
    assert list(tmp_path.iterdir()) == [edited]
