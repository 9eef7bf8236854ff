"""Several optimizer steps take the split model where they take the unsplit one."""

from functools import partial
from typing import Any

import torch
from torch import nn

from shardparity.catalog.copying import copy_of
from shardparity.catalog.determinism import batch_norms, for_training
from shardparity.catalog.units import freeze
from shardparity.compare.observation import Fault, Measured, Observation
from shardparity.inputs.calls import Call
from shardparity.subjects.choices import Choice
from shardparity.subjects.subject import Subject
from shardparity.subjects.training_run import TrainingRun, numbers
from shardparity.tensors.host import to_host
from shardparity.tensors.weights import buffers_of

_CHANGED = Choice[set[str]]("the buffers that training changes")
_SET_AFTER_STEPS = Choice[set[str]]("the buffers that after_step alone changes")
_GROUPS = Choice[dict[str, dict[str, Any]]]("the settings of each weight's group")
_VALUE = "the first gradient that recomputation changes, with dropout on"
_DROPOUT = 0.1
# Another mask changes a gradient by a good part of its size. The order of a sum on an accelerator does not.
_SAME = 1e-2


def observe(subject: Subject) -> Observation:
    training, seen = subject.settings.training, Observation(main="loss")
    if training.recompute:
        _observe_recomputation(subject, copy_of(subject.model), seen)
    model = subject.for_training()
    second, buffers = (
        None if subject.calls.skips("frozen") else copy_of(model),
        _Buffers(model, bool(training.after_step)),
    )
    # Each replica keeps batch statistics of its own, which the one unsplit model cannot.
    evaluates = not (batch_norms(model) and subject.ranks.replicas > 1)
    run = TrainingRun(subject, model, mixed=True)
    if evaluates and not subject.calls.skips("mode-switch"):
        run.warm_up()

    losses, updates = zip(*(run.step(number) for number in range(training.steps)), strict=True)
    if training.optimizer in training.functions:
        seen.values["the optimizer's groups"] = _regrouped(subject, run)
    run.record_losses(seen, "loss", losses)
    seen.values["skipped steps"] = str([number for number, update in enumerate(updates) if update.skipped])
    seen.values["loss scales"] = str([float(update.loss_scale) for update in updates])
    norms = numbers([0 if update.skipped else update.norm for update in updates])
    seen.values["clipping norm"] = Measured(norms, by_step=True)
    run.record(seen, "update", run.updates())
    state = run.optimizer_state()
    for kind, values in state.items():
        run.record(seen, kind, values)
    buffers.record(subject, run, seen)
    subject.calls.keep(seen)
    if evaluates:
        run.record_losses(seen, "evaluation loss", [run.evaluate(2)], is_later=True)
        subject.calls.keep(seen)

    if all(update.skipped for update in updates):
        seen.inconclusive_reason = "every step overflowed, so nothing was learned; lower training.loss_scale"
    else:
        seen.inconclusive_reason = seen.inconclusive_reason or _option_without_a_trace(subject, run)
    del run
    if second is not None and freeze(second):
        call = subject.usual_call("a layer frozen", "frozen")
        subject.calls.optionally(seen, call, partial(_one_step, subject, second, seen))
    return seen


def _regrouped(subject: Subject, run: TrainingRun) -> Fault | None:
    """Exactly, since a weight decay that is applied wrongly may move a weight less than rounding does."""
    own = getattr(run.trainer, "optimizer_settings", {})
    for name, wanted in subject.calls.choices.settle(_GROUPS, own).items():
        # Another class, as for a distributed form of the optimizer, may mean other things by these names.
        is_alike = own.get(name, {}).get("optimizer") == wanted.get("optimizer")
        for key in (key for key in wanted if is_alike and own[name].get(key) != wanted[key]):
            return Fault(f"{name} has {key}={own[name].get(key)}, and {wanted[key]} in the unsplit model")
    return None


def _one_step(subject: Subject, model: nn.Module, seen: Observation, call: Call) -> None:
    run = TrainingRun(subject, model, mixed=True)
    run.backward(subject.microbatches(0, 1))
    run.update()
    run.record(seen, "update", run.updates(), call=call.words)


def _option_without_a_trace(subject: Subject, run: TrainingRun) -> str | None:
    zero, trainable = subject.settings.training.zero, sum(w.requires_grad for w in run.weights.held.values())
    if subject.dtype != torch.float32 and not subject.ranks.any(subject.dtype in run.dtypes_computed):
        return f"no sign of mixed precision: no module's output was in {subject.settings.dtype}"
    if zero in (1, 2) and not subject.ranks.any(len(run.trainer.optimizer_state) < trainable):
        return f"no sign of ZeRO stage {zero}: every replica keeps all of the optimizer's state"
    if zero == 2 and not subject.ranks.any(run.gradients_kept <= len(run.trainer.optimizer_state)):
        return "no sign of ZeRO stage 2: replicas keep gradients for weights whose state is another's"
    return None


class _Buffers:
    """What training does to a model's buffers, such as batch statistics and the counts that balance experts."""

    def __init__(self, model: nn.Module, has_after_step: bool) -> None:
        """Made before the split. A buffer that is not saved is a cache, which each side may keep as it likes."""
        self._saved = model.state_dict().keys()
        own = model.named_buffers()
        self._before = {name: to_host(each) for name, each in own if name in self._saved or has_after_step}
        self._statistics = {name for path, norm in batch_norms(model).items() for name, _ in norm.named_buffers(path)}

    def record(self, subject: Subject, run: TrainingRun, seen: Observation) -> None:
        """A stage answers for the buffers that it changed, since it may hold idle copies of the others' too."""
        now = {name: to_host(buffer) for name, buffer in buffers_of(run.twin).items() if name in self._before}
        changed = {name for name, each in now.items() if not torch.equal(each, self._before[name].to(each.dtype))}
        # What only `after_step` changes is the model's own state, and so the same on every replica.
        by_hand = changed - run.trainer.changed_by_passes if subject.is_reference else set()
        by_hand = subject.calls.choices.settle(
            _SET_AFTER_STEPS, by_hand if subject.settings.training.after_step else set()
        )
        changed &= self._saved | by_hand
        # A rank's plain piece of a buffer cannot be placed, and shows in the evaluation loss instead.
        pieces = {name for name, each in now.items() if each.shape != self._before[name].shape}
        ranks = run.weights.from_every_rank((changed, pieces))
        anywhere, pieces = (set().union(*sets) for sets in zip(*ranks, strict=True))
        wanted = subject.calls.choices.settle(_CHANGED, changed)
        for name in sorted(wanted if subject.is_reference else wanted | anywhere):
            key, is_mine = f"trained buffer {name}", name in changed and (name in by_hand or not subject.ranks.replica)
            if name in pieces:
                seen.elsewhere.add(key)
            elif subject.ranks.replicas > 1 and name not in self._statistics | by_hand:
                # The unsplit model has the first replica's batch statistics, but no one replica's other buffers.
                seen.values[key] = "changed" if subject.is_reference or name in anywhere else "unchanged"
            elif name in anywhere and not is_mine:
                seen.elsewhere.add(key)
            elif name in now:
                is_float = now[name].is_floating_point()
                seen.values[key] = Measured(now[name], kind="trained buffer", is_later=True) if is_float else now[name]


def _observe_recomputation(subject: Subject, model: nn.Module, seen: Observation) -> None:
    """With dropout on, a twin that recomputes gets the gradients of one that does not. No other run has its masks."""
    seen.values[_VALUE] = None
    if subject.is_reference:
        return
    run = TrainingRun(subject, for_training(model, _DROPOUT), mixed=True)

    def gradients(recompute: bool) -> tuple[dict[str, Any], int]:
        run.restart(subject.settings.training.model_copy(update={"recompute": recompute, "zero": 0}))
        run.clear_gradients()
        calls: list[None] = []
        with nn.modules.module.register_module_forward_pre_hook(lambda *_: calls.append(None)):
            run.backward(subject.microbatches(0, subject.case.microbatches))
        return run.gradients(), len(calls)

    (kept, calls), (again, _), (recomputed, more_calls) = gradients(False), gradients(False), gradients(True)
    if subject.ranks.any(_first_difference(kept, again) is not None):
        why = "with dropout on, the twin does not repeat its own gradients"
        seen.inconclusive_reason = f"recomputation cannot be judged: {why}"
        return
    seen.values[_VALUE] = _first_difference(kept, recomputed)
    if not subject.ranks.any(more_calls > calls):
        seen.inconclusive_reason = "nothing was recomputed: no module ran more often than without recomputation"


def _first_difference(these: dict[str, Any], those: dict[str, Any]) -> str | None:
    sizes = [gradient.norm() for gradient in these.values() if gradient is not None]
    usual = torch.stack(sizes).median() if sizes else 0

    def differs(this: Any, that: Any) -> bool:
        if this is None or that is None:
            return this is not that
        return not (this - that).norm() <= _SAME * (this.norm() + _SAME * usual)

    return next((name for name in these if differs(these[name], those.get(name))), None)
