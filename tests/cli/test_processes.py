"""Standard output, imports and the exit of a real process."""

import json
import re
import subprocess
import sys

import pytest

NOISY_PLUGIN = """
import atexit, os, warnings
warnings.warn("from a library")
print("from Python")
os.write(1, b"from C")
atexit.register(print, "at exit")
unflushed_file = open(__file__ + ".log", "wb")
unflushed_file.write(b"buffered")
"""


def run_process(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "siteadapt", *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=600)


def test_json_is_alone_on_stdout(tmp_path):
    (plugin_path := tmp_path / "plugin.py").write_text(NOISY_PLUGIN, "utf-8")
    process = run_process("check", tmp_path / "missing", "--json", "--plugin", plugin_path)
    assert (process.returncode, json.loads(process.stdout)["outcome"]) == (2, "input_error")
    assert all(text in process.stderr for text in ("from Python", "from C", "at exit"))
    assert re.search(r"\d\d:\d\d Warning: UserWarning: from a library\n", process.stderr)
    assert (tmp_path / "plugin.py.log").read_bytes() == b"buffered"


@pytest.mark.parametrize("command", ["check", "score", "describe-model"])
def test_command_without_a_network_imports_no_unused_library(command, site, model, tmp_path):
    arguments = {
        "check": [site],
        "score": [site / "labels", site, "--out", tmp_path, "--no-figures"],
        "describe-model": [model],
    }
    process = run_process(command, *arguments[command])
    assert process.returncode == 0 and process.stdout
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    unused = {"torch", "pandas", "matplotlib", "sklearn", "SimpleITK", "tifffile", "scipy.stats"}
    assert "numpy" in modules and not modules & unused
