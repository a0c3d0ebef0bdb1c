"""Writing a model as a MONAI bundle."""

import json
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import torch
from torch import nn

from siteadapt.planner.interop.deployment.contents import (
    COMMON_REQUIREMENTS,
    SETTINGS_FILE,
    Document,
    NetworkExport,
    copy_scripts,
    describe_model,
)
from siteadapt.planner.interop.deployment.readme import format_readme
from siteadapt.planner.model.model import Model
from siteadapt.planner.runtime.atomic import stage_atomic_write, write_atomically
from siteadapt.planner.runtime.version import VERSION

_METADATA_SCHEMA = (
    "https://github.com/Project-MONAI/MONAI-extra-test-data/releases/download/0.8.1/"
    "meta_schema_20240725.json"
)
_ENTRY_POINT = '''\
"""Write a mask for each scan in a directory. See docs/README.md."""

import argparse
from pathlib import Path

import torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("dataset_dir")
parser.add_argument("output_dir")
parser.add_argument("--voxel-size", nargs="+", type=float, help="[slice] row column, in mm")
arguments = parser.parse_args()

# MONAI 1.6 applies this decorator on import, but PyTorch 2.16 removed it.
vars(torch.jit).setdefault("interface", lambda cls: cls)
from monai.bundle import run

run(config_file=str(Path(__file__).parent / "configs" / "inference.json"), **vars(arguments))
'''
_USAGE = f"""\
    pip install monai {" ".join(COMMON_REQUIREMENTS)}
    python predict.py IMAGES MASKS

`predict.py` calls `monai.bundle.run`, and lets MONAI 1.6 import on PyTorch 2.16. With a PyTorch
that MONAI supports, and the package `fire`, this is the same:

    python -m monai.bundle run --config_file configs/inference.json \\
        --dataset_dir IMAGES --output_dir MASKS

Name the channels of a scan `case_0000`, `case_0001` and so on, or store them in one file.
`models/model.pt` is the state dict of `network_def`, which is a `ModuleList` if the model has
several networks. `inferer` takes a whole scan as a (channel, x, y, z) `MetaTensor`.
"""


def write_monai_bundle(model: Model, directory: Path) -> None:
    settings, networks = describe_model(model)
    definitions, modules = zip(*(_export_network(n, directory) for n in networks), strict=True)
    definition, module = definitions[0], modules[0]
    if len(networks) > 1:
        definition = {"_target_": "torch.nn.ModuleList", "modules": definitions}
        module = nn.ModuleList(modules)
    with stage_atomic_write(directory / "models" / "model.pt") as path, path.open("wb") as file:
        torch.save(module.state_dict(), file)
    copy_scripts(directory, ["bundle", "unet"])
    write_atomically(directory / "predict.py", _ENTRY_POINT)
    readme = format_readme(model, _USAGE, f"configs/{SETTINGS_FILE}")
    write_atomically(directory / "docs" / "README.md", readme)
    documents = {
        SETTINGS_FILE: settings,
        "metadata.json": _describe_bundle(networks[0], settings["outputs"]),
        "inference.json": _describe_workflow(definition),  # last, since it marks a complete export
    }
    for name, document in documents.items():
        write_atomically(directory / "configs" / name, json.dumps(document, indent=2))


def _export_network(network: NetworkExport, directory: Path) -> tuple[Document, nn.Module]:
    """Return the network's definition in the bundle's syntax, and the module that it builds.

    A registered network's source is not at hand, so its graph is saved with `torch.export`.
    """
    module = network.build_module()
    if not network.plan.network.builder:
        return {"_target_": "scripts.unet.UNet", **network.get_unet_arguments()}, module
    with network.explain_export_errors():
        program = torch.export.export(module, network.make_example_input()[:1])
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # holds this machine's paths
    relative_path = f"models/{network.name}.pt2"
    with stage_atomic_write(directory / relative_path) as path, path.open("wb") as file:
        torch.export.save(program, file)
    definition = {
        "_target_": "scripts.bundle.ExportedNetwork",
        "path": f"$@bundle_root + '/{relative_path}'",
    }
    return definition, nn.ModuleDict({"module": module})


def _describe_workflow(network_definition: Document) -> Document:
    return {
        "imports": ["$import torch", "$import scripts.bundle as bundle"],
        "bundle_root": "$bundle.BUNDLE_ROOT",
        "dataset_dir": "$@bundle_root + '/images'",
        "output_dir": "$@bundle_root + '/eval'",
        "voxel_size": None,
        "device": "$torch.device('cuda' if torch.cuda.is_available() else 'cpu')",
        "settings": "$bundle.read_settings(@bundle_root)",
        "network_def": network_definition,
        "network": "$bundle.load_weights(@network_def, @bundle_root).to(@device)",
        "preprocessing": {
            "_target_": "scripts.bundle.LoadCased",
            "settings": "@settings",
            "voxel_size": "@voxel_size",
        },
        "dataset": {
            "_target_": "Dataset",
            "data": "$bundle.list_cases(@dataset_dir)",
            "transform": "@preprocessing",
        },
        "inferer": {"_target_": "scripts.bundle.ScanInferer", "settings": "@settings"},
        "postprocessing": {"_target_": "scripts.bundle.SaveMaskd", "output_dir": "@output_dir"},
        "evaluator": {"_target_": "scripts.bundle.Evaluator"}
        | {name: f"@{name}" for name in ("dataset", "network", "inferer", "postprocessing")},
        "run": ["$@evaluator.run()"],
    }


def _describe_bundle(network: NetworkExport, outputs: Sequence[str]) -> Document:
    """Return metadata.json. Its data format is that of `network`, the bundle's first."""

    def describe_tensor(tensor_format: str, channel_names: Sequence[str]) -> Document:
        return {
            "type": "image",
            "format": tensor_format,
            "modality": "n/a",
            "num_channels": len(channel_names),
            "spatial_shape": network.plan.patch,
            "dtype": "float32",
            "value_range": [],
            "is_patch_data": True,
            # The bundle's parser would evaluate a name that starts with one of these characters.
            "channel_def": {i: name.lstrip("$@% ") for i, name in enumerate(channel_names)},
        }

    return {
        "schema": _METADATA_SCHEMA,
        "version": "1.0.0",
        "changelog": {"1.0.0": f"Exported by siteadapt {VERSION}"},
        "monai_version": version("monai"),
        "pytorch_version": version("torch").partition("+")[0],
        "numpy_version": version("numpy"),
        "required_packages_version": {name: version(name) for name in COMMON_REQUIREMENTS},
        "name": "Segmentation model",
        "task": "Segmentation",
        "description": "A segmentation model exported by siteadapt. See docs/README.md.",
        "authors": "",
        "copyright": "",
        "intended_use": "Research; not for diagnosis",
        "network_data_format": {
            "inputs": {"image": describe_tensor("magnitude", network.model.channels)},
            "outputs": {"pred": describe_tensor("segmentation", outputs)},
        },
    }
