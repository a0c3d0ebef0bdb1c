import json
import re
import shutil
import subprocess
import sys

import nibabel
import numpy as np
import pytest
from rich.console import Console

from siteadapt.cli.score_table import show_scores
from siteadapt.commands.score import score
from siteadapt.planner.runtime.errors import InputError
from tests.adapt.evaluation.scans import make_bar_mask, read_rows, save_array, save_case
from tests.adapt.reports.panels import read_contour_colours


@pytest.fixture
def directories(tmp_path):
    """Predictions with a Dice of 1 and 2/3, their labels, and where the results go."""
    for name, length in (("a", 8), ("b", 4)):
        save_array(tmp_path / "masks" / f"{name}.nii.gz", make_bar_mask(length))
        save_array(tmp_path / "reference" / f"{name}.nii.gz", make_bar_mask(8))
    return tmp_path / "masks", tmp_path / "reference", tmp_path / "out"


def read_headline(out):
    return json.loads((out / "summary.json").read_text(), parse_constant=pytest.fail)["headline"][0]


def test_score_known_values(directories):
    evaluation = score(*directories)
    row = read_rows(directories[2] / "cases.csv")[1]
    assert list(row.values())[:5] == ["masks", "reference", "b", "1", "unseen"]
    # The reference is 4 voxels of 1.5 mm longer; of its 8 layers, 5 lie within 2 mm.
    expected = {"dice": 2 / 3, "iou": 0.5, "precision": 1, "recall": 0.5, "hd95": 6}
    for name, value in (expected | {"surface_dice": (4 + 5) / (4 + 8)}).items():
        assert float(row[name]) == pytest.approx(value, abs=1e-6)
    assert read_headline(directories[2])["dice"] == pytest.approx(5 / 6)
    assert evaluation.summary.select(site="reference")["masks"].hd95 == pytest.approx(3)


@pytest.mark.parametrize("fault", ["missing", "broken", "other_grid"])
def test_invalid_prediction_scores_as_empty(directories, fault):
    masks, _, out = directories
    (masks / "b.nii.gz").unlink()
    if fault == "broken":
        (masks / "b.nii.gz").write_bytes(b"no scan")
    if fault == "other_grid":
        save_array(masks / "b.nii.gz", make_bar_mask(8), spacing=(3, 3, 3))
    with pytest.raises(InputError, match=r"/b\b"):
        score(*directories)
    assert read_rows(out / "cases.csv")[1]["outcome"] == "no_prediction"
    headline = read_headline(out)
    assert (headline["cases"], headline["dice"], headline["precision"]) == (2, 0.5, 0.5)
    assert headline["hd95"] == pytest.approx(np.linalg.norm([18, 10, 18]) / 2)


def test_corrupt_label_keeps_other_cases(directories):
    (directories[1] / "a.nii.gz").write_bytes(b"no scan")
    with pytest.raises(InputError, match=r"a\.nii\.gz"):
        score(*directories)
    assert [row["case"] for row in read_rows(directories[2] / "cases.csv")] == ["b"]


def test_score_is_invariant_to_storage_order(directories):
    path = directories[0] / "a.nii.gz"
    nibabel.save(nibabel.load(path).as_reoriented(np.array([[1, -1], [0, 1], [2, -1]])), path)
    assert score(*directories).rows[0].dice == 1


@pytest.mark.parametrize(("predicted", "expected"), [(1, 255), (255, 1)])
def test_binary_png_foreground_values_match(tmp_path, predicted, expected):
    save_array(tmp_path / "masks/a.png", make_bar_mask(4, predicted)[..., 2])
    save_array(tmp_path / "reference/a_mask.png", make_bar_mask(8, expected)[..., 2])
    (row,) = score(tmp_path / "masks", tmp_path / "reference", tmp_path / "out").rows
    assert (row.dice, row.hd95, row.unit) == (2 / 3, 4, "px")


def test_unknown_predicted_value_is_reported(directories):
    save_array(directories[0] / "b.nii.gz", make_bar_mask(8, 7))
    evaluation = score(*directories)
    assert evaluation.rows[1].dice == 0
    assert any("(7) in reference/b" in note for note in evaluation.summary.notes)


def test_numbered_label_files_are_separate_cases(tmp_path):
    for number in range(2):
        save_array(tmp_path / f"reference/scan_000{number}.nii.gz", make_bar_mask(4 + number))
    shutil.copytree(tmp_path / "reference", tmp_path / "masks")
    rows = score(tmp_path / "masks", tmp_path / "reference", tmp_path / "out").rows
    assert [(row.case, row.dice) for row in rows] == [("scan_0000", 1), ("scan_0001", 1)]


def test_predictions_are_matched_by_site(tmp_path):
    for seed, (site, length) in enumerate((("north", 8), ("south", 4))):
        save_case(tmp_path / "data" / site, "a", make_bar_mask(8), seed)
        save_array(tmp_path / "masks" / site / "a.nii.gz", make_bar_mask(length))
    both = score(tmp_path / "masks", tmp_path / "data", tmp_path / "both")
    assert {row.site: row.dice for row in both.rows} == {"north": 1, "south": 2 / 3}
    one = score(tmp_path / "masks", tmp_path / "data/south/labels", tmp_path / "one")
    assert [row.dice for row in one.rows] == [2 / 3]


def test_declared_regions_and_the_ignore_label(tmp_path):
    label = make_bar_mask(8) + make_bar_mask(2)
    label[7:] = 3
    save_array(tmp_path / "data/imagesTr/a_0000.nii.gz", make_bar_mask(3))
    save_array(tmp_path / "data/labelsTr/a.nii.gz", label)
    labels = {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}
    description = {"labels": labels, "regions_class_order": [1, 2]}
    (tmp_path / "data/dataset.json").write_text(json.dumps(description))
    save_array(tmp_path / "masks/a.nii.gz", make_bar_mask(10, 2))
    rows = score(tmp_path / "masks", tmp_path / "data", tmp_path / "out").rows
    assert {row.label: row.dice for row in rows} == {"whole": 1, "core": 0.5}


def test_site_without_labels_raises(directories, tmp_path):
    save_array(tmp_path / "site/images/a.nii.gz", make_bar_mask(8))
    with pytest.raises(InputError, match="has no labels"):
        score(directories[0], tmp_path / "site", directories[2])


def test_existing_outputs_are_not_overwritten(directories):
    masks, reference, out = directories
    out.mkdir()
    (out / "report.html").write_text("mine")
    with pytest.raises(InputError, match="exists already"):
        score(*directories)
    assert (out / "report.html").read_text() == "mine"
    first = score(masks, reference, out / "new")
    assert score(masks, reference, out / "new") == first
    with pytest.raises(InputError, match="other predictions"):
        score(reference, reference, out / "new")


def test_names_are_escaped(tmp_path):
    site, case, model = "<script>alert(1)", "=SUM(A1)", "[red]<b>\x1b"
    save_case(tmp_path / site, case, make_bar_mask(8), seed=0)
    save_array(tmp_path / model / f"{case}.nii.gz", make_bar_mask(8))
    evaluation = score(tmp_path / model, tmp_path / site, tmp_path / "out")
    assert read_rows(tmp_path / "out/cases.csv")[0]["case"] == "'=SUM(A1)"
    page = evaluation.report.read_text()
    assert "<script" not in page and "[red]<b>" not in page and "&lt;script&gt;" in page
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}
    console = Console(record=True, width=200)
    show_scores(evaluation, console)
    assert r"[red]<b>\x1b" in console.export_text()


def test_scoring_does_not_import_torch(directories):
    program = (
        "import sys; from siteadapt.commands.score import score; score(*sys.argv[1:]); "
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, *directories], check=True)


def test_lists_of_files_select_cases(directories):
    masks, references, out = directories
    table = score(sorted(masks.iterdir()), sorted(references.iterdir()), out).to_dataframe()
    assert list(table.columns) == list(read_rows(out / "cases.csv")[0])
    assert table[["model", "case", "dice"]].values.tolist() == [
        ["masks", "a", 1],
        ["masks", "b", 2 / 3],
    ]
    for directory in (masks, references):
        save_array(directory / "c.nii.gz", make_bar_mask(8))
    with pytest.raises(InputError, match="no prediction for reference/c"):
        score([masks / "a.nii.gz", masks / "b.nii.gz"], references, out / "partial")


def test_list_of_directories_compares_models(directories):
    masks, references, out = directories
    first, second = score([masks, references], references, out).summary.headline
    assert (first.model, second.model) == ("masks", "reference")
    assert second.dice_change == pytest.approx(1 / 6)


def test_report_shows_slice_of_false_positive(tmp_path):
    empty = np.zeros_like(make_bar_mask(8))
    save_array(tmp_path / "reference/healthy.nii.gz", empty)
    for model, slice_index in (("first", 0), ("second", 5)):
        mask = empty.copy()
        mask[2:9, 2:8, slice_index] = 1
        save_array(tmp_path / model / "healthy.nii.gz", mask)
    save_array(tmp_path / "exact/healthy.nii.gz", empty)
    models = [tmp_path / name for name in ("exact", "first", "second")]
    page = score(models, tmp_path / "reference", tmp_path / "out").report.read_text()
    # The rows are the reference, then each model.
    rows = [re.findall(r'src="([^"]+)"', row) for row in page.split('class="planes"')[1:]]
    assert [any(map(read_contour_colours, row)) for row in rows] == [False, False, True, True]
