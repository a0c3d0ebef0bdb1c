import json
from types import SimpleNamespace

import pytest
import torch

import siteadapt
from siteadapt.adaptation.training import adapter
from siteadapt.adaptation.training.earlier_sites import (
    EarlierSite,
    find_earlier_sites,
    needs_retention,
)
from siteadapt.planner.model.history import MERGE_COMMAND, HistoryEvent, SiteRecord
from siteadapt.planner.model.storage import load_model
from siteadapt.planner.training import loop

TRAINING = HistoryEvent("train-source", trained=("s",))


def make_event(*site_scans, name=None, guard="passed"):
    sites = tuple(SiteRecord(len(scans), name) for scans in site_scans)
    return HistoryEvent("adapt", {"guard": guard}, sites=sites, site_scans=site_scans)


def make_target(**scans_by_site):
    return [
        SimpleNamespace(record=SimpleNamespace(case=SimpleNamespace(site=site), content_hash=scan))
        for site, scans in scans_by_site.items()
        for scan in scans
    ]


def test_sites_are_matched_by_scan_or_name_and_listed_once():
    history = [
        TRAINING,
        make_event(("a1", "a2"), ("b1",)),
        make_event(("c1",), name="Leeds"),
        make_event(("d1",), guard="reverted"),
        make_event(("a2", "a3")),
        HistoryEvent("adapt", adapted=("e1",)),
    ]
    sites = find_earlier_sites(history, make_target(x=["a3"], Leeds=["c9"], y=["e1"], z=["d1"]))
    assert set(sites) == {
        EarlierSite("site 1 of step 2", ("x",)),
        EarlierSite("site 2 of step 2", ()),
        EarlierSite("Leeds", ("Leeds",)),
        EarlierSite("site 1 of step 4", ("z",), is_learnt=False),
        EarlierSite("site 1 of step 6", ("y",)),
    }


@pytest.mark.parametrize(
    ("scans", "is_merged", "expected"),
    [
        (["a", "b"], False, False),
        (["a"], False, True),
        (["c"], False, True),
        (["a"], True, False),
        (["c"], True, True),
    ],
)
def test_retention_is_needed_for_unchecked_sites(scans, is_merged, expected):
    history = [TRAINING, make_event(("a",)), make_event(("b",))]
    history += [HistoryEvent(MERGE_COMMAND)] * is_merged
    assert needs_retention(history, find_earlier_sites(history, make_target(x=scans))) == expected


def test_reverted_site_needs_no_retention_and_starts_the_next_round():
    history = [TRAINING, make_event(("a",), guard="reverted")]
    sites = find_earlier_sites(history, make_target(x=["c"]))
    assert [site.checked_as for site in sites] == [()]
    assert not needs_retention(history, sites)
    history += [make_event(("b",)), HistoryEvent(MERGE_COMMAND)]
    assert not needs_retention(history, find_earlier_sites(history, make_target(x=["a"])))


def test_second_site_gets_half_of_the_update(model, site, other_site, tmp_path, monkeypatch):
    def shift_bias(step, *others):
        step.ema_network.heads[0].bias.data += 1
        return 0.0

    monkeypatch.setattr(loop, "run_training_step", shift_bias)
    monkeypatch.setattr(adapter, "is_adapted_better", lambda *arguments: True)
    options = {"source_free": True, "steps": 1}
    first = siteadapt.adapt(model, other_site, tmp_path / "1", site_name="<b>Leeds", **options)
    second = siteadapt.adapt(first, site, tmp_path / "2", **options)
    biases = [load_model(m).members[0].folds[0]["heads.0.bias"] for m in (model, first, second)]
    torch.testing.assert_close(biases[1:], [biases[0] + 1, biases[0] + 1.5])
    report = json.loads((tmp_path / "2-report.json").read_text("utf-8"))
    assert report["earlier_sites"] == [{"name": "<b>Leeds", "checked": False, "checked_as": []}]
    assert "&lt;b&gt;Leeds</b>:\nnot checked" in (tmp_path / "2-report.html").read_text("utf-8")
