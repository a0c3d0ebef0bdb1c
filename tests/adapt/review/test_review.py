import shutil

import numpy as np
import pytest

import siteadapt
from siteadapt import InputError
from siteadapt.adaptation.quality import assessor
from siteadapt.adaptation.training.inputs import read_inputs
from siteadapt.planner.inference.predictor import Predictor
from siteadapt.planner.model.storage import load_model
from tests.adapt.evaluation.scans import read_rows, save_array
from tests.tiny import read_array

CASE_NAMES = ["=a,<b>", "patient11", "patient12"]


@pytest.fixture
def scans(other_site, tmp_path):
    directory = shutil.copytree(other_site / "images", tmp_path / "Hôpital")
    (directory / "patient10.nii.gz").rename(directory / f"{CASE_NAMES[0]}.nii.gz")
    return directory


@pytest.fixture
def browser_page():
    executable = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable)
        yield browser.new_context(offline=True).new_page()


def test_decisions_from_the_browser_reach_suggest_and_adapt(
    model, scans, tmp_path, browser_page, monkeypatch
):
    monkeypatch.setattr(assessor, "_NOVELTY_THRESHOLD", -1)  # flags every mask
    siteadapt.predict(model, scans, tmp_path / "masks", quality=True)
    page, errors = browser_page, []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.goto((tmp_path / "masks/review.html").as_uri())

    rows = sorted(read_rows(tmp_path / "masks/quality.csv"), key=lambda row: row["rank"])
    titles = [f"{row['rank']}. Hôpital/{row['case'].lstrip("'")}" for row in rows]
    assert page.locator("article b").all_inner_texts() == titles
    first = page.locator("article").first
    assert rows[0]["reason"] in first.inner_text()
    slice_image = first.locator("img[alt^='A slice'][src]")
    slice_image.evaluate("image => image.decode()")
    uri = slice_image.get_attribute("src")
    first.get_by_role("slider").press("ArrowRight")
    assert slice_image.get_attribute("src") != uri

    accepted, rejected, _ = (page.locator("article", has_text=name) for name in CASE_NAMES)
    accepted.get_by_label("Accept").check()
    rejected.get_by_label("Accept").check()
    rejected.get_by_label("To be corrected").check()
    page.reload()
    with page.expect_download() as download:
        page.get_by_role("button", name="Save decisions").click()
    download.value.save_as(review := tmp_path / "downloads/review.csv")
    assert errors == []

    assert [case.name for case in siteadapt.suggest(model, review, 2)] == CASE_NAMES[1:]
    inputs = read_inputs(load_model(model), review, None, None, use_labels=True)
    assert [case.record.case.name for case in inputs.target if case.label_hash] == CASE_NAMES[:1]


def write_decisions(path, scans, masks, decisions):
    lines = [
        f"site,{name},{scans / name}.nii.gz,{mask},{decision}"
        for name, mask, decision in zip(CASE_NAMES[1:], masks[1:], decisions, strict=True)
    ]
    path.write_text("\n".join(["site,case,image,label,review_decision", *lines]))
    return path


@pytest.mark.parametrize("mask_format", [None, "per-structure", "seg-nrrd"])
def test_rejected_mask_is_a_label_only_once_edited(model, scans, tmp_path, mask_format):
    masks = siteadapt.predict(model, scans, tmp_path / "masks", format=mask_format)
    review = write_decisions(tmp_path / "review.csv", scans, masks, ["Accepted", "to correct"])

    def list_label_use(accept_predictions):
        inputs = read_inputs(load_model(model), review, None, None, True, accept_predictions)
        return [bool(case.label_hash) for case in inputs.target]

    assert list_label_use(False) == list_label_use(True) == [True, False]
    if mask_format is None:
        save_array(masks[2], np.roll(read_array(masks[2]), 1, axis=0), (1, 1, 1))
        assert list_label_use(False) == [True, True]


def test_suggest_keeps_accepted_masks_and_refuses_an_unknown_decision(model, scans, tmp_path):
    masks = siteadapt.predict(model, scans, tmp_path / "masks")
    review = write_decisions(tmp_path / "review.csv", scans, masks, ["accepted", "to correct"])
    siteadapt.suggest(model, review, 1, out=tmp_path / "out")
    assert [
        (row["label"], row["accepted"]) for row in read_rows(tmp_path / "out/manifest.csv")
    ] == [
        (str(masks[1]), "yes"),
        ("labels/patient12.nii.gz", ""),
    ]
    write_decisions(review, scans, masks, ["accepted", "correct"])
    with pytest.raises(InputError, match="line 3: has review_decision 'correct'"):
        siteadapt.suggest(model, review, 1)


def test_page_grows_over_runs_and_alone_holds_the_images(model, scans, tmp_path, monkeypatch):
    out, path = tmp_path / "masks", tmp_path / "masks/review.html"
    siteadapt.predict(model, scans, out, quality=True)
    page = path.read_text()
    assert [p for p in out.rglob("*") if p.is_file() and b"data:image" in p.read_bytes()] == [path]
    path.unlink()
    siteadapt.predict(model, scans, out, quality=True)
    assert path.read_text() == page

    (scans / "patient11.nii.gz").unlink()
    monkeypatch.setattr(Predictor, "prepare_prediction", lambda *_: pytest.fail("predicted again"))
    siteadapt.predict(model, scans, out, quality=True)
    page = path.read_text()
    assert (page.count("<article"), page.count("scan has been moved")) == (3, 1)


def test_named_mask_is_listed_under_its_final_path(model, scans, tmp_path):
    siteadapt.predict(model, scans / "patient11.nii.gz", tmp_path / "a.nii.gz", quality=True)
    assert f'"label": "{tmp_path / "a.nii.gz"}"' in (tmp_path / "a.review.html").read_text()


def test_evaluate_shows_each_model_and_resumes(model, scans, tmp_path, monkeypatch):
    call = ([model, shutil.copytree(model, tmp_path / "copy")], scans, tmp_path / "out")
    assert "estimated Dice" in siteadapt.evaluate(*call).report.read_text()
    page = (tmp_path / "out/review.html").read_text()
    assert (page.count("<article"), page.count("<span>copy</span>")) == (6, 3)
    monkeypatch.setattr(Predictor, "predict_mask", lambda *_: pytest.fail("predicted again"))
    siteadapt.evaluate(*call)
    assert (tmp_path / "out/review.html").read_text() == page
