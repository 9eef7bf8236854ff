"""What a checkpoint's calls hold in memory, found by making them on a hollow model before any weights are read."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardparity import compat
from shardparity.cases.case import Case
from shardparity.catalog.build import skeleton_as_loaded
from shardparity.catalog.copying import copy_of
from shardparity.catalog.determinism import for_training, with_own_dropout
from shardparity.compare.observation import condensed_by_token
from shardparity.inputs.batch import EXTRA_LENGTHS, Batch
from shardparity.inputs.calls import Call, Calls
from shardparity.inputs.usual import UsualBatches
from shardparity.subjects.objective import objective
from shardparity.tensors.calling import call_with
from shardparity.tensors.flattening import flatten
from shardparity.tensors.hollow import Hollow
from shardparity.workers.checks import varied_calls

# A cache is recorded after its call, and after each of two steps on it.
_RECORDS_OF_A_CACHE = 3


class Pass(NamedTuple):
    """In bytes, for one call of the unsplit model in float32. Neither weights nor their gradients count."""

    peak: int = 0
    kept: int = 0
    """What waits for the backward pass, or outside training, for the verdict."""


_NOTHING = Pass()


@dataclass(frozen=True)
class Size:
    parameters: int
    largest: int
    tied: int
    """The parameters that two ends of the model share, and so two stages hold."""
    plain_peak: int = 0
    """Of the usual call without gradients, whatever the check."""
    usual: Pass = _NOTHING
    """With one replica's rows."""
    further: tuple[Pass, ...] = ()


class Rehearsal:
    """For the cases of one checkpoint in one run. A call that cannot be made counts for nothing."""

    def __init__(self, case: Case) -> None:
        self._hollow, self._model = Hollow(), skeleton_as_loaded(case.spec, case.settings.attention).eval()
        counts = [each.numel() for each in self._model.parameters()]
        named = sum(each.numel() for _, each in self._model.named_parameters(remove_duplicate=False))
        self.weights = Size(sum(counts), max(counts), min(named - sum(counts), max(counts)))
        self._sizes: dict[tuple[int, str], Size] = {}
        self._passes: dict[tuple[Any, ...], Pass] = {}
        self.failures: list[Exception] = []
        with self._trying():
            self._hollow.fill(self._model)

    def size(self, case: Case) -> Size:
        if (key := (case.plan.replicas, case.check)) not in self._sizes:
            self._sizes[key] = self.weights
            with self._trying(), torch.random.fork_rng(devices=[]), warnings.catch_warnings(), self._hollow:
                warnings.simplefilter("ignore")
                calls = self._calls(case)
                plain = self._pass(replace(case, check="forward"), replace(calls[0], kinds=()))
                usual, *further = (self._pass(case, call) for call in calls)
                self._sizes[key] = replace(self.weights, plain_peak=plain.peak, usual=usual, further=tuple(further))
        return self._sizes[key]

    @contextlib.contextmanager
    def _trying(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failures.append(error.with_traceback(None))

    def _calls(self, case: Case) -> list[Call]:
        settings, replicas, trains = case.settings.for_checks(), case.plan.replicas, case.traits.trains
        samples = (trains and settings.training.dataset) or settings.samples
        batches = UsualBatches(self._model, case.spec, None, settings, replicas, needs_effect=False)
        rows, count = (settings.training.batch_size, len(EXTRA_LENGTHS)) if trains else (None, 1)
        stream = [batches.make(settings.seed, samples, rows, number) for number in range(count)]
        usual = max(stream, key=_elements).dealt(0, replicas)
        varied = Calls(case, varied_calls(case.check), self._model, stream[0]).made
        if trains:
            varied = [Call(each.words, each.batch.dealt(0, replicas), each.kinds) for each in varied]
        elif case.traits.covers_every_argument:
            states = Batch(usual.inputs | {"output_hidden_states": settings.extra_outputs})
            varied = [Call("other rows", usual), Call("states", states, ("cache",)), *varied]
        return [Call("usual", usual, () if case.traits.covers_every_argument else ("cache",)), *varied]

    def _pass(self, case: Case, call: Call) -> Pass:
        trains, draws = case.traits.trains, case.traits.needs_model == "dropout"
        if (
            key := (case.plan.replicas, trains, draws, call.words, call.kinds, _elements(call.batch))
        ) not in self._passes:
            self._passes[key], model = _NOTHING, copy_of(self._model)
            with self._trying():
                before = self._hollow.peak = self._hollow.held
                if trains:
                    kept = self._backward(with_own_dropout(model) if draws else for_training(model), call, draws)
                else:
                    kept = _forward(model, call)
                self._passes[key] = Pass(self._hollow.peak - before, kept)
        return self._passes[key]

    def _backward(self, model: nn.Module, call: Call, draws: bool) -> int:
        for weight in (each for each in model.parameters() if each.requires_grad):
            weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
        before, arguments = self._hollow.held, call.batch.to(torch.device("cpu"), torch.float32).labelled
        with sdpa_kernel(SDPBackend.MATH) if draws else contextlib.nullcontext():
            loss = objective(call_with(model, arguments), arguments)
        kept = self._hollow.held - before
        loss.backward()
        return kept


def _elements(batch: Batch) -> int:
    return sum(each.numel() for each in batch.inputs.values() if torch.is_tensor(each))


def _forward(model: nn.Module, call: Call) -> int:
    arguments = call.batch.to(torch.device("cpu"), torch.float32).labelled
    if "cache" not in call.kinds and compat.cache_argument(model):
        arguments = {"use_cache": False} | arguments
    with torch.set_grad_enabled("grad-mode" in call.kinds):
        output = call_with(model, arguments)
    kept = 0
    for path, leaf in flatten(output):
        if isinstance(leaf, torch.Tensor):
            leaf = condensed_by_token(leaf) if "long" in call.kinds and leaf.is_floating_point() else leaf
            kept += leaf.nbytes * (_RECORDS_OF_A_CACHE if path.startswith(compat.CACHE_NAMES) else 1)
    return kept
