"""Arguments that few models take: points to segment at, features in place of tokens, and a recipe's."""

import torch

from shardparity.cases.spec import Task
from shardparity.config.recipe import Drawn, Size
from shardparity.inputs import image
from shardparity.inputs.batch import Arguments, Request, ragged_mask
from shardparity.system.errors import UsageError

_POINTS = 2


def further_arguments(request: Request, inputs: Arguments) -> Arguments:
    extra: Arguments = {}
    if request.takes("input_points") and "pixel_values" in inputs:
        side = min(inputs["pixel_values"].shape[-2:])
        extra["input_points"] = request.integers("points", 0, side, request.rows, 1, _POINTS, 2).float()
        extra["input_labels"] = request.integers("sides", 0, 2, request.rows, 1, _POINTS)
    if request.takes("bool_masked_pos") and request.task in (Task.PRETRAINING, Task.MASKED_IMAGE_MODELING):
        count = next(vars(each)["num_patches"] for each in request.model.modules() if "num_patches" in vars(each))
        extra["bool_masked_pos"] = torch.stack(
            [(torch.arange(count) % 3 == 0).roll(row) for row in range(request.rows)]
        )
        if request.takes("codebook_pixel_values"):
            extra["codebook_pixel_values"] = image.codebook_pixels(request, count)
    if request.takes("dataset_index"):
        extra["dataset_index"] = torch.arange(request.rows) % request.setting("num_experts", default=1)
    if request.takes("qformer_input_ids"):
        extra["qformer_input_ids"] = request.integers("instructions", 20, 100, request.rows, 6)
    if not (inputs or request.recipe.inputs):
        length = request.recipe.length + request.extra_length
        features = request.normal("features", request.rows, length, request.setting("hidden_size", default=1))
        if name := next(filter(request.takes, ("inputs_embeds", "query_embeds", "hidden_states")), None):
            extra |= {name: features, "attention_mask": ragged_mask(request.rows, length)}
    return extra


def described_arguments(request: Request) -> Arguments:
    recipe = request.recipe
    return {name: draw(request, name, drawn) for name, drawn in recipe.inputs.items()} | recipe.arguments


def draw(request: Request, name: str, drawn: Drawn) -> torch.Tensor:
    shape = [_size(request, size) for size in drawn.shape]
    if drawn.fill is not None:
        return torch.full(shape, drawn.fill)
    if drawn.below is None:
        return request.normal(name, *shape)
    integers = request.integers(name, 0, _size(request, drawn.below), *shape)
    return integers.float() if drawn.as_floats else integers


def _size(request: Request, size: Size) -> int:
    value = size if isinstance(size, int) else request.rows if size == "rows" else request.setting(size)
    if type(value) is not int:
        raise UsageError(
            f"the recipe for {request.config.model_type} has the size '{size}', which its config lacks; correct it"
        )
    return value
