"""A bad file fails its own request at most, and in data it is named."""

import io
import json
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as grpc
from PIL import ExifTags, Image, ImageOps

import tritonproof
from tests.support import deployments as deploy
from tritonproof import InputError
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.tasks.vision.images import made_up_picture
from tritonproof.tasks.vision.picture_files import open_picture, saved
from tritonproof.tasks.vision.picture_requests import describe_file

PICTURE = made_up_picture(np.random.default_rng(0), 24, 16)
_TEXT, _SHORT, _LONG = 2, 3, 4


def turned(kind, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    exif[ExifTags.Base.ResolutionUnit] = 2
    return saved(PICTURE, kind, exif=exif)


def with_type(content, order, tag, old, new):
    """Give one tag of the file another type."""
    before, after = (struct.pack(f"{order}HH", tag, kind) for kind in (old, new))
    assert content.count(before) == 1
    return content.replace(before, after)


def damaged_exif():
    return with_type(turned("JPEG", 6), ">", ExifTags.Base.ResolutionUnit, _SHORT, _TEXT)


def damaged_tiff():
    return with_type(saved(PICTURE, "TIFF"), "<", ExifTags.Base.StripOffsets, _LONG, _TEXT)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_picture_is_turned_as_pillow_turns_it(kind):
    for orientation in range(10):
        content = turned(kind, orientation)
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
        assert np.array_equal(open_picture(content, "here"), expected), orientation


def test_damaged_tag_does_not_stop_a_picture_from_being_turned():
    with pytest.raises(struct.error):
        ImageOps.exif_transpose(Image.open(io.BytesIO(damaged_exif())))
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(turned("JPEG", 6))))
    assert np.array_equal(open_picture(damaged_exif(), "here"), expected)


def test_exif_that_cannot_be_read_at_all_counts_as_none():
    content = saved(PICTURE, "PNG", exif=b"Exif\0\0nonsense")
    assert np.array_equal(open_picture(content, "here"), PICTURE)
    assert describe_file(content) == ((24, 16), {"png"})


def test_file_on_which_pillow_raises_an_odd_error_is_named():
    with pytest.raises(TypeError):
        Image.open(io.BytesIO(damaged_tiff())).load()
    with pytest.raises(InputError, match="row 3: cannot read the image"):
        open_picture(damaged_tiff(), "row 3")


# A script that meets an error which nobody foresaw.
BRITTLE = """
class Panic(BaseException):
    pass

class Brittle(PreparePixels):
    def __call__(self, tensors):
        if tensors["image"].item() == b"panic":
            raise Panic("oh")
        return super().__call__(tensors)
"""


@pytest.mark.slow
def test_bad_files_fail_no_other_request_of_their_batch(workshop, root):
    whole = workshop.export_of("dino", interface="raw")
    step = Path(shutil.copytree(whole / "m.v1.stage1", root / "m.v1.stage1"))
    [images] = step.rglob("images.py")
    images.write_text(images.read_text() + BRITTLE)
    settings = json.loads((step / "1/script.json").read_text()) | {"script": "images:Brittle"}
    (step / "1/script.json").write_text(json.dumps(settings))
    files = [turned("JPEG", 6), damaged_exif(), damaged_tiff(), b"panic"]
    batching = {"preferred_batch_size": [len(files)], "max_queue_delay_microseconds": 60_000_000}
    config = ModelFolder(root, step.name).config() | {"dynamic_batching": batching}
    deploy.write_config(step, config)

    with (
        tritonproof.serve(step.name) as server,
        grpc.InferenceServerClient(server.grpc_address) as client,
    ):

        def ask(content):
            image = grpc.InferInput("image", [1, 1], "BYTES")
            image.set_data_from_numpy(np.array([[content]], object))
            try:
                return client.infer(step.name, [image]).as_numpy("pixel_values")
            except grpc.InferenceServerException as error:
                return error.message()

        with ThreadPoolExecutor(len(files)) as pool:
            good, mended, tiff, panic = pool.map(ask, files)
        [statistics] = client.get_inference_statistics(step.name).model_stats
    assert statistics.execution_count == 1
    assert (good.ndim, np.array_equal(good, mended)) == (4, True)
    assert (tiff.startswith("bad request"), panic) == (True, "Panic: oh")
