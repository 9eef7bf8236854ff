"""Reads from the autograd graph how much each label weighs in a loss, whoever computed it.

From the loss, the walk passes all that is linear: sums, means, masks, scales and views. The gradient that arrives at
the first other operation is the weight of each of its elements.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

Node = Any
_LINEAR = (
    "Mean Sum Neg View UnsafeView ReshapeAlias Clone ToCopy Alias Squeeze Unsqueeze Slice Select Index MaskedFill "
    "MaskedSelect Stack Cat Transpose Permute Expand Nansum NanToNum _DDPSink PreBackwardFunctionForModule"
)
_LINEAR_IN_ONE = ("Mul", "Where", "MaskedScatter")
_LOSSES = "NllLoss NllLoss2D MseLoss BinaryCrossEntropy BinaryCrossEntropyWithLogits SmoothL1Loss HuberLoss"
_NONE, _MEAN = 0, 1


@dataclass
class Term:
    """One addend of the loss."""

    kind: str
    calls: frozenset[int] = frozenset()
    """Those that it was computed in or from."""
    is_inside: bool = False
    rows: int = 0
    total: float = 0.0
    count: float = 0.0
    """Of the labels that weigh anything."""
    elements: int = 0
    mean_over: float | None = None
    """What it was divided by, if it is a plain mean over labels."""
    is_sum: bool = True
    is_opaque: bool = False
    """Only its total is known."""
    is_even: bool = True
    has_even_rows: bool = False
    is_diagonal: bool = False
    """Its labels count up, as where each sample's class is its own place in the batch."""
    eps: float = 0.0
    times: tuple[float, ...] = ()
    over: tuple[float, ...] = ()
    """With `times`, the numbers that it is multiplied and divided by on its way into the loss."""

    @property
    def factors(self) -> list[float]:
        return [*self.times, *(1 / each for each in self.over)]


class _Way(NamedTuple):
    """What lies between the loss and a node."""

    mean_over: int = 0
    times: tuple[float, ...] = ()
    over: tuple[float, ...] = ()

    def through(self, node: Node) -> "_Way":
        kind, number = kind_of(node), _number(node)
        if kind == "Mean":
            return self._replace(mean_over=int(getattr(node, "_saved_self_sym_numel", 0)) or self.mean_over)
        if number in (None, 1):
            return self
        return self._replace(times=(*self.times, number)) if kind == "Mul" else self._replace(over=(*self.over, number))


def kind_of(node: Node) -> str:
    return str(node.name()).rpartition("::")[2].rstrip("0123456789").removesuffix("Backward")


def watch_terms(
    losses: Iterable[torch.Tensor], new_term: Callable[[Node], Term], guard: Callable[[Any], Any] = lambda hook: hook
) -> tuple[list[Term], list[Any]]:
    """The terms, which the backward pass fills in, and the handles of the hooks that do so."""
    terms, handles, seen = [], [], set()
    roots = (loss for loss in losses if loss.numel() == 1 and loss.grad_fn)
    stack: list[tuple[Node, int, Node, int, _Way]] = [(loss.grad_fn, loss.output_nr, None, 0, _Way()) for loss in roots]
    while stack:
        node, output, parent, edge, way = stack.pop()
        shape = node._input_metadata[output].shape
        if _is_linear(node, shape):
            if (node, output) not in seen and not _is_times_zero(node):
                seen.add((node, output))
                way = way.through(node)
                inputs = list(enumerate(node.next_functions))
                # A wrapper's node hands on each of the model's outputs as it is.
                inputs = inputs[output : output + 1] if len(node._input_metadata) > 1 else inputs
                stack += [(child, number, node, index, way) for index, (child, number) in inputs if child]
            continue
        terms.append(term := new_term(node))
        term.times, term.over = way.times, way.over
        fill = guard(_filler(term, node, math.prod(shape), way.mean_over))
        if parent is None:
            handles.append(node.register_prehook(lambda grads, fill=fill, at=output: fill(grads[at])))
        else:
            handles.append(parent.register_hook(lambda grads, _, fill=fill, at=edge: fill(grads[at])))
    return terms, handles


def _is_linear(node: Node, shape: list[int]) -> bool:
    kind, inputs = kind_of(node), [child is not None for child, _ in node.next_functions]
    if kind in ("Add", "Sub"):
        return math.prod(shape) == 1
    if kind == "Div":
        return not any(inputs[1:])
    return kind in _LINEAR.split() or (kind in _LINEAR_IN_ONE and sum(inputs) == 1)


def _is_times_zero(node: Node) -> bool:
    """As where `0 * logits.sum()` keeps weights in the graph for DDP's sake."""
    return kind_of(node) == "Mul" and (factor := _operand(node)) is not None and not factor.any()


def _operand(node: Node) -> torch.Tensor | None:
    """The constant of a product or quotient."""
    if kind_of(node) not in ("Mul", "Div") or not hasattr(node, "_raw_saved_other"):
        return None
    return _saved(node, "other" if node.next_functions[0][0] else "self")


def _number(node: Node) -> float | None:
    operand = _operand(node)
    return abs(float(operand)) or None if operand is not None and operand.numel() == 1 else None


def _filler(term: Term, node: Node, size: int, mean_over: int) -> Callable[[torch.Tensor | None], None]:
    """Saved tensors are read now, since the backward pass frees them."""
    is_loss, counted = term.kind in _LOSSES.split(), None
    target = _saved(node, "target") if is_loss else None
    is_reduced = is_loss and node._saved_reduction != _NONE
    term.is_opaque = target is None if is_loss else size == 1
    term.elements = size if target is None else target.numel()
    term.count = term.elements
    if target is not None and term.kind.startswith("Nll"):
        counted = (target != node._saved_ignore_index).reshape(-1)
        term.is_diagonal = target.ndim == 1 and len(target) > 1 and bool((target.diff() == 1).all())
        if is_reduced:
            term.count = float(node._saved_total_weight) if node._saved_weight is not None else int(counted.sum())
    is_mean = is_reduced and node._saved_reduction == _MEAN
    term.mean_over = term.count if is_mean else mean_over if mean_over == size > 1 else None
    term.is_sum = not (is_mean or mean_over)

    def fill(gradient: torch.Tensor | None) -> None:
        if gradient is None:
            return
        term.eps = torch.finfo(gradient.dtype).eps
        if hasattr(gradient, "placements"):
            gradient, term.is_opaque = gradient.to_local(), term.is_opaque or size > 1  # type: ignore[attr-defined]
        weights = gradient.detach().abs().reshape(-1)
        if term.is_opaque or is_reduced:
            term.total = float(weights.sum()) * (1 if is_mean or term.is_opaque else term.count)
            return
        weights = weights if counted is None else weights * counted
        term.total, term.count = float(weights.sum(dtype=torch.float64)), int(weights.count_nonzero())
        term.is_even = _are_even(weights, term.eps)
        if term.rows and len(weights) % term.rows == 0:
            term.has_even_rows = _are_even(weights.view(term.rows, -1).sum(1, dtype=torch.float64), term.eps)

    return fill


def _are_even(weights: torch.Tensor, eps: float) -> bool:
    weights = weights[weights != 0]
    return not len(weights) or float(weights.max() / weights.min()) <= 1 + tolerance(eps)


def tolerance(eps: float) -> float:
    """For the ratio of two weights that should be equal."""
    return max(1e-4, 2 * eps)


def _saved(node: Node, name: str) -> torch.Tensor | None:
    """None under recomputation, which reading it would set off."""
    if getattr(getattr(node, f"_raw_saved_{name}"), "unpack_hook", None) is not None:
        return None
    saved = getattr(node, f"_saved_{name}")
    return None if hasattr(saved, "placements") else torch.as_tensor(saved).detach()
