"""No run is ever lost: stopping, resuming, extending, and what may not be overwritten."""

import errno
import shutil
from pathlib import Path

import pytest

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.runs import storage
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.training.interrupts import Interrupted
from fastecb.engine.training.run import train
from tests.runs import Listener, assert_same_weights, files, logged_steps

DROPOUT = {"model.vit_kwargs.drop_path_rate": 0.3, "model.cnn_kwargs.drop_rate": 0.3}


def interrupt(config, at):
    with pytest.raises(Interrupted, match=f"saved at {at[0]} step {at[1]}. Run the same command again"):
        train(config, Listener(at))


@pytest.mark.parametrize(
    "overrides",
    [{}, DROPOUT, {"runtime.precision": "bf16"}, {"data.backend": "cache"}],
    ids=["plain", "dropout", "bf16", "cache"],
)
def test_a_run_stopped_again_and_again_ends_as_an_unbroken_one(toy_config, overrides):
    whole, broken = toy_config(overrides), toy_config(overrides, "broken")
    expected = train(whole)
    for at in (("warmup", 1), ("warmup", 4), ("adapt", 3)):
        interrupt(broken, at)
    result = train(broken)
    assert_same_weights(whole, broken)
    assert logged_steps(whole) == logged_steps(broken)
    assert all(result[stage] == expected[stage] for stage in ("warmup", "last", "selected"))


def test_raising_adapt_steps_continues_a_finished_run(toy_config):
    whole, extended = toy_config(), toy_config(output="extended")
    train(whole)
    train(toy_config({"schedule.adapt_steps": 2}, "extended"))
    assert train(extended)["last"]["step"] == 4
    assert_same_weights(whole, extended)


def test_a_cosine_run_is_lengthened_only_from_the_end_of_its_warmup(toy_config):
    cosine = {"optimizer.schedule": "cosine", "method.name": "ent", "model.vit": None}
    train(toy_config(cosine | {"schedule.adapt_steps": 0}))
    train(short := toy_config(cosine | {"schedule.adapt_steps": 2}))
    with pytest.raises(InputError, match=r"learning rate jump.*warmup_from"):
        train(toy_config(cosine))
    advised, whole = (
        toy_config(cosine | {"schedule.warmup_from": short.output}, "new"),
        toy_config(cosine, "whole"),
    )
    train(advised), train(whole)
    assert_same_weights(advised, whole)


def test_a_borrowed_warmup_gives_the_run_made_alone(toy_config):
    lender, changes = toy_config({"schedule.adapt_steps": 0}, "lender"), {"method.tau_vit": 0.4}
    alone, borrower = (
        toy_config(changes),
        toy_config(changes | {"schedule.warmup_from": lender.output}, "borrower"),
    )
    for config in (lender, alone, borrower):
        train(config)
    assert_same_weights(alone, borrower)
    assert logged_steps(alone) == logged_steps(borrower)
    with pytest.raises(InputError, match="seed was 1, now 2"):
        train(toy_config({"seed": 2, "schedule.warmup_from": lender.output}, "stranger"))


def test_nothing_overwrites_a_run(toy_config, toy_images, tmp_path):
    config = toy_config()
    result = train(config)
    before = files(Path(config.output))
    fewer = shutil.copytree(toy_images, tmp_path / "fewer")
    next((fewer / "studio").rglob("*.jpg")).unlink()
    refusals = {
        "method.tau_vit was 0.6, now 0.7": {"method.tau_vit": 0.7},
        "more than schedule.adapt_steps": {"schedule.adapt_steps": 3},
        "other images or labels": {"data.root": fewer},
    }
    for message, overrides in refusals.items():
        with pytest.raises(InputError, match=message):
            train(toy_config(overrides))
    with RunFolder(config.output).locked(), pytest.raises(InputError, match="still running"):
        train(config)
    assert train(config)["selected"] == result["selected"]
    assert files(Path(config.output)) == before


@pytest.mark.parametrize("name", ["config.yaml", "model.safetensors"])
def test_a_folder_of_someone_elses_files_is_refused(toy_config, name):
    config = toy_config()
    Path(config.output).mkdir()
    (Path(config.output) / name).write_text("seed: 1")
    with pytest.raises(InputError, match="would be overwritten"):
        train(config)


def flip_a_bit(content):
    return content[:-100] + bytes([content[-100] ^ 1]) + content[-99:]


@pytest.mark.parametrize(
    "damage", [flip_a_bit, lambda content: content[:-1], lambda _: b""], ids=["bit", "cut", "empty"]
)
def test_a_damaged_checkpoint_is_reported_and_the_one_before_used(toy_config, damage):
    whole, damaged, listener = toy_config(), toy_config(output="damaged"), Listener()
    train(whole)
    interrupt(damaged, ("adapt", 3))
    newest = RunFolder(damaged.output).checkpoints.paths()[-1]
    newest.write_bytes(damage(newest.read_bytes()))
    train(damaged, listener)
    assert f"{newest} is damaged" in listener.messages[0]
    assert "Resuming from adapt step 2." in listener.messages
    assert_same_weights(whole, damaged)
    assert logged_steps(whole) == logged_steps(damaged)


def test_a_full_disk_loses_nothing_saved_before(toy_config, monkeypatch):
    whole, config = toy_config(), toy_config(output="full")
    train(whole)
    interrupt(config, ("adapt", 1))
    saved = files(Path(config.output) / "checkpoints")

    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half a file")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patched, pytest.raises(InputError, match="No space left"):
        patched.setattr(storage, "save_file", fill_the_disk)
        train(config)
    assert files(Path(config.output) / "checkpoints") == saved
    train(config)
    assert_same_weights(whole, config)


def test_a_newer_format_is_refused_rather_than_passed_over(toy_config, monkeypatch):
    config = toy_config()
    interrupt(config, ("warmup", 1))
    monkeypatch.setattr("fastecb.engine.runs.migrations.FORMAT", 1)
    with pytest.raises(InputError, match="has format 3, but"):
        RunFolder(config.output).checkpoints.newest(print)
