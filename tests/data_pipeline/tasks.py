"""A task's splits with no config, and with no image opened."""

from fastecb.data_pipeline.datasets.columns import Columns
from fastecb.data_pipeline.datasets.locating import Locator
from fastecb.data_pipeline.datasets.sources import read_listing
from fastecb.data_pipeline.datasets.splits import splits_of


def load_splits(root, lists, source, target, shots, seed, columns=Columns()):  # noqa: B008 (it is frozen)
    sources, locator = [source] if isinstance(source, str) else source, Locator(root)
    listing = read_listing(locator, lists, sources, target, shots, seed, columns)
    return splits_of(listing, locator, "+".join(sources), target, shots)
