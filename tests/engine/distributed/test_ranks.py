"""Several ranks give one rank's model."""

import re
from pathlib import Path

import pytest
import torch

from fastecb.engine.config.loading import build_config
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.training.run import train
from tests import toy
from tests.engine.distributed import jobs
from tests.engine.optim.update_checks import RULES, STAGES
from tests.runs import assert_same_weights, final_state, logged_steps
from tests.traces import TRACES

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]
HERE = Path(__file__).parent
SHOTS = {"ssda": 2, "uda": 0}
ADAMW = {"optimizer.rule": "adamw", "optimizer.schedule": "cosine", "runtime.zero_stage": 2}
VARIANTS = toy.OUTSIDE_METHODS | toy.PAPERS_METHODS | {"adamw": ADAMW}


@pytest.fixture(scope="module")
def config(toy_images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")

    def make(output, overrides=None):
        places = {"data.root": toy_images, "data.cache_dir": folder / "cache", "output": folder / output}
        return build_config(toy.SETTINGS, {"runtime.precision": "fp64"}, places, overrides or {})

    return make


@pytest.fixture(scope="module")
def alone(config):
    configs = {setting: config(f"{setting}-alone", {"data.shots": shots}) for setting, shots in SHOTS.items()}
    for each in configs.values():
        train(each)
    return configs


@pytest.fixture(scope="module")
def two_ranks(config):
    """One launch of DeepSpeed that makes all the runs which the tests below look at."""
    pytest.importorskip("deepspeed")
    train(config("handed-up", {"schedule.adapt_steps": 2}))
    configs = [
        config(f"{setting}-{stage}", {"data.shots": shots, "runtime.zero_stage": stage})
        for setting, shots in SHOTS.items()
        for stage in STAGES
    ]
    configs += [
        config("handed-down", {"runtime.zero_stage": 2, "schedule.adapt_steps": 2}),
        config("handed-up", {"runtime.zero_stage": 1}),
        config("bf16", {"runtime.zero_stage": 2, "runtime.precision": "bf16", "data.backend": "cache"}),
        config("per-rank", {"runtime.batch_norm": "per_rank"}),
    ]
    configs += [config(name, settings) for name, settings in VARIANTS.items()]
    files = [jobs.arguments(each)[1] for each in configs]
    return jobs.finish(jobs.start([*jobs.deepspeed("--num_gpus", "2"), HERE / "on_each_rank.py", *files]))


def test_the_traces_pass_on_two_ranks(two_ranks):
    for stage in STAGES:
        assert all(
            two_ranks.count(f"[{path.stem} passed on 2 ranks at stage {stage}]") == 2 for path in TRACES
        )


def test_each_rule_takes_torchs_steps_on_two_ranks(two_ranks):
    for stage in STAGES:
        assert all(two_ranks.count(f"[{rule} passed on 2 ranks at stage {stage}]") == 2 for rule in RULES)


def test_an_error_on_one_rank_frees_the_other_and_both_run_again(two_ranks):
    assert "[rank 0 left with IndexError]" in two_ranks and "[rank 1 left with RankLost]" in two_ranks


def test_deepspeed_waits_no_longer_than_the_timeout(two_ranks):
    assert re.search(r"\[rank 0: Lost contact with another rank: .*Timed out waiting 5000ms", two_ranks)


def test_the_fused_batch_norm_passes_a_trace_on_two_ranks():
    jobs.finish(jobs.start([*jobs.torchrun(2), HERE / "fused_on_each_rank.py"], TRITON_INTERPRET="1"))


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("setting", SHOTS)
def test_two_ranks_give_one_ranks_run(two_ranks, alone, config, setting, stage):
    shared = config(f"{setting}-{stage}")
    assert_same_weights(alone[setting], shared, 1e-8)
    assert logged_steps(alone[setting]) == logged_steps(shared)
    expected, result = (RunFolder(each.output).result() for each in (alone[setting], shared))
    assert (result["hardware"]["ranks"], result["fast_paths"]["zero_stage"]) == (2, stage)
    assert any(result["data"][name] % 2 for name in ("test", "validation")), "no set has uneven shares"
    assert all(result[name] == expected[name] for name in ("warmup", "last", "selected"))


@pytest.mark.parametrize("name", VARIANTS)
def test_other_methods_and_adamw_give_one_ranks_weights_on_two(two_ranks, config, name):
    train(lone := config(f"{name}-alone", VARIANTS[name]))
    assert RunFolder(config(name).output).result()["hardware"]["ranks"] == 2
    assert_same_weights(lone, config(name), 1e-8)


def test_a_run_moves_between_world_sizes_and_stages(two_ranks, alone, config):
    train(config("handed-down"))
    assert_same_weights(alone["ssda"], config("handed-down"), 1e-8)
    assert_same_weights(alone["ssda"], config("handed-up"), 1e-8)


def test_zero_in_bf16_follows_float64(two_ranks, alone, config):
    low, full = (RunFolder(each.output).metrics()[1] for each in (config("bf16"), alone["ssda"]))
    assert low["loss/supervised_vit"] == pytest.approx(full["loss/supervised_vit"], rel=0.05)


def test_statistics_a_rank_change_the_cnn_and_not_the_vits_warmup(two_ranks, alone, config):
    configs = config("per-rank"), alone["ssda"]
    apart, shared = (RunFolder(each.output).metrics()[3] for each in configs)
    assert apart["loss/supervised_vit"] == pytest.approx(shared["loss/supervised_vit"], abs=1e-8)
    assert not torch.allclose(*(final_state(each)["cnn.bn1.running_var"] for each in configs))
