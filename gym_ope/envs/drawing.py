"""Pictures made of rectangles, as uint8 arrays, in colours that colour-blind readers can tell."""

import numpy as np

from gym_ope.envs.base import Array

WHITE, GREY = (255, 255, 255), (225, 225, 225)
BLUE, GREEN, RED = (0, 114, 178), (0, 158, 115), (213, 94, 0)
_SIDE = 256


def cells(colours: Array) -> Array:
    """A (rows, columns, 3) array of colours as ruled squares."""
    pixels = max(2, _SIDE // max(colours.shape[:2]) // 2 * 2)  # Video codecs want even sides.
    image = colours.astype(np.uint8).repeat(pixels, axis=0).repeat(pixels, axis=1)
    image[::pixels] = image[:, ::pixels] = GREY
    return image


def bars(levels: Array) -> Array:
    """One horizontal bar for each level in [0, 1], from the top down."""
    image = np.full((len(levels), 32, _SIDE, 3), WHITE, np.uint8)
    image[:, 4:-4] = GREY
    for strip, level in zip(image, np.clip(levels, 0, 1), strict=True):
        strip[4:-4, : round(level * _SIDE)] = BLUE
    return image.reshape(-1, _SIDE, 3)
