"""The best weights so far of a run that has stopped, or is still going."""

from collections.abc import Callable
from contextlib import suppress

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.inference.deployed import DeployedModel, describe_model
from fastecb.engine.models.ensemble import as_deployed, members
from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.own_split import recover_record
from fastecb.engine.runs.split_record import SplitRecord


def is_unfinished(folder: RunFolder) -> bool:
    """Whether its checkpoints hold a later choice than any model file, as when it was given more steps."""
    if not (folder.config_file.is_file() and folder.checkpoints.paths()):
        return False
    if not folder.model_file.exists():
        return True
    with suppress(InputError):  # The model file needs neither the result nor the config.
        return folder.result_file.exists() and folder.result() is None
    return False


def best_so_far(folder: RunFolder, on_note: Callable[[str], None]) -> DeployedModel:
    config, checkpoint = folder.config(), folder.checkpoints.newest(on_note)
    assert checkpoint is not None
    progress, weights = checkpoint.progress, checkpoint.selected_weights
    step = progress.selected_step
    is_adapted = progress.phase == "adapt" and step > 0
    # Until then a copy is the CNN itself, and the warm-up may be another method's.
    state = as_deployed(weights, members(progress.deployed if is_adapted else "cnn"))
    model = DeployedModel(folder.path, (state, describe_model(config, record_of(folder).classes)))
    if is_adapted:
        moment = f"step {step} of adaptation"
    else:
        moment = f"step {step} of the warm-up" if progress.phase == "warmup" else "the end of the warm-up"
    on_note(f"{folder.path} has not finished. Using its best weights so far, from {moment}.")
    return model


def record_of(folder: RunFolder) -> SplitRecord:
    """Where the run holds none, it is made again from the data."""
    try:
        return SplitRecord.read(folder.path) or recover_record(folder, folder.config())
    except InputError as error:
        raise InputError(
            f"{folder.path} has no record of its classes and images, and they cannot be found: {error}"
        ) from error
