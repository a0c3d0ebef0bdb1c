import ctypes
import json
import logging
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

import siteadapt
from siteadapt.planner.runtime import process_settings
from siteadapt.planner.runtime.process_settings import (
    enable_deterministic_cudnn,
    preserve_process_settings,
)

# It runs in a new process, since importing a module may change a setting too.
SCRIPT = """
import json, logging, os, random, sys, warnings
import matplotlib, nibabel, numpy, PIL.Image, torch
import sklearn, torch._dynamo  # importing these sets their own environment variables

def get_settings():
    cudnn, loggers = torch.backends.cudnn, (logging.root, logging.getLogger("siteadapt"))
    return {
        "cudnn": (cudnn.deterministic, cudnn.benchmark),
        "threads": torch.get_num_threads(),
        "autograd": torch.is_grad_enabled(),
        "torch generator": torch.get_rng_state().tolist(),
        "numpy generator": repr(numpy.random.get_state()),
        "numpy errors": numpy.geterr(),
        "python generator": random.getstate(),
        "pillow": PIL.Image.MAX_IMAGE_PIXELS,
        "matplotlib": dict(dict.items(matplotlib.rcParams)),
        "logging": (logging.root.manager.disable, [(x.level, x.handlers[:]) for x in loggers]),
        "warnings": warnings.filters[:],
        **os.environ,
    }

site, plan, directory = sys.argv[1:]
before = get_settings()
import siteadapt
model = siteadapt.train_source(site, directory + "/model", steps=2, plan=plan)
siteadapt.evaluate(model, site, directory + "/evaluation")
siteadapt.load_model(model).estimate_quality(nibabel.load(site + "/images/patient00.nii.gz"))
siteadapt.check(directory + '/png')
print(json.dumps([name for name, value in get_settings().items() if value != before.get(name)]))
"""


def test_library_changes_no_process_setting(site, plan_file, tmp_path):
    (tmp_path / "png").mkdir()
    Image.effect_noise((16, 16), 20).save(tmp_path / "png/scan.png")
    command = [sys.executable, "-c", SCRIPT, site, plan_file, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == []


def test_library_does_not_call_mallopt(model, site, tmp_path, monkeypatch):
    load_library = ctypes.CDLL
    monkeypatch.setattr(
        ctypes, "CDLL", lambda name, *a, **k: load_library(name or pytest.fail("libc"), *a, **k)
    )
    assert siteadapt.predict(model, site, tmp_path)


def test_settings_are_restored_after_an_error(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    generator_state = torch.get_rng_state()
    with pytest.raises(RuntimeError), preserve_process_settings():
        enable_deterministic_cudnn()
        logging.disable(logging.WARNING)
        torch.rand(1)
        raise RuntimeError
    assert torch.backends.cudnn.benchmark and not torch.backends.cudnn.deterministic
    assert logging.root.manager.disable == 0 and torch.equal(torch.get_rng_state(), generator_state)


def test_wrapped_command_can_be_pickled():
    assert pickle.loads(pickle.dumps(siteadapt.predict)) is siteadapt.predict


@pytest.mark.parametrize(
    ("environment", "expected"),
    [({}, "1000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, None)],
)
def test_openmp_settings_of_the_user_are_kept(environment, expected, monkeypatch):
    monkeypatch.setattr(process_settings, "os", SimpleNamespace(environ=environment))
    process_settings.configure_openmp()
    assert environment.get("GOMP_SPINCOUNT") == expected


def test_command_line_does_not_load_openmp_before_configuring_it():
    code = "import sys, siteadapt.cli.main; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
