"""Schedules and parameter groups."""

import random

import pytest
import torch
from torch import nn

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.schema import Config, ModelConfig, OptimizerConfig, ScheduleConfig
from fastecb.engine.models.building import build_encoder
from fastecb.engine.optim.groups import flat_groups, rate_scales
from fastecb.engine.stages import stages_of
from fastecb.engine.training.interrupts import Interrupted
from fastecb.engine.training.run import train
from fastecb.kernels.network.learning_rates import LearningRates
from tests.runs import Listener, assert_same_weights, final_state


def factors(schedule, phase, steps, ramp=0.0):
    config = Config(
        optimizer=OptimizerConfig(schedule=schedule, adapt_lr_scale=0.5, ramp=ramp),
        schedule=ScheduleConfig(warmup_steps=10, adapt_steps=6),
    )
    (stage,) = (stage for stage in stages_of(config) if stage.name == phase)
    return [stage.learning_rate_factor(step) for step in steps]


def test_the_papers_schedule_and_the_constant_one():
    assert factors("paper", "warmup", [0, 150_000]) == [1, 1 / 8]
    assert factors("paper", "adapt", [0, 150_000]) == [1 / 2, 1 / 16]
    assert factors("constant", "adapt", [0, 150_000]) == [1 / 2, 1 / 2]


@pytest.mark.parametrize(("phase", "steps", "start"), [("warmup", 10, 1.0), ("adapt", 6, 0.5)])
def test_cosine_is_torchs_over_each_phase(phase, steps, start):
    optimizer = torch.optim.SGD([torch.zeros(1)], start)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for factor in factors("cosine", phase, range(steps)):
        assert factor == pytest.approx(scheduler.get_last_lr()[0], rel=1e-12)
        optimizer.step()
        scheduler.step()


def test_a_ramp_rises_to_the_base_rate_and_the_cosine_takes_the_rest():
    assert factors("cosine", "adapt", range(6), 0.5) == pytest.approx(
        [1 / 8, 2 / 8, 3 / 8, 1 / 2, 3 / 8, 1 / 8]
    )


def scaled(module, **settings):
    return {
        name: scale for name, scale in rate_scales(module, OptimizerConfig(**settings)).items() if scale != 1
    }


def test_a_name_alone_changes_no_rate_unless_the_setting_says_so():
    module = nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in ("body", "aux_classifier")})
    assert scaled(module) == {}
    assert scaled(module, classifier_lr_scale=10) == {"aux_classifier.weight": 10}
    module.rate_scales = {"aux": 3, "": 2}
    assert scaled(module) == {"body.weight": 2, "aux_classifier.weight": 3}
    assert scaled(module, classifier_lr_scale=1) == {"body.weight": 2}


def test_alexnet_declares_what_stored_runs_had():
    with torch.device("meta"):
        alexnet = build_encoder("cnn", ModelConfig(cnn="alexnet", pretrained=False), 224)
    assert len(scaled(alexnet)) == 6 and scaled(alexnet) == scaled(alexnet, classifier_lr_scale=10)


def test_a_prefix_that_matches_nothing_is_refused():
    module = nn.Linear(1, 1)
    module.rate_scales = {"wieght": 2}
    with pytest.raises(InputError, match=r"Linear\.rate_scales has 'wieght'"):
        scaled(module)


@pytest.mark.parametrize("seed", range(20))
def test_every_element_of_a_shard_gets_its_parameters_scale(seed):
    draws, scales, starts, whole = random.Random(seed), {}, {}, []
    first = draws.randrange(10)
    for name in "abcdefghijkl":
        scales[name], starts[name] = draws.choice([1, 1, 0, 2, 10]), len(whole) - first
        whole += [scales[name]] * draws.randint(1, 4)
    expected = whole[first : first + draws.randint(1, 20)]
    shard = torch.ones(len(expected))
    assert LearningRates(shard, flat_groups(starts, scales)).scale_(shard).tolist() == expected


def test_an_adamw_run_counts_each_modules_updates_and_resumes_bit_for_bit(toy_config):
    steps = {"schedule.warmup_steps": 1, "schedule.adapt_steps": 2}
    whole, stopped = (
        toy_config(steps | {"optimizer.rule": "adamw", "optimizer.schedule": "cosine"}, name)
        for name in ("whole", "stopped")
    )
    train(whole)
    with pytest.raises(Interrupted):
        train(stopped, Listener(("adapt", 1)))
    train(stopped)
    assert_same_weights(whole, stopped)
    counts = {
        name.split(".")[1]: int(n) for name, n in final_state(whole).items() if name.endswith(".updates")
    }
    assert counts == {"vit": 2 * 2, "vit_head": 2 * 3, "cnn": 2 * 6, "cnn_head": 2 * 3}
