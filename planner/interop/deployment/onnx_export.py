"""Writing a model as ONNX files, with the scripts that run them."""

import json
from pathlib import Path

import torch

from siteadapt.planner.interop.deployment.contents import (
    COMMON_REQUIREMENTS,
    SETTINGS_FILE,
    NetworkExport,
    copy_scripts,
    describe_model,
)
from siteadapt.planner.interop.deployment.readme import format_readme
from siteadapt.planner.model.model import Model
from siteadapt.planner.runtime.atomic import write_atomically

_OPSET_VERSION = 18
_ENTRY_POINT = '''\
"""Write the mask of one scan. See README.md."""

from scripts.onnx_runtime import main

main()
'''
_USAGE = """\
    pip install -r requirements.txt
    python predict.py scan.nii.gz --out mask.nii.gz

Give a file per channel, or one file with all channels. In Python, with this directory on the path:

    from scripts.geometry import Image
    from scripts.onnx_runtime import OnnxPredictor

    mask = OnnxPredictor(directory).segment_image(Image(array, affine))

Each `.onnx` file has the input `image` and the output `logits`.
"""


def write_onnx_export(model: Model, directory: Path) -> None:
    settings, networks = describe_model(model)
    for network in networks:
        write_atomically(directory / f"{network.name}.onnx", _convert_to_onnx(network))
    copy_scripts(directory, ["onnx_runtime"])
    files = {
        "predict.py": _ENTRY_POINT,
        "requirements.txt": "".join(f"{name}\n" for name in (*COMMON_REQUIREMENTS, "onnxruntime")),
        "README.md": format_readme(model, _USAGE, SETTINGS_FILE),
        SETTINGS_FILE: json.dumps(settings, indent=2),  # last, since it marks a complete export
    }
    for name, content in files.items():
        write_atomically(directory / name, content)


def _convert_to_onnx(network: NetworkExport) -> bytes:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    example, dynamic_shapes = network.make_example_input()
    with network.explain_export_errors():
        program = torch.onnx.export(
            network.build_module(),
            (example,),
            input_names=["image"],
            output_names=["logits"],
            opset_version=_OPSET_VERSION,
            dynamic_shapes=dynamic_shapes,
            verbose=False,
        )
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # stack traces hold this machine's paths
    return program.model_proto.SerializeToString()
