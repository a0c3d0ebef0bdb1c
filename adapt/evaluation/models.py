"""The models of `evaluate`, and the scans that they share."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from siteadapt.adaptation.evaluation.roles import RoleFinder
from siteadapt.adaptation.quality.assessor import Assessor
from siteadapt.planner.data.case import Case
from siteadapt.planner.data.loading import LoadedCase, load_case
from siteadapt.planner.inference.predictor import Predictor
from siteadapt.planner.io.scan import Scan
from siteadapt.planner.model.model import Model
from siteadapt.planner.runtime.errors import InputError


class CaseReader:
    """Reads the image of one case once per channel order, for all models."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self._cache: dict[object, LoadedCase] = {}

    def load_with_label(self) -> LoadedCase:
        loaded = load_case(self.case, with_label=True)
        self._cache[self.case.channel_order, self.case.problems] = loaded
        return loaded

    def load_input(self, model: "EvaluatedModel") -> LoadedCase:
        """Return the image in the channel order of `model`."""
        case = model.inputs[self.case]
        key = case.channel_order, case.problems
        if key not in self._cache:
            self._cache[key] = load_case(case, with_label=False)
        return self._cache[key]


@dataclass(frozen=True, eq=False)
class EvaluatedModel:
    """A model with its view of the data.

    `inputs` maps each case to the same case in this model's channel order, and `value_map` maps
    this model's label values to those that all models have in common.
    """

    name: str
    model: Model
    predictor: Predictor
    inputs: Mapping[Case, Case]
    value_map: Mapping[int, int]
    role_finder: RoleFinder

    @cached_property
    def assessor(self) -> Assessor:
        return Assessor(self.model, self.predictor)

    def predict_mask(self, reader: CaseReader) -> Scan:
        """Return the prediction with the common label values."""
        image = reader.load_input(self).image
        mask = self.predictor.predict_mask(image, str(reader.case.images[0]))
        if all(old == new for old, new in self.value_map.items()):
            return mask
        table = np.zeros(max(self.value_map) + 1, np.min_scalar_type(max(self.value_map.values())))
        table[list(self.value_map)] = list(self.value_map.values())
        return mask.replace_array(table[mask.array])

    def recognise_scan(self, reader: CaseReader) -> None:
        """Pass the image to `role_finder`, if it is readable."""
        with suppress(InputError):  # reported when the case is scored
            self.role_finder.add_case(reader.case, reader.load_input(self))
