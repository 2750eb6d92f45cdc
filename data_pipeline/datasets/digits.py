"""The demo's domain shift, made from what its dependencies bundle, so that nothing is downloaded.

`handwritten` is scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak, 1998, who collected
and labelled them), which are 8x8. `printed` is digits in matplotlib's fonts, on the same grid.
"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from fastecb.data_pipeline.datasets.derived import keep_whole

DIGITS = "demo:digits"
GRID = 8
SIDE = 64
# Room for the random crop, which cuts off an eighth.
MARGIN = 6
PRINTS_PER_FONT = 6
FONT_PATTERNS = (
    "DejaVuSans*.ttf",
    "DejaVuSerif*.ttf",
    "STIXGeneral*.ttf",
    "cmb10.ttf",
    "cmr10.ttf",
    "cm[st][st]10.ttf",
)


def digits_folder(cache: Path) -> Path:
    """Plain folders for both domains, written on first use."""

    def write(folder: Path) -> None:
        _write_printed(folder / "printed")
        _write_handwritten(folder / "handwritten")

    keep_whole(cache / "digits-1", write)
    return cache / "digits-1"


def _save(cells: Image.Image, folder: Path, digit: int, name: str) -> None:
    image = ImageOps.expand(cells.resize((SIDE - 2 * MARGIN,) * 2, Image.Resampling.BICUBIC), MARGIN)
    (folder / str(digit)).mkdir(parents=True, exist_ok=True)
    image.save(folder / str(digit) / f"{name}.png")


def _write_printed(folder: Path) -> None:
    import matplotlib

    fonts = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
    random = np.random.default_rng(0)
    # The "Display" fonts hold only large operators.
    for path in sorted(
        p for pattern in FONT_PATTERNS for p in fonts.glob(pattern) if "Display" not in p.name
    ):
        font = ImageFont.truetype(path, SIDE)
        for digit, copy in np.ndindex(10, PRINTS_PER_FONT):
            canvas = Image.new("L", (2 * SIDE, 2 * SIDE))
            ImageDraw.Draw(canvas).text((SIDE, SIDE), str(digit), 255, font, "mm", stroke_width=1 + copy % 3)
            canvas = canvas.rotate(random.uniform(-12, 12), Image.Resampling.BICUBIC)
            cells = ImageOps.pad(canvas.crop(canvas.getbbox()), (SIDE, SIDE)).reduce(SIDE // GRID)
            _save(cells, folder, digit, f"{path.stem}-{copy}")


def _write_handwritten(folder: Path) -> None:
    from sklearn.datasets import load_digits

    digits = load_digits()
    for number, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        _save(Image.fromarray((pixels * 255 / 16).astype(np.uint8)), folder, digit, f"{number:04d}")
