import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import siteadapt
from siteadapt.adaptation.evaluation.methods import describe_model, format_methods
from siteadapt.adaptation.reports.tables import TextTable, write_table
from siteadapt.planner.model.history import HistoryEvent
from siteadapt.planner.model.storage import load_model
from siteadapt.planner.reference.reference import Blend, Reference
from tests.adapt.evaluation.models import save_model_with_history
from tests.adapt.evaluation.scans import make_bar_mask, read_rows, save_array

NAMES = ("labels", "nnU-Net", "=50% of $x_1$")
LENGTHS = ((8, 8, 8), (4, 5, 6), (8, 7, 9))
VOXEL_ML = 1.5 * 3 / 1000


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("paper")
    for name, lengths in zip(NAMES, LENGTHS, strict=True):
        for site in ("basel", "bern"):
            for index, length in enumerate(lengths):
                save_array(directory / name / site / f"{site}{index}.nii.gz", make_bar_mask(length))
    score_masks(directory, "out")
    return directory


def score_masks(directory, output_name, **options):
    labels, *predictions = (directory / name for name in NAMES)
    return siteadapt.score(predictions, labels, directory / output_name, **options)


def test_comparisons_have_a_row_per_site_and_metric(directory):
    table = pd.read_csv(directory / "out/comparisons.csv")
    assert list(table)[:7] == ["site", "model", "metric", "change", "low", "high", "p"]
    assert set(table.model) == {f"'{NAMES[2]}"} and not table.duplicated(["site", "metric"]).any()
    rows = table[table.site == "bern"].set_index("metric")
    expected = np.mean([1, 14 / 15, 16 / 17]) - np.mean([8 / 12, 10 / 13, 12 / 14])
    assert rows.change["dice"] == pytest.approx(expected, abs=1e-6)
    assert rows.change["absolute_volume_error"] == pytest.approx(-7 / 3 * 4 * VOXEL_ML)


def test_volume_agreement_known_values(directory):
    row = read_rows(directory / "out/volume_agreement.csv")[0]
    actual = [float(row[name]) for name in ("bias", "lower_limit", "upper_limit")]
    assert actual == pytest.approx(np.array([-3, -4.96, -1.04]) * 4 * VOXEL_ML, abs=1e-6)
    assert (row["site"], row["model"], row["unit"]) == ("basel", "nnU-Net", "mL")


def test_names_stay_text_in_tables_and_figures(directory):
    latex = (directory / "out/tables.tex").read_text()
    assert r"=50\% of \$x\_1\$" in latex and NAMES[2] not in latex
    assert latex.count(r"\caption{") == latex.count(r"\begin{tabular}") > 10
    assert max(part.count(r"\caption{") for part in latex.split(r"\clearpage")) <= 18
    for name in ("scores_by_site", "model_by_site", "bland_altman"):
        assert NAMES[2] in (directory / f"out/figures/{name}.svg").read_text()
    assert len(list(directory.glob("out/figures/*"))) == 9


def test_tolerance_changes_only_nsd(directory):
    evaluation = score_masks(directory, "wide", tolerance=6, figures=False)
    default, wide = pd.read_csv(directory / "out/cases.csv"), evaluation.to_dataframe()
    assert default.nsd.min() < 0.9 and set(wide.nsd) == {1} and set(wide.nsd_tolerance) == {6}
    np.testing.assert_allclose(wide.surface_dice, default.surface_dice, atol=1e-6)
    assert "at 6 mm" in evaluation.summary.methods and not (directory / "wide/figures").exists()
    with pytest.raises(siteadapt.InputError, match="with other --tolerance"):
        score_masks(directory, "wide")


@pytest.mark.parametrize("tolerance", [0, -1, np.nan, np.inf])
def test_invalid_tolerance_is_refused(directory, tolerance):
    with pytest.raises(siteadapt.InputError, match="--tolerance"):
        score_masks(directory, "invalid", tolerance=tolerance)


def test_instances_are_compared_by_average_precision(tmp_path):
    reference = make_bar_mask(8, value=2) - make_bar_mask(4)
    for name, mask in (("labels", reference), ("exact", reference), ("merged", make_bar_mask(9))):
        for index in range(3):
            save_array(tmp_path / name / f"case{index}.nii.gz", mask)
    predictions = [tmp_path / "exact", tmp_path / "merged"]
    evaluation = siteadapt.score(predictions, tmp_path / "labels", tmp_path / "o", task="instance")
    changes = {item.metric: item.change for item in evaluation.summary.comparisons}
    assert changes["ap50"] == -1 and "lesion_f1" not in changes
    assert "AP at IoU 0.5" in (tmp_path / "o/figures/scores_by_site.svg").read_text()


def test_methods_describe_the_history(tmp_path):
    details = {"method": "dann", "steps": 40, "seed": 3, "source_free": True, "guard": "reverted"}
    model = replace(
        load_model(save_model_with_history(tmp_path / "model")),
        history=(
            HistoryEvent("train-source", {"steps": 250}, ("a", "b"), (), "0.1.0"),
            HistoryEvent("adapt", details, ("a", "b", "f"), ("c", "d", "e")),
        ),
    )
    text = format_methods([describe_model("It", model)], uses_torch=True)
    assert "trained on 2 labelled scans for 250 steps (siteadapt 0.1.0)" in text
    assert "adapted to 3 unlabelled scans and 1 new labelled scan by" in text
    assert "earlier weights were kept" in text
    assert re.findall(r"^(\w+) et al\. \d+\. ", text, re.M) == ["Ganin", "Isensee", "Ronneberger"]
    reference = Reference("facebook/dinov2-small", None, {}, blend=Blend({}, 0.25))
    text = format_methods([describe_model("It", replace(model, reference=reference))], True)
    assert "Oquab et al. 2023. DINOv2" in text and "weight of 0.25" in text


def test_long_latex_table_is_split_and_escaped():
    blocks = tuple((("[a--b\n\\", "-0.5"),) for _ in range(40))
    latex = TextTable("A_1", "50%", ("Name", "Change"), 1, blocks).to_latex()
    assert latex.count(r"{}[a-{}-b\textbackslash{}n\textbackslash{} & $-$0.5 \\") == 40
    assert re.findall(r"\\caption\{(.*)\}", latex) == [r"A\_1. 50\%", r"A\_1, continued."]


def test_small_p_value_is_not_rounded_to_zero(tmp_path):
    write_table(tmp_path / "p.csv", ["p"], [[1.234e-9]])
    assert float(read_rows(tmp_path / "p.csv")[0]["p"]) == 1.234e-9


def test_citation_has_the_current_version():
    citation = (Path(__file__).parents[3] / "CITATION.cff").read_text()
    assert f"\nversion: {siteadapt.__version__}\n" in citation
