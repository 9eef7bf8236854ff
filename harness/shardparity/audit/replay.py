"""Runs a step's calls on the unsplit model, from the recorded weights, and sends back what the script sent."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.utils.checkpoint

from . import copying
from .draws import Drawing, Repeating
from .exchange import Request
from .generators import restore
from .job import Pass, Step
from .memory import refusal
from .noise import Standard, limit_for, nudged
from .pieces import UnjudgeableError, sample_of
from .records import Call, Pieces
from .structures import tensors_in
from .terms import Term, kind_of, watch_terms

Shares = Mapping[Pass, float]
Output = tuple[Pass, int, int]
FIT_SAMPLE = 256
_MOST_NUDGED_RUNS = 6
# No further run brings a ratio down from here.
_HOPELESS = 300
_CHECKPOINT_OPTIONS = ("use_reentrant", "context_fn", "determinism_check", "debug", "preserve_rng_state", "early_stop")


def turn_off_recomputation() -> None:
    """It should change nothing, so the unsplit model does without. Call this before the model's code is imported."""

    def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return function(*args, **{name: value for name, value in kwargs.items() if name not in _CHECKPOINT_OPTIONS})

    torch.utils.checkpoint.checkpoint = checkpoint


@dataclass
class _Run:
    dtype: torch.dtype | None
    """Of everything. None for the script's own precision."""
    nudge: int = 0
    outputs: dict[Output, torch.Tensor] = field(default_factory=dict)
    leaves: dict[tuple[str, tuple[str, ...]], torch.Tensor] = field(default_factory=dict)
    sums: dict[Pass, dict[str, torch.Tensor]] = field(default_factory=dict)
    """A sample of the gradients so far."""

    def gradients(self, take: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.cpu) -> dict[str, torch.Tensor]:
        totals: dict[str, torch.Tensor] = {}
        for (name, _), leaf in self.leaves.items():
            if leaf.grad is not None:
                gradient = take(leaf.grad.to_dense())
                totals[name] = totals[name] + gradient if name in totals else gradient
        return totals


class Replay:
    """The gradients are those of each pass's loss times its share."""

    def __init__(self, step: Step, shares: Shares, request: Request) -> None:
        self.step, self.shares, self._job = step, shares, step.job
        self.limit, self._eps = limit_for(step.precision), torch.finfo(step.precision).eps
        self.terms: dict[tuple[Pass, int], list[Term]] = {}
        self._drawn: dict[tuple[int, int], list[tuple[str, torch.Tensor]]] = {}
        self._nudged = 0
        self._require_possible(request)
        plain = self._run(_Run(None))
        plain_gradients, plain.leaves = plain.gradients(), {}
        try:
            exact = self._run(_Run(torch.float64))
        except UnjudgeableError:
            # Some devices and some models have no float64. The nudged runs then measure the noise.
            exact = self._run(_Run(torch.float32))
        self.sums = exact.sums
        self.ordinary = {key: _ordinary(values) for key, values in plain.outputs.items()}
        self.outputs = {key: Standard(self.masked(key, each), self._eps) for key, each in exact.outputs.items()}
        self.gradients = {name: Standard(each, self._eps) for name, each in exact.gradients().items()}
        self._add(plain.outputs, plain_gradients)

    def masked(self, key: Output, values: torch.Tensor) -> torch.Tensor:
        """Without the infinite fills of a mask."""
        return values if (ordinary := self.ordinary[key]) is None else values.where(ordinary, 0)

    def settle(self, worst_ratio: Callable[[], float]) -> None:
        """One run's noise may be small by chance, so a close call gets more, with nudged weights."""
        while self._nudged < _MOST_NUDGED_RUNS and (ratio := worst_ratio()) > self.limit / 2:
            if self._nudged and ratio > _HOPELESS:
                return
            self._nudged += 1
            run = self._run(_Run(None, self._nudged))
            self._add(run.outputs, run.gradients())

    def loss_without_the_count(self, each: Pass, number: int) -> float:
        """What is left of a transformers model's loss once `num_items_in_batch` is all but infinite."""
        call = self.step.calls(each)[number]
        with _refusing(call), self._loaded(_Run(None), each.rank, call) as (module, args, kwargs), torch.no_grad():
            if kwargs.get("num_items_in_batch") is None:
                return 0.0
            outputs = module(*args, **kwargs | {"num_items_in_batch": torch.tensor(2**60)})
        return float(getattr(outputs, "loss", None) or 0)

    def _require_possible(self, request: Request) -> None:
        calls = [call for each in self.step.passes for call in self.step.calls(each).values()]
        self._job.require_known_layout()
        if gap := next(filter(None, [self._job.no_replay, *(call.gap for call in calls)]), None):
            raise UnjudgeableError(gap)
        weights = sum(torch.Size(piece.region.shape).numel() for piece in self._job.records[0].start.values())
        outputs = sum(12 * piece.region.numel for call in calls for piece in call.outputs.values())
        if reason := refusal(weights, outputs + max((call.activation_bytes for call in calls), default=0), request):
            raise UnjudgeableError(reason)

    def _add(self, outputs: dict[Output, torch.Tensor], gradients: dict[str, torch.Tensor]) -> None:
        for key, standard in self.outputs.items():
            standard.add_run(self.masked(key, outputs[key]))
        for name, standard in self.gradients.items():
            standard.add_run(gradients.get(name, standard.exact))

    def _run(self, run: _Run) -> _Run:
        for each in self.step.passes:
            backward = self.step.backward(each)
            share = self.shares[each] / backward.scale
            for number, call in self.step.calls(each).items():
                with _refusing(call):
                    self._call(run, each, number, call, share)
            for name, piece in backward.direct.items():
                gradient = self._job.store.get(piece).to(run.dtype or piece.sample.dtype) * share
                leaf = run.leaves.setdefault((name, ()), torch.empty_like(gradient))
                leaf.grad = gradient if leaf.grad is None else leaf.grad + gradient
            run.sums[each] = run.gradients(lambda gradient: sample_of(gradient, FIT_SAMPLE)) if run.dtype else {}
        return run

    def _call(self, run: _Run, each: Pass, number: int, call: Call, share: float) -> None:
        backward = self.step.backward(each)
        with self._loaded(run, each.rank, call) as (module, args, kwargs), self._draws(each, number, call):
            returned = list(tensors_in(module(*args, **kwargs)))
        run.outputs |= {(each, number, place): returned[place].detach().cpu() for place in call.outputs}
        sent = {place: returned[place] for place in backward.cotangents[number] if returned[place].requires_grad}
        cotangents = [self.whole_output(each, number, place, is_cotangent=True).to(out) for place, out in sent.items()]
        is_first = (each, number) not in self.terms
        losses = sent.values() if is_first else ()
        terms, _ = watch_terms(losses, lambda node: Term(kind_of(node), frozenset([number]), True, call.rows))

        # A loss that was scaled against underflow stays so for as long as it was in the script.
        leaves = [leaf for leaf in run.leaves.values() if leaf.requires_grad] if backward.scale != 1 else []
        early, late = (1.0, share) if leaves else (share, 1.0)
        handles = [leaf.register_hook(lambda gradient: gradient * late) for leaf in leaves]
        torch.autograd.backward(list(sent.values()), [cotangent * early for cotangent in cotangents])
        for handle in handles:
            handle.remove()
        if is_first:
            self.terms[each, number] = [replace(term, total=term.total / early) for term in terms]

    def whole_output(
        self, each: Pass, number: int, place: int, is_cotangent: bool = False, rank: int = -1
    ) -> torch.Tensor:
        """As the ranks of the pass's replica hold it, or what they sent back for it."""
        held: list[Pieces] = [{} for _ in self._job.records]
        for other in self._job.replicas[each.replica]:
            record = self._job.records[other]
            if each.number >= len(record.passes) or number not in record.passes[each.number].cotangents:
                raise UnjudgeableError(f"ranks {each.rank} and {other} work together, and make different calls")
            pieces = record.passes[each.number].cotangents[number] if is_cotangent else record.calls[number].outputs
            held[other] = {"": pieces[place]} if place in pieces else {}
        return self._job.whole(self._job.pieces(held, "", each.rank if rank < 0 else rank))

    @contextlib.contextmanager
    def _loaded(self, run: _Run, rank: int, call: Call) -> Iterator[Any]:
        precision, others = call.precision, dict[int, torch.Tensor]()

        def tensor_for(key: Any) -> torch.Tensor:
            if isinstance(key, str):
                return self._leaf(run, rank, call, key).requires_grad_(key in call.trained)
            index, device, requires_grad, is_given = key
            if index not in others:
                values = self._job.store.get(call.tensors[index]).to(device)
                dtype = (run.dtype or (precision.cast if is_given else None)) if values.is_floating_point() else None
                # No leaf, since the model may change it in place.
                others[index] = values.to(dtype or values.dtype).requires_grad_(requires_grad).clone()
            return others[index]

        loaded = copying.loads(call.pickled, tensor_for)
        is_plain = run.dtype is None
        torch.set_float32_matmul_precision(precision.matmul if is_plain else "highest")
        torch.backends.cudnn.allow_tf32 = precision.cudnn_tf32 and is_plain
        restore(call.generators, torch.device(precision.device))
        narrow = precision.autocast if is_plain else None
        with torch.autocast(precision.device, narrow) if narrow else contextlib.nullcontext():
            yield loaded

    def _leaf(self, run: _Run, rank: int, call: Call, name: str) -> torch.Tensor:
        pieces = self._job.pieces([record.weights.get(call.version, {}) for record in self._job.records], name, rank)
        if (key := (name, tuple(piece.digest for piece in pieces))) not in run.leaves:
            if sum(piece.region.numel for piece in pieces) != torch.Size(pieces[0].region.shape).numel():
                raise UnjudgeableError(f"the ranks' parts of {name} do not make a whole")
            values = self._job.whole(pieces).to(call.precision.device)
            if values.is_floating_point():
                values = nudged(values, self._eps, run.nudge) if run.nudge else values
                values = values.to(run.dtype or call.precision.cast or values.dtype)
            run.leaves[key] = torch.nn.Parameter(values, requires_grad=False)
        return run.leaves[key]

    @contextlib.contextmanager
    def _draws(self, each: Pass, number: int, call: Call) -> Iterator[None]:
        if not call.has_drawn:
            yield
        elif (key := (each.rank, number)) in self._drawn:
            with Repeating(self._drawn[key]):
                yield
        else:
            by_rank = [self._job.records[rank].calls[number].draws for rank in self._job.replicas[each.replica]]
            with Drawing(torch.device(call.precision.device), by_rank) as drawing:
                yield
            self._drawn[key] = drawing.drawn


def unrepeatable_draws(step: Step) -> str:
    """Why a difference from the replay would prove nothing, if it would not."""
    for call in (call for each in step.passes for call in step.calls(each).values() if call.has_drawn):
        if call.is_compiled:
            return "compiled code draws dropout masks that cannot be replayed; audit with TORCHDYNAMO_DISABLE=1"
        if call.draws and call.precision.device != "cpu":
            return "a split model's dropout masks cannot be replayed on this device; audit with no dropout"
    return ""


@contextlib.contextmanager
def _refusing(call: Call) -> Iterator[None]:
    try:
        yield
    except (UnjudgeableError, MemoryError):
        raise
    except Exception as error:
        raise UnjudgeableError(f"{call.module} cannot run unsplit: {type(error).__name__}: {error}") from error


def _ordinary(values: torch.Tensor) -> torch.Tensor | None:
    is_fill = values.abs() >= torch.finfo(values.dtype).max / 4
    return ~is_fill if is_fill.any() else None
