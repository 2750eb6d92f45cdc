import numpy as np
import pytest
from PIL import ExifTags, Image

from fastecb.data_pipeline.datasets.checking import check_images
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.reading import evaluation_view, open_image
from fastecb.data_pipeline.plan import Planner
from fastecb.data_pipeline.preview import to_pixels
from tests.data_pipeline.feeds import backend_for, batches, evaluation_views, every_backend, grey_levels_apart
from tests.data_pipeline.tasks import load_splits


@pytest.fixture
def seen(root):
    """Files of every kind as the target's only images, and what a person sees in each."""
    y, x = np.mgrid[:32, :96]
    picture = Image.fromarray(np.dstack([x * 2, y * 7, 250 - x - y]).astype(np.uint8))
    grey, palette = picture.convert("L"), picture.quantize()
    left_half = Image.fromarray(np.where(x < 48, 255, 0).astype(np.uint8))
    on_white = Image.composite(picture, Image.new("RGB", picture.size, "white"), left_half)
    turned, exif = picture.transpose(Image.Transpose.ROTATE_90), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    files = {
        "upper.JPG": (picture, picture, {}),
        "progressive.jpg": (picture, picture, {"progressive": True}),
        "rgb.jpg": (picture, picture, {"keep_rgb": True}),
        "png.jpg": (picture, picture, {"format": "PNG"}),
        "grey.jpg": (grey, grey, {}),
        "cmyk.jpg": (picture.convert("CMYK"), picture, {}),
        "turned.jpg": (turned, picture, {"exif": exif}),
        "turned.png": (turned, picture, {"exif": exif}),
        "palette.png": (palette, palette, {}),
        "palette.gif": (palette, palette, {}),
        "alpha.png": (Image.merge("RGBA", (*picture.split(), left_half)), on_white, {}),
        "deep.png": (Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), grey, {}),
        "picture.webp": (picture, picture, {"lossless": True}),
        "picture.bmp": (picture, picture, {}),
        "picture.tif": (picture, picture, {}),
        "turned-grey.tif": (turned.convert("L"), grey, {"exif": exif}),
        "turned.avif": (turned, picture, {"exif": exif, "quality": 95}),
        "turned.heic": (turned, picture, {"exif": exif.tobytes(), "format": "HEIF", "quality": 95}),
        "profile.png": (picture, picture, {"icc_profile": bytes(2_000_000)}),
        "padded.jpg": (picture, picture, {}),
    }
    pytest.importorskip("pillow_heif").register_heif_opener()
    (root / "kinds").mkdir()
    for name, (saved, _, options) in files.items():
        saved.save(root / "kinds" / name, **{"quality": 98, **options} if "jpg" in name.lower() else options)
    padded = root / "kinds/padded.jpg"
    padded.write_bytes(padded.read_bytes().replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1))
    return {root / "kinds" / name: image.convert("RGB") for name, (_, image, _) in files.items()}


def test_every_kind_of_file_opens_as_a_person_sees_it(root, seen):
    splits = load_splits(root, None, "a", "kinds", 0, 1)
    assert set(splits.unlabeled.paths) == set(seen)
    for path, expected in seen.items():
        assert np.abs(np.asarray(open_image(path), float) - np.asarray(expected)).mean() < 2, path.name
    assert check_images(splits).sizes[splits.numbers(seen)].tolist() == [[96, 32]] * len(seen)


@every_backend
def test_every_backend_sees_every_kind_of_file_alike(root, seen, name):
    splits = load_splits(root, None, "a", "kinds", 0, 1)
    backend = backend_for(name, splits, 56)
    views = to_pixels(evaluation_views(backend, splits.unlabeled))
    for path, view in zip(splits.unlabeled.paths, views, strict=True):
        assert np.abs(view.astype(int) - evaluation_view(open_image(path), 56)).mean() <= 0.5, path.name
    planner = Planner(splits, 1, len(seen), 56)
    (ours,), (theirs,) = (batches(one, planner, 0, 1) for one in (backend, backend_for("pillow", splits, 56)))
    assert grey_levels_apart(ours["strong"], theirs["strong"]) <= (4 if name == "cache" else 0.5)


def test_the_evaluation_view_is_torchvisions(root):
    from torchvision import transforms

    image = open_image(root / "a/class_000/00001.jpg")
    for size, side in ((224, 256), (48, 55), (64, 73)):
        resized = transforms.Resize((side, side), transforms.InterpolationMode.BICUBIC)(image)
        assert np.array_equal(evaluation_view(image, size), transforms.CenterCrop(size)(resized))


def test_one_error_names_every_bad_file_and_its_line(root, splits, tmp_path):
    splits.save_lists(tmp_path / "lists")
    check_images(splits)
    missing, empty, cut, text = (*splits.source.paths[:2], *splits.unlabeled.paths[2:4])
    missing.unlink()
    empty.write_bytes(b"")
    cut.write_bytes(cut.read_bytes()[:-200])
    text.write_text("<html>Not found</html>")
    with pytest.raises(InputError) as error:
        check_images(load_splits(root, tmp_path / "lists", "a", "b", 1, 1))
    heading, *lines = str(error.value).splitlines()
    assert heading == "4 of 54 images cannot be read:"
    expected = [
        (missing, "No such file", "labeled_source_images_a.txt line 1"),
        (empty, "empty", "labeled_source_images_a.txt line 2"),
        (cut, "truncated", "unlabeled_target_images_b_1.txt line 3"),
        (text, "not an image", "unlabeled_target_images_b_1.txt line 4"),
    ]
    for line, (path, *words) in zip(lines, expected, strict=True):
        assert all(word in line for word in (str(path), *words)), line


def test_a_wrong_root_is_pointed_out(splits, tmp_path):
    splits.save_lists(tmp_path / "lists")
    with pytest.raises(InputError, match=r"and 34 more.\ndata.root must be"):
        check_images(load_splits(tmp_path, tmp_path / "lists", "a", "b", 1, 1))


@pytest.mark.parametrize("side", [14500, 60000])
def test_an_image_past_the_pixel_limit_is_refused_from_its_header(tmp_path, side):
    (tmp_path / "huge.ppm").write_bytes(f"P6 {side} {side} 255 ".encode())
    with pytest.raises(InputError, match=r"huge\.ppm: more than the limit of 210 megapixels"):
        open_image(tmp_path / "huge.ppm")


def test_a_second_check_opens_no_image(splits, monkeypatch):
    first = check_images(splits)
    monkeypatch.setattr(Image, "open", None)
    np.testing.assert_equal(check_images(splits), first)
