import shutil
from dataclasses import replace

import numpy as np
import pytest

import siteadapt
from siteadapt import InputError
from siteadapt.adaptation.embedding.separation import compute_site_accuracy
from siteadapt.adaptation.quality.assessment import Assessment
from siteadapt.adaptation.quality.sites import find_positive_indices
from siteadapt.adaptation.quality.suggestion import select_cases_to_label
from siteadapt.planner.data.case import Case
from siteadapt.planner.data.discovery import find_cases
from siteadapt.planner.model.storage import load_model
from tests.adapt.evaluation.scans import read_rows
from tests.tiny import read_array, write_case


@pytest.fixture
def unlabelled(other_site, tmp_path):
    shutil.copytree(other_site / "images", tmp_path / "sites/<b>/images")
    return tmp_path / "sites/<b>"


def make_assessment(quality, *features):
    return Assessment(quality, {}, (), None, (), features)


def make_case(name, subject=None, site="site"):
    return Case(site, name, (), None, subject or name)


def test_estimates_are_separate_from_measured_scores(model, other_site, unlabelled, tmp_path):
    unlabelled_only = siteadapt.evaluate(model, unlabelled, tmp_path / "alone")
    assert unlabelled_only.rows == unlabelled_only.summary.headline == ()
    (site,) = unlabelled_only.summary.estimates
    assert site.estimates["dice"].low < site.estimates["dice"].value < site.estimates["dice"].high

    shutil.copytree(other_site, tmp_path / "sites/known")
    both = siteadapt.evaluate(model, tmp_path / "sites", tmp_path / "both")
    assert both.summary.estimates == (site,) and both.summary.headline[0].cases == 3
    assert {row["site"] for row in read_rows(tmp_path / "both/cases.csv")} == {"known"}
    assert {row["site"] for row in read_rows(tmp_path / "both/estimates.csv")} == {"<b>"}
    page = both.report.read_text()
    assert "estimates, not measurements" in page and "&lt;b&gt;" in page


def test_adapt_report_is_beside_model_and_not_overwritten(model, site, unlabelled, tmp_path):
    call = (model, unlabelled, tmp_path / "new")
    options = {"source": site, "steps": 3, "settings": {"guard": False}}
    adapted, report = siteadapt.adapt(*call, **options), tmp_path / "new-report.html"
    page = report.read_text()
    assert "&lt;b&gt;/patient10" in page and "Estimated Dice" in page and "Field of view" in page
    assert not any(b"patient" in p.read_bytes() for p in adapted.rglob("*") if p.is_file())
    report.unlink()
    siteadapt.adapt(*call, **options)
    assert report.read_text() == page
    shutil.rmtree(adapted)
    with pytest.raises(InputError, match=r"new-report\.html: exists"):
        siteadapt.adapt(*call, source=site, steps=3, report=False)


def test_training_scans_get_no_estimate(model, site, unlabelled, tmp_path):
    shutil.copytree(site / "images", tmp_path / "sites/home/images")
    summary = siteadapt.evaluate(model, tmp_path / "sites", tmp_path / "out").summary
    assert [item.site for item in summary.estimates] == ["<b>"]
    assert any("trained on them: home/" in note for note in summary.notes)


def test_held_out_cases_are_not_suggested_or_trained_on(model, other_site, tmp_path):
    dataset = find_cases(other_site)
    first, *others = dataset.cases
    dataset = replace(dataset, cases=(first, *(replace(c, held_out=True) for c in others)))
    assert siteadapt.suggest(model, dataset, 1) == (first,)
    with pytest.raises(InputError, match="has 1 scans"):
        siteadapt.suggest(model, dataset, 2)
    options = {"source_free": True, "use_labels": True, "steps": 1, "report": False}
    options["settings"] = {"guard": False}
    adapted = load_model(siteadapt.adapt(model, dataset, tmp_path / "new", **options))
    assert (len(adapted.history[-1].trained), len(adapted.history[-1].adapted)) == (1, 2)
    assert adapted.calibration.familiar != load_model(model).calibration.familiar


def test_selection_takes_the_lowest_quality_of_each_subject():
    worst, other_eye, poor, good = (
        make_case(name, subject) for name, subject in ("aa", "ba", "cc", "dd")
    )
    qualities = {good: 0.9, other_eye: 0.12, poor: 0.2, worst: 0.1}
    assessments = {case: make_assessment(quality) for case, quality in qualities.items()}
    assert select_cases_to_label(assessments, 2) == [worst, poor]
    assert select_cases_to_label(assessments, 4) == [worst, poor, good, other_eye]
    assert select_cases_to_label(assessments, 2, rejected=[good]) == [good, worst]


def test_adapt_accepts_only_reviewed_drafts(model, site, unlabelled, tmp_path):
    out = tmp_path / "to label"
    selected = siteadapt.suggest(model, unlabelled, 2, out=out)
    assert selected == siteadapt.suggest(model, unlabelled, 2)
    drafts = sorted((out / "drafts").iterdir())
    assert [path.name for path in drafts] == sorted(item.images[0].name for item in selected)
    assert read_array(drafts[0]).any()
    call = (model, out / "manifest.csv", tmp_path / "new")
    options = {"source": site, "steps": 2, "use_labels": True}
    with pytest.raises(InputError, match="labels/patient"):
        siteadapt.adapt(*call, **options)
    shutil.copytree(out / "drafts", out / "labels", dirs_exist_ok=True)
    with pytest.raises(InputError, match="unedited prediction"):
        siteadapt.adapt(*call, **options)
    adapted = siteadapt.adapt(*call, **options, accept_predictions=True)
    assert len(load_model(adapted).history[-1].trained) == 4 + 2
    assert set(siteadapt.suggest(adapted, unlabelled, 1)).isdisjoint(selected)
    with pytest.raises(InputError, match="has 1 scans"):
        siteadapt.suggest(adapted, unlabelled, 2)
    siteadapt.suggest(adapted, out / "manifest.csv", 1, out=tmp_path / "round 2")
    assert all(row["label"] for row in read_rows(tmp_path / "round 2/manifest.csv"))


def test_site_classifier_splits_by_subject():
    rng = np.random.default_rng(0)
    subjects = {(site, f"{site}{n}"): rng.normal(size=40) for site in "ab" for n in range(20)}
    vectors = {make_case(str(k), s, site): v for (site, s), v in subjects.items() for k in range(3)}
    assert compute_site_accuracy(vectors).balanced < 0.7
    shifted = {item: vector + 3 * (item.site == "a") for item, vector in vectors.items()}
    assert compute_site_accuracy(shifted).balanced == 1
    assert (
        compute_site_accuracy({item: v for item, v in vectors.items() if item.site == "a"}) is None
    )


@pytest.mark.parametrize(("method", "name"), [("tsne", "t-SNE"), ("pca", "PCA")])
def test_embedding_by_dice(model, other_site, unlabelled, tmp_path, method, name):
    shutil.copytree(other_site, tmp_path / "sites/known")
    out = tmp_path / "out"
    embedding = siteadapt.embed(model, tmp_path / "sites", out, method=method, colour="dice")
    scores = {
        (r.site, r.case): r.dice for r in siteadapt.evaluate(model, tmp_path / "sites", out).rows
    }
    assert embedding.method == name
    for point in embedding.points:
        assert point.dice == pytest.approx(scores.get((point.site, point.case)))
        assert point.estimated_dice is not None
    assert len(np.loadtxt(out / "features/features-1.tsv")) == len(embedding.points)
    assert 'tensor_path: "features-1.tsv"' in (out / "features/projector_config.pbtxt").read_text()


def test_positive_indices_exclude_expected_empty_masks(model):
    loaded = load_model(model)
    with_negatives = replace(loaded, source=replace(loaded.source, presence=(0.5,)))
    assessments = [replace(make_assessment(0), volumes=(size,)) for size in (0, 9, 0, 0)]
    assert (
        find_positive_indices(assessments, with_negatives),
        find_positive_indices(assessments, loaded),
    ) == (
        [1, 3],
        [0, 1, 2, 3],
    )


def test_manifest_omits_test_labels(model, other_site, tmp_path):
    siteadapt.suggest(model, other_site, 1, out=tmp_path)
    labels = [row["label"] for row in read_rows(tmp_path / "manifest.csv") if row["label"]]
    assert len(labels) == 1 and labels[0].startswith("labels/")


def test_suggest_excludes_rescaled_training_scans(model, site, tmp_path):
    image = read_array(site / "images/patient00.nii.gz")
    write_case(tmp_path, "rescaled", 3 * image + 1)
    with pytest.raises(InputError, match="has 0 scans"):
        siteadapt.suggest(model, tmp_path, 1)
