"""Records the indices that each training DataLoader deals to this rank."""

import hashlib
import itertools
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DistributedSampler, IterableDataset, Subset, dataloader

from .. import patching
from ..pieces import digest_of
from ..records import Batch, Loader
from ..structures import tensors_in
from .loops import is_in_a_loop, is_in_the_only_loop
from .session import Session

_MOST_INDICES = 10**6


@dataclass
class _Seen:
    dataset: Any
    sampler: Any
    epochs: list[list[Any]] = field(default_factory=list)
    rest: Iterator[Any] | None = None
    is_training: bool = False
    is_read_once: bool | None = None


class Loaders:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._seen: dict[int, _Seen] = {}
        self._latest: _Seen | None = None
        self._batch: Batch | None = None
        self._fetched = itertools.count()
        self._told: set[int] = set()
        session.at_the_end.append(self._finish)
        patching.wrap(dataloader._BaseDataLoaderIter, "_next_index", self._next_index)
        patching.wrap(dataloader._BaseDataLoaderIter, "__next__", self._next)
        patching.wrap(DistributedSampler, "set_epoch", self._set_epoch)

    def mark_as_training(self) -> Batch | None:
        """The loader that was read last. Those for evaluation may rightly give every rank everything."""
        if self._latest:
            self._latest.is_training = True
        return self._batch

    def _of(self, iterator: Any) -> _Seen:
        sampler = iterator._index_sampler
        return self._seen.setdefault(id(sampler), _Seen(iterator._dataset, sampler))

    def _next(self, run: Callable[[Any], Any], iterator: Any) -> Any:
        self._latest = self._of(iterator)
        if self._latest.is_read_once is not False:
            self._latest.is_read_once = is_in_the_only_loop()
        batch, self._batch = run(iterator), None
        if self._session.has_optimizer and isinstance(iterator._dataset, IterableDataset):
            digests = tuple(digest_of(each.detach()) for each in tensors_in(batch) if each.layout is torch.strided)
            self._batch = Batch(next(self._fetched), iterator._num_workers, digests)
        return batch

    def _next_index(self, run: Callable[[Any], Any], iterator: Any) -> Any:
        index, seen = run(iterator), self._of(iterator)
        if seen.rest is not iterator._sampler_iter:
            seen.rest = iterator._sampler_iter
            seen.epochs.append([])
        seen.epochs[-1].append(index)
        return index

    def _set_epoch(self, run: Callable[..., None], sampler: Any, *args: Any, **kwargs: Any) -> None:
        # Once, before the loop, is no use to the second epoch.
        self._told |= {id(sampler)} if is_in_a_loop() else set()
        run(sampler, *args, **kwargs)

    def _finish(self) -> None:
        """The script will not go on, so its samplers may be read to their ends."""
        for seen in self._seen.values():
            if seen.is_training and seen.rest and not isinstance(seen.dataset, IterableDataset):
                first = seen.epochs[0][0]
                batch = len(first) if isinstance(first, list) else 1
                seen.epochs[-1] += itertools.islice(seen.rest, _MOST_INDICES // batch)
                self._describe(seen, batch, is_whole=next(seen.rest, None) is None)

    def _describe(self, seen: _Seen, batch: int, is_whole: bool) -> None:
        epochs = [[i for each in epoch for i in (each if isinstance(each, list) else [each])] for epoch in seen.epochs]
        if not (hasattr(seen.dataset, "__len__") and all(hasattr(index, "__index__") for index in epochs[0])):
            return
        source, drawn = seen.dataset, [int(index) for index in epochs[0]]
        while isinstance(source, Subset):
            drawn = [int(source.indices[index]) for index in drawn]
            source = source.dataset
        samplers = list(_chain(seen.sampler))
        distributed = [each for each in samplers if isinstance(each, DistributedSampler)]
        self._session.record.loaders.append(
            Loader(
                len(seen.dataset),
                _fingerprint(seen.dataset),
                _fingerprint(source),
                drawn,
                [type(each).__name__ for each in samplers],
                [[int(index) for index in epoch] for epoch in epochs],
                is_whole,
                batch,
                shuffles=any(each.shuffle for each in distributed),
                replaces=any(getattr(each, "replacement", False) for each in samplers),
                was_told_the_epoch=all(id(each) in self._told for each in distributed),
                is_read_once=bool(seen.is_read_once),
            )
        )


def _chain(sampler: Any) -> Iterator[Any]:
    while sampler is not None:
        yield sampler
        # Lightning wraps a script's own sampler in a dataset.
        lightnings = getattr(getattr(sampler, "dataset", None), "_sampler", None)
        sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", lightnings))


def _fingerprint(dataset: Any) -> str:
    """Tells one dataset on every rank from a slice for each, whose indices mean other samples."""
    digest = hashlib.sha256(str(len(dataset)).encode())
    for index in {0, len(dataset) // 2, len(dataset) - 1}:
        torch.manual_seed(0)
        random.seed(0)
        if numpy := sys.modules.get("numpy.random"):
            numpy.seed(0)
        digest.update(_text(dataset[index]).encode())
    return digest.hexdigest()


def _text(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return digest_of(value)
    if hasattr(value, "items"):
        return _text(list(value.items()))
    if isinstance(value, tuple | list):
        return ",".join(map(_text, value))
    return hashlib.sha256(value.tobytes()).hexdigest() if hasattr(value, "tobytes") else ascii(value)
