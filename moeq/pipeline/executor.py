"""The executor: one loop that shares a plan's tasks among ranks and threads, writes their bytes and commits them."""

import threading
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import replace

from tqdm import tqdm

from moeq.checkpoint.attention import cached_attentions
from moeq.checkpoint.layers import Layer
from moeq.device import cpu_threads
from moeq.json_types import Json
from moeq.pipeline.disk import disk_errors
from moeq.pipeline.plan import Plan
from moeq.pipeline.ranks import Ranks
from moeq.pipeline.tasks import ExpertTask, LinearsTask, MeasuredScaleTask, TaskContext, run_batch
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
Stage = str | int | None
"""What a task waits for in calibration: an MoE block by its name, a decoder layer by its index, or None, the head."""


class Executor:
    """A runner of the tasks of a plan that are not `finished` yet. Every rank makes one, and all `run` together."""

    def __init__(self, plan: Plan, work: WorkFolder, ranks: Ranks, device: str, finished: Collection[int]) -> None:
        self._plan = plan
        self._work = work
        self._ranks = ranks
        self._device = device
        self._finished = finished
        self._writer = ShardWriter(plan, work)

    def run(self) -> Json | None:
        """Write all the tasks' bytes, and return how well the text covered the experts, if one was read."""
        job, tasks = self._plan.job, self._plan.tasks
        calibrated: dict[Stage, list[int]] = defaultdict(list)
        uncalibrated = []
        experts, groups = job.calibrated_schemes, job.calibrated_groups
        for number, task in enumerate(tasks):
            if isinstance(task, ExpertTask) and task.layer.name in experts:
                calibrated[task.layer.name].append(number)
            elif isinstance(task, LinearsTask) and task.group in groups:
                calibrated[task.group.layer].append(number)
            elif isinstance(task, MeasuredScaleTask):
                calibrated[task.attention.layer_index].append(number)
            else:
                uncalibrated.append(number)

        total = sum(task.nbytes for task in tasks)
        done = sum(tasks[number].nbytes for number in self._finished)
        with progress_bar("Converting" if job.lossless else "Quantizing", total, done) as progress:
            context = TaskContext(job.source, self._device, job.lossless)
            with ThreadPoolExecutor(_thread_count(self._plan)) as pool:
                self._run_batches(self._share(uncalibrated, batch_size=1), context, pool, progress)
            if all(self._is_finished(numbers) for numbers in calibrated.values()):
                return None
            return self._run_calibrated(calibrated, progress)

    def _run_calibrated(self, numbers_by_stage: Mapping[Stage, list[int]], progress: tqdm) -> Json:
        """Run each stage's tasks as the calibration pass yields its activations, and return the text's coverage."""
        from moeq.calibration.dense_observer import DenseObserver
        from moeq.calibration.observers import CalibrationPass
        from moeq.modeling.threads import expert_pool
        from moeq.pipeline.calibrated_rounding import CalibratedRounding, DenseCalibration

        job, recipe = self._plan.job, self._plan.job.recipe
        context = TaskContext(job.source, self._device, job.lossless)

        def run_experts(rounding: CalibratedRounding, layer: Layer) -> None:
            batches = self._share(numbers_by_stage[layer.name], rounding.batch_size)
            with expert_pool(layer, rounding.device, len(batches)) as pool:
                self._run_batches(batches, replace(context, calibrated=rounding), pool, progress)

        def run_dense(dense: DenseCalibration) -> None:
            batches = self._share(numbers_by_stage[dense.observer.layer_index], batch_size=1)
            with ThreadPoolExecutor(1) as pool:  # one Hessian at a time
                self._run_batches(batches, replace(context, dense=dense), pool, progress)

        calibration = CalibrationPass(job.source, job.calibration_set, self._device)
        attentions = cached_attentions(job.source) if job.calibrates_cache else []
        with calibration.observe(
            job.calibrated_schemes, recipe.uses_hessians, job.calibrated_groups, attentions
        ) as observers:
            for observer in observers:
                if isinstance(observer, DenseObserver):
                    run_dense(DenseCalibration(observer, recipe.chosen_method, self._device))
                else:
                    run_experts(CalibratedRounding(observer, recipe.chosen_method), observer.layer)
                del observer  # or two layers' activations would be in memory at once
        return calibration.coverage()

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
