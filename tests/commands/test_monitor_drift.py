import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import SimpleITK as sitk
from typer.testing import CliRunner

import siteadapt
from siteadapt.adaptation.monitoring.measurement import ScanMeasurer
from siteadapt.cli.main import build_app
from siteadapt.commands import monitor_drift as command
from tests.tiny import read_array, write_case, write_site


@pytest.fixture(scope="module")
def baseline(tmp_path_factory, model):
    directory = tmp_path_factory.mktemp("baseline")
    siteadapt.monitor_drift(model, write_site(directory / "north", 10, 10), directory / "state")
    return directory


@pytest.fixture
def state(tmp_path, baseline):
    shutil.copytree(baseline, tmp_path, dirs_exist_ok=True)
    return tmp_path / "state"


def read_sites(state):
    return json.loads((state / "status.json").read_text())["sites"]


def test_alert_stays_open_until_it_is_accepted(model, state, tmp_path):
    assert read_sites(state)["north"]["drift"] is False
    assert not siteadapt.monitor_drift(
        model, write_site(tmp_path / "week2", 5, 11), state
    ).has_alert

    noisy = write_site(tmp_path / "week3", 10, 12, noise_std=0.3)
    (noisy / "images" / "broken.nii.gz").write_bytes(b"truncated")
    arguments = ["monitor-drift", str(model), str(noisy), "--state", str(state), "--json"]
    for expected_new_count in (10, 0):
        result = CliRunner().invoke(build_app(arguments), arguments)
        assert result.exit_code == 4
        assert json.loads(result.stdout)["new_scan_count"] == expected_new_count
    status = read_sites(state)["north"]
    assert (status["drift"], status["since_batch"], status["scan_count"]) == (True, 3, 25)
    assert {"group": "intensity", "signal": "noise"} in status["changes"]
    assert "Drift since batch 3" in (state / "drift.html").read_text()
    for name in ("status.json", "history.json", "drift.html"):
        text = (state / name).read_text()
        assert "patient1" not in text and str(tmp_path) not in text

    for seed in (13, 14):  # only the first call has an alert to accept
        data = write_site(tmp_path / f"week{seed}", 5, seed, noise_std=0.3)
        status = siteadapt.monitor_drift(model, data, state, accept_drift=True).sites["north"]
        assert (status.drift, status.baseline_batch, status.untested_count) == (False, 4, 0)


def test_growing_renamed_directory_counts_each_scan_once(model, state, tmp_path):
    directory = (tmp_path / "north").rename(tmp_path / "archive")
    shutil.rmtree(directory / "labels")
    first, second, third = sorted((directory / "images").iterdir())[:3]
    first.rename(first.with_name("renamed.nii.gz"))
    sitk.WriteImage(sitk.ReadImage(second), second.with_name("converted.nrrd"))
    write_case(directory, "rescaled", (1000 * read_array(third)).astype("int16"))
    new = read_array(next((write_site(tmp_path / "other", 1, 20) / "images").iterdir()))
    write_case(directory, "new", new)
    write_case(directory, "new_rescaled", 2 * new)
    result = siteadapt.monitor_drift(model, directory, state)
    assert (result.new_scan_count, result.repeated_scan_count) == (1, 13)
    assert (result.sites["north"].scan_count, result.sites["north"].untested_count) == (11, 1)


def test_subjects_are_tested_once_in_a_batch(model, state, tmp_path):
    paths = sorted((write_site(tmp_path / "other", 4, 20) / "images").iterdir())
    for index, path in enumerate(paths):
        write_case(tmp_path / "week2", f"patient{index // 3}_visit{index}", read_array(path))
    status = siteadapt.monitor_drift(model, tmp_path / "week2", state).sites["north"]
    assert (status.scan_count, status.untested_count) == (14, 2)


def test_names_that_restart_in_each_batch_are_other_subjects(model, state, tmp_path):
    paths = sorted((write_site(tmp_path / "other", 5, 20, noise_std=0.3) / "images").iterdir())
    for index, path in enumerate(paths):
        write_case(tmp_path / "week2", f"patient10{index}", read_array(path))
    siteadapt.monitor_drift(model, tmp_path / "week2", state)
    observations = command.read_history(state).sites["north"].list_observations()
    assert len({item.subject for item in observations}) == 15


@pytest.mark.parametrize("interrupted", ["write_history", "write_status"])
def test_interrupted_call_resumes(model, state, tmp_path, monkeypatch, interrupted):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    data = write_site(tmp_path / "week2", 2, 20)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(command, interrupted, interrupt)
        siteadapt.monitor_drift(model, data, state)
    monkeypatch.delattr(ScanMeasurer, "measure_scan")
    siteadapt.monitor_drift(model, data, state)
    assert [read_sites(state)["north"][key] for key in ("batch_count", "scan_count")] == [2, 12]


def test_concurrent_calls_count_each_scan_once(model, state, tmp_path):
    first, second = (write_site(tmp_path / f"week{seed}", 2, seed) for seed in (20, 21))
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda data: command.monitor_drift(model, data, state), [first, second] * 2))
    assert read_sites(state)["north"]["scan_count"] == 14


def test_broken_scan_is_counted_once_it_is_repaired(model, state, tmp_path):
    data = write_site(tmp_path / "week2", 2, 20)
    path = data / "images" / "patient200.nii.gz"
    content = path.read_bytes()
    path.write_bytes(content[:500])
    with pytest.raises(siteadapt.PartialSuccessError, match="patient200") as caught:
        siteadapt.monitor_drift(model, data, state)
    assert caught.value.result.new_scan_count == 1
    path.write_bytes(content)
    assert siteadapt.monitor_drift(model, data, state).sites["north"].scan_count == 12


def test_new_site_gets_its_own_baseline(model, state, other_site):
    siteadapt.monitor_drift(model, other_site, state)
    siteadapt.monitor_drift(model, other_site, state, as_site="<b>south")
    counts = {name: site["scan_count"] for name, site in read_sites(state).items()}
    assert counts == {"north": 10, "away": 3, "<b>south": 3}
    assert "<b>south" not in (state / "drift.html").read_text()


def test_training_scans_are_recognised(model, site, tmp_path):
    siteadapt.monitor_drift(model, site, tmp_path)
    observations = command.read_history(tmp_path).sites["home"].list_observations()
    assert [item.measurement.is_unseen for item in observations] == [False] * 4


def test_other_model_is_refused(model, state, site, plan_file, tmp_path):
    other = siteadapt.train_source(site, tmp_path / "other", steps=1, plan=plan_file)
    with pytest.raises(siteadapt.InputError, match="baselines of another model"):
        siteadapt.monitor_drift(other, tmp_path / "north", state)
    moved = shutil.copytree(model, tmp_path / "moved")
    assert siteadapt.monitor_drift(moved, tmp_path / "north", state).repeated_scan_count == 10


@pytest.mark.parametrize("content", [None, "{", '{"sites": 1}'])
def test_missing_or_corrupt_history_starts_no_baseline(model, state, tmp_path, content):
    (state / "history.json").unlink()
    if content:
        (state / "history.json").write_text(content)
    with pytest.raises(siteadapt.InputError, match=r"history\.json"):
        siteadapt.monitor_drift(model, tmp_path / "north", state)
