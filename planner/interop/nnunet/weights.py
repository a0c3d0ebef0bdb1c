"""Converting state dicts between the parameter names of our U-Net and nnU-Net's."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from siteadapt.planner.networks.build import Weights
from siteadapt.planner.networks.unet import UNet
from siteadapt.planner.planning.plan import Architecture
from siteadapt.planner.runtime.errors import InputError

_WRAPPER_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+")  # from DDP and torch.compile


def to_nnunet_weights(weights: Weights, network: Architecture) -> Weights:
    """Return `weights` under every alias that nnU-Net's strict loading requires."""
    return {
        alias: tensor
        for name, tensor in weights.items()
        for alias in _list_aliases(_to_nnunet_name(name, network))
    }


def from_nnunet_weights(
    state: Mapping[str, object],
    network: Architecture,
    input_channel_count: int,
    output_channel_count: int,
    path: Path,
    trainer: str,
) -> Weights:
    """Return `state` under our names, or raise unless it has exactly the tensors of `network`."""
    remedy = (
        "Give the plans.json and dataset.json that it was trained with. If they are, its trainer "
        f"{trainer} builds another network than the plans', which siteadapt cannot reproduce"
    )
    stored = {_WRAPPER_PREFIXES.sub("", str(name)): tensor for name, tensor in state.items()}
    with torch.device("meta"):
        expected = UNet(network, input_channel_count, output_channel_count).state_dict()
    weights = {}
    for name, template in expected.items():
        nnunet_name = _to_nnunet_name(name, network)
        tensor = stored.get(nnunet_name)
        if not isinstance(tensor, Tensor):
            raise InputError(path, f"lacks the weights {nnunet_name}", remedy)
        if tensor.shape != template.shape:
            shapes = f"{list(tensor.shape)} where the plans need {list(template.shape)}"
            raise InputError(path, f"{nnunet_name} has the shape {shapes}", remedy)
        if not tensor.isfinite().all():
            raise InputError(
                path, f"{nnunet_name} is not finite: the training diverged", "Train that fold again"
            )
        weights[name] = tensor.detach().float().clone(memory_format=torch.contiguous_format)
    if unexpected_names := stored.keys() - to_nnunet_weights(weights, network).keys():
        raise InputError(
            path, f"has weights that the plans lack, such as {min(unexpected_names)}", remedy
        )
    return weights


def _to_nnunet_name(name: str, network: Architecture) -> str:
    module, *path = name.split(".")
    if module == "stem":
        return ".".join(["encoder.stem.convs.0", *path])
    stage = int(path.pop(0))
    decoder_index = len(network.decoder_depths) - 1 - stage
    if module == "encoder" and network.residual:
        block, layer, *path = path
        skip_index = int(max(network.strides[stage]) > 1)
        layer = {"first": "conv1", "second": "conv2", "project": f"skip.{skip_index}"}[layer]
        return ".".join([f"encoder.stages.{stage}.blocks.{block}.{layer}", *path])
    prefixes = {
        "encoder": f"encoder.stages.{stage}.0.convs",
        "decoder": f"decoder.stages.{decoder_index}.convs",
        "upsample": f"decoder.transpconvs.{decoder_index}",
        "heads": f"decoder.seg_layers.{decoder_index}",
    }
    return ".".join([prefixes[module], *path])


def _list_aliases(name: str) -> list[str]:
    names = {name, name.replace(".conv.", ".all_modules.0.").replace(".norm.", ".all_modules.1.")}
    return sorted(names | {f"decoder.{alias}" for alias in names if alias.startswith("encoder.")})
