"""Case rows as arrays, so that statistics over 100,000 cases take seconds."""

import math
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, Self

import numpy as np

from siteadapt.adaptation.evaluation.metrics import METRICS
from siteadapt.adaptation.evaluation.roles import ROLES
from siteadapt.adaptation.evaluation.rows import EvaluationRow, get_value_reader
from siteadapt.adaptation.evaluation.statistics import sum_by_group
from siteadapt.planner.io.scan import Array

CaseKey = tuple[str, str]  # site and name

_CASE_COLUMNS = ("site", "case")


class _Columns:
    """The columns of all rows, each converted on first use."""

    def __init__(self, rows: Sequence[EvaluationRow]) -> None:
        self.rows = rows
        self._numbers: dict[str, Array] = {}
        self._categories: dict[tuple[str, ...], tuple[Array, list[Any]]] = {}

    def read_numbers(self, name: str) -> Array:
        if name not in self._numbers:
            self._numbers[name] = np.array(list(map(get_value_reader(name), self.rows)), float)
        return self._numbers[name]

    def read_categories(self, *names: str) -> tuple[Array, list[Any]]:
        """Return each row's index into the distinct values, and those in order of appearance."""
        if names not in self._categories:
            indices: dict[Hashable, int] = {}
            values = map(attrgetter(*names), self.rows)
            codes = [indices.setdefault(value, len(indices)) for value in values]
            self._categories[names] = np.array(codes, np.int32), list(indices)
        return self._categories[names]


class ScoreTable:
    """A selection of rows. Arrays by case follow the order of `list_values("site", "case")`."""

    def __init__(self, columns: _Columns, indices: Array) -> None:
        self._columns, self._indices = columns, indices

    @classmethod
    def from_rows(cls, rows: Iterable[EvaluationRow]) -> Self:
        row_list = list(rows)
        return cls(_Columns(row_list), np.arange(len(row_list)))

    @property
    def row_count(self) -> int:
        return len(self._indices)

    def list_rows(self) -> list[EvaluationRow]:
        return [self._columns.rows[index] for index in self._indices.tolist()]

    def get_numbers(self, name: str) -> Array:
        """Return a numeric column, with NaN where it is blank."""
        return self._columns.read_numbers(name)[self._indices]

    def list_values(self, *names: str) -> list[Any]:
        """Return the distinct values of one column, or the tuples of several."""
        codes, values = self._get_categories(*names)
        return [values[code] for code in np.flatnonzero(np.bincount(codes)).tolist()]

    def split_by(self, *names: str) -> dict[Any, Self]:
        codes, values = self._get_categories(*names)
        return {values[code]: table for code, table in self._split_by_codes(codes).items()}

    def split_by_role(self) -> dict[str, Self]:
        """Group whole cases by the most exposed role of any model on them, as ordered in ROLES."""
        codes, roles = self._get_categories("role")
        case_roles = np.zeros(self.case_count, int)
        exposures = np.array([ROLES.index(role) for role in roles], int)
        np.maximum.at(case_roles, self._case_indices, exposures[codes])
        tables = self._split_by_codes(case_roles[self._case_indices])
        return {ROLES[index]: table for index, table in tables.items()}

    @cached_property
    def case_count(self) -> int:
        return int(self._case_indices.max(initial=-1)) + 1

    @cached_property
    def subject_indices(self) -> Array:
        """An index for the subject of each case."""
        subjects = np.zeros(self.case_count, int)
        subjects[self._case_indices] = self._get_categories("subject")[0]
        return np.unique(subjects, return_inverse=True)[1]

    def compute_case_means(self, metric: str) -> dict[str, Array]:
        """Return each model's mean of each case, over the structures that have a value.

        A case without any is NaN. Recall is undefined where the reference is empty.
        """
        values = self.get_numbers(metric)
        is_scored = ~np.isnan(values)
        if metric in METRICS and METRICS[metric].requires_reference:
            is_scored &= self.get_numbers("reference_voxels") > 0
        codes, models = self._get_categories("model")
        means = {}
        for code in np.flatnonzero(np.bincount(codes)).tolist():
            is_selected = is_scored & (codes == code)
            cases = self._case_indices[is_selected]
            sums, counts = sum_by_group(values[is_selected], cases, self.case_count)
            means[models[code]] = sums / np.where(counts, counts, np.nan)
        return means

    def name_cases(self, values: Array) -> dict[CaseKey, float]:
        """Return an array by case as a dictionary, without its NaN entries."""
        pairs = zip(self.list_values(*_CASE_COLUMNS), values.tolist(), strict=True)
        return {case: value for case, value in pairs if not math.isnan(value)}

    def _get_categories(self, *names: str) -> tuple[Array, list[Any]]:
        codes, values = self._columns.read_categories(*names)
        return codes[self._indices], values

    def _split_by_codes(self, codes: Array) -> dict[int, Self]:
        return {
            code: type(self)(self._columns, self._indices[codes == code])
            for code in np.flatnonzero(np.bincount(codes)).tolist()
        }

    @cached_property
    def _case_indices(self) -> Array:
        return np.unique(self._get_categories(*_CASE_COLUMNS)[0], return_inverse=True)[1]


def pair_scores(scores: dict[str, Array], best_value: float) -> tuple[Array, dict[str, Array]]:
    """Return which cases have a score for any model, and each model's scores on those cases.

    A model without a score there has a true negative, and gets `best_value`. Removing a false
    positive is thus a gain.
    """
    is_paired = ~np.isnan(list(scores.values())).all(axis=0)
    return is_paired, {
        model: np.nan_to_num(values[is_paired], nan=best_value) for model, values in scores.items()
    }
