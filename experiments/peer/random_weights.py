"""Have nnU-Net save two untrained folds of each configuration. Runs in nnU-Net's environment."""

import shutil
import sys
from pathlib import Path

import torch
from nnunetv2.run.run_training import get_trainer_from_args


def main(dataset: str, plans: str, *configurations: str) -> None:
    torch.manual_seed(0)
    for configuration in configurations:
        for fold in (0, 1):
            trainer = get_trainer_from_args(
                dataset, configuration, fold, plans_identifier=plans, device=torch.device("cpu")
            )
            trainer.initialize()
            trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()  # the mirror axes
            # Biases and some norms start at zero, which would hide a mix-up among them.
            for parameter in trainer.network.parameters():
                if parameter.ndim == 1:
                    parameter.data += 0.1 * torch.randn_like(parameter)
            # Without an offset, no class wins everywhere.
            for head in trainer.network.decoder.seg_layers:
                head.weight.data -= head.weight.mean(dim=1, keepdim=True)
                head.bias.data *= 0.1
            trainer.save_checkpoint(str(Path(trainer.output_folder, "checkpoint_final.pth")))
        prepared, results = trainer.preprocessed_dataset_folder_base, trainer.output_folder_base
        shutil.copy(Path(prepared, f"{plans}.json"), Path(results, "plans.json"))
        shutil.copy(Path(prepared, "dataset.json"), results)


if __name__ == "__main__":
    main(*sys.argv[1:])
