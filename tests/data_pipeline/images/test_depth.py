import dataclasses
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from fastecb.data_pipeline.datasets.checking import check_images
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.reading import as_seen, evaluation_view, open_image
from fastecb.data_pipeline.preview import to_pixels
from tests.data_pipeline.feeds import backend_for, evaluation_views, every_backend
from tests.data_pipeline.tasks import load_splits


def noise(bits, channels):
    return np.random.default_rng(bits).integers(2**bits, size=(6, 10, channels), dtype=np.uint16)


# Pillow writes no 16-bit colour, so these do.
def png(levels):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    height, width, channels = levels.shape
    header = struct.pack(">IIBB3x", width, height, 16, (0, 4, 2, 6)[channels - 1])
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def tiff(levels, order="<", deflate=False, bits=16, photometric=None, pixels=None):
    height, width, channels = levels.shape
    pixels = pixels or levels.astype(f"{order}u2").tobytes()
    pixels = zlib.compress(pixels) if deflate else pixels
    tags = {256: width, 257: height, 258: bits, 259: 8 if deflate else 1}
    tags |= {262: min(channels, 2) if photometric is None else photometric}
    tags |= {273: 8 + 2 + 9 * 12 + 4, 277: channels, 278: height, 279: len(pixels)}
    entries = b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    return start + entries + bytes(4) + pixels


def ppm(levels, most=65535):
    height, width, channels = levels.shape
    return f"P{5 if channels == 1 else 6} {width} {height} {most} ".encode() + levels.astype(">u2").tobytes()


WRITERS = {
    "png": png,
    "tiff": tiff,
    "big-endian tiff": lambda levels: tiff(levels, ">"),
    "deflated tiff": lambda levels: tiff(levels, deflate=True),
    "deflated big-endian tiff": lambda levels: tiff(levels, ">", deflate=True),
    "ppm": ppm,
}


@pytest.fixture
def read(tmp_path):
    def read(content, bit_depth=None):
        (tmp_path / "scan").write_bytes(content)
        return np.asarray(open_image(tmp_path / "scan", bit_depth), int)

    return read


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("kind", WRITERS)
def test_few_bits_are_refused_until_the_setting_says_how_many(read, kind, channels):
    for bits in (8, 10, 12):
        levels = noise(bits, channels)
        with pytest.raises(InputError, match=rf"scan: .* looks black\. Set data\.bit_depth.* {bits} or more"):
            read(WRITERS[kind](levels))
        assert (read(WRITERS[kind](levels), bits) == levels >> bits - 8).all()
        assert read(WRITERS[kind](levels), 16).max() <= 16
    with pytest.raises(InputError, match=r"scan: .* needs 12 bits, but data\.bit_depth.* is 10"):
        read(WRITERS[kind](levels), 10)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("kind", WRITERS)
def test_full_range_dim_and_all_black_images_need_no_setting(read, kind, channels):
    for levels in (noise(16, channels), noise(14, channels), noise(0, channels)):
        assert np.abs(read(WRITERS[kind](levels)) - (levels >> 8)).max() <= (kind == "ppm")


@pytest.mark.parametrize("opaque", [4095, 65535])
@pytest.mark.parametrize("channels", [2, 4])
def test_few_bits_with_opacity_are_shown_over_white(read, channels, opaque):
    levels = noise(12, channels)
    levels[:, :5, -1], levels[:, 5:, -1] = opaque, 0
    seen = read(png(levels), 12)
    assert (seen[:, :5] == levels[:, :5, :-1] >> 4).all()
    assert (seen[:, 5:] == 255).all()


@pytest.mark.parametrize("bit_depth", [None, 10])
def test_a_range_that_the_file_states_is_used(read, bit_depth):
    levels = noise(12, 1)
    packed = bytes.fromhex("".join(f"{level:03x}" for level in levels.ravel()))
    assert (read(tiff(levels, bits=12, pixels=packed), bit_depth) == levels >> 4).all()
    for levels in (noise(12, 1), noise(6, 1), noise(12, 3)):
        assert np.abs(read(ppm(levels, 4095), bit_depth) - (levels >> 4)).max() <= 1


def test_a_deep_tiff_whose_zero_is_white_is_inverted(read):
    assert (read(tiff(noise(16, 1), photometric=0)) == 255 - (noise(16, 1) >> 8)).all()


def test_a_deep_pngs_transparent_level_is_white(tmp_path):
    Image.fromarray(np.array([[300, 30000]], np.uint16)).save(tmp_path / "scan.png", transparency=300)
    assert np.asarray(open_image(tmp_path / "scan.png"))[0, :, 0].tolist() == [255, 30000 >> 8]


@pytest.mark.parametrize(
    ("levels", "message"),
    [
        (np.float32([[0, 1]]), "floating-point"),
        (np.int32([[-1000, 3000]]), "levels from -1000 to 3000"),
        (np.int32([[0, 70000]]), "levels from 0 to 70000"),
        (np.int32([[0, 255]]), "its brightest level is 255"),
    ],
)
def test_levels_of_no_known_range_are_refused_in_files_and_pillow_images(tmp_path, levels, message):
    Image.fromarray(levels).save(tmp_path / "depth.tif")
    with pytest.raises(InputError, match=rf"depth\.tif: {message}"):
        open_image(tmp_path / "depth.tif")
    with pytest.raises(InputError, match=message):
        as_seen(Image.fromarray(levels))


@every_backend
def test_every_backend_reads_by_the_setting(root, name):
    levels = noise(12, 3)
    (root / "scans").mkdir()
    (root / "scans/scan.png").write_bytes(png(levels))
    splits = load_splits(root, None, "a", "scans", 0, 1)
    for bits in (16, 12):
        backend = backend_for(name, dataclasses.replace(splits, bit_depth=bits))
        expected = evaluation_view(Image.fromarray((levels >> bits - 8).astype(np.uint8)), 28)
        (view,) = to_pixels(evaluation_views(backend, splits.unlabeled))
        assert np.abs(view.astype(int) - expected).mean() <= (1 if name == "dali" else 0)
    with pytest.raises(InputError, match=r"scan\.png: .*data\.bit_depth"):
        check_images(splits)
