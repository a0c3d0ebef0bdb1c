"""Two rounds of parallel adaptation, and what describe-model shows."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import siteadapt
from siteadapt.adaptation.evaluation.methods import describe_model
from siteadapt.cli.model_text import format_description
from siteadapt.planner.model.storage import compute_model_digest, load_model, save_model
from siteadapt.planner.model.subject_record import get_record_path, read_subject_record
from tests.planner.interop.samples import make_model, write_results
from tests.tiny import UNGUARDED, write_site

RELEASED = Path(__file__).parents[1] / "released" / "format_1"


@pytest.fixture(scope="module")
def rounds(model, site, other_site, tmp_path_factory):
    """Return the models of each round: the two adapted ones, and their merge."""
    directory = tmp_path_factory.mktemp("rounds")
    targets = {"North": other_site, None: write_site(directory / "south", case_count=2, seed=2)}
    rounds, parent = [], model
    for index in range(2):
        options = {"source": site, "steps": 2, "settings": UNGUARDED}
        adapted = [
            siteadapt.adapt(parent, target, directory / f"{name}{index}", site_name=name, **options)
            for name, target in targets.items()
        ]
        parent = siteadapt.merge_models(adapted, directory / f"merged{index}", note="a\nb [red]")
        rounds.append((*adapted, parent))
    return rounds


def test_lineage_links_every_round(model, rounds):
    steps = siteadapt.describe_model(rounds[1][2]).lineage
    assert [step.parent_steps for step in steps] == [(), (1,), (1,), (2, 3), (4,), (4,), (5, 6)]
    expected = [compute_model_digest(model)]
    for *adapted, merged in rounds:
        expected += [*sorted(map(compute_model_digest, adapted)), compute_model_digest(merged)]
    assert [step.checksum for step in steps] == expected
    assert all(step.date for step in steps)
    assert {step.sites[0].name for step in steps[1:3]} == {"North", None}
    assert steps[1].sites[0].verdict and steps[-1].sites == ()


def test_second_round_shares_the_reference(rounds):
    origins = {load_model(path).reference.origin for path in (rounds[0][2], *rounds[1])}
    assert len(origins) == 1


def test_merged_model_has_seen_every_site(rounds, other_site, tmp_path):
    merged = rounds[1][2]
    assert len(read_subject_record(merged)) == 4 + 3 + 2
    result = siteadapt.evaluate(merged, other_site, tmp_path / "results", figures=False)
    assert set(result.to_dataframe().role) == {"adapted"}
    assert describe_model("It", load_model(merged)).count("last 2 adaptations") == 2


def test_site_can_use_its_own_record_for_a_merged_model(rounds, tmp_path):
    received = shutil.copytree(rounds[0][2], tmp_path / "received")
    shutil.copy(get_record_path(rounds[0][0]), get_record_path(received))
    assert read_subject_record(received) == read_subject_record(rounds[0][0]) != ()
    shutil.copy(get_record_path(rounds[1][0]), get_record_path(received))
    assert read_subject_record(received) == ()


def test_command_line(run_cli, rounds, tmp_path):
    status, text, _ = run_cli("merge-models", *rounds[0][:2], "--out", tmp_path / "merged")
    assert (status, text.strip()) == (0, f"The model is in {tmp_path / 'merged'}")
    text = run_cli("describe-model", rounds[0][2])[1]
    earlier_steps, _, last_step = text.partition("4. merge-models from 2, 3 (this model)")
    assert "North, 3 scans: " in earlier_steps and "estimated Dice" in earlier_steps
    assert "Verdict:  none" in last_step and "a\\nb [red]" in last_step
    assert "south" not in text
    document = json.loads(run_cli("describe-model", tmp_path / "merged", "--json")[1])
    assert document["checksum"] == compute_model_digest(rounds[0][2])
    assert (document["inputs"]["dimensions"], document["structures"]) == (3, {"1": [1]})


def test_released_model_describes_what_it_has():
    description = siteadapt.describe_model(RELEASED / "adapted")
    steps = [(s.command, s.siteadapt_version, s.date, s.parent_steps) for s in description.lineage]
    assert steps == [("train-source", "0.1.0", None, ()), ("adapt", "0.1.0", None, (1,))]
    assert "   Verdict:  not recorded" in format_description(description)


def test_released_model_merges_with_a_new_sibling(tmp_path):
    parent = RELEASED / "calibrated"
    target = write_site(tmp_path / "target", case_count=2, seed=3)
    options = {"source_free": True, "steps": 1, "settings": UNGUARDED, "report": False}
    sibling = siteadapt.adapt(parent, target, tmp_path / "sibling", **options)
    merged = siteadapt.merge_models([RELEASED / "adapted", sibling], tmp_path / "merged")
    assert siteadapt.describe_model(merged).lineage[0].checksum == compute_model_digest(parent)


def test_imported_model_has_a_date_and_a_note(tmp_path):
    results = write_results(make_model(fold_count=2), tmp_path / "results")
    imported = siteadapt.import_nnunet(results, tmp_path / "model", note="Dataset 5")
    description = siteadapt.describe_model(siteadapt.import_nnunet(results, imported))
    (step,) = description.lineage
    assert (step.command, step.note, step.parents) == ("import-nnunet", "Dataset 5", ())
    assert step.date and description.networks[0].fold_count == 2
    assert (description.inputs.spacing_mm, description.inputs.is_reoriented) == (None, False)


def test_description_needs_no_plugin(tmp_path):
    model = make_model()
    (member,) = model.members
    plan = replace(member.plan, network=replace(member.plan.network, builder="unregistered"))
    save_model(replace(model, members=(replace(member, plan=plan),)), tmp_path)
    assert siteadapt.describe_model(tmp_path).networks[0].network == "unregistered"
