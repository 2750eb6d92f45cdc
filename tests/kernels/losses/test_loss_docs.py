"""The before-and-after examples in docs/losses.md compute the same loss and gradients."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.kernels.losses.loss_checks import assert_same, quiet_interpreter

PAGE = (Path(__file__).parents[3] / "docs" / "losses.md").read_text()
IMPORTS, *EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
TITLES = re.findall(r"^### (.*)", PAGE, re.MULTILINE)


def run(lines, device):
    generator = torch.Generator().manual_seed(0)
    shapes = {
        f"{name}_logits": (12, 7) for name in ("weak", "strong", "source", "unlabelled", "first", "second")
    }
    shapes |= {
        "weak_hidden": (12, 8),
        "strong_hidden": (12, 8),
        "teacher_weight": (7, 8),
        "student_weight": (7, 8),
    }
    leaves = {
        name: (4 * torch.randn(shape, generator=generator, dtype=torch.float64)).to(device).requires_grad_()
        for name, shape in shapes.items()
    }
    names = {**leaves, "F": F, "y": torch.arange(12, device=device) % 7}
    exec(IMPORTS + lines, names)
    assert names["loss"] != 0
    return [
        names["loss"].detach(),
        *torch.autograd.grad(names["loss"], [*leaves.values()], materialize_grads=True),
    ]


@quiet_interpreter
@pytest.mark.parametrize("example", EXAMPLES, ids=TITLES)
def test_after_equals_before(example, kernel_device):
    before, after = example.split("# after")
    assert_same(run(after, kernel_device), run(before, kernel_device))
