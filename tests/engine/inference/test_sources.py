"""Arrays, tensors and bytes are read as the same picture in a file is."""

import io

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torchvision.transforms.functional import pil_to_tensor, to_tensor

import fastecb as api
from fastecb.engine.inference.sources import find


def seen(images, bit_depth=None):
    def fail(error):
        raise error

    found = list(find(images, bit_depth, fail, pytest.fail))
    return [np.asarray(one.read()) for one in found]


def picture(mode, seed=0):
    rng = np.random.default_rng(seed)
    return Image.fromarray(rng.integers(256, size=(*rng.integers(5, 40, 2), 4), dtype=np.uint8)).convert(mode)


def encoded(image, **options):
    image.save(stream := io.BytesIO(), "PNG", **options)
    return stream.getvalue()


FORMS = {
    "array": np.asarray,
    "float64": lambda image: np.asarray(image) / 255,
    "float16": lambda image: (np.asarray(image) / 255).astype(np.float16),
    "strided": lambda image: np.asfortranarray(np.asarray(image)[::-1])[::-1],
    "batch": lambda image: np.atleast_3d(image)[None],
    "tensor": pil_to_tensor,
    "float tensor": lambda image: to_tensor(image).requires_grad_(),
    "tensor batch": lambda image: to_tensor(image)[None],
    "bytes": encoded,
    "bytearray": lambda image: bytearray(encoded(image)),
    "memoryview": lambda image: memoryview(encoded(image)),
    "stream": lambda image: io.BytesIO(encoded(image)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_each_form_is_read_as_its_file_is(mode, form, tmp_path):
    for seed in range(3):
        (image := picture(mode, seed)).save(tmp_path / "image.png")
        expected = seen(tmp_path / "image.png")
        np.testing.assert_array_equal(seen(FORMS[form](image)), expected)
        np.testing.assert_array_equal(seen([FORMS[form](image)]), expected)


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("order", "<>")
def test_deep_arrays_follow_the_bit_depth(mode, order):
    levels = np.asarray(picture(mode)).astype(np.uint16)
    expected = seen(picture(mode))
    np.testing.assert_array_equal(seen((levels * 257).astype(f"{order}u2")), expected)
    np.testing.assert_array_equal(seen((levels << 2).astype(f"{order}u2"), bit_depth=10), expected)
    with pytest.raises(api.InputError, match="looks black"):
        seen(levels << 2)


def test_bytes_are_turned_upright():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    turned = encoded(picture("RGB").transpose(Image.Transpose.ROTATE_90), exif=exif)
    np.testing.assert_array_equal(seen(turned), seen(picture("RGB")))


def test_a_buffer_that_is_written_again_gives_each_frame():
    def frames(buffer):
        for level in range(3):
            buffer[:] = level
            yield buffer

    assert [image.max() for image in seen(frames(np.zeros((8, 8), np.uint8)))] == [0, 1, 2]


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (np.zeros((3, 9, 3), np.uint8), "first or last"),
        (np.zeros((5, 9, 9), np.uint8), "A batch has four dimensions"),
        (np.zeros(9, np.uint8), r"the shape \(9,\)"),
        (np.zeros((0, 9, 3), np.uint8), "no pixels"),
        (np.zeros((9, 9, 4), np.uint16), "opacity"),
        (np.full((9, 9, 3), 200.0), "Divide"),
        (torch.full((3, 9, 9), -0.5, dtype=torch.bfloat16), "do not normalise"),
        (torch.full((3, 9, 9), torch.nan), "NaN"),
        (torch.full((3, 9, 9), torch.inf), "to inf"),
        (torch.ones((3, 9, 9), dtype=torch.int64), "int64, which has no fixed range"),
        (b"", "empty"),
        (b"photo.jpg", "not an image"),
        (encoded(picture("RGB"))[:200], "truncated"),
        (io.StringIO("text"), "binary mode"),
        (7, "give paths"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_ambiguous_or_damaged_is_named(image, cause):
    with pytest.raises(api.InputError, match=rf"images\[1\].*{cause}"):
        seen([picture("RGB"), image])


def test_a_batch_is_predicted_row_by_row_without_its_bad_rows(trained):
    batch, errors = torch.rand((20, 3, 24, 40), generator=torch.Generator().manual_seed(0)), []
    batch = (255 * batch**3).round() / 255
    batch[2] *= 255
    predictor = api.load(trained)
    predictions = predictor.predict(batch, on_error=errors.append)
    good = [row for i, row in enumerate(batch) if i != 2]
    pictures = [Image.fromarray((255 * row).round().byte().permute(1, 2, 0).numpy()) for row in good]
    assert [p[1:] for p in predictions] == [p[1:] for p in predictor.predict(pictures)]
    assert all(torch.equal(p.image, row) for p, row in zip(predictions, good, strict=True))
    assert [str(error).split()[0] for error in errors] == ["images[2]"]
