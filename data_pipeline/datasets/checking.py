"""The survey of a task's images, or one error that names those that cannot be read."""

from pathlib import Path

import numpy as np

from fastecb.data_pipeline.datasets.splits import Splits
from fastecb.data_pipeline.errors import InputError
from fastecb.data_pipeline.images.reduced import ReducedCopies
from fastecb.data_pipeline.images.survey import Survey, cache_folder, survey_files
from fastecb.data_pipeline.workers import Track, no_progress

FAULTS_SHOWN = 20


def check_images(
    splits: Splits, track: Track = no_progress, cache_dir: Path | None = None, reduced_for: int | None = None
) -> Survey:
    """Given an image size in `reduced_for`, the same decoding makes the copies of large images."""
    if splits.survey:
        return splits.survey
    folder, bit_depth = cache_folder(cache_dir), splits.bit_depth
    copies = ReducedCopies(folder, reduced_for, bit_depth) if reduced_for else None
    domains = zip((splits.source_name, splits.target_name), splits.domains, strict=True)
    found = (survey_files(paths, bit_depth, folder, copies, name, track) for name, paths in domains)
    keys, tables, faults = zip(*found, strict=True)
    if any(faults):
        raise InputError(_describe(faults[0] | faults[1], splits))
    table = np.concatenate(tables)
    return Survey(table[:, :2], table[:, 2].astype(bool), table[:, 3], list(keys))


def _describe(faults: dict[Path, InputError], splits: Splits) -> str:
    origins = {path: entry.origin for path, entry in splits.entries().items() if entry.origin}
    images = len(set(splits.paths))
    lines = [f"{len(faults)} of {images} images cannot be read:"]
    for path, error in list(faults.items())[:FAULTS_SHOWN]:
        lines.append(f"  {error} ({origins[path]})" if path in origins else f"  {error}")
    if len(faults) > FAULTS_SHOWN:
        lines.append(f"  and {len(faults) - FAULTS_SHOWN} more.")
    if origins and any(paths and all(path in faults for path in paths) for paths in splits.domains):
        lines.append("data.root must be the folder that these paths start from.")
    return "\n".join(lines)
