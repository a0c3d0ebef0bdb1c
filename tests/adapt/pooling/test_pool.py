import json
import shutil
from dataclasses import asdict, replace

import numpy as np
import pytest

import siteadapt
from siteadapt.adaptation.evaluation.results import summarise_rows
from siteadapt.planner.metrics.matching import Matching
from tests.adapt.evaluation.scans import make_bar_mask, read_rows, save_array
from tests.adapt.pooling.samples import (
    MODELS,
    OTHER,
    SOURCE,
    assert_refused,
    export_rows,
    export_site,
    make_adapted,
    make_site_rows,
    pool_tables,
)

TABLES = ("headline", "figures", "statistics", "comparisons", "volume_agreement", "objects")
SITES = ("east", "north", "west")


def make_study_rows(has_objects=False):
    """Return three sites' rows, two of which have a second role."""
    rng, rows = np.random.default_rng(0), []
    for site in SITES:
        for row in make_site_rows(
            site, 12, labels=("cell",) if has_objects else ("liver", "spleen")
        ):
            index = int(row.case.removeprefix("scan"))
            if site != "north" and index >= 8 and row.model != "model-aaaaaaaa":
                row = replace(row, role="adapted")
            if has_objects:
                matched = tuple(sorted(rng.integers(6, size=10).tolist(), reverse=True))
                row = replace(
                    row, objects=Matching(6, 7, matched, matched[0] * rng.uniform(0.5, 1))
                )
            rows.append(row)
    return sorted(rows, key=lambda row: row.model)


def export_study(directory, rows, aggregated_sites=()):
    return [
        export_rows(
            directory,
            [row for row in rows if row.site == site],
            aggregate_only=site in aggregated_sites,
        )
        for site in reversed(SITES)
    ]


@pytest.mark.parametrize("has_objects", [False, True])
def test_pooled_tables_equal_those_of_one_machine_exactly(tmp_path, has_objects):
    rows = make_study_rows(has_objects)
    pooled = pool_tables(export_study(tmp_path, rows))
    expected = summarise_rows(rows, list(MODELS), pooled.summary.labels)
    for name in TABLES:
        assert getattr(pooled.summary, name) == getattr(expected, name)
    assert any(item.p for item in expected.comparisons)
    assert bool(expected.objects) == has_objects
    assert len(read_rows(tmp_path / "pooled/cases.csv")) == len(rows)


@pytest.mark.parametrize(("has_objects", "aggregated"), [(False, SITES[:1]), (True, SITES)])
def test_aggregates_give_the_same_means_and_no_invented_test(tmp_path, has_objects, aggregated):
    rows = make_study_rows(has_objects)
    summary = pool_tables(export_study(tmp_path, rows, aggregated)).summary
    expected = summarise_rows(rows, list(MODELS), summary.labels)
    for name in TABLES:
        for actual, item in zip(getattr(summary, name), getattr(expected, name), strict=True):
            for field, value in asdict(actual).items():
                if field == "p" and value is not None:
                    assert value >= item.p
                elif value is not None or field not in ("low", "high", "q1", "median", "q3"):
                    is_untested = field.startswith("p") and value is None and item.site is None
                    assert is_untested or value == pytest.approx(getattr(item, field)), field
    dice = {(s.role, s.site): s for s in summary.statistics if s.metric == "dice"}
    assert dice["unseen", "east"].low is not None
    assert (dice["unseen", None].low, dice["unseen", "east"].median) == (None, None)
    assert all(item.p is None for item in summary.comparisons if item.site is None)
    assert "have no interval, quartiles or test" in (tmp_path / "pooled/report.html").read_text()


def test_models_are_matched_by_checksum_and_structures_by_name(tmp_path):
    first = export_site(tmp_path, "east", {"x": SOURCE, "y": OTHER}, labels=("Kidney_L", "liver"))
    models = {"x": OTHER, "y": SOURCE}
    rows = make_site_rows("west", models=models, labels=("Liver", "left kidney"))
    summary = pool_tables([first, export_rows(tmp_path, rows, models)]).summary
    assert (summary.models, summary.labels) == (tuple(MODELS), ("Kidney_L", "liver"))
    expected = np.mean([row.dice for row in rows if (row.model, row.label) == ("y", "left kidney")])
    actual = summary.select(site="west", label="Kidney_L")["model-aaaaaaaa"].dice
    assert actual == pytest.approx(expected)


def test_each_sites_adaptation_of_one_parent_is_one_named_model(tmp_path):
    paths = [
        export_site(tmp_path, site, {"source": SOURCE, "adapted": make_adapted(digit)})
        for site, digit in zip(SITES, "123", strict=True)
    ]
    other_method = {"source": SOURCE, "adapted": make_adapted("4", "dann")}
    odd_path = export_site(tmp_path, "south", other_method)
    assert_refused([*paths, odd_path], odd_path, "has the model .* adapted per site by dann")
    pooled = pool_tables(paths)
    assert pooled.summary.models == ("model-aaaaaaaa", "model-aaaaaaaa adapted per site")
    assert {row["checksum"][0] for row in read_rows(tmp_path / "pooled/models.csv")} == {*"a123"}
    assert "another model at each site" in " ".join(pooled.summary.notes)


def test_missing_model_is_refused_or_left_out_on_request(tmp_path):
    paths = [export_site(tmp_path, "east"), export_site(tmp_path, "north", aggregate_only=True)]
    paths.append(export_site(tmp_path, "west", {"other": OTHER}))
    assert_refused(paths, paths[2], "lacks the model model-aaaaaaaa")
    summary = pool_tables(paths, shared_models=True).summary
    assert [(item.model, item.cases) for item in summary.headline] == [("model-bbbbbbbb", 24)]
    assert (summary.comparisons, summary.headline[0].dice_change) == ((), None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": {"x": SOURCE, "y": replace(OTHER, checksum="c" * 32)}}, "model-cccccccc"),
        ({"models": {"x": None, "y": None}}, "masks-"),
        ({"models": {"y": OTHER, "x": SOURCE}, "aggregate_only": True}, "baseline"),
        ({"labels": ("spleen",)}, "has the structures spleen"),
        ({"nsd_tolerance": 1.0}, "NSD tolerance 1"),
        ({"objects": Matching(2, 2, (1,) * 10, 1.0)}, "scores of instances"),
    ],
)
def test_mismatched_file_is_refused_by_name(tmp_path, options, message):
    paths = [export_site(tmp_path, "east", **options)]
    paths += [export_site(tmp_path, site) for site in SITES[1:]]
    assert_refused(paths, paths[0], message)


def test_duplicate_is_refused_by_name(tmp_path):
    first, results = export_site(tmp_path, "east"), tmp_path / "results-east"
    for path in (
        first,
        shutil.copy(first, tmp_path / "copy.json"),
        siteadapt.export_results(results, tmp_path / "renamed.json", site_name="Eastern").out,
        siteadapt.export_results(results, tmp_path / "means.json", aggregate_only=True).out,
        export_rows(tmp_path, make_site_rows("East", 7), name="later"),
    ):
        assert_refused([first, path], path, "duplicate")


@pytest.mark.parametrize("aggregate_only", [False, True])
def test_identical_scores_under_two_names_get_a_note(tmp_path, aggregate_only):
    paths = [
        export_site(tmp_path, "east"),
        export_site(tmp_path, "west", aggregate_only=aggregate_only, seed=list(b"east")),
    ]
    assert "east, west have identical scores" in pool_tables(paths).summary.notes[-1]


def test_equal_site_names_are_pooled_only_if_the_cases_differ(tmp_path):
    def export_cases(name, seed, first_size, **options):
        rows = [
            replace(row, reference_voxels=first_size + int(row.case.removeprefix("scan")))
            for row in make_site_rows("test", seed=seed)
        ]
        return export_rows(tmp_path, rows, name=name, **options)

    first, second = export_cases("b", 0, 100), export_cases("c", 1, 107)
    for path in (
        export_cases("other_hardware", 2, 100),
        export_cases("means", 3, 200, aggregate_only=True),
    ):
        assert_refused([first, second, path], path, "may be a duplicate")
    statistics = pool_tables([first, second]).summary.statistics
    counts = {item.site: item.cases for item in statistics if item.metric == "dice"}
    assert counts == {"test (b.json)": 8, "test (c.json)": 8, None: 16}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[: len(text) // 2], "is damaged"),
        (lambda text: "", "is damaged"),
        (lambda text: text.replace('"compared", 0.', '"compared", 0.9', 1), "checksum"),
        (lambda text: "[1, 2]", "not a file of export-results"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "Upgrade"),
    ],
)
def test_damaged_file_is_refused_by_name(tmp_path, change, message):
    paths = [export_site(tmp_path, site) for site in SITES[:2]]
    paths[1].write_text(change(paths[1].read_text("utf-8")), "utf-8")
    assert_refused(paths, paths[1], message)


def test_reformatted_file_gives_the_same_result(tmp_path):
    path = export_site(tmp_path, "Zürich")
    expected = pool_tables([path]).summary
    text = json.dumps(json.loads(path.read_bytes()), indent=4, sort_keys=True, ensure_ascii=False)
    text = text.replace("1.0,", "1,").replace("\n", "\r\n")
    (tmp_path / "resaved").mkdir()
    (tmp_path / "resaved/file.txt").write_bytes(text.encode("utf-16"))
    assert pool_tables([tmp_path / "resaved/file.txt"]).summary == expected


def test_masks_of_score_are_matched_by_directory_name(tmp_path):
    def export_scores(site, names, value):
        for index in range(3):
            save_array(tmp_path / site / f"labels/{index}.nii.gz", make_bar_mask(8, value))
            for name in names:
                mask = make_bar_mask(8 if name == "good" else 3 + index, value)
                save_array(tmp_path / site / name / f"{index}.nii.gz", mask)
        directories, out = [tmp_path / site / name for name in names], tmp_path / site / "out"
        siteadapt.score(directories, tmp_path / site / "labels", out, figures=False)
        return siteadapt.export_results(out, tmp_path / f"{site}.json").out

    paths = [
        export_scores("east", ("good", "bad"), 1),
        export_scores("west", ("poor", "good"), 255),
    ]
    summary = pool_tables(paths).summary
    assert summary.labels == ("1",)
    assert sorted(item.dice for item in summary.headline) == pytest.approx([0.6605, 1], abs=1e-4)
    assert "not verified" in " ".join(summary.notes)
    with pytest.raises(siteadapt.InputError, match="directories of masks the same names"):
        pool_tables([paths[0], export_scores("north", ("new", "old"), 1)])
