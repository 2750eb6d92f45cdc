"""Prints each dependency in pyproject.toml, and in the extras that are named, pinned to its lower bound."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [each for name in sys.argv[1:] for each in project["optional-dependencies"][name]]
for requirement in project["dependencies"] + extras:
    if not (bound := re.match(r"([^>]+)>=([\d.]+)", requirement)):
        sys.exit(f"{requirement} has no lower bound")
    print(f"{bound[1]}=={bound[2]}")
