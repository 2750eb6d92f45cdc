"""The paper's networks on small cards. No value is read, so an emulator that computes nothing serves."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fastecb.data_pipeline.backends.store import store_bytes
from fastecb.data_pipeline.datasets.splits import ImageSet
from fastecb.engine.bench.workload import Workload
from fastecb.engine.distributed.world import World
from fastecb.engine.execution.learner import Learner
from fastecb.engine.execution.made_up import made_up_batch
from fastecb.engine.execution.step_check import checked_stepper
from fastecb.engine.execution.stepper import release_memory
from fastecb.engine.runs.records import Progress
from fastecb.engine.training.dry_run import forecast

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
GPU = World(torch.device("cuda", 0))
# What a card's driver and CUDA's context take before torch gets any.
OVERHEAD = 1_000_000_000
OFFICE_HOME_IMAGES = 8796  # in its two largest domains


@pytest.fixture
def card():
    def limit(gibibytes):
        usable, whole = gibibytes * 2**30 - OVERHEAD, torch.cuda.get_device_properties(0).total_memory
        if usable > whole:
            pytest.skip(f"this card has less than {gibibytes} GB")
        release_memory()
        torch.cuda.set_per_process_memory_fraction(usable / whole)
        return usable

    yield limit
    torch.cuda.set_per_process_memory_fraction(1.0)


def rehearsed(cnn, shots):
    workload = Workload(cnn)
    config = workload.config(precision="bf16")
    config = replace(config, schedule=replace(config.schedule, adapt_steps=1))
    images = {"source": 2427, "labeled_target": 65 * shots, "unlabeled": 4365}
    learner, warnings = Learner(config, workload.modules(), GPU, images), []
    unlabeled = ImageSet((Path(),) * images["unlabeled"], None)
    splits = SimpleNamespace(
        validation=range(195), test=[], whole_test=[], unlabeled=unlabeled, classes=range(65)
    )
    return learner, forecast(learner, splits, Progress("", phase="adapt"), warnings.append)[1], warnings


@pytest.mark.parametrize(("cnn", "shots"), [("resnet34", 3), ("resnet50", 0)])
def test_the_papers_step_its_check_and_its_validation_fit_in_8_gb(card, cnn, shots):
    card(8)
    learner, _, warnings = rehearsed(cnn, shots)
    batch = made_up_batch(learner, "adapt")
    stepper, record = checked_stepper(learner, "adapt", 0, batch, lambda: None, warnings.append)
    assert record["outcome"] == "agrees" and all("memory is short" in warning for warning in warnings)
    assert stepper.captured or cnn == "resnet50"  # whose graph may leave no room to validate


def test_a_16_gb_card_has_room_for_office_homes_images_beside_the_step(card):
    usable = card(16)
    _learner, reserved_bytes, warnings = rehearsed("resnet34", 3)
    spare = usable - torch.cuda.memory_allocated() - reserved_bytes
    assert not warnings and reserved_bytes > 3e9 and spare > store_bytes(OFFICE_HOME_IMAGES, 224)
