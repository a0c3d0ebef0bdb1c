"""The review.html of `predict --quality`."""

from pathlib import Path

from siteadapt.adaptation.quality.assessment import Assessment
from siteadapt.adaptation.review.images import ReviewRenderer
from siteadapt.adaptation.review.page import ReviewEntry, ReviewPage
from siteadapt.planner.data.case import Case
from siteadapt.planner.inference.predictor import Predictor
from siteadapt.planner.io.scan import Scan
from siteadapt.planner.model.model import Model
from siteadapt.planner.runtime.workspace import Workspace


class MaskReview:
    """Collects the masks of one run.

    `label_directory` is where the mask files end up, or None if they must not serve as labels.
    """

    def __init__(
        self, workspace: Workspace, model: Model, predictor: Predictor, label_directory: Path | None
    ) -> None:
        self.page = ReviewPage(workspace)
        self._directory, self._label_directory = workspace.directory, label_directory
        self._renderer = ReviewRenderer(model, predictor)
        self._entries: list[ReviewEntry] = []

    def render_mask(
        self, key: str, case: Case, image: Scan, mask: Scan, assessment: Assessment
    ) -> None:
        self.page.save_images(key, self._renderer.render_case(case, image, mask, assessment))

    def add_mask(self, key: str, case: Case, assessment: Assessment, mask_file: Path) -> None:
        relative_path = mask_file.relative_to(self._directory)
        label = self._label_directory and self._label_directory / relative_path
        self._entries.append(ReviewEntry(key, case, assessment, label))

    def write_page(self) -> None:
        self.page.write_entries(self._entries)
