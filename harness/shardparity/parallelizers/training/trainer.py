"""The training and evaluation program that a `Training` describes."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.hooks import RemovableHandle

from shardparity.catalog.units import find_units
from shardparity.config.functions import call_on, load_function
from shardparity.config.plan import Plan
from shardparity.config.training import Training
from shardparity.parallelizers.protocol import Context
from shardparity.parallelizers.training.checkpoints import Checkpoints
from shardparity.parallelizers.training.feed import Feed
from shardparity.parallelizers.training.merged import save_merged
from shardparity.parallelizers.training.microbatches import Microbatch
from shardparity.parallelizers.training.optimizer import SplitOptimizer, State
from shardparity.parallelizers.training.results import Losses, Step, Update
from shardparity.parallelizers.wrapping import wrap_method
from shardparity.system.errors import UsageError
from shardparity.system.seeds import derive_seed
from shardparity.tensors.calling import call_with, for_the_model
from shardparity.tensors.mesh import replica_of
from shardparity.tensors.seeding import reseed
from shardparity.tensors.weights import Place, Weights

Loss = Callable[[Any, Microbatch], torch.Tensor]
Schedule = Callable[[Sequence[Microbatch], Callable[[int, Any], torch.Tensor]], None]
"""Takes micro-batches forward and back. It calls the function on each one's number and output, where it has those."""


def own_loss(output: Any, microbatch: Microbatch) -> torch.Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if not isinstance(loss, torch.Tensor):
        raise UsageError("the model returned no loss; give it labels, or give the trainer a loss function")
    return loss


class Trainer:
    """The training program that the checks run, for a split model or a whole one.

    Every rank makes one and calls each method with its replica's micro-batches, which are a list of dicts of arguments.
    Replicas must give equally many. Each loss is weighted by its share of the labels of all micro-batches on all
    replicas. Make a new trainer after splitting, joining, freezing or thawing. `steps` counts the steps taken.

    ```python
    # torchrun --nproc-per-node 4 script.py
    plan = Plan(pp=2, tp=2, microbatches=4, schedule="1f1b")
    model = pipelined_class(GPT2LMHeadModel).from_pretrained_transformers("distilbert/distilgpt2", plan)
    trainer = model.train().parallelize().trainer(Training(steps=100, learning_rate=5e-5), precision=torch.bfloat16)
    trainer.after_step(lambda trainer, step: print(trainer.steps, step.losses.microbatches))

    ids = torch.tensor([[464, 3290, 318, 257, 922]])
    trainer.step([{"input_ids": ids, "labels": ids}] * 4)
    trainer.save("run")
    ```
    """

    def __init__(
        self,
        model: nn.Module,
        context: Context | None = None,
        *,
        training: Training | Mapping[str, Any] | None = None,
        precision: torch.dtype | None = None,
        loss: Loss = own_loss,
        places: Mapping[str, Place] | None = None,
        schedule: Schedule | None = None,
    ) -> None:
        """`precision` is the dtype for autocast. `loss(output, microbatch)` replaces the model's own loss.

        `places` and `schedule` are for a parallelizer to give. `schedule(microbatches, objective)` takes the
        micro-batches forward and back. `objective(index, output)` returns each one's loss, which is already weighted
        and must not be scaled again.
        """
        self.model, self.training = model, Training.parse(training or {}, "training")
        self._plan, self._mesh = (context.plan, context.mesh) if context else (Plan(), None)
        self._device = context.device if context else next(model.parameters()).device
        self._precision = None if precision == torch.float32 else precision
        self._loss, self._schedule = loss, schedule or self._one_by_one
        self._divisor = 1 if context and context.sums_gradients else self._plan.replicas
        """By which the replicas divide the sum of their gradients."""
        self._check_settings()
        self.steps, self.loss_scale = 0, self.training.loss_scale if precision == torch.float16 else 1.0
        self._passes = self._clean_steps = 0
        self._feed = Feed(model, self.training, self._mesh, self._device)
        self._weights = Weights(
            model, places or (context.places if context else {}), distributed=self._mesh is not None
        )
        self._optimizer = SplitOptimizer(model, self._weights, self.training, self._mesh)
        self._after_update = self.training.after_step and load_function(self.training.after_step)
        self._made_for = self._identities()
        self._checkpoints = Checkpoints(model, self._weights)
        self._before: dict[int, Callable[..., None]] = OrderedDict()
        self._after: dict[int, Callable[..., None]] = OrderedDict()

    def before_step(self, hook: Callable[["Trainer", Sequence[Microbatch]], None]) -> RemovableHandle:
        """Calls `hook(trainer, microbatches)` before each step, until the handle's `remove()` is called."""
        return _register(self._before, hook)

    def after_step(self, hook: Callable[["Trainer", Step], None]) -> RemovableHandle:
        """Calls `hook(trainer, step)` after each step, until the handle's `remove()` is called."""
        return _register(self._after, hook)

    def step(self, microbatches: Sequence[Microbatch]) -> Step:
        """Runs `backward` and `update` between the hooks, and returns their results as `.losses` and `.update`."""
        for before in list(self._before.values()):
            before(self, microbatches)
        step = Step(self.backward(microbatches), self.update())
        for after in list(self._after.values()):
            after(self, step)
        return step

    def backward(self, microbatches: Sequence[Microbatch]) -> Losses:
        """Adds the gradient of the mean loss to each weight's, times the loss scale.

        Returns the `.mean` over all replicas, and this replica's losses in `.microbatches`, on every rank.
        """
        self._require_same_weights()
        if self.steps >= self.training.steps and self.training.lr_schedule != "constant":
            raise UsageError(
                f"the learning rate has decayed to zero after {self.training.steps} steps; "
                "raise Training's steps, or make its lr_schedule constant"
            )
        prepared, shares = self._feed.prepare(microbatches)
        losses, size = torch.zeros(len(prepared), dtype=torch.float64), self._plan.microbatches_a_pass

        def objective(first: int) -> Callable[[int, Any], torch.Tensor]:
            def weighted(index: int, output: Any) -> torch.Tensor:
                loss, share = self._loss(output, prepared[first + index]), shares[first + index]
                losses[first + index] = loss.item()
                # With no labels, a mean loss is NaN, and must count for nothing.
                return (loss if share else loss.nan_to_num()) * (share * self._divisor * self.loss_scale)

            return weighted

        recompute = recomputing(self.model) if self.training.recompute else contextlib.nullcontext()
        with self._in_mode(training=True), self._seeded(), recompute:
            for first in range(0, len(prepared), size):
                with self._optimizer.accumulating(), torch.enable_grad(), self._autocast():
                    self._schedule(list(map(for_the_model, prepared[first : first + size])), objective(first))
        return self._feed.losses(losses, shares)

    @torch.no_grad()
    def update(self) -> Update:
        """Clips, steps, and clears the gradients. In float16, all ranks skip a step in which any overflowed.

        Returns the `.norm` before clipping, the next `.loss_scale`, and whether the step was `.skipped`.
        """
        gradients, training = self._optimizer.gradients(), self.training
        norm = float(self._optimizer.norm(gradients, self._device)) / self.loss_scale
        skipped = self._precision == torch.float16 and not norm < torch.inf
        if not skipped:
            factor = min(1, training.clip / (norm + 1e-6)) if training.clip else 1
            for gradient in gradients.values() if factor != self.loss_scale else ():
                gradient.mul_(factor / self.loss_scale)
            self._optimizer.step(gradients, self.steps)
            if self._after_update:
                call_on(self._after_update, self.model, self._mesh)
        for weight in self._weights.held.values():
            weight.grad = None
        if self._precision == torch.float16:
            self._clean_steps = 0 if skipped else (self._clean_steps + 1) % training.loss_scale_interval
            self.loss_scale *= 0.5 if skipped else 1 if self._clean_steps else 2
        self.steps, self._passes = self.steps + 1, 0
        return Update(norm, self.loss_scale, skipped)

    def evaluate(self, microbatches: Sequence[Microbatch]) -> Losses:
        """The losses that `backward` would return, but in eval mode and without gradients."""
        prepared, shares = self._feed.prepare(microbatches)
        with self._in_mode(training=False), torch.no_grad(), self._autocast():
            outputs = ((call_with(self.model, each), each) for each in prepared)
            losses = [0.0 if output is None else self._loss(output, each).item() for output, each in outputs]
        self._weights.reshard()
        return self._feed.losses(torch.tensor(losses, dtype=torch.float64), shares)

    @property
    def optimizer_state(self) -> State:
        """The optimizer's state that this rank keeps, by the unsplit model's names."""
        return self._optimizer.state

    @property
    def optimizer_settings(self) -> State:
        return self._optimizer.settings

    def save(self, folder: str | Path) -> Path:
        """Writes `step-N` in the folder, once for each step, and returns that path.

        It refuses a folder that has the same or a later step from another run. Once the checkpoint is complete, all but
        the latest `keep_checkpoints` are removed. A checkpoint holds:

        - `shards/`: weights, buffers and optimizer state, in one safetensors file per rank, which the
          `HuggingFaceStorageReader` of `torch.distributed.checkpoint` reads. The names are `weight/NAME`,
          `exp_avg/NAME` and so on, with `number:` before a part of the state that is a Python number.
        - `progress.json`: `schema` (2), the steps taken, the optimizer, the loss scale, and a `save_id` that each file
          of shards must have too. It is written last, so it marks a complete checkpoint.
        - `config.json` and `model.safetensors`, with `save_merged`: the whole model, or in their place a peft model's
          adapter. The first rank gathers and writes it at once.
        """
        self._require_same_weights()
        progress = {"steps": self.steps, "loss_scale": self.loss_scale, "clean_steps": self._clean_steps}
        state, training = self.optimizer_state, self.training
        return self._checkpoints.save(Path(folder), state, progress | {"optimizer": training.optimizer}, training)

    def wait(self) -> None:
        """With `save_async`, returns once the last save is complete, and raises if it failed."""
        self._checkpoints.wait()

    def load(self, folder: str | Path) -> None:
        """Resumes from a checkpoint, or from the latest one in a folder, whatever plan it was saved under.

        Dropout depends only on the seed, the step and the replica, so a run resumes exactly.
        """
        self._require_same_weights()
        state, progress = self._checkpoints.load(Path(folder), self.training.optimizer)
        self._optimizer.restore(state)
        self.steps, self._clean_steps = progress["steps"], progress["clean_steps"]
        self.loss_scale = progress["loss_scale"] if self._precision == torch.float16 else 1.0

    def save_pretrained(self, folder: str | Path, **options: Any) -> None:
        """Writes only the whole model, for `from_pretrained`."""
        save_merged(self.model, self._weights, folder, **options)

    def _check_settings(self) -> None:
        zero, plan, inputs = self.training.zero, self._plan, self.training.stage_inputs
        if self._precision not in (None, torch.bfloat16, torch.float16):
            raise UsageError(f"precision cannot be {self._precision!r}; give torch.bfloat16 or torch.float16")
        is_split = any(isinstance(weight, DTensor) for weight in self.model.parameters())
        if not plan.splits and (is_split or getattr(self.model, "is_parallelized", False)):
            raise UsageError("this model is split; get its trainer from model.trainer(), or give the context")
        if zero and (plan.fsdp if zero == 3 else plan.dp) == 1:
            raise UsageError(f"ZeRO stage {zero} needs a plan with {'fsdp' if zero == 3 else 'dp'} above 1; add it")
        self.training.require_shareable_state()
        if inputs is not None and len(inputs) != plan.pp:
            raise UsageError(f"stage_inputs needs one list for each of the {plan.pp} pp ranks; correct it")

    def _require_same_weights(self) -> None:
        if self._identities() != self._made_for:
            raise UsageError(
                "the model was split, joined, frozen or thawed since this trainer was made; make a new one"
            )

    def _identities(self) -> list[Any]:
        self._weights.reshard()
        weights = [(id(weight), weight.requires_grad) for weight in self.model.parameters()]
        return [getattr(self.model, "is_parallelized", None), *weights]

    def _one_by_one(self, microbatches: Sequence[Microbatch], objective: Callable[[int, Any], torch.Tensor]) -> None:
        for index, microbatch in enumerate(microbatches):
            total = objective(index, call_with(self.model, microbatch))
            with torch.autocast(self._device.type, enabled=False):
                total.backward()

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(self._device.type, self._precision, enabled=self._precision is not None)

    @contextlib.contextmanager
    def _in_mode(self, training: bool) -> Iterator[None]:
        """A model that is in that mode already is left alone, with any modules that the user set otherwise."""
        before = {module: module.training for module in self.model.modules()}
        if self.model.training != training:
            self.model.train(training)
        try:
            yield
        finally:
            for module, mode in before.items():
                module.training = mode

    @contextlib.contextmanager
    def _seeded(self) -> Iterator[None]:
        """Dropout depends on the seed, the step and the replica alone, so that a run resumes exactly."""
        replica = replica_of(self._plan, dist.get_rank()) if self._mesh is not None else 0
        self._passes += 1
        with torch.random.fork_rng([] if self._device.type == "cpu" else [self._device], device_type=self._device.type):
            reseed(derive_seed(self.training.seed or 0, f"{self.steps} {self._passes} {replica}"), self._device)
            yield


def _register(hooks: dict[int, Callable[..., None]], hook: Callable[..., None]) -> RemovableHandle:
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


@contextlib.contextmanager
def recomputing(model: nn.Module) -> Iterator[None]:
    """Calls that are made meanwhile keep each layer's input alone, and run the layer again in the backward pass."""
    with contextlib.ExitStack() as undo:
        for layer in find_units(model).layer_modules:
            undo.callback(wrap_method(layer, lambda run: functools.partial(checkpoint, run, use_reentrant=False)))
        yield
