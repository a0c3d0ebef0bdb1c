"""Plans that converge within a budget.

Work is counted in voxels that pass, forwards and backwards, through a U-Net of width 16.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from siteadapt.planner.planning import reasons, rules
from siteadapt.planner.planning.fingerprint import DatasetContents, Fingerprint
from siteadapt.planner.planning.memory import MemoryBudget
from siteadapt.planner.planning.objects import limit_field_of_view, plan_objects
from siteadapt.planner.planning.orientation import Axes, find_lateral_axis
from siteadapt.planner.planning.plan import (
    Architecture,
    Configuration,
    InferenceConfig,
    Plan,
    PreprocessingConfig,
    TrainingConfig,
)
from siteadapt.planner.planning.rules import Grid, Topology

REFERENCE_WIDTH = 16
_STEP_WORK_TO_COUNT_RATIO = 40  # a larger budget scales step count and step size equally
_MIN_WORK_PER_STEP = 50_000
_WIDE_NETWORK_MIN_WORK_PER_STEP = 400_000
_RESIDUAL_NETWORK_MIN_WORK_PER_STEP = 20_000_000  # it then still allows two patches of 128³
_LONG_RUN_MIN_STEPS = 10_000  # beyond them, a timed run's steps grow faster than their count
_MAX_LONG_RUN_STEP_FACTOR = 3
_LARGE_PATCH_VOXELS = 500_000  # a larger patch has enough context at a lower coverage
_DOUBLE_WIDTH_COST = 2.7  # measured on a CPU
_RESIDUAL_COST = 1.6
_SHALLOW_NETWORK_MAX_WORK_PER_STEP = 160_000
_SHALLOW_NETWORK_COST = 0.72
_BASE_BATCH_SIZES = {2: 6, 3: 2}
_MAX_BATCH_SIZE = 32  # in one process
_MIN_SLICES_FOR_3D = 5
_MIN_VOXELS_PER_STRUCTURE = 8
_MIN_VOXELS_PER_COMPONENT = 2
_MIN_COARSENING_RATIO = 1.3  # of voxel counts
_RANDOM_CONVOLUTION_PROBABILITY = 0.3


@dataclass(frozen=True)
class StepBudget:
    """The step count of one network. No step is planned below `min_work_per_step`."""

    steps: int
    min_work_per_step: float = 0

    @property
    def work_per_step(self) -> float:
        balanced = _STEP_WORK_TO_COUNT_RATIO * self.steps
        return max(_MIN_WORK_PER_STEP, self.min_work_per_step, balanced)

    def scale_work(self, factor: float) -> "StepBudget":
        return _divide_work(factor * self.steps * self.work_per_step, _MIN_WORK_PER_STEP)


@dataclass(frozen=True)
class Throughput:
    """The training speed of a device. A step of any size takes at least `min_step_seconds`."""

    work_per_second: float
    min_step_seconds: float = 0

    def compute_step_budget(self, seconds: float) -> StepBudget:
        work = self.work_per_second * seconds
        min_work = max(_MIN_WORK_PER_STEP, self.work_per_second * self.min_step_seconds)
        # With steps to spare, resolution and context are worth more than further steps.
        factor = math.sqrt(_divide_work(work, _MIN_WORK_PER_STEP).steps / _LONG_RUN_MIN_STEPS)
        if factor > 1:
            balanced_work = math.sqrt(work * _STEP_WORK_TO_COUNT_RATIO)
            min_work = max(min_work, min(factor, _MAX_LONG_RUN_STEP_FACTOR) * balanced_work)
        return _divide_work(work, min_work)


def _divide_work(work: float, min_work_per_step: float) -> StepBudget:
    balanced = math.sqrt(work / _STEP_WORK_TO_COUNT_RATIO)
    return StepBudget(max(1, round(min(balanced, work / min_work_per_step))), min_work_per_step)


def compute_relative_cost(width: int, residual: bool, is_shallow: bool) -> float:
    """Return a U-Net's work per voxel, relative to the reference U-Net."""
    depth_factor = _RESIDUAL_COST if residual else _SHALLOW_NETWORK_COST if is_shallow else 1
    return depth_factor * _DOUBLE_WIDTH_COST ** math.log2(width / REFERENCE_WIDTH)


def compute_patch_work(plan: Plan) -> float:
    """Return the work of training on one patch."""
    network = plan.network
    is_shallow = max(network.decoder_depths) == 1
    unet_cost = compute_relative_cost(network.features[0], network.residual, is_shallow)
    return math.prod(plan.patch) * unet_cost * network.relative_cost


def _find_symmetric_axes(fingerprint: Fingerprint) -> list[int]:
    """Return the left-right axis of anatomical scans, or all axes without an orientation."""
    if frame := fingerprint.frame:
        return [find_lateral_axis(Axes.from_frame(frame.stored_orientation, frame))]
    return [axis for axis, end in enumerate(fingerprint.orientation or "RRR") if end in "RL"]


class BudgetPlanner:
    """Makes each configuration's plan for one data set and one budget."""

    def __init__(
        self,
        fingerprint: Fingerprint,
        contents: DatasetContents,
        budget: StepBudget,
        memory: MemoryBudget,
        process_count: int = 1,
    ) -> None:
        self.fingerprint, self.contents = fingerprint, contents
        self.budget, self.memory_budget, self.process_count = budget, memory, process_count
        self.full_resolution_grid, self.transpose = rules.compute_full_resolution_grid(fingerprint)
        is_wide = budget.work_per_step >= _WIDE_NETWORK_MIN_WORK_PER_STEP
        self.width = 2 * REFERENCE_WIDTH if is_wide else REFERENCE_WIDTH
        self.is_residual = (
            memory.is_residual or budget.work_per_step >= _RESIDUAL_NETWORK_MIN_WORK_PER_STEP
        )
        self.is_shallow = (
            budget.work_per_step < _SHALLOW_NETWORK_MAX_WORK_PER_STEP and not self.is_residual
        )
        cost = compute_relative_cost(self.width, self.is_residual, self.is_shallow)
        self.voxels_per_step = budget.work_per_step / cost
        self.is_asymmetric_label_axis = np.isin(self.transpose, fingerprint.sided_axes)
        self.is_symmetric_axis = np.isin(self.transpose, _find_symmetric_axes(fingerprint))
        self.max_spacing = np.minimum(
            np.divide(fingerprint.thickness, _MIN_VOXELS_PER_STRUCTURE),
            np.divide(fingerprint.component_thickness, _MIN_VOXELS_PER_COMPONENT),
        )[list(self.transpose)]
        if instance_sizes := fingerprint.objects:
            self.full_resolution_grid = limit_field_of_view(
                self.full_resolution_grid, instance_sizes
            )
            self.max_spacing = np.full(3, instance_sizes.small_diameter / _MIN_VOXELS_PER_STRUCTURE)

    def choose_default_configuration(self) -> Configuration:
        """Return the configuration that is trained without `--config`."""
        if self.full_resolution_grid.shape[0] < _MIN_SLICES_FOR_3D:
            return "2d"
        return (
            "3d_fullres"
            if self._coarsen_to_budget(self.full_resolution_grid) is self.full_resolution_grid
            else "3d_lowres"
        )

    def list_candidate_configurations(self) -> tuple[Configuration, ...]:
        """Return the configurations that are worth a cross-validation."""
        if self.choose_default_configuration() == "2d":
            return ("2d",)
        if (
            self._fit_patch(self.full_resolution_grid).voxel_count
            / self.full_resolution_grid.voxel_count
            >= rules.MIN_PATCH_COVERAGE / 2
        ):
            return ("2d", self.choose_default_configuration())
        return ("2d", "3d_lowres", "3d_fullres", "3d_cascade_fullres")

    def make_plan(self, configuration: Configuration) -> Plan:
        grid = self._choose_grid(configuration)
        topology = self._fit_patch(grid)
        ndim = len(topology.patch)
        network = self._make_architecture(topology)
        max_local_batch = self.memory_budget.compute_max_batch_size(
            network, topology.patch, self.contents.label_count
        )
        max_batch = self.process_count * min(int(max_local_batch), _MAX_BATCH_SIZE)
        batch = max(2, min(round(self.voxels_per_step / topology.voxel_count), max_batch))
        steps = self.budget.steps
        learning_rate = (
            0.006 * math.sqrt(REFERENCE_WIDTH / self.width) * min(1, (2500 / steps) ** 0.25)
        )
        is_mirrored_axis = (self.is_symmetric_axis & ~self.is_asymmetric_label_axis)[-ndim:]
        coverage = topology.voxel_count / grid.voxel_count
        is_coarsened = not np.array_equal(grid.spacing, self.full_resolution_grid.spacing[-ndim:])
        instance_sizes = self.fingerprint.objects
        is_slice_stack = ndim == 2 and self.full_resolution_grid.shape[0] > 1
        return Plan(
            configuration=configuration,
            preprocessing=PreprocessingConfig(
                self.fingerprint.plan_orientation,
                self.transpose,
                tuple(grid.spacing.tolist()),
                rules.choose_normalisation(
                    self.fingerprint, self.contents.channel_names, detect_ct=True
                ),
                "linear",
                self.fingerprint.frame,
            ),
            patch=topology.patch,
            network=network,
            training=TrainingConfig(
                batch=batch,
                steps=steps,
                optimiser="muon",
                learning_rate=round(learning_rate, 5),
                batch_dice=ndim == 2 or coverage < 1 or bool(self.fingerprint.objects),
                augmentation="scanner",
                mirror_axes=tuple(np.flatnonzero(is_mirrored_axis).tolist()),
                foreground_share=0.67 if instance_sizes else TrainingConfig.foreground_share,
                convolved_share=0 if instance_sizes else _RANDOM_CONVOLUTION_PROBABILITY,
            ),
            # One flip helps at new sites. Two axes would need four passes, so they get none.
            inference=InferenceConfig(
                mirror=bool(is_mirrored_axis.sum() == 1), alternate_flips=True
            ),
            reasons=reasons.explain_budget_plan(
                self.fingerprint, self.contents, configuration, steps, coverage, is_coarsened
            ),
            objects=plan_objects(instance_sizes, grid.spacing, is_slice_stack)
            if instance_sizes
            else None,
        )

    def _choose_grid(self, configuration: Configuration) -> Grid:
        if configuration == "2d":
            return self._coarsen_to_budget(self.full_resolution_grid.drop_slice_axis())
        if configuration != "3d_lowres":
            return self.full_resolution_grid
        if (
            grid := self._coarsen_to_budget(self.full_resolution_grid)
        ) is not self.full_resolution_grid:
            return grid
        # Thin structures would blur, but the first stage of a cascade only has to localise them.
        factor = 2 ** (1 / 3)
        halved = Grid(
            self.full_resolution_grid.spacing * factor, self.full_resolution_grid.shape / factor
        )
        return rules.coarsen_grid(halved, self._fit_patch)

    def _coarsen_to_budget(self, grid: Grid) -> Grid:
        size_ratio = max(1, self._fit_patch(grid).voxel_count / _LARGE_PATCH_VOXELS)
        coarse = rules.coarsen_grid(
            grid,
            self._fit_patch,
            self.max_spacing[-len(grid.shape) :],
            min_coverage=rules.MIN_PATCH_COVERAGE / size_ratio**2,
        )
        return coarse if grid.voxel_count / coarse.voxel_count >= _MIN_COARSENING_RATIO else grid

    def _fit_patch(self, grid: Grid) -> Topology:
        ndim = len(grid.shape)
        batch = math.ceil(_BASE_BATCH_SIZES[ndim] / self.process_count) * self.process_count

        def fits_budget(topology: Topology) -> bool:
            return (
                topology.voxel_count * batch <= self.voxels_per_step
                and self.memory_budget.can_fit_patch(
                    self._make_architecture(topology), topology.patch, self.contents.label_count
                )
            )

        # Only a patch that spans the body can distinguish left and right structures.
        is_bilateral_axis = (self.is_symmetric_axis & self.is_asymmetric_label_axis)[-ndim:] & (
            len(self.contents.labels.structures) > 1
        )
        return rules.fit_patch(grid, fits_budget, priority=np.where(is_bilateral_axis, 3.0, 1.0))

    def _make_architecture(self, topology: Topology) -> Architecture:
        max_width = 128 if self.width == REFERENCE_WIDTH else 320
        network = rules.make_architecture(topology, self.width, max_width, self.is_residual)
        if not self.is_shallow:
            return network
        # Half the work is at full resolution, where a second convolution adds least.
        return replace(
            network,
            encoder_depths=(1, *network.encoder_depths[1:]),
            decoder_depths=(1,) * len(network.decoder_depths),
        )
