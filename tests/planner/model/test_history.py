import json
import shutil
from dataclasses import replace

import pytest

import siteadapt
from siteadapt import InputError
from siteadapt.planner.model.annotations import Annotations
from siteadapt.planner.model.history import get_utc_date
from siteadapt.planner.model.storage import compute_model_digest, load_model, save_model
from siteadapt.planner.model.subject_record import read_subject_record
from siteadapt.planner.reference.reference import Blend


@pytest.fixture(scope="module")
def adapted(model, site, other_site, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("history") / "adapted"
    return siteadapt.adapt(model, other_site, output_directory, source=site, steps=2)


def test_adapt_records_parent_date_verdict_and_estimates(model, adapted):
    event = load_model(adapted).history[-1]
    assert event.parents == (compute_model_digest(model),)
    assert (get_utc_date() - event.date).days in (0, 1)
    (record,) = event.sites
    reported = json.loads(adapted.with_name("adapted-report.json").read_text())["sites"]["away"]
    assert (record.scan_count, record.verdict) == (3, reported["verdict"])
    assert record.estimated_before == reported["estimated_before"]
    assert list(record.interval_after) == reported["interval_after"]
    assert 0 < record.corroboration <= 1
    assert "away" not in (adapted / "model.json").read_text()


def test_rerun_sets_annotations_and_keeps_checksum(site, plan_file, tmp_path):
    def train_model(name, **options):
        return siteadapt.train_source(site, tmp_path / name, steps=1, plan=plan_file, **options)

    checksum = compute_model_digest(train_model("plain"))
    annotated = train_model("annotated", note="First", site_name="St Mary's, Zürich")
    train_model("annotated", note="Second\udcfc")
    (event,) = load_model(annotated).history
    assert (event.note, event.sites[0].name) == ("Second?", "St Mary's, Zürich")
    assert compute_model_digest(annotated) == checksum
    assert len(read_subject_record(annotated)) == 4

    train_model("annotated", note="", site_name="")
    (event,) = load_model(annotated).history
    assert (event.note, event.sites[0].name) == (None, None)


def test_checksum_ignores_date_and_json_formatting(model, tmp_path):
    path = shutil.copytree(model, tmp_path / "copy") / "model.json"
    document = json.loads(path.read_text())
    document["history"][0]["date"] = "2001-02-03"
    path.write_text(json.dumps(document, sort_keys=True))
    assert compute_model_digest(path.parent) == compute_model_digest(model)


def test_checksum_covers_all_that_changes_predictions(adapted, tmp_path):
    loaded = load_model(adapted)
    (member,), reference = loaded.members, loaded.reference
    other_head = {name: tensor + 1 for name, tensor in reference.head.items()}
    other_fold = {name: tensor + 1 for name, tensor in member.folds[0].items()}
    other_plan = replace(member.plan, inference=replace(member.plan.inference, overlap=0.123))
    variants = [
        loaded,
        replace(loaded, keep_largest=((1,),)),
        replace(loaded, members=(replace(member, folds=(other_fold,)),)),
        replace(loaded, members=(replace(member, plan=other_plan),)),
        *(
            replace(loaded, reference=replace(reference, blend=Blend(head, weight)))
            for head, weight in [(reference.head, 0.31), (reference.head, 0.32), (other_head, 0.31)]
        ),
    ]
    for index, variant in enumerate(variants):
        save_model(variant, tmp_path / str(index))
    assert len({compute_model_digest(path) for path in tmp_path.iterdir()}) == len(variants)


def test_site_names_follow_sorted_sites():
    annotations = Annotations.from_options(None, "c = Third, a", ["c", "b", "a", "c"])
    assert annotations.site_names == ("a", None, "Third")
    with pytest.raises(InputError, match="sites are a, b"):
        Annotations.from_options(None, "Hospital", ["a", "b"])
