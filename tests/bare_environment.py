"""A Python that has only some of this one's packages, linked rather than installed."""

import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement


def with_dependencies(names):
    found, seen, waiting = {}, set(), [Requirement(name) for name in names]
    while waiting:
        wanted = waiting.pop()
        distribution = metadata.distribution(wanted.name)
        found[distribution.name] = distribution
        for extra in {"", *wanted.extras}:
            if (distribution.name, extra) not in seen:
                seen.add((distribution.name, extra))
                needs = map(Requirement, distribution.requires or ())
                waiting += [
                    need for need in needs if not need.marker or need.marker.evaluate({"extra": extra})
                ]
    return found.values()


def create(folder, names):
    """Returns its `python`."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for distribution in with_dependencies(names):
        # Several distributions share these two folders, DALI among them.
        entries = {
            file.parts[: 2 if file.parts[0] in ("nvidia", "google") else 1] for file in distribution.files
        }
        for entry in entries - {("..",), ("__pycache__",)}:
            link = packages.joinpath(*entry)
            link.parent.mkdir(exist_ok=True)
            if not link.is_symlink():
                link.symlink_to(distribution.locate_file(Path(*entry)))
    return folder / "bin" / "python"
