import pytest
from PIL import Image

from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.plan import Planner
from fastecb.data_pipeline.preview import TILE, to_pixels, write_contact_sheet
from fastecb.data_pipeline.views import PAPER_VIEWS, Augmentation
from tests.data_pipeline.feeds import backend_for, batches


@pytest.fixture
def write(splits):
    backend, planner = backend_for("pillow", splits), Planner(splits, 1, 2, 28)
    return lambda path, step=0: write_contact_sheet(backend, planner, splits, path, step)


@pytest.mark.parametrize("augmentation", [Augmentation(), Augmentation(False, False, ["solarize"], 0)])
def test_the_contact_sheet_shows_the_steps_views(splits, tmp_path, augmentation):
    backend = backend_for("pillow", splits, TILE)
    planner = Planner(splits, 1, 2, TILE, augmentation=augmentation)
    write_contact_sheet(backend, planner, splits, tmp_path / "sheet.png", step=3)
    sheet, (batch,) = Image.open(tmp_path / "sheet.png").tobytes(), batches(backend, planner, 3, 4)
    assert all(
        pixels[TILE // 2].tobytes() in sheet for view in PAPER_VIEWS for pixels in to_pixels(batch[view])
    )


@pytest.mark.parametrize("name", ["sheet.png", "new/sheet.JPG", "sheet.webp", "sheet.tif"])
def test_an_earlier_sheet_is_replaced(write, tmp_path, name):
    write(tmp_path / name)
    first = (tmp_path / name).read_bytes()
    write(tmp_path / name, step=1)
    assert (tmp_path / name).read_bytes() != first


def test_nothing_else_is_replaced(write, splits, tmp_path):
    notes, link, folder = (tmp_path / f"{name}.png" for name in ("notes", "link", "folder"))
    notes.write_text("my own work")
    link.symlink_to(tmp_path / "elsewhere.png")
    folder.mkdir()
    photo = splits.source.paths[0]
    before = photo.read_bytes()
    for path in (photo, notes, link, folder):
        with pytest.raises(InputError, match="is not a sheet from fastecb preview"):
            write(path)
    assert (photo.read_bytes(), notes.read_text(), link.is_symlink()) == (before, "my own work", True)


@pytest.mark.parametrize(
    ("name", "message"), [("sheet", "end its name in"), ("file/sheet.png", "Cannot write")]
)
def test_a_name_that_cannot_be_written_is_refused(write, tmp_path, name, message):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=message):
        write(tmp_path / name)
