"""Puts a batch together from whichever modalities the model's `forward` takes."""

from torch import nn

from shardparity.catalog.classes import task_of
from shardparity.core.errors import UnavailableError
from shardparity.core.samples import Samples
from shardparity.core.spec import ModelSpec, Task
from shardparity.inputs import audio, image, regions, text
from shardparity.inputs.batch import CHECKPOINT_ROWS, IGNORED, ROWS, Arguments, Batch, Request
from shardparity.inputs.labels import make_labels
from shardparity.inputs.processors import Processors


def make_batch(
    model: nn.Module,
    spec: ModelSpec,
    seed: int = 0,
    samples: Samples | None = None,
    replicas: int = 1,
    rows: int | None = None,
    number: int = 0,
) -> Batch:
    """`rows` are for each replica. `number` says which batch of a stream it is."""
    # By default, two rows for each replica and one more, so that they get unequal numbers.
    rows = rows * replicas if rows else max(CHECKPOINT_ROWS if spec.is_checkpoint else ROWS, 2 * replicas + 1)
    request = Request(model, spec.task, seed + number, rows, number)
    processors = Processors(request, spec.location, samples or Samples()) if spec.is_checkpoint else None
    return _assemble(request, processors)


def example_inputs(model: nn.Module, rows: int) -> Arguments:
    """Labelled inputs for any transformers model, made from its config alone."""
    return _assemble(Request(model, task_of(type(model)), rows=rows), None).labelled


def _assemble(request: Request, real: Processors | None) -> Batch:
    inputs: Arguments = {}
    if request.takes("input_ids"):
        inputs |= _text(request, real)
    if request.takes("pixel_values") and not _images_are_optional(request):
        inputs |= (real and real.pixels()) or image.pixels(request)
    if request.takes("visual_attention_mask"):
        inputs |= regions.region_features(request)
    if request.takes("input_values"):
        inputs |= (real and real.sound()) or audio.waveforms(request)
    elif request.takes("input_features") and not request.takes("input_ids"):
        inputs |= (real and real.sound()) or audio.spectra(request)
    if not inputs:
        raise UnavailableError(f"{type(request.model).__name__} takes no text, image or audio that can be made")

    targets = None
    if request.takes("decoder_input_ids"):
        ids, mask = (real and real.target_tokens()) or text.target_tokens(request)
        inputs |= text.decoder_inputs(request, ids, mask)
        targets = ids.masked_fill(mask == 0, IGNORED)
    labels = make_labels(request, request.accepted(inputs) | _mask_of(inputs), targets)
    return Batch(request.accepted(inputs), request.accepted(labels), real.notes if real else [])


def _text(request: Request, real: Processors | None) -> Arguments:
    tokens = (real and real.source_tokens()) or text.source_tokens(request)
    tokens |= text.companions(request, tokens)
    if request.task is Task.MULTIPLE_CHOICE:
        return {name: value.unflatten(0, (request.rows, text.CHOICES)) for name, value in tokens.items()}
    return tokens


def _images_are_optional(request: Request) -> bool:
    """A model that splices images in at placeholder tokens also runs on text alone."""
    return request.setting("image_token_id", "image_token_index") is not None


def _mask_of(inputs: Arguments) -> Arguments:
    """Labels follow the padding even where the model takes no mask."""
    return {name: value for name, value in inputs.items() if name == "attention_mask"}
