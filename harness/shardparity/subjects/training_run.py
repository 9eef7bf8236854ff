"""A model that a check has split in order to train it, and what can be read from it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardparity.compare.observation import MAX_EXACT_ELEMENTS, Measured, Observation, condensed
from shardparity.config.call_kinds import keyed
from shardparity.config.plan import Plan
from shardparity.config.training import ELEMENTWISE, Training
from shardparity.inputs.batch import Arguments, Batch
from shardparity.parallelizers.training.optimizer import is_by_element
from shardparity.parallelizers.training.results import Losses, Update
from shardparity.subjects.choices import Choice
from shardparity.subjects.objective import loss_in, objective
from shardparity.subjects.subject import Subject
from shardparity.subjects.unrounded import unrounded_steps
from shardparity.system.allocator import close_gaps, release_memory
from shardparity.system.errors import MissingError, UsageError
from shardparity.tensors.calling import call_with
from shardparity.tensors.locating import Original
from shardparity.tensors.mapping import own_weights
from shardparity.tensors.weights import Weights, local, mark_paths

OVERFLOWING_STEP = 1
_RETURNED = Choice[list[str]]("what the model returns in training")
_REQUESTS = ("output_hidden_states", "output_attentions")
Keep = Callable[[str, torch.Tensor], Any]
"""What is kept of a weight's whole tensor, given its name."""


def _condensed(_: str, whole: torch.Tensor) -> torch.Tensor:
    own = condensed(whole)
    return own.clone() if own is whole and whole.numel() > MAX_EXACT_ELEMENTS else own


class TrainingRun:
    def __init__(
        self,
        subject: Subject,
        model: nn.Module,
        mixed: bool,
        plan: Plan | None = None,
        training: Training | None = None,
    ) -> None:
        """`mixed` keeps float32 master weights under a narrow dtype. `plan` is one other than the case's."""
        is_narrow = subject.dtype in (torch.bfloat16, torch.float16)
        self._subject, self._plan, self._precision = subject, plan, subject.dtype if mixed and is_narrow else None
        model = model.float() if self._precision else model
        release_memory()
        self._original = Original(model)
        mark_paths(model)
        self.twin = subject.split(model, plan)
        if mixed:
            # A step writes every weight, and a mapped one is then copied page by page.
            own_weights(self.twin)
        self._places = self._original.locate(self.twin, subject.shards(self.twin, plan))
        is_distributed = not subject.is_reference and bool((plan or subject.case.plan).degrees)
        self.weights = Weights(self.twin, self._places, is_distributed)
        self._label_names = subject.batch.labels.keys() or {"labels", *subject.batch.inputs}
        self.dtypes_computed: set[torch.dtype] = set()
        self.gradients_kept, self._calls_twice = 0, False
        self.restart(training or subject.settings.training)

    @classmethod
    def for_gradients(cls, subject: Subject, model: nn.Module) -> "TrainingRun":
        """Raw gradients are whole on every replica, whatever is done with them later."""
        without_steps = {"zero": 0, "optimizer": "sgd", "after_step": None}
        return cls(subject, model, mixed=False, training=subject.settings.training.model_copy(update=without_steps))

    def restart(self, training: Training) -> None:
        """With a new trainer."""
        if self._plan is not None:
            training = training.model_copy(update={"zero": 0, "stage_inputs": None})
        settings = {"training": training, "precision": self._precision, "loss": self._objective}
        self.trainer = self._subject.trainer(self.twin, self._plan, self._places, **settings)

    def _objective(self, output: Any, inputs: Mapping[str, Any]) -> torch.Tensor:
        """A twin that drops the model's loss, or a further output that was asked for, does not train without it."""
        subject, returned = self._subject, ["loss"] * (loss_in(output, inputs) is not None)
        if any(map(inputs.get, _REQUESTS)) and not subject.case.has_own_schedule:
            returned += _further_outputs(output)
        asked = frozenset(inputs.keys() & {*self._label_names, "return_dict", *_REQUESTS})
        lost = [name for name in subject.calls.choices.settle(_RETURNED, returned, asked) if name not in returned]
        if lost and output is not None and not subject.is_reference:
            raise MissingError(lost[0], "is missing; the unsplit model returns one", dist.get_rank())
        if not self._calls_twice:
            return objective(output, inputs, subject.loss)
        others = Batch(dict(inputs), flat=subject.batch.flat.intersection(inputs)).rolled(1).inputs
        return objective(output, inputs, subject.loss) + objective(call_with(self.twin, others), others, subject.loss)

    @contextlib.contextmanager
    def calling_twice(self) -> Iterator[None]:
        """As for a preference or a contrastive loss. The second call has the rows in another order."""
        self._calls_twice = True
        try:
            yield
        finally:
            self._calls_twice = False

    def backward(self, microbatches: Sequence[Arguments]) -> Losses:
        with self._subject.running(training=True):
            losses: Losses = self.trainer.backward(microbatches)
        return losses

    @contextlib.contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        """Gradients are taken so for attribution, or to keep batch statistics. A trainer would set the mode back."""
        vars(self.twin.eval())["train"] = lambda mode=True: self.twin
        try:
            yield
        finally:
            del vars(self.twin)["train"]
            self.twin.train()

    def step(self, number: int) -> tuple[Losses, Update]:
        subject, training = self._subject, self._subject.settings.training
        count = training.accumulation * subject.case.microbatches
        microbatches = subject.microbatches(number * count, count)
        overflows = self._precision == torch.float16 and number == OVERFLOWING_STEP
        with self._noting_dtypes():
            # The first step is taken in its two halves, to see the gradients between them.
            if number and not (overflows or subject.is_reference):
                with subject.running(training=True), self._unrounded():
                    step = self.trainer.step(microbatches)
                return step.losses, step.update
            losses = self.backward(microbatches)
        gradients = [local(weight.grad) for weight in self.weights.held.values() if weight.grad is not None]
        self.gradients_kept = len(gradients)
        if overflows and subject.ranks.is_last:
            # On one rank alone, so that the others must learn of it.
            next(gradient for gradient in gradients if gradient.numel()).detach().fill_(torch.inf)
        return losses, self.update()

    def update(self) -> Update:
        with self._unrounded():
            update: Update = self.trainer.update()
        return update

    def _unrounded(self) -> contextlib.AbstractContextManager[Any]:
        if self._subject.settings.training.optimizer in ELEMENTWISE:
            return contextlib.nullcontext()
        return unrounded_steps(torch.promote_types(self._subject.dtype, torch.float32))

    def load(self, folder: Path) -> None:
        """A refusal of what the same program has saved is this case's failure, and no wrong call."""
        try:
            self.trainer.load(folder)
        except UsageError as error:
            raise RuntimeError(f"the trainer refuses its own checkpoint: {error}") from None

    def evaluate(self, microbatches: int) -> Losses:
        with self._subject.running():
            losses: Losses = self.trainer.evaluate(self._subject.microbatches(0, microbatches))
        return losses

    def warm_up(self) -> None:
        """Has a twin keep whatever it keeps for inference, which is stale once its weights change."""
        if not self._subject.is_reference:
            self.evaluate(1)

    def _noting_dtypes(self) -> contextlib.AbstractContextManager[Any]:
        def note(_: nn.Module, __: Any, output: Any) -> None:
            if type(output) is torch.Tensor:
                self.dtypes_computed.add(output.dtype)

        wanted = self._precision and not self._subject.is_reference
        return nn.modules.module.register_module_forward_hook(note) if wanted else contextlib.nullcontext()

    def clear_gradients(self) -> None:
        for weight in self.weights.held.values():
            weight.grad = None

    def gradients(self, keep: Keep = _condensed) -> dict[str, Any]:
        return self.weights.each_whole({name: weight.grad for name, weight in self.weights.held.items()}, keep)

    def values(self, keep: Keep) -> dict[str, Any]:
        self.weights.reshard()
        return self.weights.each_whole(self.weights.held, keep)

    def updates(self) -> dict[str, torch.Tensor | str]:
        """How far each weight has moved. In the weight itself, that would be lost beside its size."""
        close_gaps()

        def moved(name: str, value: torch.Tensor) -> torch.Tensor | str:
            before = self._original.weights.get(name)
            change = value - (0 if before is None else before)
            return ("some" if change.any() else "none") if name in self._original.frozen else condensed(change)

        return self.values(moved)

    def optimizer_state(self, keep: Keep = _condensed) -> dict[str, dict[str, Any]]:
        """By what the optimizer keeps, and then by weight."""
        held = self.weights.held
        # Any other state, such as a factored one, shows in the later updates.
        state = {
            name: {
                kind: each
                for kind, each in kept.items()
                if kind == "step" or is_by_element(kind, each, held.get(name, each))
            }
            for name, kept in self.trainer.optimizer_state.items()
        }
        kinds = {
            kind for rank in self.weights.from_every_rank([*{k for s in state.values() for k in s}]) for kind in rank
        }
        by_kind = {kind: {name: own[kind] for name, own in state.items() if kind in own} for kind in sorted(kinds)}
        return {
            kind: {name: int(step) for name, step in own.items()}
            if kind == "step"
            else self.weights.each_whole(own, keep)
            for kind, own in by_kind.items()
        }

    def record(
        self, seen: Observation, kind: str, values: Mapping[str, Any], is_later: bool = True, call: str = ""
    ) -> None:
        """A rank answers for the weights that it has a value for. One that no rank has a value for is missing."""
        everywhere = {name for rank in self.weights.from_every_rank(list(values)) for name in rank}
        seen.elsewhere |= {keyed(f"{kind} of {name}", call) for name in everywhere - values.keys()}
        for name, value in values.items():
            if isinstance(value, torch.Tensor):
                value = Measured(condensed(value), kind=keyed(kind, call), is_later=is_later)
            seen.values[keyed(f"{kind} of {name}", call)] = value

    def record_losses(
        self,
        seen: Observation,
        name: str,
        losses: Sequence[Losses],
        is_later: bool = False,
        call: str = "",
        of_shared_rows: bool = False,
    ) -> None:
        """Together, since three runs say little about the noise of one number."""
        every = [
            loss for each in losses for loss in self._subject.ranks.across_replicas(each.microbatches, of_shared_rows)
        ]
        kind, means = name if call else None, numbers([each.mean for each in losses])
        # A micro-batch with no labels has no mean.
        each = Measured(numbers(every).nan_to_num(0.0), kind=kind, is_later=True)
        seen.values[keyed(f"{name} of each micro-batch", call)] = each
        seen.values[keyed(name, call)] = Measured(means, kind=kind, by_step=True, is_later=is_later)


def _further_outputs(output: Any) -> list[str]:
    if isinstance(output, tuple):
        return [f"output[{place}]" for place in range(len(output))]
    names = output if isinstance(output, Mapping) else ()
    return [f"states.{name}" for name in names if name.endswith(("hidden_states", "attentions"))]


def numbers(values: Sequence[float]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float64)
