"""Records what each backward pass sends into the model, and the terms of its loss."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..pieces import Local
from ..records import Backward
from ..structures import tensors_in
from ..terms import Node, Term, kind_of, watch_terms
from . import splits
from .calls import ALIAS, Calls
from .gradients import Gradients
from .session import Session, watch


class BackwardPasses:
    def __init__(self, session: Session, calls: Calls, gradients: Gradients) -> None:
        self._session, self._calls, self._gradients = session, calls, gradients
        self._current: Backward | None = None
        self._direct: dict[str, Local] = {}
        calls.on_cotangent = session.guarded(self._cotangent)
        watch(torch.autograd, "backward", self._backward)

    def _backward(self, run: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        if self._current:
            return run(tensors, *args, **kwargs)
        current, handles = Backward(), []
        with self._session.recording():
            losses = list(tensors_in(tensors))
            self._gradients.before_backward(current)
            handles += self._watch_the_scripts_part(current, [loss.grad_fn for loss in losses])
            current.terms, more = watch_terms(losses, self._new_term, self._session.guarded)
            handles += more
            if kwargs.get("inputs") is not None:
                current.gap = "backward is called for some of the weights alone"
        collectives = self._calls.collectives
        has_gathered, before = collectives.gathers > self._calls.gathers_before, collectives.count
        with self._running(current, handles):
            run(tensors, *args, **kwargs)
        current.drops_gathered = has_gathered and collectives.count == before
        with self._session.recording():
            current.direct = {name: self._session.put(part) for name, part in self._direct.items()}
            self._session.record.passes.append(current)
            self._gradients.after_backward()
        return None

    @contextlib.contextmanager
    def _running(self, current: Backward, handles: list[Any]) -> Iterator[None]:
        self._current, self._direct = current, {}
        try:
            with self._calls.unwatched():
                yield
        finally:
            self._current = None
            for handle in handles:
                handle.remove()

    def _cotangent(self, call: int, output: int, gradient: torch.Tensor | None) -> None:
        if self._current and gradient is not None:
            self._current.cotangents.setdefault(call, {})[output] = self._session.put(splits.local(gradient))

    def _watch_the_scripts_part(self, current: Backward, nodes: list[Node]) -> list[Any]:
        """All of the graph that lies outside the recorded calls."""
        handles, seen = [], set()
        while nodes:
            if (node := nodes.pop()) is None or node in seen:
                continue
            seen.add(node)
            if ALIAS in node.metadata:
                nodes += node.metadata[ALIAS].inputs
                continue
            if self._calls.containing(node) is not None:
                current.gap = "the loss uses a value from within the model that the model did not return"
                continue
            if kind_of(node) == "CheckpointFunction":
                current.gap = "the script recomputes outside the model, with use_reentrant=True"
            current.compares_samples |= kind_of(node) == "Mm" and all(map(_is_activation, node.next_functions))
            for edge, (child, _) in enumerate(node.next_functions):
                if isinstance(weight := getattr(child, "variable", None), torch.nn.Parameter):
                    handles.append(node.register_hook(self._direct_hook(current, weight, edge)))
                else:
                    nodes.append(child)
        return handles

    def _direct_hook(self, current: Backward, weight: torch.Tensor, edge: int) -> Callable[..., None]:
        name = self._session.weights.name(weight)

        def hook(gradients: tuple[torch.Tensor | None, ...], _: Any) -> None:
            if (gradient := gradients[edge]) is None:
                return
            if hasattr(gradient, "placements") or hasattr(weight, "ds_tensor"):
                current.gap = f"the script uses the split weight {name} outside the model"
                return
            part = splits.local(gradient)
            earlier = self._direct[name].values if name in self._direct else 0
            self._direct[name] = part._replace(values=part.values + earlier)

        return self._session.guarded(hook)

    def _new_term(self, node: Node) -> Term:
        inside = self._calls.containing(node)
        calls = frozenset(_calls_behind(node) if inside is None else [inside])
        rows = self._session.record.calls[min(calls)].rows if calls else 0
        return Term(kind_of(node), calls, inside is not None, rows)


def _calls_behind(node: Node) -> set[int]:
    nodes, seen, calls = [node], set(), set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            if ALIAS in node.metadata:
                calls.add(node.metadata[ALIAS].call)
            else:
                nodes += [child for child, _ in node.next_functions]
    return calls


def _is_activation(edge: tuple[Node, int]) -> bool:
    return edge[0] is not None and bool(_calls_behind(edge[0]))
