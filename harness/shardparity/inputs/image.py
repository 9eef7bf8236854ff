"""Pictures drawn with Pillow, and pixels for a model that has no image processor."""

import random

import numpy as np
import torch
from PIL import Image, ImageDraw

from shardparity.core.seeds import derive_seed
from shardparity.inputs.batch import Arguments, Request, ragged_mask

_SIZE_WHERE_ANY_WILL_DO = (40, 56)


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


def pixels(request: Request) -> Arguments:
    size = request.setting("image_size", default=_SIZE_WHERE_ANY_WILL_DO)
    height, width = (size, size) if isinstance(size, int) else size
    arrays = [np.asarray(image.resize((width, height))) for image in draw_images(request.rows, request.seed)]
    values = torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2).float() / 64 - 2
    channels = torch.arange(request.setting("num_channels", default=3)) % 3
    mask = ragged_mask(request.rows, height)[:, :, None] * ragged_mask(request.rows, width)[:, None, :]
    return {"pixel_values": values[:, channels].contiguous(), "pixel_mask": mask}
