"""Adapting a network with dropout and BatchNorm."""

import pytest
from torch import nn

import siteadapt
from siteadapt.planner.model.storage import load_model
from siteadapt.planner.training.method import make_frozen_copy
from tests.commands.test_faults import interrupt_after
from tests.tiny import read_weight_files


def build_stochastic_network(spec):
    return nn.Sequential(
        nn.Conv3d(spec.in_channels, 4, 3, padding=1),
        nn.BatchNorm3d(4),
        nn.Dropout(0.2),
        nn.Conv3d(4, spec.out_channels, 1),
    )


@pytest.mark.parametrize("method", ["mean-teacher", "perone"])
def test_resume_is_exact(site, other_site, tmp_path, method):
    siteadapt.register_network("stochastic", build_stochastic_network)
    model = siteadapt.train_source(site, tmp_path / "model", steps=4, network="stochastic")

    def run_adapt(name):
        options = {"source": site, "steps": 6, "method": method, "report": False}
        options["settings"] = {"guard": False} if method == "mean-teacher" else {}
        return siteadapt.adapt(model, other_site, tmp_path / name, **options)

    with interrupt_after(3):
        run_adapt("resumed")
    resumed = run_adapt("resumed")
    assert read_weight_files(resumed) == read_weight_files(run_adapt("uninterrupted"))
    (weights,) = load_model(resumed).members[0].folds
    batch_count = weights["module.1.num_batches_tracked"]
    assert not batch_count.is_floating_point() and batch_count == 4 + 6


def test_frozen_copy_is_in_eval_mode():
    network = nn.BatchNorm1d(2)
    frozen = make_frozen_copy(network, network.state_dict())
    assert network.training and network.weight.requires_grad
    assert not frozen.training and not frozen.weight.requires_grad
