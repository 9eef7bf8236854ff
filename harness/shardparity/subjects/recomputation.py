"""With dropout on, a twin that recomputes its activations gets the gradients of one that keeps them."""

from typing import Any

import torch
from torch import nn

from shardparity.catalog.determinism import for_training
from shardparity.compare.observation import Observation
from shardparity.subjects.subject import Subject
from shardparity.subjects.training_run import TrainingRun

_VALUE = "the first gradient that recomputation changes, with dropout on"
_DROPOUT = 0.1
# Another mask changes a gradient by a good part of its size. The order of a sum on an accelerator does not.
_SAME = 1e-2


def observe_recomputation(subject: Subject, model: nn.Module, seen: Observation) -> None:
    """The twin is compared with itself, since no other run draws its masks."""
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
        seen.inconclusive_reason = (
            "recomputation cannot be judged: with dropout on, the twin does not repeat its own gradients"
        )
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
