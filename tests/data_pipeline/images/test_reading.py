"""Orientation, odd metadata, untidy JPEGs and very large photos."""

import struct
import subprocess
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin

from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images import formats, reading
from fastecb.data_pipeline.images.inspection import inspect_image
from fastecb.data_pipeline.images.reading import as_seen, open_image

_Y, _X = np.mgrid[:32, :96]
PICTURE = Image.fromarray(np.dstack([_X * 2, _Y * 7, 250 - _X - _Y]).astype(np.uint8))
# How a camera stores an upright picture under each orientation.
STORED = {
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}


def save(path, upright, orientation=1, **options):
    if path.suffix == ".heic":
        pytest.importorskip("pillow_heif").register_heif_opener()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = Image.fromarray(np.ascontiguousarray(STORED[orientation](np.asarray(upright))))
    stored.save(path, **{"exif": exif.tobytes(), **options})
    return path


def apart(ours, theirs):
    assert ours.size == theirs.size
    return np.abs(np.asarray(ours, float) - np.asarray(theirs.convert("RGB"))).mean()


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        *((name, "RGB", {"quality": 95}) for name in ("a.jpg", "a.png", "a.webp", "a.avif", "a.heic")),
        *(("a.tif", mode, {}) for mode in ("RGB", "L", "RGBA")),
        ("a.tif", "L", {"compression": "tiff_lzw"}),
    ],
)
def test_every_orientation_is_upright_in_every_format(tmp_path, name, mode, options):
    for orientation in STORED:
        path = save(tmp_path / name, PICTURE.convert(mode), orientation, **options)
        assert apart(open_image(path), PICTURE.convert(mode)) < 2, orientation
        assert inspect_image(path)[:3] == (96, 32, name == "a.jpg" and orientation == 1)


def test_a_pillow_image_is_left_as_it_is_and_turned_only_once(tmp_path):
    image = Image.open(save(tmp_path / "a.png", PICTURE, 6))
    assert apart(as_seen(as_seen(image)), PICTURE) == 0
    assert (image.size, image.getexif()[ExifTags.Base.Orientation]) == ((32, 96), 6)


def turned_exif(tag, kind, value, extra=b""):
    entries = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHII", tag, kind, 1, value)
    return b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entries + bytes(4) + extra


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
@pytest.mark.parametrize(
    ("exif", "orientation"),
    [
        (turned_exif(282, 10, 38, struct.pack("<ii", -1, 0)), 6),
        (turned_exif(305, 4, 7), 6),
        (turned_exif(34665, 4, 65535), 6),
        (b"Exif\0\0http://ns.adobe.com/xap/1.0/\0<x/>", 1),
        (b"Exif\0\0II*\0", 1),
        (b"Exif\0\0II*\0\x08\0\0\0\x09\0ab", 1),
    ],
    ids=["resolution of -1/0", "number for text", "lost directory", "XMP", "only a header", "cut short"],
)
def test_odd_exif_is_read_as_far_as_it_goes(tmp_path, name, exif, orientation):
    path = save(tmp_path / name, PICTURE, orientation, exif=exif, quality=95, dpi=(72, 72))
    assert apart(open_image(path), PICTURE) < 2
    assert inspect_image(path)[:2] == PICTURE.size


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif", "a.avif", "a.heic"])
def test_a_damaged_file_is_named_or_read_at_the_size_that_was_surveyed(tmp_path, name):
    path, generator = save(tmp_path / name, PICTURE, 6), np.random.default_rng(0)
    sound = np.frombuffer(path.read_bytes(), np.uint8)
    for _ in range(40):
        damaged = sound.copy()
        damaged[generator.integers(min(len(sound), 400))] ^= 1 << generator.integers(8)
        path.write_bytes(damaged.tobytes())
        found = inspect_image(path)
        if isinstance(found, InputError):
            assert str(found).startswith(f"{path}: ")
        else:
            assert open_image(path).size == found[:2]


@pytest.mark.parametrize("stray", [b"\0\0\0", b"\xff\xd0", b"\xff\xfe\0\0"])
@pytest.mark.parametrize("marker", [b"\xff\xdb", b"\xff\xc4", b"\xff\xda"])
def test_a_jpeg_with_stray_bytes_is_left_to_pillow(tmp_path, marker, stray):
    path = save(tmp_path / "a.jpg", PICTURE)
    tidy = open_image(path)
    path.write_bytes(path.read_bytes().replace(marker, stray + marker, 1))
    assert inspect_image(path)[:3] == (96, 32, False)
    assert apart(open_image(path), tidy) == 0


def test_a_png_may_hold_much_metadata_but_not_any_amount(tmp_path):
    notes = PngImagePlugin.PngInfo()
    notes.add_itxt("XML:com.adobe.xmp", "x" * 5_000_000, zip=True)
    assert apart(open_image(save(tmp_path / "a.png", PICTURE, pnginfo=notes)), PICTURE) == 0
    with pytest.raises(InputError, match=r"a\.png: more than the limit of 64 MiB of metadata"):
        open_image(save(tmp_path / "a.png", PICTURE, icc_profile=bytes(65 * 2**20)))


def test_heic_without_its_plug_in_says_how_to_install_it(tmp_path, monkeypatch):
    heic, avif = (save(tmp_path / name, PICTURE) for name in ("a.heic", "a.avif"))
    formats._prepare_heif.cache_clear()
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InputError, match=r"a\.heic: .*pip install pillow-heif"):
        open_image(heic)
    assert open_image(avif).size == PICTURE.size


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize(("name", "mode"), [("a.jpg", "RGB"), ("a.png", "RGBA"), ("a.heic", "RGB")])
def test_a_large_image_is_shrunk_as_it_is_read(tmp_path, monkeypatch, name, mode, orientation):
    monkeypatch.setattr(reading, "LARGE_PIXELS", 50_000)
    large = PICTURE.resize((602, 301))
    path = save(tmp_path / name, large.convert(mode), orientation, quality=95)
    assert apart(open_image(path), large.reduce(4)) < 2
    assert inspect_image(path)[:3] == (151, 76, False)


READ_IN_THREADS = """
import re, sys
from pathlib import Path
from fastecb.data_pipeline.images.reading import open_image
from fastecb.data_pipeline.workers import prefetch

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

before = peak()
(size,) = set(prefetch(lambda path: open_image(path).size, [Path(sys.argv[1])] * 2, 2, 2))
print(*size, (peak() - before) // 1024)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("name", "most_mib"), [("a.jpg", 400), ("a.png", 1300)])
def test_200_megapixel_photos_are_read_in_bounded_memory(tmp_path, name, most_mib):
    Image.new("RGB", (16384, 12288), "red").save(tmp_path / name, compress_level=1)
    printed = subprocess.check_output(
        [sys.executable, "-W", "error::RuntimeWarning", "-c", READ_IN_THREADS, tmp_path / name]
    )
    width, height, mebibytes = map(int, printed.split())
    assert (width, height) == (4096, 3072)
    assert mebibytes < most_mib
