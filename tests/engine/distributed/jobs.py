"""Starts training through the real launchers, over loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from tests import toy

BIN = Path(sys.executable).parent
TRAIN = str(toy.REPOSITORY / "engine" / "train.py")
PATIENCE = 1800  # Only against a hang: two ranks on a slow, shared processor have taken fifteen minutes.


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def deepspeed(*options, port=None):
    return [BIN / "deepspeed", "--master_addr", "127.0.0.1", "--master_port", port or free_port(), *options]


def torchrun(ranks):
    return [
        BIN / "torchrun",
        "--nproc-per-node",
        str(ranks),
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        free_port(),
    ]


def arguments(config):
    return ["--config", toy.write_config(config, Path(f"{config.output}.yaml"))]


def start(command, **variables):
    path = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(toy.REPOSITORY))))
    environment = toy.environment(PYTHONPATH=path, **variables)
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(process, status=0):
    try:
        output = process.communicate(timeout=PATIENCE)[0]
    except subprocess.TimeoutExpired:
        process.terminate()  # which a launcher passes on to its ranks
        output = f"Still running after {PATIENCE} s:\n{process.communicate(timeout=PATIENCE)[0]}"
        raise AssertionError(output) from None
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def start_ranks(config, size=2):
    """With the variables that a launcher or Slurm's `srun` would set, so that a test can signal one rank."""
    shared = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = [sys.executable, TRAIN, *arguments(config)]
    return [start(command, RANK=str(rank), LOCAL_RANK=str(rank), **shared) for rank in range(size)]
