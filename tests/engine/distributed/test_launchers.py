"""The commands of the guide, and what happens when a rank is stopped or dies."""

import signal
import sys
import time

import pytest

from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.training.run import train
from tests import toy
from tests.engine.distributed import jobs
from tests.runs import assert_same_weights

pytestmark = pytest.mark.slow
FLOAT64 = {"runtime.precision": "fp64"}
ENDLESS = FLOAT64 | {"schedule.adapt_steps": 10**6}


@pytest.fixture
def expected(toy_config):
    config = toy_config(FLOAT64, "expected")
    train(config)
    return config


@pytest.mark.parametrize("launcher", ["python", "deepspeed"])
def test_the_script_trains_as_the_command_does(toy_config, expected, launcher):
    config = toy_config(FLOAT64)
    prefix = [sys.executable] if launcher == "python" else jobs.deepspeed("--num_gpus", "1")
    jobs.finish(jobs.start([*prefix, jobs.TRAIN, *jobs.arguments(config)]))
    assert_same_weights(expected, config)


def test_torchrun(toy_config, expected):
    config = toy_config(FLOAT64)
    output = jobs.finish(jobs.start([*jobs.torchrun(2), jobs.TRAIN, *jobs.arguments(config)]))
    assert output.count("The model is") == 1
    assert_same_weights(expected, config, 1e-8)


def test_two_nodes_from_a_hostfile(toy_config, expected, tmp_path):
    config, port, hostfile = toy_config(FLOAT64), jobs.free_port(), tmp_path / "hostfile"
    hostfile.write_text("localhost slots=1\n127.0.0.1 slots=1\n")
    script = [jobs.TRAIN, *jobs.arguments(config)]
    nodes = [
        jobs.start(
            [*jobs.deepspeed("--hostfile", hostfile, "--no_ssh", "--node_rank", node, port=port), *script]
        )
        for node in "01"
    ]
    for node in nodes:
        jobs.finish(node)
    assert RunFolder(config.output).result()["hardware"]["ranks"] == 2
    assert_same_weights(expected, config, 1e-8)


def wait_until_adapting(config, processes):
    deadline = time.monotonic() + jobs.PATIENCE
    while not any(row["phase"] == "adapt" for row in RunFolder(config.output).metrics()):
        for process in processes:
            if process.poll() is not None or time.monotonic() > deadline:
                process.kill()
                pytest.fail(process.communicate()[0])
        time.sleep(0.05)


def test_a_signal_to_one_rank_saves_on_all(toy_config):
    config = toy_config(ENDLESS)
    first, second = jobs.start_ranks(config)
    wait_until_adapting(config, (first, second))
    second.send_signal(signal.SIGINT)
    jobs.finish(second, 128 + signal.SIGINT)
    output = jobs.finish(first, 128 + signal.SIGTERM)
    step = RunFolder(config.output).checkpoints.newest(print).progress.step
    assert f"saved at adapt step {step}. Run the same command again" in output
    resumed, whole = (
        toy_config(FLOAT64 | {"schedule.adapt_steps": step + 1}, name) for name in ("run", "whole")
    )
    train(resumed)
    train(whole)
    assert_same_weights(whole, resumed, 1e-8)


def test_a_dead_rank_ends_the_job_with_a_message(toy_config):
    config = toy_config(ENDLESS)
    first, second = jobs.start_ranks(config)
    wait_until_adapting(config, (first, second))
    second.kill()
    jobs.finish(second, -signal.SIGKILL)
    output = jobs.finish(first, 1)
    assert "Lost contact with another rank" in output and "Traceback" not in output


def test_the_slurm_script_saves_and_requeues_at_its_time_limit(toy_config, tmp_path):
    """Slurm's commands are stand-ins: `srun` runs one task, with the variables that it would set."""
    config, tools = toy_config(ENDLESS), tmp_path / "bin"
    tools.mkdir()
    stand_ins = {
        "srun": f'echo $$ > "{tmp_path}/task"; SLURM_PROCID=0 SLURM_LOCALID=0 exec "$@"',
        "scancel": f'kill -TERM "$(cat "{tmp_path}/task")"',
        "scontrol": f'echo "$@" >> "{tmp_path}/scontrol"; echo 127.0.0.1',
    }
    for name, body in stand_ins.items():
        (tools / name).write_text(f"#!/bin/bash\n{body}\n")
        (tools / name).chmod(0o755)
    job = jobs.start(
        ["bash", toy.REPOSITORY / "docs" / "slurm.sbatch", *jobs.arguments(config)],
        PATH=f"{tools}:{jobs.BIN}:/usr/bin:/bin",
        SLURM_JOB_ID="7", SLURM_NTASKS="1", SLURM_JOB_NODELIST="node",
    )  # fmt: skip
    wait_until_adapting(config, [job])
    job.send_signal(signal.SIGUSR1)
    assert "Stopped and saved" in jobs.finish(job)
    assert "requeue 7" in (tmp_path / "scontrol").read_text()
