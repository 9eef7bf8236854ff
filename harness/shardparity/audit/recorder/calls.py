"""Records each outermost call of a module that has weights to train."""

import contextlib
import hashlib
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import copying, patching
from ..generators import generators, has_drawn
from ..pieces import UnjudgeableError, are_same, digest_of, sample_of
from ..records import BYPASSED, Call, Draw
from ..structures import replace_tensors, tensors_in
from ..terms import Node, kind_of
from . import layout, splits
from .collectives import Collectives
from .frozen import FrozenModels
from .loaders import Loaders
from .session import Session, uncompiled

ALIAS = "shardparity"


class Alias(NamedTuple):
    """Marks the node of an output as the script got it. What arrives there is what the script sends back."""

    call: int
    output: int
    inputs: list[Node]


class Calls:
    def __init__(self, session: Session, loaders: Loaders) -> None:
        self.on_cotangent: Callable[[int, int, torch.Tensor], None] = lambda *_: None
        self._session, self._record, self._loaders = session, session.record, loaders
        self._spans: list[range] = []
        self.gathers_before = 0
        """The script's own, up to the end of the last call."""
        self._wrappers: list[nn.Module] = []
        self.collectives, self._frozen = Collectives(), FrozenModels(session)
        plain = self._plain = nn.Module.__call__
        watched = uncompiled(self._watched)

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # Before there is an optimizer, a call serves to build the model, and the ranks may not be known yet.
            if torch.compiler.is_compiling() or not session.has_optimizer:
                return plain(module, *args, **kwargs)
            return watched(module, args, kwargs)

        nn.Module.__call__ = call  # type: ignore[method-assign]

    def containing(self, node: Node) -> int | None:
        """The call in which this node was made."""
        number = node._sequence_nr()
        return next((index for index, span in enumerate(self._spans) if number in span), None)

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        """Within, modules run and compile exactly as they do without the audit."""
        watching, nn.Module.__call__ = nn.Module.__call__, self._plain  # type: ignore[method-assign]
        try:
            yield
        finally:
            nn.Module.__call__ = watching  # type: ignore[method-assign]

    def _watched(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_nested = nn.Module.__call__ is self._plain
        if is_nested or next(module.parameters(), None) is None:
            return self._plain(module, *args, **kwargs)
        if not (torch.is_grad_enabled() and any(weight.requires_grad for weight in module.parameters())):
            self._frozen.note(module)
            with self.unwatched():
                return self._plain(module, *args, **kwargs)
        if splits.is_a(module, *splits.OUTER_WRAPPERS) or _is_redirected(module):
            return self._through(module, args, kwargs)

        with self._session.recording():
            call, inputs = self._before(module, args, kwargs)
        device, first = torch.device(call.precision.device), torch._C._autograd._get_sequence_nr()
        with self.unwatched(), self._inside(call, device):
            output = self._plain(module, *args, **kwargs)
        span = range(first, torch._C._autograd._get_sequence_nr())
        with self._session.recording(), torch.enable_grad():
            call.has_drawn = has_drawn(call.generators, device)
            return self._after(call, output, span, inputs)

    def _through(self, wrapper: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._session.recording():
            layout.note_wrapper(self._record, wrapper)
        self._wrappers.append(wrapper)
        try:
            return self._plain(wrapper, *args, **kwargs)
        finally:
            self._wrappers.pop()

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, list[Node]]:
        weights, record = self._session.weights, self._record
        name, wrappers, within = weights.module_name(module), list(self._wrappers), splits.inner(module)
        while within is not None:
            layout.note_wrapper(record, within)
            wrappers, within = [*wrappers, within], splits.inner(within)
        if not wrappers and any(splits.unwrapped(module) in set(each.modules()) for each in weights.wrappers):
            record.remarks.add(BYPASSED)
        precision = layout.survey(record, module, [each for each in wrappers if splits.inner(each) is not None])
        given = list(tensors_in((args, kwargs)))
        state = generators(torch.device(precision.device))
        call = Call(name, len(record.updates), precision, state, *_digests(given))
        call.trained = {weights.name(weight) for weight in module.parameters() if weight.requires_grad}
        call.batch = self._loaders.mark_as_training()
        self._note_changed_weights(call)
        inputs = [tensor.grad_fn for tensor in given if tensor.grad_fn]
        try:
            call.pickled = copying.dumps((module, args, kwargs), self._stand_in(call, given, inputs))
        except UnjudgeableError as error:
            call.gap = str(error)
        except OSError:
            raise
        except Exception as error:
            call.gap = f"{name} or its inputs cannot be copied ({type(error).__name__}: {error})"
        if record.size > 1 and any(isinstance(each, nn.SyncBatchNorm) and each.training for each in module.modules()):
            call.gap = "SyncBatchNorm mixes the ranks' samples, and each rank's call is replayed alone"
        return call, inputs

    def _note_changed_weights(self, call: Call) -> None:
        session, held = self._session, self._record.weights.get(call.version, {})
        now = {name: splits.local(session.weights.by_name[name]) for name in held}
        changed = {name: part for name, part in now.items() if not are_same(sample_of(part.values), held[name].sample)}
        if changed and self._record.passes:
            call.has_changed_weights = True
            call.gap = "the script changes its weights between the calls of one step, as SAM does"
        elif changed:
            # The earlier call was a trial, before the weights were loaded or broadcast.
            held.clear()
            session.weights.start_again()

    def _stand_in(self, call: Call, given: list[torch.Tensor], inputs: list[Node]) -> Callable[[torch.Tensor], Any]:
        session, places = self._session, dict[int, tuple[torch.Tensor, Any]]()
        held = self._record.weights.setdefault(call.version, {})

        def stand_in(tensor: torch.Tensor) -> Any:
            if name := session.weights.known(tensor):
                if name not in held:
                    held[name] = session.put(splits.local(session.weights.by_name[name]))
                call.trained |= {name} if tensor.requires_grad else set()
                return name
            if id(tensor) not in places:
                if not (part := splits.local(tensor)).region.is_whole or part.addends:
                    raise UnjudgeableError(f"an input or a buffer of {call.module} is split over ranks")
                if tensor.grad_fn and self.containing(tensor.grad_fn) is None:
                    inputs.append(tensor.grad_fn)
                is_given = any(tensor is each for each in given)
                places[id(tensor)] = tensor, (len(call.tensors), tensor.device.type, tensor.requires_grad, is_given)
                call.tensors.append(session.put(part))
            return places[id(tensor)][1]

        return stand_in

    @contextlib.contextmanager
    def _inside(self, call: Call, device: torch.device) -> Iterator[None]:
        functions = {name: getattr(nn.functional, name) for name in ("dropout", "scaled_dot_product_attention")}
        is_split = len(self._record.together) > 1
        for name in functions if is_split else ():
            patching.wrap(nn.functional, name, lambda *args, **kwargs: _drawing(call, device, *args, **kwargs))
        before = self.collectives.count
        try:
            yield
        finally:
            self._record.communicates |= self.collectives.count > before
            vars(nn.functional).update(functions if is_split else {})

    def _after(self, call: Call, output: Any, span: range, inputs: list[Node]) -> Any:
        number, places = len(self._record.calls), iter(range(sys.maxsize))
        self._record.calls.append(call)
        self._spans.append(span)
        self.gathers_before = self.collectives.gathers
        self._read_graph(call, [tensor.grad_fn for tensor in tensors_in(output) if tensor.grad_fn], span)
        names = {id(value): key for key, value in output.items()} if isinstance(output, Mapping) else {}

        def aliased(tensor: torch.Tensor) -> torch.Tensor:
            place = next(places)
            if not tensor.requires_grad:
                return tensor
            call.outputs[place] = self._session.put(splits.local(tensor))
            call.output_names[place] = str(names.get(id(tensor), f"output {place}"))
            alias: Any = tensor.clone()
            alias.grad_fn.metadata[ALIAS] = Alias(number, place, inputs)
            alias.grad_fn.register_prehook(lambda grads: self.on_cotangent(number, place, grads[0]))
            return alias  # type: ignore[no-any-return]

        return replace_tensors(output, aliased)

    def _read_graph(self, call: Call, nodes: list[Node], span: range) -> None:
        seen = set()
        while nodes:
            if (node := nodes.pop()) is None or node in seen or node._sequence_nr() not in span:
                continue
            seen.add(node)
            nodes += [child for child, _ in node.next_functions]
            call.is_compiled |= kind_of(node) == "CompiledFunction"
            self._record.communicates |= "c10d" in node.name() and len(self._record.together) == 1
            # Half of all that is computed is kept for the backward pass, here in float64.
            call.activation_bytes += 4 * sum(math.prod(each.shape) for each in node._input_metadata)
        if call.is_compiled:
            layout.name_wrapper(self._record, "torch.compile")


def _is_redirected(module: nn.Module) -> bool:
    """Lightning and TRL run a whole step in place of `forward`, so that DDP sees it."""
    return getattr(vars(module).get("forward"), "__name__", "") == "wrapped_forward"


def _drawing(call: Call, device: torch.device, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A rank draws for its own part of an activation, so the replay needs the generator's state at each dropout."""
    if torch.compiler.is_compiling():
        return run(*args, **kwargs)
    state, output = generators(device), run(*args, **kwargs)
    if has_drawn(state, device):
        shape = tuple(getattr(output, "_local_tensor", output).shape)
        if run.__name__ != "dropout":
            shape = (*shape[:-1], (args[1] if len(args) > 1 else kwargs["key"]).shape[-2])
        call.draws.append(Draw(state, shape))
    return output


def _digests(given: list[torch.Tensor]) -> tuple[str, list[str], int]:
    """Of all the inputs and of each row, and the number of rows."""
    values = [splits.local(tensor).values.cpu() for tensor in given]
    rows = next((len(each) for each in values if each.ndim), 0)

    def digest(parts: list[torch.Tensor]) -> str:
        return hashlib.sha256("".join(map(digest_of, parts)).encode()).hexdigest()[:16]

    batched = [each for each in values if each.ndim and len(each) == rows]
    are_samples = not any(tensor.requires_grad for tensor in given)
    samples = [digest([each[row] for each in batched]) for row in range(rows if are_samples else 0)]
    return digest(values) if are_samples else "", samples, rows
