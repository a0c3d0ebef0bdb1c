"""The commands of docs/multi-centre.md work as printed, on generated sites."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.adapt.evaluation.scans import read_rows
from tests.cli.conftest import run_cli  # noqa: F401
from tests.tiny import write_site

PAGE = Path(__file__).parents[1] / "docs/multi-centre.md"


def list_commands(plan_file):
    """Return the page's commands with small budgets. Hospital C repeats each of hospital B's."""
    commands = []
    for block in re.findall(r"^```sh\n(.*?)^```", PAGE.read_text("utf-8"), re.M | re.S):
        for line in block.splitlines():
            is_training = "train-source" in line
            budget = (
                f"--steps 60 --plan {shlex.quote(str(plan_file))}" if is_training else "--steps 4"
            )
            is_local = re.search(r"_b\b", line) and not re.search(r"_c\b", line)
            for text in [line, re.sub(r"_b\b", "_c", line)] if is_local else [line]:
                commands.append(shlex.split(re.sub(r"--minutes \d+", lambda _, b=budget: b, text)))
    return commands


def test_commands_run_and_pool_the_sites(tmp_path, monkeypatch, plan_file, run_cli):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    write_site(tmp_path / "hospital_a")
    for seed, site in enumerate(("hospital_b", "hospital_c"), 1):
        write_site(tmp_path / site / "test", 5, seed, noise_std=0.3 * seed)
        write_site(tmp_path / site / "scans", 5, seed + 2, noise_std=0.3 * seed)
        shutil.rmtree(tmp_path / site / "scans/labels")
    for program, *arguments in list_commands(plan_file):
        # The figures of `evaluate` are tested elsewhere, and take seconds.
        is_pooled_study = arguments[0] not in ("evaluate", "pool-results") or "pooled" in arguments
        status, _, errors = run_cli(*arguments, *["--no-figures"] * (not is_pooled_study))
        assert (program, status) == ("siteadapt", 0), f"{arguments}: {errors}"

    summaries = {
        name: json.loads((tmp_path / name / "summary.json").read_text())
        for name in ("results_b", "results_c", "pooled", "pooled_means")
    }
    assert summaries["pooled"]["models"] == ["source", "source adapted per site"]
    dice = {name: [item["dice"] for item in s["headline"]] for name, s in summaries.items()}
    expected = [(b + c) / 2 for b, c in zip(dice["results_b"], dice["results_c"], strict=True)]
    assert dice["pooled"] == pytest.approx(expected) == dice["pooled_means"]
    sites = ["hospital_b", "hospital_c"]
    assert [row["site"] for row in read_rows(tmp_path / "pooled/adaptations.csv")] == sites
    assert [row["site"] for row in read_rows(tmp_path / "pooled/embedding.csv")][4:6] == sites
    assert "UMAP 1" in (tmp_path / "pooled/embedding.svg").read_text("utf-8")
    forest_plot = (tmp_path / "pooled/figures/forest.svg").read_text("utf-8")
    assert all(name in forest_plot for name in (*sites, "All sites", f"{expected[0]:.2f}"))
    assert not re.search(r"patient\d|_[bc]/|adapted_b", (tmp_path / "hospital_b.json").read_text())
    assert (tmp_path / "round1/model.json").exists()
    assert (tmp_path / "monitoring_c/status.json").exists()
