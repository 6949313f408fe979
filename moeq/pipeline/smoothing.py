"""Smoothing in a run: each layer's transforms are chosen once, by the first rank, and saved before any byte uses them.

A norm and its experts are separate tasks. Chosen again on another device, or after a resume, the transforms could
differ in their last bits, and the two would then not fit each other.
"""

import logging
import os
from dataclasses import asdict

from moeq.calibration.calibration_pass import CalibrationPass
from moeq.calibration.layer_smoothing import smooth_layer, smoothing_helps
from moeq.calibration.norm_folds import find_norm_folds
from moeq.calibration.observers import LayerObserver
from moeq.checkpoint.record import SMOOTHING, NormFold
from moeq.checkpoint.smoothing_file import LayerSmoothing, read_smoothing
from moeq.json_types import Json
from moeq.pipeline.disk import disk_errors
from moeq.pipeline.job import Job
from moeq.pipeline.plan import Plan
from moeq.pipeline.ranks import Ranks
from moeq.pipeline.work_folder import WorkFolder

log = logging.getLogger("moeq")


class Smoother:
    """The chooser and keeper of a plan's transforms. Every rank makes one before the pass, and calls it alike."""

    def __init__(self, plan: Plan, work: WorkFolder, ranks: Ranks, calibration: CalibrationPass, resumes: bool) -> None:
        self._plan, self._work, self._ranks = plan, work, ranks
        self._chosen: dict[str, Json | None] = dict(work.state.get("smoothing", {})) if resumes else {}
        """On the first rank, for each layer that is decided: its fold under `fold`, or None if it is not smoothed."""
        self._folds = ranks.run_on_rank0(lambda: self._begin(calibration)) if plan.smoothed else {}

    @property
    def smoothed_layers(self) -> dict[str, NormFold | None]:
        """The fold of each layer that has been smoothed, as the record lists them."""
        saved = {name: choice["fold"] for name, choice in self._chosen.items() if choice is not None}
        return {name: NormFold(**fold) if fold else None for name, fold in saved.items()}

    def smoothing(self, observer: LayerObserver) -> LayerSmoothing | None:
        """Return a layer's transforms, or None if they were not asked for by name and would do harm."""
        return self._ranks.run_on_rank0(lambda: self._choose(observer))

    def _begin(self, calibration: CalibrationPass) -> dict[str, NormFold]:
        """Forget the choices of a run whose bytes are gone, and return the folds of the layers that have one."""
        with disk_errors(self._work.path):
            self._work.save_state(smoothing=self._chosen)
        layers = self._plan.smoothed
        folds = _usable_folds(self._plan.job, find_norm_folds(calibration.model, calibration.windows))
        if lacking := [name for name in layers if name not in folds]:
            log.info(
                f"In {len(lacking)} of {len(layers)} layers, such as {lacking[0]}, no norm can take the input's scales "
                "exactly. Only the experts' own channels are smoothed there."
            )
        return folds

    def _choose(self, observer: LayerObserver) -> LayerSmoothing | None:
        layer, job = observer.layer, self._plan.job
        if layer.name in self._chosen:
            return read_smoothing(self._work.checkpoint, [layer], self.smoothed_layers).get(layer.name)
        smoothing = smooth_layer(job.source, observer, self._folds.get(layer.name))
        is_kept = job.recipe.smooth or smoothing_helps(job.source, observer, smoothing, self._plan.smoothed[layer.name])
        self._chosen[layer.name] = {"fold": smoothing.fold and asdict(smoothing.fold)} if is_kept else None
        with disk_errors(self._work.path):
            if is_kept:
                self._write(observer, smoothing)
            self._work.save_state(smoothing=self._chosen)
        return smoothing if is_kept else None

    def _write(self, observer: LayerObserver, smoothing: LayerSmoothing) -> None:
        with (self._work.checkpoint / SMOOTHING).open("r+b") as file:
            for name, array in smoothing.tensors(observer.layer):
                file.seek(self._plan.smoothing_offsets[name])
                file.write(array.tobytes())
            file.flush()
            os.fsync(file.fileno())


def _usable_folds(job: Job, folds: dict[str, NormFold]) -> dict[str, NormFold]:
    """Return the folds that need no second rounding of a module whose codes the output keeps from the source."""
    kept = {
        f"{module}.weight"
        for planned in job.linear_groups
        for module in planned.group.modules
        if module in job.source.linears
        and (planned.carried or planned.scheme.weights == job.source.linears[module].scheme.weights)
    }
    return {name: fold for name, fold in folds.items() if kept.isdisjoint(fold.readers)}
