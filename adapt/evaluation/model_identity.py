"""What identifies a model in results that are compared between hospitals."""

from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:  # it needs PyTorch, which `score` does not import
    from siteadapt.planner.model.model import Model


@dataclass(frozen=True)
class AdaptationStep:
    """One run of `adapt`. With `has_new_labels`, it trained on scans that no earlier run did."""

    method: str
    has_new_labels: bool


@dataclass(frozen=True)
class ModelIdentity:
    """A model's checksum. If it was adapted, `steps` made it from the model `adapted_from`."""

    checksum: str
    adapted_from: str | None = None
    steps: tuple[AdaptationStep, ...] = ()

    @classmethod
    def from_model(cls, model: "Model", checksum: str) -> Self:
        history = model.history
        adaptations = takewhile(lambda e: e.command == "adapt" and e.parents, reversed(history))
        start = len(history) - len(list(adaptations))
        trained = {scan for event in history[:start] for scan in event.trained}
        steps = []
        for event in history[start:]:
            method = str(event.details.get("method"))
            steps.append(AdaptationStep(method, not trained.issuperset(event.trained)))
            trained.update(event.trained)
        return cls(checksum, history[start].parents[0] if steps else None, tuple(steps))
