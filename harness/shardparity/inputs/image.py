"""Pictures drawn with Pillow, and pixels for a model that has no image processor."""

import math
import random
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch.nn.functional import pad

from shardparity.inputs.batch import Arguments, Form, Request, ragged_mask
from shardparity.inputs.placeholders import COUNT
from shardparity.system.seeds import derive_seed

_SIZE_WHERE_ANY_WILL_DO = (40, 56)
# For networks that halve a picture many times.
_OTHER_SIDES = (64, 128, 224)
_GRID = (2, 4)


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
    if request.takes("image_pixel_values"):
        return [_overview_and_crop]
    if request.takes("flattened_patches") and request.takes("input_ids"):
        return [_numbered_patches]
    if not any(map(request.takes, ("pixel_values", "pixel_values_videos", "grid_thw", "image_patches"))):
        return []
    if request.takes("grid_thw") or request.takes("image_grid_thw"):
        grids = [partial(_on_a_grid, layout=layout) for layout in ("flat", "squares", "frames")]
        return [*grids, pixels, partial(_on_a_grid, layout="rows"), _merged_patches]
    if not request.takes("pixel_values"):
        return [partial(_frames, name="pixel_values_videos")] if request.takes("pixel_values_videos") else [_patch_rows]
    if request.takes("image_token_pooling"):
        return [_pooled_crops]
    if request.takes("target_sizes"):
        return [_strip, pixels]
    by_patch = any(map(request.takes, ("spatial_shapes", "image_position_ids", "pixel_position_ids")))
    sizes = [partial(pixels, side=side) for side in _OTHER_SIDES]
    tiles = [partial(_tiles, count=count) for count in (1, 2)]
    whole: list[Form] = [pixels, _with_sizes, *tiles, _frames, *sizes]
    rare: list[Form] = [_masked_tiles, _loose_patches, partial(_loose_patches, channels_last=True)]
    return [_patch_rows, *whole, *rare] if by_patch else [*whole, _patch_rows, *rare]


def pixels(request: Request, side: int | None = None) -> Arguments:
    size = side or request.setting("image_size", "img_size", of="image")
    height, width = _pair(size or request.setting("resolution", default=_SIZE_WHERE_ANY_WILL_DO, of="image"))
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


def _masked_tiles(request: Request) -> Arguments:
    """With a mask that says which tiles are real."""
    return _tiles(request, 2) | {"pixel_attention_mask": torch.ones(request.rows, 2, dtype=torch.bool)}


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
    by_row = _patches(request, frames, *grid)
    patches = by_row.flatten(0, 1)
    values = {"flat": patches.flatten(1), "squares": patches[:, :, 0], "frames": patches, "rows": by_row.flatten(2)}
    # A model that draws pictures takes the grid of the one to draw after that of the one it is shown.
    count = 2 if request.takes("images_per_sample") else 1
    grids = torch.tensor([[1, *grid]] * count * request.rows)
    merges = dict.fromkeys(("merge_sizes", "image_merge_sizes"), torch.full([request.rows], merge))
    name = "pixel_values" if request.takes("pixel_values") else "hidden_states"
    counts = {"images_per_sample": torch.full([request.rows], count), COUNT: math.prod(grid)} if count > 1 else {}
    return {name: values[layout], "grid_thw": grids, "image_grid_thw": grids} | merges | counts


def _merged_patches(request: Request) -> Arguments:
    """The patches that make one token come as one square, channels last, and the grid counts such squares."""
    squares = _patches(request, 1, 2, 3, merge=request.setting("spatial_merge_size", default=1, of="image"))
    grids = torch.tensor([[1, 2, 3]] * request.rows)
    return {"pixel_values": squares.flatten(0, 1).movedim(1, -1).contiguous(), "image_grid_thw": grids}


def _loose_patches(request: Request, channels_last: bool = False) -> Arguments:
    """The patches of all rows end to end, for a model that needs no frames in its grid, or no grid."""
    frames = request.setting("temporal_patch_size", default=1, of="image") if channels_last else 1
    patches = _patches(request, frames, *_GRID).flatten(0, 1)
    values = patches.movedim(1, -1).contiguous() if channels_last else patches.flatten(1)
    return {"pixel_values": values, "image_grid_hw": torch.tensor([_GRID] * request.rows)}


def _strip(request: Request) -> Arguments:
    """One picture, a patch high, of all rows' patches side by side. The grid can be halved twice."""
    grid = (2 * _GRID[0], 2 * _GRID[1])
    patches = _patches(request, 1, *grid).flatten(0, 1)[:, :, 0]
    strip = patches.permute(1, 2, 0, 3).flatten(2)[None]
    return {"pixel_values": strip, "target_sizes": torch.tensor([grid] * request.rows)}


def _pooled_crops(request: Request) -> Arguments:
    """An overview and one crop for each row, as patches, with the two by two patches that each token pools."""
    size, patch = (_pair(request.setting(name, default=8, of="image")) for name in ("image_size", "patch_size"))
    down, across = size[0] // patch[0], size[1] // patch[1]
    crops = _patches(request, 2, down, across).permute(0, 3, 1, 4, 5, 2).flatten(3).flatten(0, 1)
    # -1 pads a window that reaches over the edge.
    indices = pad(torch.arange(2 * down * across).view(2, down, across), (0, across % 2, 0, down % 2), value=-1)
    windows = indices.unfold(1, 2, 2).unfold(2, 2, 2)
    places = torch.cartesian_prod(torch.arange(1), torch.arange(down), torch.arange(across))
    return {
        "pixel_values": crops,
        "image_token_pooling": windows.reshape(-1, 4).repeat(request.rows, 1),
        "image_grids": torch.tensor([windows.shape[1:3] * 2] * request.rows),
        "image_num_crops": torch.full([request.rows], 2),
        "image_position_ids": places.repeat(len(crops), 1, 1),
    }


def _overview_and_crop(request: Request) -> Arguments:
    """Both are pooled two by two. A token ends each line of features, and one parts the two pictures."""
    size, patch = (request.setting(name, default=8, of="image") for name in ("image_size", "patch_size"))
    pooled = math.ceil(size // patch / 2)
    return {
        "image_pixel_values": _pictures(request, 2, size, size),
        "image_sizes": torch.full((request.rows, 2), request.setting("crop_size", default=size, of="image")),
        "image_attention_mask": torch.ones(request.rows, 2, size // patch, size // patch, dtype=torch.long),
        COUNT: 2 * pooled * (pooled + 1) + 1,
    }


def _numbered_patches(request: Request) -> Arguments:
    """Each patch begins with its line and column, counted from one."""
    patches = _patches(request, 1, *_GRID).flatten(2)
    width = request.setting("patch_embed_hidden_size", default=patches.shape[2], of="image")
    places = torch.cartesian_prod(*map(torch.arange, _GRID)).add(1).expand(request.rows, -1, -1)
    return {"flattened_patches": torch.cat([places, patches[..., torch.arange(width) % patches.shape[2]]], 2)}


def codebook_pixels(request: Request, patches: int) -> torch.Tensor:
    """The same pictures, at the size from which a codebook makes one code for each patch."""
    side: int = math.isqrt(patches) * 2 ** (request.setting("num_groups", default=1, of="image") - 1)
    return _pictures(request, 1, side, side)[:, 0]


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


def _patches(request: Request, frames: int, down: int, across: int, merge: int = 1) -> torch.Tensor:
    """Rows, patches, channels, frames, and each patch's height and width."""
    size = request.setting("model_patch_size", "patch_size", "spatial_patch_size", default=8, of="image")
    height, width = (merge * side for side in _pair(size))
    pictures = _pictures(request, frames, down * height, across * width)
    cut: torch.Tensor = pictures.unflatten(4, (across, width)).unflatten(3, (down, height))
    return cut.permute(0, 3, 5, 2, 1, 4, 6).flatten(1, 2).contiguous()


def _pictures(request: Request, count: int, height: int, width: int) -> torch.Tensor:
    """Rows, pictures, channels, height and width."""
    arrays = [np.asarray(image.resize((width, height))) for image in draw_images(request.rows * count, request.seed)]
    # Divided by a power of two, a byte would fit bfloat16, and pixels that are rounded to that would go unseen.
    values = torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2).float() / 255 * 4 - 2
    channels = request.setting("num_channels", "in_channels", default=3, of="image")
    picked = values[:, torch.arange(channels if isinstance(channels, int) else 3) % 3]
    return picked.reshape(request.rows, count, -1, height, width).contiguous()


def _pair(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[-2], size[-1])
