"""Records each optimizer step, and stops the script after the last."""

import contextlib
import copy
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .. import copying, patching
from ..generators import generators, has_drawn
from ..pieces import Local, Piece, Region, UnjudgeableError, sampled
from ..records import Update
from . import layout, splits
from .gradients import Gradients
from .session import Session, uncompiled

Cut = Callable[[torch.Tensor], Local]
_ELEMENTWISE = ("SGD", "Adam", "AdamW", "Adagrad", "Adamax", "Adadelta", "NAdam", "RAdam", "RMSprop", "Rprop", "ASGD")
_PLAIN = (bool, int, float, str, tuple, type(None))


class Optimizers:
    def __init__(self, session: Session, gradients: Gradients) -> None:
        self.cuts: dict[int, dict[str, Cut]] = {}
        """For a flat tensor that an optimizer is given, the weights in it."""
        self.merged: Update | None = None
        self._session, self._gradients = session, gradients
        self._counts: Counter[str] = Counter()
        self._schedulers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._depth, self._update = 0, Update()
        self._generators = generators(torch.device("cpu"))
        register_optimizer_step_pre_hook(uncompiled(self._before))
        register_optimizer_step_post_hook(uncompiled(self._after))
        patching.wrap(torch.optim.lr_scheduler.LRScheduler, "__init__", self._new_scheduler)
        patching.wrap(torch.optim.Optimizer, "add_param_group", self._new_group)

    @contextlib.contextmanager
    def as_one_step(self) -> Iterator[Update]:
        """For a wrapper that steps its optimizer once for each group."""
        self.merged = update = Update()
        try:
            yield update
        finally:
            self.merged = None
        if update.before:
            self._close(update)

    def _new_group(self, add: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._session.has_optimizer = True
        add(*args, **kwargs)

    def _new_scheduler(self, init: Callable[..., None], scheduler: Any, *args: Any, **kwargs: Any) -> None:
        init(scheduler, *args, **kwargs)
        self._schedulers.add(scheduler)

    def _before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._depth += 1
        if self._depth > 1:
            return None
        self._update = self.merged or Update()
        if kwargs.get("grad_scale") is not None:
            self._session.give_up("DeepSpeed scales the gradients within its CPU optimizer, where they cannot be seen")
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            return self._session.guarded(self._open)(optimizer)

        # Lightning runs the last batch within the step.
        def watched() -> Any:
            loss = closure()
            if self._update.before:
                self._session.give_up(f"{type(optimizer).__name__} runs the model several times within one step")
            self._session.guarded(self._open)(optimizer)
            return loss

        return args[:1], kwargs | {"closure": watched}

    def _open(self, optimizer: Any) -> None:
        update, used, plain = self._update, {}, getattr(optimizer, "optim", optimizer)
        if plain is not optimizer:
            layout.name_wrapper(self._session.record, type(optimizer).__name__)
        kind = _plain_class(plain)
        update.optimizer = type(plain).__name__
        update.is_elementwise = kind in [getattr(torch.optim, name) for name in _ELEMENTWISE]
        attributes = {name: value for name, value in vars(plain).items() if isinstance(value, _PLAIN)}
        update.pickled = copying.dumps((kind, _settings(plain.defaults), attributes), lambda _: None)
        for group, weight, name, cut in self._slots(optimizer):
            if self._counts[name] >= self._session.request.steps:
                self._session.finish()
            update.before[name], update.settings[name] = self._keep(cut(weight)), _settings(group)
            if weight.grad is not None:
                used[name] = cut(weight.grad) if self.merged else self._gradients.unscaled(name, cut(weight.grad))
                update.used[name] = self._keep(_within(used[name], update.before[name].region))
            if not self._counts[name]:
                state = plain.state.get(weight, {}).items()
                update.state[name] = {key: self._state(value, weight, cut) for key, value in state}
                if plain is not optimizer and any(plain.state.values()):
                    update.gap = f"{type(optimizer).__name__} was resumed, and its state is spread over the ranks"
        if not self.merged:
            self._gradients.describe(update, used)
        self._generators = generators(torch.device("cpu"))

    def _after(self, optimizer: Any, *_: Any) -> None:
        self._depth -= 1
        if self._depth:
            return
        with self._session.recording():
            self._update.after |= {name: self._keep(cut(weight)) for _, weight, name, cut in self._slots(optimizer)}
            if has_drawn(self._generators, torch.device("cpu")):
                self._update.gap = f"{self._update.optimizer} draws at random"
        if not self.merged:
            self._close(self._update)

    def _close(self, update: Update) -> None:
        session, record = self._session, self._session.record
        with session.recording():
            # Under ZeRO, a rank's optimizer has only some of the weights that the step changes.
            weights = session.weights.by_name
            names = {name for name, each in weights.items() if each.requires_grad} if self.cuts else set(update.before)
            update.passes, update.erased, update.was_zeroed = self._gradients.spend(names)
            update.settled = {name: session.store.put(splits.local(weights[name]), keep=False) for name in names}
            self._counts.update(names)
            update.number, update.version = max(self._counts[name] for name in names), len(record.updates)
            update.scheduler_steps = max((each.last_epoch for each in self._schedulers), default=None)
            record.updates.append(update)
            record.loose = set(session.weights.loose)
        session.steps = min(self._counts.values())
        if session.steps >= session.request.steps:
            session.finish()
        session.save()

    def _slots(self, optimizer: Any) -> Iterator[tuple[dict[str, Any], torch.Tensor, str, Cut]]:
        for group in optimizer.param_groups:
            for weight in group["params"]:
                cuts = self.cuts[id(weight)] if self.merged else {self._session.weights.name(weight): splits.local}
                yield from ((group, weight, name, cut) for name, cut in cuts.items())

    def _keep(self, part: Local) -> Piece:
        """Where tensors are too large to keep, an optimizer that treats each element alone is judged on a sample."""
        is_sampled = self._update.is_elementwise and self._session.record.no_replay
        return sampled(part) if is_sampled else self._session.put(part)

    def _state(self, value: Any, weight: torch.Tensor, cut: Cut) -> Any:
        if not isinstance(value, torch.Tensor):
            return copy.deepcopy(value)
        is_like_the_weight = value.ndim > 0 and value.shape == weight.shape
        return self._keep(cut(value)) if is_like_the_weight else splits.local(value).values.to("cpu", copy=True)


def _within(gradient: Local, region: Region) -> Local:
    """DTensor may leave a sharded weight with a whole gradient."""
    if gradient.region == region:
        return gradient
    if gradient.addends or not gradient.region.is_whole:
        raise UnjudgeableError("a weight's gradient is split otherwise than the weight")
    return Local(region.of(gradient.values), region)


def _plain_class(optimizer: Any) -> type:
    if splits.is_a(optimizer, "FusedAdam", "DeepSpeedCPUAdam") and splits.is_foreign(optimizer):
        return torch.optim.AdamW if optimizer.adam_w_mode else torch.optim.Adam
    return type(optimizer)


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    """Without those that only choose a kernel."""
    settings = {key: _plain(value) for key, value in group.items() if key not in ("params", "param_names")}
    return settings | {key: False for key in ("foreach", "fused", "capturable") if key in settings}


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return float(value) if isinstance(value, torch.Tensor) and value.numel() == 1 else value
