"""A pytest plugin for the GPU check, whose machine may have only `REQUIRED` and what those depend on.

A test, or a file of tests, that fails for want of any other package is skipped under that package's name.
"""

import re
import sys
from collections.abc import Generator
from importlib.util import find_spec

import pytest

# Each distribution's import name.
REQUIRED = {
    "torch": "torch",
    "torchvision": "torchvision",
    "Triton": "triton",
    "timm": "timm",
    "safetensors": "safetensors",
    "PyYAML": "yaml",
    "filelock": "filelock",
    "TensorBoard": "tensorboard",
    "pytest": "pytest",
    "pytest-xdist": "xdist",
    "hypothesis": "hypothesis",
}
REASON = "not installed: "


def _excused[Report: (pytest.CollectReport, pytest.TestReport)](report: Report) -> Report:
    if report.failed:
        # From the text, which also holds the errors of a test's child processes.
        names = re.findall(r"No module named '(\w+)", report.longreprtext + report.capstderr)
        if absent := [name for name in names if name not in REQUIRED.values() and not find_spec(name)]:
            report.outcome, report.longrepr = "skipped", (report.fspath, 0, REASON + absent[0])
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = _excused((yield))
    if report.skipped:  # pytest keeps the half-made module, which would hide the cause from its importers
        sys.modules.pop(collector.nodeid.removesuffix(".py").replace("/", "."), None)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    return _excused((yield))
