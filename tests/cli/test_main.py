import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

import siteadapt
from siteadapt.cli import main as cli_main
from siteadapt.cli import outcomes
from siteadapt.cli.help_text import COMMAND_HELP
from tests.tiny import write_site

COMMANDS = [name.replace("_", "-") for name in COMMAND_HELP]


@pytest.fixture
def run_both_formats(run_cli):
    """Return a function that runs a command twice, and returns its text and its JSON object."""

    def run_both_formats(*arguments):
        status, text, messages = run_cli(*arguments)
        assert status == 0, messages
        status, document, messages = run_cli(*arguments, "--json")
        assert status == 0, messages
        return text, json.loads(document)

    return run_both_formats


@pytest.mark.parametrize("command", [[], ["train-source"], ["clear-cache"]])
def test_help_imports_no_heavy_library(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "siteadapt", *command, "--help"]
    process = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert (command or ["train-source"])[0] in process.stdout
    assert "torch" not in process.stderr and "numpy" not in process.stderr
    assert command or "pydantic" not in process.stderr  # Typer needs it for a command's parameters


@pytest.mark.parametrize("command", COMMANDS)
def test_every_api_parameter_is_declared_with_help(command):
    parameters = get_command(cli_main.build_app([command])).commands[command].params
    expected = inspect.signature(getattr(siteadapt, command.replace("-", "_"))).parameters
    expected = [name for name in expected if name != "plugins"]
    assert [p.name for p in parameters] == [*expected, "plugin_paths", "as_json", "is_quiet"]
    assert all(parameter.help for parameter in parameters)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "predict m d --out o --with a --with b --folds 0,1 --no-mirror --sites A,B",
            {"data": Path("d"), "with_models": [Path("a"), Path("b")], "folds": [0, 1]}
            | {"mirror": False, "sites": ["A", "B"], "quality": False},
        ),
        ("predict m a b --out o --mirror", {"data": [Path("a"), Path("b")], "mirror": True}),
        (
            "adapt m t --out o --source s --set a=1 --set b=x=y --no-report --minutes 1.5",
            {"target": Path("t"), "source": Path("s"), "settings": {"a": "1", "b": "x=y"}}
            | {"report": False, "minutes": 1.5},
        ),
        ("evaluate a b --data d --out o", {"models": [Path("a"), Path("b")], "data": Path("d")}),
        ("embed a --data d --out o --seed 3", {"models": [Path("a")], "seed": 3}),
        ("suggest m t -n 2", {"n": 2}),
        ("study f --out o --data d --workers 2", {"data": Path("d"), "workers": 2}),
        ("demo o --steps 2", {"out": Path("o"), "steps": 2}),
        (
            "train-source d --out o --plan p --gpu-memory 8 --fold 0",
            {"plan": Path("p"), "gpu_memory": 8.0, "fold": 0},
        ),
    ],
)
def test_arguments_reach_the_api(run_cli, monkeypatch, line, expected):
    actual, (command, *arguments) = {}, line.split()
    monkeypatch.setitem(vars(siteadapt), command.replace("-", "_"), actual.update)
    monkeypatch.setattr(outcomes, "show_result", lambda *_: None)
    assert run_cli(command, *arguments)[0] == 0
    assert {name: actual[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predict m d", "--out"),
        ("predict m d --out o --folds x", "--folds: is 'x'"),
        ("adapt m t --out o --set a", "NAME=VALUE"),
        ("plan d --steps many", "--steps"),
        ("check d --plugin missing.py", "missing.py"),
        ("segment", "segment"),
    ],
)
def test_usage_error_exits_with_status_2(run_cli, line, message):
    status, _, messages = run_cli(*line.split())
    assert status == 2 and message in messages


def test_error_escapes_markup_and_control_characters(run_cli, tmp_path):
    status, _, messages = run_cli("check", tmp_path / "[bold]\x1b[2J")
    assert status == 2 and "[bold]\\x1b[2J" in messages and "\x1b" not in messages


def test_json_lists_problems(run_cli, tmp_path):
    status, output, _ = run_cli("plan", tmp_path / "missing", "--json")
    assert status == 2 and "missing" in json.loads(output)["problems"][0]


def test_version_option_prints_package_version(run_cli):
    assert run_cli("--version") == (0, f"siteadapt {siteadapt.__version__}\n", "")


def test_plugins_are_imported_in_order(run_cli, site, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.py").write_text(f"print('imported {name}')")
    _, output, _ = run_cli(
        "check", site, "--plugin", tmp_path / "a.py", "--plugin", tmp_path / "b.py"
    )
    assert output.startswith("imported a\nimported b\n")


def test_check_runs_in_ascii_locale(tmp_path):
    site = write_site(tmp_path / "Łódź", case_count=1)
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "siteadapt", "check", site]
    process = subprocess.run(command, capture_output=True, env=os.environ | locale, check=True)
    assert b"16" in process.stdout and process.stdout.isascii()


def test_check(run_both_formats, site, other_site):
    text, document = run_both_formats("check", site, other_site)
    assert "7 subjects" in text and (document["subjects"], document["problems"]) == (7, [])


def test_plan(run_both_formats, site):
    text, document = run_both_formats("plan", site, "--steps", 10)
    assert "3d_fullres" in text and "reason" in text
    assert document["plans"][0]["training"]["steps"] == 10


def test_train_source_quiet_prints_only_the_result(run_cli, site, plan_file, tmp_path):
    arguments = ("train-source", site, "--plan", plan_file, "--steps", 1, "--out")
    assert "Trained for 1 steps" in run_cli(*arguments, tmp_path / "a")[2]
    expected = (0, f"The model is in {tmp_path / 'b'}\n", "")
    assert run_cli(*arguments, tmp_path / "b", "--quiet") == expected
    assert (tmp_path / "b/model.json").exists()


def test_adapt(run_both_formats, model, site, other_site, tmp_path):
    out = tmp_path / "adapted"
    options = ("--source", site, "--steps", 2, "--no-report", "--out", out)
    text, document = run_both_formats("adapt", model, other_site, *options)
    assert str(out) in text and document["out"] == str(out)
    assert (out / "model.json").exists() and not (tmp_path / "adapted-report.html").exists()


def test_predict_and_score(run_both_formats, model, other_site, tmp_path):
    text, document = run_both_formats("predict", model, other_site, "--out", tmp_path / "masks")
    assert text.endswith(": 3\n") and [Path(p).exists() for p in document["masks"]] == [True] * 3
    text, document = run_both_formats(
        "score", tmp_path / "masks", other_site, "--out", tmp_path / "scores"
    )
    assert "Dice" in text and document["summary"]["headline"][0]["dice"] > 0.5


def test_evaluate(run_both_formats, model, other_site, tmp_path):
    text, document = run_both_formats("evaluate", model, "--data", other_site, "--out", tmp_path)
    assert "Dice" in text and Path(document["report"]).exists()


def test_embed(run_both_formats, model, site, tmp_path):
    options = ("--data", site, "--out", tmp_path, "--method", "pca", "--points", "case")
    text, document = run_both_formats("embed", model, *options)
    assert "embedding.html" in text and len(document["points"]) == 4


def test_suggest(run_both_formats, model, other_site):
    text, document = run_both_formats("suggest", model, other_site, "-n", 2)
    assert text.split() == [case["case"] for case in document["cases"]]
    assert len(document["cases"]) == 2


def test_select(run_both_formats, tmp_path):
    site = write_site(tmp_path / "site", case_count=2)
    text, document = run_both_formats("select", site, "--steps", 1, "--out", tmp_path / "model")
    assert "chosen" in text and sum(row["chosen"] for row in document["candidates"]) == 1


def test_export_and_import_nnunet(run_both_formats, model, tmp_path):
    text, _ = run_both_formats("export-nnunet", model, "--out", tmp_path / "export")
    assert "nnU-Net" in text and (tmp_path / "export/plans.json").exists()
    _, document = run_both_formats("import-nnunet", tmp_path / "export", "--out", tmp_path / "m")
    assert (Path(document["out"]) / "model.json").exists()


def test_clear_cache(run_both_formats, site, plan_file, tmp_path, monkeypatch):
    monkeypatch.setenv("SITEADAPT_CACHE", str(tmp_path / "cache"))
    siteadapt.train_source(site, tmp_path / "model", steps=1, plan=plan_file)
    assert list((tmp_path / "cache").rglob("*.safetensors"))
    text, document = run_both_formats("clear-cache")
    assert "Freed" in text and document["freed_bytes"] == 0
    assert not list((tmp_path / "cache").rglob("*.safetensors"))


def test_study(run_both_formats, tmp_path):
    for seed, name in enumerate(["source", "target"]):
        write_site(tmp_path / "sites" / name, seed=seed)
    (tmp_path / "study.toml").write_text(
        'budget.steps = 1\n[[collections]]\ndata = "sites"\nsources = ["source"]\n'
        '[[arms]]\nname = "default"\n'
    )
    arguments = ("study", tmp_path / "study.toml", "--out", tmp_path / "out", "--workers", 1)
    text, document = run_both_formats(*arguments, "--dry-run")
    assert "jobs to do" in text and document["pending_jobs"] == document["jobs"] != []
    text, document = run_both_formats(*arguments)
    assert "report.html" in text and document["summary"]["overall"]


def test_demo_runs_every_stage(run_cli, tmp_path, monkeypatch):
    # UMAP and inference take time per scan.
    monkeypatch.setattr("siteadapt.commands.demo._TRAINING_CASE_COUNT", 3)
    monkeypatch.setattr("siteadapt.commands.demo._HELD_OUT_CASE_COUNT", 1)
    status, output, _ = run_cli("demo", tmp_path, "--steps", 2)
    assert status == 0 and "synthetic" in output
    assert json.loads((tmp_path / "evaluation/summary.json").read_bytes())
    assert (tmp_path / "embedding/embedding.png").exists()
    assert "UMAP" in (tmp_path / "embedding/embedding.html").read_text("utf-8")
    assert len(list((tmp_path / "masks").glob("*/*.nii.gz"))) == 3
