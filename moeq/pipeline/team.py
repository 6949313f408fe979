"""The processes that share one job: this one alone, or the ranks that torchrun started."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

from moeq.errors import MoeqError, RunError

T = TypeVar("T")

# A dead rank closes its sockets, which the others notice at once. This bounds only waiting for a live one,
# which may be downloading terabytes.
LONGEST_WAIT = timedelta(days=1)


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This rank's part. It is contiguous, so that ranks seldom write to the same page of a shared file."""
        return items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size]

    def gather(self, value: T) -> list[T]:
        """Every rank's value. All ranks must call it together."""
        if self.size == 1:
            return [value]
        import torch.distributed as dist

        values: list[Any] = [None] * self.size
        try:
            dist.all_gather_object(values, value)
        except RuntimeError:
            raise RunError("Another rank died or failed. Run the job again, at any world size, to resume.") from None
        return values

    def each(self, step: Callable[[], T]) -> list[T]:
        """Every rank's result of `step`. If it fails on any rank, all raise that error."""
        if self.size == 1:
            return [step()]
        try:
            outcome: tuple[Any, tuple[str, int] | None] = step(), None
        except MoeqError as error:
            outcome = None, (str(error), error.exit_code)
        outcomes = self.gather(outcome)
        for _, failure in outcomes:
            if failure is not None:
                raise (RunError if failure[1] == RunError.exit_code else MoeqError)(failure[0])
        return [result for result, _ in outcomes]

    def lead(self, step: Callable[[], T]) -> T:
        """The first rank takes `step`, and all get its result."""
        return self.each(step if self.leads else lambda: None)[0]  # type: ignore[return-value]


def under_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and {"RANK", "MASTER_ADDR"} <= os.environ.keys()


@contextmanager
def join_team() -> Iterator[Team]:
    """Ranks exchange only small messages, so gloo serves even when each has a GPU."""
    if not under_torchrun():
        yield Team()
        return
    import torch.distributed as dist

    ours = not dist.is_initialized()
    if ours:
        dist.init_process_group("gloo", timeout=LONGEST_WAIT)
    try:
        yield Team(dist.get_rank(), dist.get_world_size())
    finally:
        if ours:
            dist.destroy_process_group()
