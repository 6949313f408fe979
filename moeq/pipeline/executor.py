"""Doing a plan's tasks: on threads, or through a calibration pass, and shared among ranks."""

import threading
from collections.abc import Collection, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from moeq.checkpoint.layers import Layer
from moeq.device import cpu_threads
from moeq.formats.tensor import Expert
from moeq.json_types import Json
from moeq.pipeline.disk import disk_errors
from moeq.pipeline.plan import Plan
from moeq.pipeline.ranks import Ranks
from moeq.pipeline.tasks import ExpertTask, TaskContext
from moeq.pipeline.writer import Writer
from moeq.progress import progress_bar

COMMIT_SECONDS = 0.2
"""Committing often keeps the disk busy while the cores work, and leaves little to redo after a crash."""
MEMORY_BUDGET = 1 << 30
COPIES_IN_FLIGHT = 2.5
"""A task's input, its output, and the output's padded and shuffled copies, in units of its input."""
MOST_THREADS = 16


def thread_count(plan: Plan) -> int:
    """As many as there are cores, but fewer where experts are so large that memory would grow."""
    weights = (task.codec.shape.weights_each for task in plan.tasks if isinstance(task, ExpertTask))
    largest = max(max(task.nbytes for task in plan.tasks), 2 * max(weights))
    return max(min(cpu_threads(), MOST_THREADS, int(MEMORY_BUDGET / (COPIES_IN_FLIGHT * largest))), 1)


@dataclass
class Execution:
    plan: Plan
    finished: Collection[int]
    """The tasks that earlier runs did."""
    writer: Writer
    ranks: Ranks
    folder: Path
    device: str

    def run(self) -> Json | None:
        """Returns the calibration's coverage, if there was one."""
        tasks, calibrated = self.plan.tasks, set(self.plan.calibrated)
        by_layer: dict[str, dict[int, int]] = {block: {} for block in calibrated}
        direct = []
        for number, task in enumerate(tasks):
            if isinstance(task, ExpertTask) and task.layer.name in calibrated:
                by_layer[task.layer.name][task.index] = number
            elif number not in self.finished:
                direct.append(number)
        total, done = sum(task.nbytes for task in tasks), sum(tasks[number].nbytes for number in self.finished)
        with progress_bar("Converting" if self.plan.lossless else "Quantizing", total, done) as progress:
            self._run_on_threads(direct, progress)
            if all(number in self.finished for layer in by_layer.values() for number in layer.values()):
                return None
            from moeq.calibration.observers import calibrate

            recipe, store = self.plan.recipe, _Store(self, by_layer, progress)
            schemes = {block: self.plan.manifest.layers[block].scheme for block in self.plan.calibrated}
            text, tokens = self.plan.calibration_text, recipe.calibration_tokens
            return calibrate(self.plan.source, schemes, recipe.chosen_method, text, tokens, self.device, store)

    def _run_on_threads(self, numbers: Sequence[int], progress: tqdm) -> None:
        plan, stop = self.plan, threading.Event()
        context = TaskContext(plan.source, None) if plan.lossless else TaskContext.on(self.device, plan.source)
        queue = iter(self.ranks.share(numbers))
        done_here: list[int] = []

        def work() -> None:
            while not stop.is_set() and (number := next(queue, None)) is not None:
                self.writer.write(number, plan.tasks[number].run(context))
                done_here.append(plan.tasks[number].nbytes)
                progress.update(plan.tasks[number].nbytes)

        def step() -> tuple[bool, int]:
            ended, running = wait(workers, COMMIT_SECONDS, FIRST_EXCEPTION)
            with disk_errors(self.folder):
                self.writer.commit()
                for worker in ended:
                    worker.result()
            return bool(running), sum(done_here)

        with ThreadPoolExecutor(threads := thread_count(plan)) as pool:
            try:
                workers = [pool.submit(work) for _ in range(threads)]
                busy, elsewhere = True, 0
                while busy:
                    states = self.ranks.run_on_all(step)
                    busy = any(running for running, _ in states)
                    others = sum(count for rank, (_, count) in enumerate(states) if rank != self.ranks.rank)
                    progress.update(others - elsewhere)
                    elsewhere = others
            finally:
                stop.set()


@dataclass
class _Store:
    """Where calibration puts its experts: the `Store` of `moeq.calibration.observers`."""

    execution: Execution
    numbers: dict[str, dict[int, int]]
    """Each layer's task numbers, by expert."""
    progress: tqdm

    def _task(self, layer: Layer, index: int) -> ExpertTask:
        task = self.execution.plan.tasks[self.numbers[layer.name][index]]
        assert isinstance(task, ExpertTask)
        return task

    def _pending(self, layer: Layer) -> list[int]:
        return [index for index, number in self.numbers[layer.name].items() if number not in self.execution.finished]

    def wanted(self, layer: Layer) -> Sequence[int]:
        return self.execution.ranks.share(self._pending(layer))

    def write(self, layer: Layer, index: int, expert: Expert[np.ndarray]) -> None:
        with disk_errors(self.execution.folder):
            self.execution.writer.write(self.numbers[layer.name][index], self._task(layer, index).pieces(expert))

    def finish(self, layer: Layer) -> None:
        def commit() -> None:
            with disk_errors(self.execution.folder):
                self.execution.writer.commit()

        self.execution.ranks.run_on_all(commit)
        self.progress.update(len(self._pending(layer)) * layer.codec.expert_bytes)
