"""The images of a mask on the review page."""

from collections.abc import Mapping

import numpy as np

from siteadapt.adaptation.quality.assessment import Assessment
from siteadapt.adaptation.quality.assessor import BLOCK_SIDE
from siteadapt.adaptation.reports.overlays import (
    CaseImages,
    encode_classes,
    get_channel_names,
    render_mask,
)
from siteadapt.planner.data.case import Case
from siteadapt.planner.data.labels import Labels
from siteadapt.planner.inference.predictor import Predictor
from siteadapt.planner.io.scan import Scan
from siteadapt.planner.model.model import Model
from siteadapt.planner.preprocessing.input_spec import InputSpec
from siteadapt.planner.preprocessing.spatial_transform import SpatialTransform
from siteadapt.planner.reference.agreement import resize_logits
from siteadapt.planner.reference.inference import ReferencePredictor
from siteadapt.planner.tasks.decode import decode_classes


class ReviewRenderer:
    """Renders one model's masks. A flagged one gets the reference model's contour and a stack.

    On a page of several models, `labels` are the common ones, and `value_map` leads to them.
    """

    def __init__(
        self,
        model: Model,
        predictor: Predictor,
        labels: Labels | None = None,
        value_map: Mapping[int, int] | None = None,
    ) -> None:
        self._model, self._segmenter = model, predictor.first_segmenter
        self._labels = labels or predictor.labels
        values = [(value_map or {}).get(value, value) for value in model.labels.values]
        self._class_table = self._labels.encode_mask(np.array([[values]]))[0, 0]
        self._reference = None
        # The reference model's coarse foreground says little about single objects.
        if model.reference and model.reference.is_available() and not model.labels.instances:
            device = self._segmenter.inferer.device
            self._reference = ReferencePredictor(model.reference, model.labels, device)

    def render_case(
        self, case: Case, image: Scan, mask: Scan, assessment: Assessment
    ) -> CaseImages:
        """`mask` has the model's label values."""
        model, classes = self._model, encode_classes(mask, self._model.labels)
        is_large = mask.shape[0] == 1 and max(mask.shape) > BLOCK_SIDE
        reference = None
        if assessment.is_flagged and not is_large:
            reference = self._predict_reference(image, str(case.images[0]))
        return render_mask(
            image,
            classes if model.labels.instances else self._map_classes(classes),
            self._labels,
            get_channel_names(case) or (model.channels if model.channels_named else ()),
            reference=reference and self._map_classes(reference),
            with_stack=assessment.is_flagged,
        )

    def _map_classes(self, classes: Scan) -> Scan:
        return classes.replace_array(self._class_table[classes.array])

    def _predict_reference(self, image: Scan, name: str) -> Scan | None:
        """Return the reference model's class indices. The assessment has cached its tokens."""
        if self._reference is None:
            return None
        plan = self._segmenter.plan
        conformed = InputSpec.from_plan(plan, self._model.source).conform_scan(image, name)
        transform = SpatialTransform.from_scan(conformed, plan.preprocessing, name)
        classes = image.replace_array(np.zeros((1, *image.shape), np.uint8))
        remaining = transform.get_cropped_view(classes)[0]
        logits = self._reference.predict_scan(conformed, transform)
        for slab in resize_logits(logits, remaining.shape):
            remaining[: slab.shape[1]] = decode_classes(slab, self._model.labels, 0).numpy()
            remaining = remaining[slab.shape[1] :]
        return classes
