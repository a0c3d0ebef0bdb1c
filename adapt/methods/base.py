"""The interface of a domain adaptation method, which built-in and users' methods share."""

import secrets
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from siteadapt.adaptation.methods.adaptation_data import AdaptationData
from siteadapt.planner.runtime.hashing import compute_checksum, compute_digest
from siteadapt.planner.training import method as training
from siteadapt.planner.training.method import StepContext
from siteadapt.planner.training.sampler import Batch, Sampler


@dataclass(frozen=True)
class NoOptions:
    """The options of a method that accepts no `--set`."""


@dataclass(frozen=True)
class AdaptationBatch:
    """Labelled and unlabelled patches. `source` is None if no labelled scan is available."""

    source: Batch | None
    target: Batch


class Method(training.Method[Any]):
    """A domain adaptation method. A subclass implements at least `compute_loss`.

    `Options` is a dataclass of the values that `--set` accepts. With `is_guarded`, the guard
    checks the adapted weights, unless an option named `guard` is false. With `uses_reference`,
    `data` has the reference model's predictions. An instance adapts one network, so each fold
    and cascade stage gets its own.
    """

    Options: ClassVar[type] = NoOptions
    supports_source_free: ClassVar[bool] = False
    is_guarded: ClassVar[bool] = True
    uses_reference: ClassVar[bool] = False
    code_digest: ClassVar[str | None] = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Computed at import, since the file may be edited while the class is still in use.
        cls.code_digest = _compute_code_digest(cls)

    def __init__(self, data: AdaptationData, options: Any) -> None:
        super().__init__()
        self.data, self.options = data, options
        plan = data.plan
        self.source_sampler = Sampler(data.labelled, plan, data.labels)
        # No random convolutions, so that the network learns the target domain's real appearance.
        target_plan = replace(plan, training=replace(plan.training, convolved_share=0))
        self.target_sampler = Sampler(data.unlabelled, target_plan, data.labels)
        self.supervised_loss = data.task.make_loss()

    def sample_batch(self, step: StepContext) -> Any:
        """Return the argument of `compute_loss`, by default an `AdaptationBatch`."""
        source = step.sample_batch(self.source_sampler) if self.source_sampler.volumes else None
        return AdaptationBatch(source, step.sample_batch(self.target_sampler))

    def compute_supervised_loss(self, batch: Batch | None, step: StepContext) -> Tensor:
        """Return the task's loss on a labelled `batch`, or 0 if `batch` is None."""
        if batch is None:
            return torch.zeros((), device=step.device.torch_device)
        logits = step.compute_logits(batch.images, self.supervised_loss.output_count)
        return self.supervised_loss(logits, batch.classes, step.process_group)

    def compute_log_probabilities(self, logits: Tensor) -> Tensor:
        """Convert one output of the network to log-probabilities that are normalised over axis 1.

        The shape is (sample, class, *patch). Overlapping regions are independent binary decisions,
        so for them it is (sample, 2, region, *patch).
        """
        logits = logits[:, : self.data.labels.output_channel_count].float()
        if self.data.labels.regions:
            return functional.logsigmoid(torch.stack([-logits, logits], dim=1))
        return logits.log_softmax(1)

    def get_min_zoom(self) -> float:
        """Return the zoom that brings the target's largest objects to the source's scale."""
        return 1.0


def _compute_code_digest(method_class: type) -> str | None:
    """Hash the files that define `method_class` and its bases, or return None for a built-in."""
    checksums = []
    for base in method_class.__mro__:
        if base in Method.__mro__ or base.__module__.startswith("siteadapt."):
            continue
        path = Path(getattr(sys.modules.get(base.__module__), "__file__", None) or "")
        # A class in a notebook has no file, so every definition counts as new code.
        checksums.append(compute_checksum(path) if path.is_file() else secrets.token_hex())
    return compute_digest([method_class.__qualname__, checksums]) if checksums else None
