"""Dealing an epoch's samples to the workers. Every rank works out the same deal."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from tierd.plan import balance


@dataclass(frozen=True)
class Hand:
    """One global batch."""

    epoch: int
    start: int
    sizes: tuple[int, ...]


class Deal:
    def __init__(
        self, length: int, batch: int, most: Sequence[int], seed: int | None, drop_last: bool
    ) -> None:
        self.length, self.most, self.seed = length, most, seed
        self.sizes = balance.split(batch, [1.0] * len(most), most)
        self.epoch = self.position = 0
        self.count = 0
        """Of the hands that have been dealt, in this epoch."""
        self.changes = deque[tuple[int, list[int]]]()
        """Sizes, each with the count from which it applies."""
        self._batch, self._drop_last = batch, drop_last

    def totals(self, position: int) -> list[int]:
        """Of the global batches from there on. The last borrows if it would leave a worker with nothing."""
        whole, rest = divmod(self.length - position, self._batch)
        totals, workers = [self._batch] * whole, len(self.most)
        if self._drop_last or not rest:
            return totals
        if not totals or rest >= workers:
            return [*totals, rest]
        if self._batch + rest >= 2 * workers:
            return [*totals[:-1], self._batch + rest - workers, workers]
        return [*totals[:-1], self._batch + rest]

    def hands(self, rank: int) -> Iterator[tuple[Hand, list[int]]]:
        """The rest of the epoch, with `rank`'s samples of each."""
        order = torch.arange(self.length, device="cpu")
        if self.seed is not None:
            generator = torch.Generator().manual_seed(self.seed + self.epoch)
            order = torch.randperm(self.length, generator=generator, device="cpu")
        self.count, self.changes = 0, deque((0, sizes) for _, sizes in self.changes)
        totals = self.totals(self.position)
        for number, total in enumerate(totals, start=1):
            while self.changes and self.changes[0][0] <= self.count:
                self.sizes = self.changes.popleft()[1]
            sizes = self.sizes if total == self._batch else balance.split(total, self.sizes, self.most)
            hand, start = Hand(self.epoch, self.position, tuple(sizes)), self.position + sum(sizes[:rank])
            self.count, self.position = self.count + 1, self.position + total
            if number == len(totals):
                self.epoch, self.position = self.epoch + 1, 0
            yield hand, order[start : start + sizes[rank]].tolist()
