"""How long a run on 12-megapixel JPEGs waits for data: `python -m benchmarks.large_photos`.

`pillow` decodes each photo in full at every step, and `auto` once. The networks are small, so that waiting
shows most. Each run starts with an empty cache folder.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import fastecb
from benchmarks.feeding_images import write_images

WIDTH, HEIGHT = 4000, 3000
SETTINGS = {
    "data": {"source": "a", "target": "b", "shots": 1, "image_size": 112},
    "model": {"vit": "vit_tiny_patch16_224", "cnn": "resnet18", "pretrained": False},
    "schedule": {"batch_size": 8},
}


def write_photos(root: Path, per_class: int) -> float:
    """With a sensor's grain, so that they are as large as a phone's. Returns their mean megabytes."""
    write_images(root, ("a", "b"), classes=2, per_class=per_class, side=1000)
    grain = np.random.default_rng(0).normal(0, 5, (HEIGHT, WIDTH, 1)).astype(np.int16)
    paths = sorted(root.rglob("*.jpg"))
    for path in paths:
        scene = np.asarray(Image.open(path).resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR))
        Image.fromarray((scene + grain).clip(0, 255).astype(np.uint8)).save(path, quality=92)
    return float(np.mean([path.stat().st_size for path in paths])) / 1e6


def measure(root: Path, backend: str, warmup_steps: int, adapt_steps: int) -> tuple[float, float]:
    """`data_wait_share`, and the seconds of the whole run with its first pass over the photos."""
    settings = {
        "data.root": str(root),
        "data.backend": backend,
        "schedule.warmup_steps": warmup_steps,
        "schedule.adapt_steps": adapt_steps,
    }
    with tempfile.TemporaryDirectory() as scratch:
        settings |= {"data.cache_dir": f"{scratch}/cache", "output": f"{scratch}/run"}
        start = time.perf_counter()
        result = fastecb.train(SETTINGS, settings, progress=False).result
        return result["timings"]["data_wait_share"], time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--per-class", type=int, default=6, help="photos, in each of two classes and domains")
    parser.add_argument("--warmup-steps", type=int, default=12)
    parser.add_argument("--adapt-steps", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        megabytes = write_photos(Path(root), options.per_class)
        print(f"{4 * options.per_class} photos of {WIDTH} x {HEIGHT}, {megabytes:.1f} MB each")
        for backend in ("auto", "pillow"):
            share, seconds = measure(Path(root), backend, options.warmup_steps, options.adapt_steps)
            print(
                f"data.backend={backend}: data_wait_share {share:.1%}, whole run {seconds:.0f} s", flush=True
            )


if __name__ == "__main__":
    main()
