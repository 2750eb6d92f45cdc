"""The example in docs/kernels.md passes the tests that stand beside it."""

import importlib
import re
import sys

import pytest

from tests import toy


@pytest.fixture
def guide(kernel_device, tmp_path, monkeypatch):
    """As a file, since Triton reads a kernel's source."""
    blocks = re.findall(r"```python\n(.*?)```", (toy.REPOSITORY / "docs/kernels.md").read_text(), re.DOTALL)
    (tmp_path / "kernel_guide.py").write_text("\n\n".join(blocks))
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("kernel_guide")
    del sys.modules["kernel_guide"]


def test_the_example_agrees_with_its_reference(guide, kernel_device):
    guide.test_it_agrees_with_the_reference(kernel_device)


@pytest.mark.slow
def test_the_example_compiles_with_no_spills(guide):
    guide.test_it_compiles_with_no_spills()
