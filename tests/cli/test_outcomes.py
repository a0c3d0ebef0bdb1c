"""Exit statuses, --json and logs, for every registered command."""

import json
import logging
import re
import shutil
import signal
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
from typer.main import get_command

import siteadapt
from siteadapt.cli import main as cli_main
from siteadapt.cli import outcomes, results
from siteadapt.planner.runtime.errors import Problem, raise_problems
from tests.cli.test_main import COMMANDS

PROBLEM = Problem("scan.nii", "is damaged", "Copy it again")
TIMESTAMP = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d[+-]\d\d:\d\d "


@dataclass
class Result:
    values: object = (np.float32("nan"), np.bool_(True), {"b", "a"}, Path("x"), float("inf"))
    problems: tuple = ()
    has_alert: bool = False
    features: object = field(default=None, repr=False)


def parse_strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def list_required_arguments(command):
    parameters = get_command(cli_main.build_app([command])).commands[command].params
    return [
        argument
        for parameter in parameters
        if parameter.required
        for argument in (
            ["x"] if parameter.param_type_name == "argument" else [parameter.opts[0], "x"]
        )
    ]


@pytest.fixture
def run_stub(run_cli, monkeypatch):
    """Return a function that runs `command` with `function` as its API function."""

    def run_stub(command, function, *options):
        def stub(**arguments):
            print("a library's banner")  # noqa: T201
            logging.getLogger("siteadapt.stub").info("working")
            return function()

        monkeypatch.setitem(vars(siteadapt), command.replace("-", "_"), stub)
        for name in ("make_result_document", "show_result"):  # as for a command without an entry
            generic = getattr(results, name)
            monkeypatch.setattr(outcomes, name, lambda _, *rest, f=generic: f("stub", *rest))
        return run_cli(command, *list_required_arguments(command), *options)

    return run_stub


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_prints_one_object_for_every_outcome(run_stub, command):
    partial = (2, "input_error") if command == "check" else (3, "partial_success")
    for function, expected in [
        (Result, (0, "success")),
        (lambda: 1 / 0, (1, "internal_error")),
        (lambda: raise_problems([PROBLEM]), (2, "input_error")),
        (lambda: raise_problems([PROBLEM], Result()), partial),
        (lambda: Result(problems=(PROBLEM,)), partial),
        (lambda: Result(has_alert=True), (4, "drift_alert")),
        (lambda: raise_problems([PROBLEM], Result(has_alert=True)), (4, "drift_alert")),
        (lambda: signal.raise_signal(signal.SIGTERM), (143, "terminated")),
    ]:
        status, output, messages = run_stub(command, function, "--json")
        document = parse_strict_json(output)
        assert (status, document["outcome"]) == expected
        assert all(problem in messages for problem in document["problems"])
        assert document["problems"] or status in (0, 4)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize("command", COMMANDS)
def test_usage_error_is_json_too(run_cli, command):
    status, output, messages = run_cli(command, "--json", "--no-such-option")
    assert status == 2 and "--no-such-option" in messages
    assert "--no-such-option" in parse_strict_json(output)["problems"][0]


def test_dataclass_fields_become_json_keys_and_text(run_stub):
    document = parse_strict_json(run_stub("plan", Result, "--json")[1])
    assert document["values"] == [None, True, ["a", "b"], "x", None] and "features" not in document
    assert "has_alert: False\n" in run_stub("plan", Result)[1]


def test_redirected_log_has_timestamps_and_quiet_keeps_errors(run_stub):
    error_line = f"{TIMESTAMP}Error: {PROBLEM}\n"
    _, _, messages = run_stub("plan", lambda: raise_problems([PROBLEM]))
    assert re.fullmatch(f"{TIMESTAMP}working\n{error_line}", messages)
    _, _, messages = run_stub("plan", lambda: raise_problems([PROBLEM]), "--quiet")
    assert re.fullmatch(error_line, messages)


def test_internal_error_logs_its_traceback(run_stub):
    assert "Traceback (most recent call last)" in run_stub("plan", lambda: 1 / 0)[2]


@pytest.mark.parametrize(
    ("line", "key"),
    [
        ("predict {model} {data}", "masks"),
        ("evaluate {model} --data {data} --no-figures", "summary"),
        ("score {labels} {data} --no-figures", "summary"),
    ],
)
def test_damaged_scan_gives_partial_success(run_cli, model, other_site, tmp_path, line, key):
    data = shutil.copytree(other_site, tmp_path / "data")
    first, *others = sorted((data / "images").iterdir())
    first.write_bytes(b"damaged")
    paths = {"model": model, "data": data, "labels": other_site / "labels"}
    arguments = [*(word.format(**paths) for word in line.split()), "--json", "--out"]

    status, output, _ = run_cli(*arguments, tmp_path / "a")
    document = parse_strict_json(output)
    assert status == 3 and document[key] and first.name in document["problems"][0]
    assert all(Path(path).exists() for path in document.get("masks", ()))
    assert run_cli(*arguments, tmp_path / "a")[:2] == (3, output)

    for path in others:
        path.write_bytes(b"damaged")
    status, output, _ = run_cli(*arguments, tmp_path / "b")
    assert status == 2 and key not in parse_strict_json(output)


def test_only_rank_zero_prints_under_torchrun(run_stub, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    for rank, line_count in (("1", 0), ("0", 1)):
        monkeypatch.setenv("RANK", rank)
        status, output, messages = run_stub("adapt", lambda: raise_problems([PROBLEM]), "--json")
        assert (status, len(output.splitlines())) == (2, line_count) and str(PROBLEM) in messages
