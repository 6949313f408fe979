"""The processes that share one job: a single process, or every rank of a launcher such as torchrun."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

from moeq.errors import MoeqError, RunError

log = logging.getLogger("moeq")

T = TypeVar("T")

LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
RENDEZVOUS_TIMEOUT = timedelta(minutes=10)
COLLECTIVE_TIMEOUT = timedelta(days=1)
"""The longest wait for a live rank, which may be downloading terabytes. A dead one is seen at once, by its sockets."""


@dataclass(frozen=True)
class Ranks:
    """This process's rank among those that share a job, and the collective calls between them."""

    rank: int = 0
    world_size: int = 1
    group: Any = None

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """Return this rank's part of `items`.

        The part is contiguous, so that ranks seldom write to the same page of a shared file.
        """
        start = len(items) * self.rank // self.world_size
        stop = len(items) * (self.rank + 1) // self.world_size
        return items[start:stop]

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's value. All ranks must call it together."""
        if self.world_size == 1:
            return [value]
        import torch.distributed as dist

        values: list[Any] = [None] * self.world_size
        try:
            dist.all_gather_object(values, value, group=self.group)
        except RuntimeError:
            raise RunError("Another rank died or failed. Run the job again, at any world size, to resume.") from None
        return values

    def run_on_all(self, step: Callable[[], T]) -> list[T]:
        """Run `step` on every rank, and return all the results. If it fails on any rank, all raise that error."""
        if self.world_size == 1:
            return [step()]
        outcome: T | MoeqError
        try:
            outcome = step()
        except RunError as error:  # subclasses take other arguments, and would not survive pickling
            outcome = RunError(str(error))
        except MoeqError as error:
            outcome = MoeqError(str(error))
        results = []
        for result in self.all_gather(outcome):
            if isinstance(result, MoeqError):
                raise result
            results.append(result)
        return results

    def run_on_rank0(self, step: Callable[[], T]) -> T:
        """Run `step` on the first rank, and return its result on all."""
        return self.run_on_all(step if self.rank == 0 else lambda: None)[0]  # type: ignore[return-value]


@contextmanager
def join_ranks(distributed: bool) -> Iterator[Ranks]:
    """Join the other ranks if `distributed`, and otherwise work alone.

    The ranks talk in a gloo group of moeq's own: messages are small, and the caller's group may be NCCL.
    """
    if not distributed:
        yield Ranks()
        return
    import torch.distributed as dist

    with ExitStack() as stack:
        try:
            if not dist.is_initialized():
                _check_environment()
                log.info(f"Waiting for all {os.environ['WORLD_SIZE']} ranks.")
                dist.init_process_group("gloo", timeout=RENDEZVOUS_TIMEOUT)
                stack.callback(dist.destroy_process_group)
            group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        except (RuntimeError, ValueError) as error:
            raise RunError(f"The ranks did not meet: {error}. Start the same command on every rank.") from None
        stack.callback(dist.destroy_process_group, group)
        yield Ranks(dist.get_rank(), dist.get_world_size(), group)


def _check_environment() -> None:
    if missing := [name for name in LAUNCHER_VARIABLES if not os.environ.get(name)]:
        raise MoeqError(f"--distributed needs {', '.join(missing)}. Start every rank with torchrun, or leave it out.")
