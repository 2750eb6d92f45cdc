"""The format of what a run stores, and how each earlier one becomes the present one as it is read."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.runs.migrations import format_1, format_2
from fastecb.engine.runs.migrations.format_1 import Stored

# Of everything in a run folder. Raise it, with a migration, when a stored form changes.
FORMAT = 3

Kind = Literal["config", "result", "checkpoint", "tensors", "split"]

# By kind and by the format that each starts from. A form that did not change has none.
_MIGRATIONS: dict[tuple[Kind, int], Callable[[Stored], Stored]] = {
    ("config", 1): format_1.migrate_config,
    ("result", 1): format_1.migrate_result,
    ("checkpoint", 1): format_1.migrate_checkpoint,
    ("config", 2): format_2.migrate_config,
    ("result", 2): format_2.migrate_result,
    ("checkpoint", 2): format_2.migrate_checkpoint,
}


present_name = format_2.tensor_name


def upgraded(kind: Kind, stored: Stored, path: Path) -> Stored:
    """`stored` in the present format, without its `format`."""
    found = stored.pop("format")
    if found not in range(1, FORMAT + 1):
        raise InputError(
            f"{path} has format {found!r}, but this fastecb reads formats up to {FORMAT}: upgrade fastecb."
        )
    for old in range(int(found), FORMAT):
        if migrate := _MIGRATIONS.get((kind, old)):
            stored = migrate(stored)
    return stored
