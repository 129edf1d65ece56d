"""The ranks of a distributed job, and the collective operations between them."""

from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import PartialState
from torch import Tensor, distributed

from ..utils.deadlines import in_thread

HEARTBEAT_SECONDS = 0.5  # how often the first process tells the others that it is still working


@dataclass(frozen=True)
class Ranks:
    """This process's rank and the world size. The methods are collectives, so every process must call them."""

    index: int = 0
    size: int = 1
    writes: bool = True  # whether this process writes models and checkpoints

    @classmethod
    def current(cls, writes: bool | None = None) -> "Ranks":
        if not (distributed.is_available() and distributed.is_initialized()):
            return cls()
        index = distributed.get_rank()
        return cls(index, distributed.get_world_size(), index == 0 if writes is None else writes)

    def sum(self, tensor: Tensor) -> Tensor:
        return self.reduce(tensor, "SUM")

    def count(self, number: int) -> int:
        """Add up a whole number over all processes."""
        return int(self.sum(torch.tensor(number)))

    def max(self, number: float) -> float:
        return self.reduce(torch.tensor(float(number)), "MAX").item()

    def reduce(self, tensor: Tensor, operation: str) -> Tensor:
        if self.size == 1:
            return tensor
        reduced = tensor.to(PartialState().device, copy=True)
        distributed.all_reduce(reduced, getattr(distributed.ReduceOp, operation))
        return reduced.to(tensor.device)

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def merge(self, numbered: dict[int, Any]) -> dict[int, Any]:
        """Merge the dicts of all processes into one, sorted by key."""
        return dict(sorted(item for share in self.gather(numbered) for item in share.items()))

    def run_on_first(self, work: Callable[[], Any]) -> Any:
        """Run `work` on the first process, however long it takes. Returns its result there, and None on the others.

        A collective fails after `ddp_timeout`, which an upload can outlast. So the work runs on a thread, and the
        processes meet in many short collectives until it is done. If the work raises, all processes raise.
        """
        if self.size == 1:
            return work()
        outcome = in_thread(work if self.index == 0 else lambda: None)
        while not all(self.gather(bool(wait([outcome], HEARTBEAT_SECONDS).done))):
            pass
        with self.together():
            return outcome.result()

    @contextmanager
    def together(self) -> Iterator[None]:
        """Run a block, and if it raises on any process, raise on all of them.

        If the block contains a collective, wrap the code before that collective in a `together` of its own. Otherwise
        the collective would wait for a process that has already failed.
        """
        try:
            yield
        except Exception as error:
            if not any(hasattr(link, "is_on_all_ranks") for link in (error, error.__cause__)):
                self.gather(f"{type(error).__name__}: {error}")
                vars(error)["is_on_all_ranks"] = True  # so that an outer block does not report it again
            raise
        for index, failure in enumerate(self.gather(None)):
            if failure is not None:
                relayed = RuntimeError(f"Process {index} failed with {failure}")
                vars(relayed)["is_on_all_ranks"] = True
                raise relayed
