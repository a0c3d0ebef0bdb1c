"""The public API. Each name is imported on first use, so that `import siteadapt` is quick."""

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from siteadapt import _checkout  # must precede the subpackages
from siteadapt.planner.runtime.errors import InputError, PartialSuccessError
from siteadapt.planner.runtime.process_settings import preserve_process_settings
from siteadapt.planner.runtime.version import VERSION

if TYPE_CHECKING:
    from siteadapt.adaptation.methods.adaptation_data import AdaptationData
    from siteadapt.adaptation.methods.base import Method
    from siteadapt.adaptation.methods.registry import register_method
    from siteadapt.commands.adapt import adapt
    from siteadapt.commands.check import check
    from siteadapt.commands.demo import demo
    from siteadapt.commands.describe_model import describe_model
    from siteadapt.commands.download_encoder import download_encoder
    from siteadapt.commands.embed import embed
    from siteadapt.commands.evaluate import evaluate
    from siteadapt.commands.export_model import export_model
    from siteadapt.commands.export_nnunet import export_nnunet
    from siteadapt.commands.export_results import export_results
    from siteadapt.commands.import_nnunet import import_nnunet
    from siteadapt.commands.merge_models import merge_models
    from siteadapt.commands.monitor_drift import monitor_drift
    from siteadapt.commands.plan import plan
    from siteadapt.commands.pool_results import pool_results
    from siteadapt.commands.predict import predict
    from siteadapt.commands.score import score
    from siteadapt.commands.select import select
    from siteadapt.commands.study import study
    from siteadapt.commands.suggest import suggest
    from siteadapt.commands.train_source import train_source
    from siteadapt.planner.networks.registry import NetworkSpec, register_network
    from siteadapt.planner.preprocessing.cache import clear_cache
    from siteadapt.planner.runtime.plugins import load_plugins
    from siteadapt.planner.training.method import StepContext
    from siteadapt.segmentation_model import SegmentationModel, load_model

__version__ = VERSION

_COMMANDS = (
    *("describe_model", "merge_models"),
    "download_encoder",
    *("adapt", "check", "demo", "embed", "evaluate", "export_nnunet", "import_nnunet"),
    *("plan", "predict", "score", "select", "study", "suggest", "train_source"),
    "export_model",
    "monitor_drift",
    *("export_results", "pool_results"),
)
_MODULES = {name: f"commands.{name}" for name in _COMMANDS} | {
    "clear_cache": "planner.preprocessing.cache",
    "load_plugins": "planner.runtime.plugins",
    "load_model": "segmentation_model",
    "SegmentationModel": "segmentation_model",
    "register_network": "planner.networks.registry",
    "NetworkSpec": "planner.networks.registry",
    "register_method": "adaptation.methods.registry",
    "AdaptationData": "adaptation.methods.adaptation_data",
    "Method": "adaptation.methods.base",
    "StepContext": "planner.training.method",
}

__all__ = ["InputError", "PartialSuccessError", *_MODULES]


def get_module_name(name: str) -> str:
    """Return the module that defines the public `name`."""
    return f"siteadapt.{_MODULES[name]}"


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with preserve_process_settings():  # some dependencies add warnings filters on import
        value = getattr(import_module(get_module_name(name)), name)
    return _wrap_command(value) if name in _COMMANDS else value


@cache
def _wrap_command(command: Any) -> Any:
    wrapper = preserve_process_settings()(command)
    wrapper.__module__ = __name__  # pickle looks a function up by module and name
    return wrapper


def __dir__() -> list[str]:
    return __all__
