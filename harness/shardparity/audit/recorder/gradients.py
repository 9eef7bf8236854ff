"""Follows the gradients from the end of a backward pass to the optimizer: zeroing, unscaling and clipping."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..pieces import Local, has_changed, measured, sampled
from ..records import Backward, Clip, Pieces, Update
from . import splits
from .session import Session, watch


@dataclass
class _Pending:
    """What has become of a backward pass since."""

    reaches: set[str]
    erased: set[str] = field(default_factory=set)
    spent: set[str] = field(default_factory=set)


class Gradients:
    def __init__(self, session: Session) -> None:
        self.scale = 1.0
        self.is_followed_elsewhere = False
        self._session, self._weights = session, session.weights
        self._pending: list[_Pending] = []
        self._left: Pieces = {}
        self._raw: Pieces | None = None
        self._clips: list[Clip] = []
        self._early_clips: list[Clip] = []
        self._unscaled: set[str] = set()
        self._unzeroed: set[str] = set()
        self._is_clipping = self._has_stepped = False
        for owner in (torch.nn.utils, torch.nn.utils.clip_grad):
            watch(owner, "clip_grad_norm_", self._clip_norm)
            watch(owner, "clip_grad_value_", self._clip_value)
        watch(torch.nn.utils, "clip_grads_with_norm_", self._clip_with_norm)
        for kind in (torch.optim.Optimizer, torch.nn.Module):
            watch(kind, "zero_grad", self._zero)
        watch(torch.amp.GradScaler, "scale", self._scale)
        watch(torch.amp.GradScaler, "unscale_", self._unscale)
        watch(torch.amp.GradScaler, "step", self._step_if_finite)

    def held(self, names: Iterable[str] | None = None) -> dict[str, Local]:
        weights = {name: self._weights.by_name[name] for name in (self._weights.by_name if names is None else names)}
        return {name: self.unscaled(name, splits.local(each.grad)) for name, each in weights.items() if _has(each)}

    def unscaled(self, name: str, part: Local) -> Local:
        return part if self.scale == 1 or name in self._unscaled else part._replace(values=part.values / self.scale)

    def before_backward(self, backward: Backward) -> None:
        self._early_clips = [] if self._has_stepped else self._early_clips + self._clips
        self._raw, self._clips, self._unscaled, self._has_stepped = None, [], set(), False
        backward.scale = self.scale

    def after_backward(self) -> None:
        record = self._session.record
        last = record.passes[-1]
        self._pending.append(_Pending({*last.direct}.union(*(record.calls[call].trained for call in last.cotangents))))
        if not self.is_followed_elsewhere:
            self._left = {name: sampled(part) for name, part in self.held().items()}

    def describe(self, update: Update, used: dict[str, Local]) -> None:
        """Fills in what happened to the gradients that an optimizer is about to use."""
        last = {name: clip for clip in self._clips for name in clip.after if name in used}
        is_changed = any(
            has_changed(clip.after[name], measured(used[name], clip.order or 2)) for name, clip in last.items()
        )
        has_cut = any(clip.has_cut for clip in self._clips)
        if self._raw is None or (is_changed and not has_cut):
            update.raw = {name: self._session.put(part) for name, part in used.items()}
        else:
            update.raw = {name: piece for name, piece in self._raw.items() if name in update.before}
        update.left = {name: piece for name, piece in self._left.items() if name in update.before}
        update.clips, update.early_clips = list(self._clips), list(self._early_clips)
        update.has_changed_since_clip = is_changed
        update.with_gradient = set(self._left)

    def spend(self, names: set[str]) -> tuple[list[int], list[int], bool]:
        """The passes that a step of these weights uses, those that were erased, and whether it began at zero."""
        passes, erased = [], []
        for number, each in enumerate(self._pending):
            own = each.reaches & names
            # Another optimizer's pass may reach these weights too, as in a GAN, and is rightly erased.
            if own - each.spent and not (each.spent and own <= each.erased):
                passes.append(number)
                erased += [number] * bool(own & each.erased)
            each.spent |= own
        was_zeroed = not names & self._unzeroed
        self._unzeroed |= names
        self._has_stepped = True
        return passes, erased, was_zeroed

    def _names(self, weights: Iterable[torch.Tensor]) -> set[str]:
        return {name for weight in weights if (name := self._weights.known(weight))}

    def _zero(self, run: Callable[..., None], owner: Any, *args: Any, **kwargs: Any) -> None:
        if self._pending and not self.is_followed_elsewhere:
            names = self._names(owner.parameters() if isinstance(owner, torch.nn.Module) else _weights_of(owner))
            self._unzeroed -= names
            for each in self._pending:
                each.erased |= names
        run(owner, *args, **kwargs)

    def _scale(self, run: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        scaled, self.scale = run(scaler, *args, **kwargs), float(scaler.get_scale())
        return scaled

    def _unscale(self, run: Callable[..., None], scaler: Any, optimizer: Any) -> None:
        run(scaler, optimizer)
        self._unscaled |= self._names(_weights_of(optimizer))

    def _step_if_finite(self, run: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        result = run(scaler, optimizer, *args, **kwargs)
        # The passes of a step that overflowed belong to no other.
        if scaler.is_enabled() and not self._has_stepped:
            self.spend(self._names(_weights_of(optimizer)))
        return result

    def _clip_norm(
        self, run: Any, parameters: Any, max_norm: float, norm_type: float = 2, *args: Any, **kw: Any
    ) -> Any:
        return self.clip(lambda own: run(own, max_norm, norm_type, *args, **kw), parameters, max_norm, float(norm_type))

    def _clip_with_norm(
        self, run: Any, parameters: Any, max_norm: float, total_norm: Any, *args: Any, **kw: Any
    ) -> Any:
        return self.clip(lambda own: run(own, max_norm, total_norm, *args, **kw), parameters, max_norm, 2, total_norm)

    def _clip_value(self, run: Any, parameters: Any, clip_value: float, *args: Any, **kwargs: Any) -> Any:
        return self.clip(lambda own: run(own, clip_value, *args, **kwargs), parameters, clip_value, None)

    def clip(self, run: Any, parameters: Any, threshold: float, order: float | None, norm: Any = None) -> Any:
        if self._is_clipping or not self._pending:
            return run(parameters)
        weights = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        with self._session.recording():
            # What is not the model's may be a view of its shards, so all of the gradients are watched then.
            names = self._names(weights) or set(self._weights.by_name)
            if self._raw is None:
                self._raw = {name: self._session.put(part) for name, part in self.held().items()}
            before = {name: measured(part, order or 2) for name, part in self.held(sorted(names)).items()}
        self._is_clipping = True
        try:
            result = run(weights)
        finally:
            self._is_clipping = False
        with self._session.recording():
            after = {name: measured(part, order or 2) for name, part in self.held(before).items()}
            scale = 1.0 if set(before) <= self._unscaled else self.scale
            used = _number(result if norm is None else norm)
            self._clips.append(Clip(float(threshold), order, before, after, used and used / scale, scale))
        return result


def _has(weight: torch.Tensor) -> bool:
    return weight.grad is not None and not hasattr(weight, "ds_tensor")


def _weights_of(optimizer: Any) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _number(norm: Any) -> float | None:
    """None if only a collective could tell."""
    if norm is None or any(each.is_partial() for each in getattr(norm, "placements", ())):
        return None
    return float(splits.local(norm).values if isinstance(norm, torch.Tensor) else norm)
