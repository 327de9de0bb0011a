"""Make new scenes from the user's pictures, with no knowledge of what a model finds in them.

A picture is [height, width, channel] in floats. Its object is the part least like its background.
"""

from collections.abc import Sequence

import numpy as np

from tritonproof.tasks.codec import Random, one_of
from tritonproof.tensors import Array

# An object is between these shares of its picture's sides.
_SMALLEST = 1 / 16
_LARGEST = 1 / 3
_DIRECTIONS = ((0, 1), (1, 0), (0, -1), (-1, 0))
_SEARCHED_SIDE = 256


def faded(share: float, picture: Array, _: Random) -> Array:
    """Return the picture with that share of its contrast."""
    background = _background(picture)
    return background + (picture - background) * share


def pasted(others: Sequence[Array], overlaps: bool, picture: Array, random: Random) -> Array:
    """Put another picture's object next to this one's, or partly over it."""
    rows, columns = _object_in(picture)
    patch = _patch(others, picture, random)
    own = np.array([[rows.start, columns.start], [rows.stop, columns.stop]])
    places = []
    for direction in random.permutation(_DIRECTIONS):
        beside = np.select(
            [direction > 0, direction < 0], [own[1], own[0] - patch.shape[:2]], own[0]
        )
        inwards = (
            direction * np.array(patch.shape[:2]) * random.uniform(0.1, 0.7) if overlaps else 0
        )
        places.append((beside - inwards).astype(int))
    room = np.subtract(picture.shape[:2], patch.shape[:2])
    inside = (place for place in places if ((place >= 0) & (place <= room)).all())
    return _with_patch(picture.copy(), patch, next(inside, places[0].clip(0, room)))


def crowded(others: Sequence[Array], picture: Array, random: Random) -> Array:
    """Fill a grid with objects, which passes any limit on their count that this picture can."""
    scene = picture.copy()
    patches = [_patch(others, picture, random) for _ in range(4)]
    height, width = np.max([patch.shape[:2] for patch in patches], axis=0)
    share = random.uniform(0.3, 1)
    for top in range(0, len(scene) - height + 1, height):
        for left in range(0, scene.shape[1] - width + 1, width):
            if random.random() < share:
                _with_patch(scene, _dimmed(one_of(patches, random), random), (top, left))
    return scene


def _background(picture: Array) -> Array:
    step = max(picture.shape[:2]) // _SEARCHED_SIDE + 1
    return np.median(picture[::step, ::step], axis=(0, 1))


def _object_in(picture: Array) -> tuple[slice, slice]:
    from scipy import ndimage

    step = max(picture.shape[:2]) // _SEARCHED_SIDE + 1
    distance = np.abs(picture[::step, ::step] - _background(picture)).max(axis=2)
    window = np.maximum(np.array(distance.shape) * _SMALLEST, 1).astype(int)
    # A lone bright pixel is no object.
    solid = ndimage.minimum_filter(distance, window)
    peak = np.unravel_index(solid.argmax(), solid.shape)
    regions, _ = ndimage.label(distance >= solid.max() / 2)
    box = ndimage.find_objects(regions)[regions[peak] - 1]
    bounds = []
    for part, middle, side in zip(box, peak, distance.shape, strict=True):
        most = max(int(side * _LARGEST), 1)
        start = max(part.start, min(middle - most // 2, part.stop - most))
        bounds.append(slice(start * step, min(part.stop, start + most) * step))
    return bounds[0], bounds[1]


def _patch(others: Sequence[Array], like: Array, random: Random) -> Array:
    other = one_of(others, random)
    patch = other[_object_in(other)] if other.shape[2] == like.shape[2] else like[_object_in(like)]
    return _dimmed(patch[: len(like) // 2 + 1, : like.shape[1] // 2 + 1], random)


def _dimmed(patch: Array, random: Random) -> Array:
    """Two equal objects would tie, and a tie has no right order."""
    return patch * random.uniform(0.93, 1) * random.uniform(0.98, 1, patch.shape)


def _with_patch(picture: Array, patch: Array, place: Sequence[int] | Array) -> Array:
    top, left = place
    picture[top : top + len(patch), left : left + patch.shape[1]] = patch
    return picture
