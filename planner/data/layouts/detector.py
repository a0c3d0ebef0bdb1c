"""The interface of a layout detector."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from siteadapt.planner.data.case import Dataset
from siteadapt.planner.data.selection import Selection

# Returns the cases below a directory, or None if that has another layout. It reads at most
# headers, leaves each `subject` empty, and stores a problem in its case instead of raising it.
type Detector = Callable[[Path, "LayoutReader"], Dataset | None]


@dataclass(frozen=True)
class LayoutReader:
    """Reads a directory with the first of `detectors` that recognises it."""

    detectors: Sequence[Detector]
    selection: Selection

    def read_directory(self, directory: Path) -> Dataset:
        datasets = (detect(directory, self) for detect in self.detectors)
        return next(filter(None, datasets), Dataset(directory, ()))
