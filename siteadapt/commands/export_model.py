"""`export-model`: write a model that ONNX Runtime or MONAI runs without siteadapt."""

import logging
from pathlib import Path

from siteadapt.planner.interop.deployment.monai_export import write_monai_bundle
from siteadapt.planner.interop.deployment.onnx_export import write_onnx_export
from siteadapt.planner.model.storage import compute_model_digest, load_model
from siteadapt.planner.runtime.errors import InputError
from siteadapt.planner.runtime.workspace import lock_output_directory

log = logging.getLogger(__name__)

_WRITERS = {"onnx": write_onnx_export, "monai": write_monai_bundle}


def export_model(model: str | Path, out: str | Path, *, to: str) -> Path:
    """Write `model` to `out` as ONNX files or as a MONAI bundle, and return `out`.

    `to` is "onnx" or "monai". The directory also holds the scripts for pre- and post-processing.
    """
    out, to = Path(out), to.lower()
    if to not in _WRITERS:
        raise InputError("--to", f"is {to!r}", f"Choose {' or '.join(_WRITERS)}")
    loaded_model = load_model(model)
    if loaded_model.labels.instances:
        cause = "separates instances, which the exported scripts cannot"
        raise InputError(model, cause, "Use it with siteadapt predict or siteadapt.load_model")
    request = {"model": compute_model_digest(model), "--to": to}
    with lock_output_directory(out, "export-model", request):
        _WRITERS[to](loaded_model, out)
    for warning in loaded_model.list_export_losses():
        log.warning("%s", warning)
    return out
