import json
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import siteadapt
from siteadapt.planner.planning.plan_file import make_plan_document
from tests.tiny import make_tiny_plan, write_site

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    os.environ["SITEADAPT_ENCODER"] = "none"  # only the tests of the pretrained encoder load it
    if hasattr(config, "workerinput"):  # each xdist worker has one core, for its subprocesses too
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption(
        "--nnunet-plans",
        type=Path,
        help="other fingerprints with nnU-Net's plans, in the form of nnunet_plans.json",
    )
    parser.addoption(
        "--format-samples", type=Path, help="a directory of other projects' sample files"
    )


@pytest.fixture
def format_samples(request):
    return request.config.getoption("--format-samples") or pytest.skip("needs --format-samples")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SITEADAPT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    return write_site(tmp_path_factory.mktemp("data") / "home")


@pytest.fixture(scope="session")
def other_site(tmp_path_factory):
    return write_site(tmp_path_factory.mktemp("data") / "away", case_count=3, seed=1, noise_std=0.3)


@pytest.fixture(scope="session")
def plan_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("plan") / "plan.json"
    path.write_text(json.dumps(make_plan_document((make_tiny_plan(),))))
    return path


@pytest.fixture(scope="session")
def model(tmp_path_factory, site, plan_file, private_cache):
    output_directory = tmp_path_factory.mktemp("models") / "model"
    return siteadapt.train_source(site, output_directory, steps=120, plan=plan_file)
