import shutil

import numpy as np
import pytest
from scipy import stats

import siteadapt
from siteadapt import InputError
from siteadapt.adaptation.quality.audit import correct_estimate, is_audit, select_audit_cases
from siteadapt.planner.data.case import Case
from tests.adapt.evaluation.scans import read_rows
from tests.tiny import make_ball_mask, write_site


@pytest.mark.parametrize(("offset", "slope"), [(0, 1), (-0.25, 1), (0.1, 0.5)])
def test_interval_covers_despite_biased_estimates(offset, slope):
    rng = np.random.default_rng(0)
    estimates = rng.uniform(0.4, 0.9, 40)
    dice = offset + slope * estimates + rng.normal(0, 0.04, 40)
    covered, widths, label_widths = [], [], []
    for _ in range(300):
        sample, others = np.split(rng.permutation(40), [5])
        result = correct_estimate(dice[sample], estimates[sample], estimates[others])
        covered.append(result.low <= dice.mean() <= result.high)
        widths.append(result.high - result.low)
        label_widths.append(2 * stats.t.ppf(0.975, 4) * np.std(dice[sample], ddof=1) / 5**0.5)
    assert np.mean(covered) >= 0.93
    assert np.mean(widths) < np.mean(label_widths)


def test_interval_covers_where_the_estimates_are_uninformative():
    rng = np.random.default_rng(0)
    estimates, dice = rng.normal(0.9, 0.01, 40), rng.normal(0.6, 0.15, 40)
    splits = (np.split(rng.permutation(40), [5]) for _ in range(600))
    results = [correct_estimate(dice[i], estimates[i], estimates[rest]) for i, rest in splits]
    assert np.mean([item.low <= dice.mean() <= item.high for item in results]) >= 0.93


def test_only_the_random_sample_counts_as_an_audit():
    cases = [Case("site", f"case{index}", (), None, str(index)) for index in range(40)]
    ordered = select_audit_cases(cases, 40)
    assert select_audit_cases(cases[::-1], 5) == ordered[:5]
    assert is_audit(ordered[:5], ordered[5:])
    assert not is_audit(cases[:5], cases[5:])
    assert not is_audit(ordered[1:6], [ordered[0], *ordered[6:]])
    assert not is_audit(ordered[:2], ordered[2:])


def test_audit_corrects_for_another_labelling_convention(model, tmp_path):
    def label_upper_half(mask):
        return (mask & make_ball_mask(mask.shape, (8, 8, 30), 24)).astype(np.uint8)

    site = write_site(tmp_path / "site", 7, seed=5, make_label=label_upper_half)
    (truth,) = siteadapt.score(
        siteadapt.predict(model, site, tmp_path / "masks")[0].parent, site, tmp_path / "truth"
    ).summary.headline
    with pytest.raises(InputError, match="no site with more than 7 scans"):
        siteadapt.suggest(model, site, audit=7)
    selected = siteadapt.suggest(model, site, audit=4, out=tmp_path / "audit")
    for case in selected:
        shutil.copy(case.label, tmp_path / "audit/labels")
    manifest = tmp_path / "audit/manifest.csv"
    assert sum(bool(row["label"]) for row in read_rows(manifest)) == 4

    evaluation = siteadapt.evaluate(model, manifest, tmp_path / "out")
    (estimate,) = evaluation.summary.estimates
    corrected = estimate.estimates["dice"]
    assert corrected.low < truth.dice < corrected.high < estimate.uncorrected.value
    assert "audited with 4 labels" in evaluation.report.read_text()
    assert (tmp_path / "out/review.html").read_text().count("<article") == 3
