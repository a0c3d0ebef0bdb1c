from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import siteadapt
from siteadapt import InputError
from siteadapt.adaptation.methods import registry
from siteadapt.adaptation.methods.base import NoOptions
from siteadapt.planner.data.labels import Labels, Structure
from siteadapt.planner.model.storage import load_model
from siteadapt.planner.runtime import plugins
from siteadapt.planner.training.checkpoint import load_checkpoint, save_checkpoint
from tests.commands.test_faults import interrupt_after
from tests.tiny import make_plain_labels, make_tiny_plan, read_weight_files

EXAMPLE_PATH = Path(__file__).parents[3] / "examples" / "own_method.py"


@pytest.fixture(autouse=True)
def isolated_registry(monkeypatch):
    monkeypatch.setattr(registry, "_methods", dict(registry._methods))
    monkeypatch.setattr(plugins, "_loaded_checksums", {})


class Stateful(siteadapt.Method):
    """Depends on its own state, an auxiliary module and torch's global generator."""

    supports_source_free = True
    is_guarded = False
    ema_fraction = 0.3

    @dataclass
    class Options:
        weights: tuple[float, ...] = (1.0,)
        prior: Path | None = None

    def __init__(self, data, options):
        super().__init__(data, options)
        self.auxiliary_modules["head"] = nn.Conv3d(2, 1, 1)
        self.running_mean = torch.zeros(())

    def compute_loss(self, batch, step):
        logits = step.compute_logits(functional.dropout(batch.target.images, 0.2))[0]
        output = self.auxiliary_modules["head"](logits).float()
        self.running_mean = 0.5 * self.running_mean + output.detach().mean().cpu()
        penalty = (output - self.running_mean).square().mean()
        return self.compute_supervised_loss(batch.source, step) + 0.01 * penalty

    def state_dict(self):
        return {"running_mean": self.running_mean, "alias": self.running_mean}

    def load_state_dict(self, state):
        self.running_mean = state["running_mean"]


class Collapsing(siteadapt.Method):
    """Predicts only background."""

    def compute_loss(self, batch, step):
        step.network.heads[0].bias.data[1] = -999
        return self.compute_supervised_loss(batch.source, step)


class UnguardedCollapsing(Collapsing):
    is_guarded = False


@pytest.fixture
def run_adapt(model, other_site, tmp_path):
    def run(name, **options):
        options = {"steps": 8, "report": False} | options
        return siteadapt.adapt(model, other_site, tmp_path / name, **options)

    return run


@pytest.mark.parametrize("source_free", [False, True])
def test_resume_is_exact(run_adapt, model, site, source_free):
    options = {"method": Stateful, "source_free": source_free}
    options["source"] = None if source_free else site
    with interrupt_after(4):
        run_adapt("resumed", **options)
    torch.manual_seed(123)
    expected_rng_state = torch.get_rng_state()
    with interrupt_after(None) as remaining_steps:
        resumed = read_weight_files(run_adapt("resumed", **options))
    assert len(remaining_steps) == 4
    assert torch.equal(torch.get_rng_state(), expected_rng_state)
    assert resumed == read_weight_files(run_adapt("uninterrupted", **options))
    assert resumed != read_weight_files(model)


@pytest.mark.parametrize("method", [Collapsing, UnguardedCollapsing])
def test_guard_follows_class_attribute(run_adapt, model, site, method):
    adapted = run_adapt("adapted", source=site, method=method, steps=2)
    details = load_model(adapted).history[-1].details
    assert (read_weight_files(adapted) == read_weight_files(model)) == method.is_guarded
    assert details["guard"] == ("reverted" if method.is_guarded else None)
    assert details["method"] == method.__name__


def test_plugin_runs_by_name_and_an_edit_invalidates_the_result(run_adapt, tmp_path):
    plugin = tmp_path / "plugin.py"
    plugin.write_text(EXAMPLE_PATH.read_text())
    siteadapt.load_plugins(plugin)
    options = {"method": "entropy", "source_free": True, "settings": {"weight": "0.5"}, "steps": 2}
    details = load_model(run_adapt("adapted", **options)).history[-1].details
    assert (details["method"], details["set weight"]) == ("entropy", 0.5)

    digest = registry.get_method_digest("entropy")
    plugin.write_text(plugin.read_text().replace("weight * entropy", "weight * entropy / 2"))
    assert registry.get_method_digest("entropy") == digest  # the imported class is unchanged
    siteadapt.load_plugins(plugin)
    assert registry.get_method_digest("entropy") not in (digest, None)
    with pytest.raises(InputError, match="other method source code"):
        run_adapt("adapted", **options)


def test_built_in_methods_have_no_digest():
    assert {registry.get_method_digest(name) for name in ("mean-teacher", "histogram")} == {None}


def test_history_options_are_scalars_without_paths():
    settings = {"weights": [1, 2], "prior": "/data/patient7/prior.npy"}
    spec = registry.choose_method(Stateful, settings, source_free=False)
    assert spec.options.prior == Path(settings["prior"])
    assert spec.serialise_options() == {"set weights": "[1.0,2.0]"}


def test_invalid_methods_are_rejected():
    class PlainOptions(Collapsing):
        class Options:
            weight: float = 1

    for name, method_class, message in [
        ("dann", Collapsing, "built in"),
        ("none", Collapsing, "built in"),
        ("../up", Collapsing, "letters, digits"),
        (Collapsing, None, "register_method\\("),
        ("own", dict, "subclass of siteadapt.Method"),
        ("own", siteadapt.Method, "no compute_loss"),
        ("own", PlainOptions, "not a dataclass"),
    ]:
        with pytest.raises(InputError, match=message):
            siteadapt.register_method(name, method_class)
    with pytest.raises(InputError, match="supports_source_free"):
        registry.choose_method(Collapsing, {}, source_free=True)
    with pytest.raises(InputError, match="weights, prior"):
        registry.choose_method(Stateful, {"wieghts": [1]}, source_free=False)


@pytest.mark.parametrize("has_regions", [False, True])
def test_log_probabilities_are_normalised_over_axis_1(has_regions):
    regions = Labels((Structure("whole", (1, 2), 1), Structure("core", (2,), 2)), regions=True)
    labels = regions if has_regions else make_plain_labels(2)
    data = siteadapt.AdaptationData(make_tiny_plan(), labels, None, [], [[]])
    logits = torch.linspace(-5, 5, 24).reshape(2, 3, 4)
    probabilities = Collapsing(data, NoOptions()).compute_log_probabilities(logits).exp()
    assert probabilities.sum(1).numpy() == pytest.approx(1)
    if has_regions:
        torch.testing.assert_close(probabilities[:, 1], logits[:, :2].sigmoid())


def test_mismatched_checkpoint_is_reported(run_adapt, site, tmp_path):
    with interrupt_after(2):
        run_adapt("adapted", source=site, method=Stateful)
    (path,) = (tmp_path / "adapted").rglob("*fold0.safetensors")
    progress, state = load_checkpoint(path)
    save_checkpoint(path, progress, state | {"method": {}})
    with pytest.raises(InputError, match=r"(?s)does not match.*running_mean.*Delete it"):
        run_adapt("adapted", source=site, method=Stateful)
    with pytest.raises(InputError, match="'count' has the type int"):
        save_checkpoint(path, progress, {"method": {"count": 1}})
