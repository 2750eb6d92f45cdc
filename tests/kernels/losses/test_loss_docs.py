"""The before-and-after examples in docs/losses.md give the same values and gradients."""

import doctest
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from benchmarks.loss_cases import EAGER
from fastecb import kernels
from tests.kernels.losses.loss_checks import assert_same, quiet_interpreter

PAGE = (Path(__file__).parents[3] / "docs" / "losses.md").read_text()
IMPORTS, *EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
TITLES = re.findall(r"^### (.*)", PAGE.partition("## Replacing")[2].partition("\n## ")[0], re.MULTILINE)


def run(lines, device):
    generator = torch.Generator().manual_seed(0)
    shapes = {
        f"{name}_logits": (12, 7) for name in ("weak", "strong", "source", "unlabelled", "first", "second")
    }
    shapes |= {
        "weak_map": (2, 7, 3, 5),
        "strong_map": (2, 7, 3, 5),
        "weak_hidden": (12, 8),
        "strong_hidden": (12, 8),
        "teacher_weight": (7, 8),
        "student_weight": (7, 8),
    }
    leaves = {
        name: (4 * torch.randn(shape, generator=generator, dtype=torch.float64)).to(device).requires_grad_()
        for name, shape in shapes.items()
    }
    given = {
        **leaves,
        "F": F,
        "torch": torch,
        "y": torch.arange(12, device=device) % 7,
        "y_map": torch.arange(30, device=device).view(2, 3, 5) % 7,
        "learnt": torch.linspace(0.5, 1, 7, dtype=torch.float64, device=device),
        "mu": 0.8,
        "variance": 0.04,
    }
    given["y_map"][0, 0] = 255
    names = dict(given)
    exec(IMPORTS + lines, names)
    assert names["loss"] != 0
    made = {name: value for name, value in names.items() if name not in given and torch.is_tensor(value)}
    return made, torch.autograd.grad(names["loss"], [*leaves.values()], materialize_grads=True)


@quiet_interpreter
@pytest.mark.parametrize("example", EXAMPLES, ids=TITLES)
def test_after_equals_before(example, kernel_device):
    shared, before, after = re.split("# before|# after", example)
    (theirs, their_grads), (ours, our_grads) = (
        run(shared + lines, kernel_device) for lines in (before, after)
    )
    assert_same(our_grads, their_grads)
    assert {"loss", "mask"} & set(theirs) <= set(ours)
    for name in ours.keys() & theirs.keys():  # their dtypes too, or `mask.mean()` would break
        assert_same([ours[name].detach()], [theirs[name].detach()])


@quiet_interpreter
@pytest.mark.parametrize("name", EAGER)
def test_a_docstrings_example_gives_what_it_shows(name):
    loss = getattr(kernels, name)
    example = doctest.DocTestParser().get_doctest(loss.__doc__, {"torch": torch, name: loss}, name, None, 0)
    failed, tried = doctest.DocTestRunner().run(example)
    assert tried and not failed
