"""The executor: one loop that shares a plan's tasks among ranks and threads, writes their bytes and commits them."""

import threading
from collections.abc import Collection, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import NamedTuple

from tqdm import tqdm

from moeq.checkpoint.attention import cached_attentions
from moeq.checkpoint.layers import Layer
from moeq.checkpoint.record import NormFold
from moeq.device import cpu_threads
from moeq.json_types import Json
from moeq.pipeline.disk import disk_errors
from moeq.pipeline.plan import Plan
from moeq.pipeline.ranks import Ranks
from moeq.pipeline.stages import Stages, stages_of
from moeq.pipeline.tasks import TaskContext, run_batch
from moeq.pipeline.work_folder import WorkFolder
from moeq.pipeline.writer import ShardWriter
from moeq.progress import progress_bar

COMMIT_SECONDS = 0.2
"""The time between commits. A short one keeps the disk busy while the cores work, and leaves little to redo."""
MEMORY_BUDGET = 1 << 30
"""The bytes that all threads' tasks may hold together, in a run without calibration."""
COPIES_IN_FLIGHT = 2.5
"""The memory of a task, in units of its input: the input, the output, and its padded and shuffled copies."""
MAX_THREADS = 16

Batch = Sequence[int]
"""The numbers of the tasks that one thread runs together."""


class Calibrated(NamedTuple):
    """What calibration found: for the summary, how well the text covered the experts, and the rest for the record."""

    coverage: Json | None = None
    expert_counts: dict[str, list[int]] | None = None
    smoothing: dict[str, NormFold | None] | None = None


class Executor:
    """A runner of the tasks of a plan that are not `finished` yet. Every rank makes one, and all `run` together."""

    def __init__(self, plan: Plan, work: WorkFolder, ranks: Ranks, device: str, finished: Collection[int]) -> None:
        self._plan = plan
        self._work = work
        self._ranks = ranks
        self._device = device
        self._finished = finished
        self._writer = ShardWriter(plan, work)
        self._context = TaskContext(plan.job.source, device, plan.job.lossless)

    def run(self) -> Calibrated:
        """Write all the tasks' bytes, and return what calibration found, if a text was read."""
        job, tasks = self._plan.job, self._plan.tasks
        stages = stages_of(self._plan)
        total = sum(task.nbytes for task in tasks)
        done = sum(tasks[number].nbytes for number in self._finished)
        with progress_bar("Converting" if job.lossless else "Quantizing", total, done) as progress:
            with ThreadPoolExecutor(_thread_count(self._plan)) as pool:
                self._run_batches(self._share(stages.at_once, batch_size=1), self._context, pool, progress)
            return self._run_calibrated(stages, progress) if stages.experts or stages.dense else Calibrated()

    def _run_calibrated(self, stages: Stages, progress: tqdm) -> Calibrated:
        """Run each stage's tasks as the calibration pass yields its activations."""
        from moeq.calibration.calibration_pass import CalibrationPass
        from moeq.calibration.dense_observer import DenseObserver
        from moeq.checkpoint.smoothed import SmoothedCheckpoint
        from moeq.modeling.threads import expert_pool
        from moeq.pipeline.calibrated_rounding import CalibratedRounding, DenseCalibration
        from moeq.pipeline.smoothing import Smoother

        job, recipe = self._plan.job, self._plan.job.recipe
        calibration = CalibrationPass(job.source, job.calibration_set, self._device)
        smoother = Smoother(self._plan, self._work, self._ranks, calibration, resumes=bool(self._finished))
        source = SmoothedCheckpoint(job.source, {})

        def run_one_by_one(numbers: Sequence[int], dense: DenseCalibration | None) -> None:
            with ThreadPoolExecutor(1) as pool:  # one Hessian at a time
                context = replace(self._context, source=source, dense=dense)
                self._run_batches(self._share(numbers, batch_size=1), context, pool, progress)

        def run_experts(rounding: CalibratedRounding, layer: Layer) -> None:
            batches = self._share(stages.experts[layer.name], rounding.batch_size)
            with expert_pool(layer, rounding.device, len(batches)) as pool:
                self._run_batches(batches, replace(self._context, calibrated=rounding), pool, progress)

        attentions = cached_attentions(job.source) if job.calibrates_cache else []
        with calibration.observe(
            job.calibrated_schemes, recipe.uses_hessians, job.calibrated_groups, attentions
        ) as observers:
            for observer in observers:
                if isinstance(observer, DenseObserver):
                    observer.input_scales = source.reader_scales
                    dense = DenseCalibration(observer, recipe.chosen_method, self._device)
                    run_one_by_one(stages.dense[observer.layer_index], dense)
                else:
                    name = observer.layer.name
                    if name in self._plan.smoothed:
                        observer.smoothing = smoother.smoothing(observer)
                        source = SmoothedCheckpoint(
                            job.source, {name: observer.smoothing} if observer.smoothing else {}
                        )
                        run_one_by_one(stages.beside_experts[name], dense=None)
                    run_experts(CalibratedRounding(observer, recipe.chosen_method), observer.layer)
                del observer  # or two layers' activations would be in memory at once
        return Calibrated(calibration.coverage(), calibration.token_counts or None, smoother.smoothed_layers or None)

    def _share(self, numbers: Sequence[int], batch_size: int) -> Sequence[Batch]:
        """Cut tasks into batches, and return this rank's share of those that are not finished.

        The cuts ignore ranks and finished tasks, since what else is in a batch can change its matmuls' last bits.
        """
        batches = [numbers[start : start + batch_size] for start in range(0, len(numbers), batch_size)]
        return self._ranks.share([batch for batch in batches if not self._is_finished(batch)])

    def _is_finished(self, numbers: Sequence[int]) -> bool:
        return all(number in self._finished for number in numbers)

    def _run_batches(
        self, batches: Sequence[Batch], context: TaskContext, pool: ThreadPoolExecutor, progress: tqdm
    ) -> None:
        """Run and write batches on the pool's threads, while this thread commits, until every rank is done."""
        tasks, queue, stop = self._plan.tasks, iter(batches), threading.Event()
        written_bytes: list[int] = []

        def work() -> None:
            while not stop.is_set() and (batch := next(queue, None)):
                for number, pieces in run_batch({number: tasks[number] for number in batch}, context):
                    if number not in self._finished:
                        self._writer.write(number, pieces)
                        written_bytes.append(tasks[number].nbytes)

        def commit() -> tuple[bool, int]:
            ended, running = wait(workers, COMMIT_SECONDS, FIRST_EXCEPTION)
            with disk_errors(self._work.path):
                self._writer.commit()
                for worker in ended:
                    worker.result()
            return bool(running), sum(written_bytes)

        ranges = (one for batch in batches for number in batch for one in tasks[number].ranges(context.source))
        with context.source.prefetch(ranges):
            try:
                workers = [pool.submit(work) for _ in range(cpu_threads())]  # those that wait for a thread find no work
                busy, shown = True, 0
                while busy:
                    states = self._ranks.run_on_all(commit)
                    busy = any(running for running, _ in states)
                    written = sum(nbytes for _, nbytes in states)
                    progress.update(written - shown)
                    shown = written
            finally:
                stop.set()


def _thread_count(plan: Plan) -> int:
    """Return the threads for tasks without calibration: one for each core, or fewer where memory would grow."""
    largest_as_bf16 = 2 * max(layer.shape.weights_each for layer in plan.job.source.layers)
    largest = max(largest_as_bf16, max(task.nbytes for task in plan.tasks))
    fitting = int(MEMORY_BUDGET / (COPIES_IN_FLIGHT * largest))
    return max(1, min(cpu_threads(), MAX_THREADS, fitting))
