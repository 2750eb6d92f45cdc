"""What a run takes over from the model that it starts from."""

from pathlib import Path
from typing import Any, NamedTuple

from fastecb.data_pipeline.errors import InputError
from fastecb.engine.config.schema import walk
from fastecb.engine.inference.deployed import DeployedModel
from fastecb.engine.runs.folder import RunFolder, model_file_of
from fastecb.engine.runs.split_record import SplitRecord

# Its task, and all on which its features and weights depend.
_KEPT = ("seed", "data.", "augmentation.", "model.", "teacher.", "runtime.precision")


class Earlier(NamedTuple):
    model_file: Path
    folder: RunFolder | None  # None for a model file on its own.

    @classmethod
    def at(cls, path: Path) -> "Earlier":
        file = model_file_of(path)
        folder = RunFolder(file.parent)
        return cls(file, folder if file == folder.model_file and folder.config_file.exists() else None)

    def settings(self, target: Any) -> dict[str, Any]:
        """For a run on `target`."""
        kept = self._of_run(self.folder, target) if self.folder else self._of_model()
        return kept | {
            "data.labels": None,
            "model.authors_checkpoint": None,
            "model.cnn_weights": str(self.model_file.absolute()),
            "model.in_service": True,
        }

    def read_already(self) -> set[int]:
        """The digests of the images whose teacher's features are likely to be in the cache."""
        record = self.folder and self.folder.teacher_file.exists() and SplitRecord.read(self.folder.path)
        return set(record.digest_of("source", "labeled_target", "unlabeled").values()) if record else set()

    def _of_run(self, folder: RunFolder, target: Any) -> dict[str, Any]:
        config = folder.config()
        if not self.model_file.is_file():
            raise InputError(f"{folder.path} has no model to start from: finish that run first.")
        kept = {name: value for name, _, value in walk(config) if name.startswith(_KEPT)}
        if config.model.vit is None:  # so the recipe's teaches
            kept = {name: value for name, value in kept.items() if not name.startswith("model.vit")}
        return kept if target == config.data.target else kept | {"data.lists": None}

    def _of_model(self) -> dict[str, Any]:
        deployed = DeployedModel(self.model_file)
        blueprint = deployed.blueprint
        overlay = {"pretrained_cfg_overlay": blueprint.defaults} if blueprint.defaults else {}
        return {
            "data.image_size": deployed.image_size,
            "data.bit_depth": deployed.bit_depth,
            "model.cnn": blueprint.name,
            "model.cnn_kwargs": {k: v for k, v in blueprint.kwargs.items() if k != "img_size"} | overlay,
            "model.resnet_variant": blueprint.resnet_variant,
            "model.normalization": "declared" if "mean" in blueprint.defaults else "imagenet",
        }
