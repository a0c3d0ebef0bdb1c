"""Train nnU-Net's own Adam trainer for a few hundred steps. Runs in nnU-Net's environment."""

import argparse

import torch
from nnunetv2.run.run_training import get_trainer_from_args

STEPS_PER_EPOCH = 25


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("dataset", "configuration", "trainer"):
        parser.add_argument(name)
    for name in ("steps", "batch"):
        parser.add_argument(name, type=int)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    trainer = get_trainer_from_args(
        arguments.dataset,
        arguments.configuration,
        "all",
        arguments.trainer,
        device=torch.device("cpu"),
    )
    trainer.configuration_manager.configuration["batch_size"] = arguments.batch
    trainer.num_epochs = arguments.steps // STEPS_PER_EPOCH
    trainer.num_iterations_per_epoch = STEPS_PER_EPOCH
    trainer.num_val_iterations_per_epoch = 1
    trainer.initialize()
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        compute_in_bfloat16(trainer.network, len(trainer.configuration_manager.patch_size))
    trainer.run_training()


def compute_in_bfloat16(network: torch.nn.Module, ndim: int) -> None:
    """Speed up the training only: the weights, and nnU-Net's predictions, stay in float32."""
    network.to(memory_format=torch.channels_last if ndim == 2 else torch.channels_last_3d)
    forward = torch.autocast("cpu", torch.bfloat16)(network.forward)
    network.forward = lambda images: [logits.float() for logits in forward(images)]


if __name__ == "__main__":
    main()
