"""Pictures drawn with Pillow, and pixels for a model that has no image processor."""

import random
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw

from shardparity.core.seeds import derive_seed
from shardparity.inputs.batch import Arguments, Form, Request, ragged_mask

_SIZE_WHERE_ANY_WILL_DO = (40, 56)
# For networks that halve a picture many times.
_OTHER_SIDES = (64, 128, 224)


def draw_images(count: int, seed: int) -> list[Image.Image]:
    """Shapes over a gradient. No two have the same size or content, and none is symmetric."""
    chance = random.Random(derive_seed(seed, "images"))

    def colour() -> tuple[int, int, int]:
        return chance.randrange(256), chance.randrange(256), chance.randrange(256)

    images = []
    for index in range(count):
        size = (320 - 24 * (index % 5), 200 + 16 * (index % 5))
        fade = Image.linear_gradient("L").rotate(chance.randrange(360)).resize(size)
        image = Image.composite(Image.new("RGB", size, colour()), Image.new("RGB", size, colour()), fade)
        canvas = ImageDraw.Draw(image)
        for _ in range(14):
            left, top = chance.randrange(size[0]), chance.randrange(size[1])
            box = (left - 20, top - 20, left + chance.randrange(90), top + chance.randrange(90))
            chance.choice([canvas.ellipse, canvas.rectangle])(box, fill=colour(), outline=colour(), width=3)
        images.append(image)
    return images


def forms(request: Request) -> list[Form]:
    if not any(map(request.takes, ("pixel_values", "pixel_values_videos", "grid_thw", "image_patches"))):
        return []
    if request.takes("grid_thw") or request.takes("image_grid_thw"):
        return [partial(_on_a_grid, layout=layout) for layout in ("flat", "squares", "frames")] + [pixels]
    if not request.takes("pixel_values"):
        return [partial(_frames, name="pixel_values_videos")] if request.takes("pixel_values_videos") else [_patch_rows]
    by_patch = any(map(request.takes, ("spatial_shapes", "image_position_ids", "pixel_position_ids")))
    sizes = [partial(pixels, side=side) for side in _OTHER_SIDES]
    tiles = [partial(_tiles, count=count) for count in (1, 2)]
    whole: list[Form] = [pixels, _with_sizes, *tiles, _frames, *sizes]
    return [_patch_rows, *whole] if by_patch else [*whole, _patch_rows]


def pixels(request: Request, side: int | None = None) -> Arguments:
    size = side or request.setting("image_size", "img_size", default=_SIZE_WHERE_ANY_WILL_DO, of="image")
    height, width = _pair(size)
    mask = ragged_mask(request.rows, height)[:, :, None] * ragged_mask(request.rows, width)[:, None, :]
    return {"pixel_values": _pictures(request, 1, height, width)[:, 0], "pixel_mask": mask}


def _with_sizes(request: Request) -> Arguments:
    inputs = pixels(request)
    sizes = torch.tensor([inputs["pixel_values"].shape[-2:]] * request.rows)
    return inputs | {
        "image_sizes": sizes,
        "image_grid_hw": sizes // _pair(request.setting("patch_size", default=1, of="image"))[0],
    }


def _tiles(request: Request, count: int) -> Arguments:
    """Several pictures a row: a pair to match, or an overview and its tiles."""
    height, width = _pair(request.setting("image_size", default=_OTHER_SIDES[0], of="image"))
    sizes = torch.tensor([[height, width]] * request.rows)
    return {"pixel_values": _pictures(request, count, height, width), "image_sizes": sizes}


def _frames(request: Request, name: str = "pixel_values") -> Arguments:
    height, width = _pair(request.setting("crop_size", "image_size", default=_OTHER_SIDES[0], of="image"))
    return {
        name: _pictures(request, request.setting("num_frames", "frames_per_clip", default=2, of="image"), height, width)
    }


def _on_a_grid(request: Request, layout: str) -> Arguments:
    """The patches of all rows end to end, with the grid that each row's make up."""
    merge = _pair(request.setting("spatial_merge_size", "merge_size", "merge_kernel_size", default=2, of="image"))[0]
    frames = (
        request.setting("temporal_patch_size", "patch_temporal", default=1, of="image") if layout != "squares" else 1
    )
    grid = (2 * merge, 3 * merge)
    patches = _patches(request, frames, *grid).flatten(0, 1)
    values = {"flat": patches.flatten(1), "squares": patches[:, :, 0], "frames": patches}[layout]
    grids = torch.tensor([[1, *grid]] * request.rows)
    merges = dict.fromkeys(("merge_sizes", "image_merge_sizes"), torch.full([request.rows], merge))
    name = "pixel_values" if request.takes("pixel_values") else "hidden_states"
    return {name: values, "grid_thw": grids, "image_grid_thw": grids} | merges


def _patch_rows(request: Request) -> Arguments:
    """A list of patches for each row, with where each one lies."""
    side = 2 * request.setting("pooling_kernel_size", default=2, of="image")
    patches = _patches(request, 1, side, side).flatten(2)
    places = torch.cartesian_prod(torch.arange(side), torch.arange(side)).flip(1).repeat(request.rows, 1, 1)
    return {
        "pixel_values" if request.takes("pixel_values") else "image_patches": patches,
        "pixel_attention_mask": torch.ones(patches.shape[:2], dtype=torch.long),
        "spatial_shapes": torch.tensor([[side, side]] * request.rows),
        "image_position_ids": places,
        "pixel_position_ids": places,
    }


def _patches(request: Request, frames: int, down: int, across: int) -> torch.Tensor:
    """Rows, patches, channels, frames, and each patch's height and width."""
    height, width = _pair(request.setting("patch_size", "spatial_patch_size", default=8, of="image"))
    pictures = _pictures(request, frames, down * height, across * width)
    cut: torch.Tensor = pictures.unflatten(4, (across, width)).unflatten(3, (down, height))
    return cut.permute(0, 3, 5, 2, 1, 4, 6).flatten(1, 2).contiguous()


def _pictures(request: Request, count: int, height: int, width: int) -> torch.Tensor:
    """Rows, pictures, channels, height and width."""
    arrays = [np.asarray(image.resize((width, height))) for image in draw_images(request.rows * count, request.seed)]
    values = torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2).float() / 64 - 2
    channels = request.setting("num_channels", "in_channels", default=3, of="image")
    picked = values[:, torch.arange(channels if isinstance(channels, int) else 3) % 3]
    return picked.reshape(request.rows, count, -1, height, width).contiguous()


def _pair(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[-2], size[-1])
