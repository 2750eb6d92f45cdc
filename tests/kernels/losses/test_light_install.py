"""`pip install ./kernels`."""

import shutil
import subprocess
import sys
import tomllib

import pytest

import fastecb
from tests import toy

SCRIPT = """
import sys, torch, fastecb.kernels as kernels
assert kernels.__file__.startswith(sys.argv[1]), kernels.__file__
print(kernels.functional.cross_entropy(torch.zeros(2, 4), torch.arange(2)).exp().round().item())
"""


def test_it_has_our_version_and_needs_torch_and_triton_alone():
    project = tomllib.loads((toy.REPOSITORY / "kernels" / "pyproject.toml").read_text())["project"]
    assert project["version"] == fastecb.__version__
    assert [need.partition(">")[0] for need in project["dependencies"]] == ["torch", "triton"]


@pytest.mark.slow
def test_what_it_installs_is_whole(tmp_path):
    source, site = shutil.copytree(toy.REPOSITORY / "kernels", tmp_path / "kernels"), tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, source], check=True)
    # Without `site`, the editable install of the whole package is out of reach.
    path = ":".join([str(site), *(entry for entry in sys.path if entry.endswith("site-packages"))])
    command = [sys.executable, "-S", "-c", SCRIPT, site]
    assert subprocess.check_output(command, cwd=tmp_path, env={"PYTHONPATH": path}, text=True) == "4.0\n"
