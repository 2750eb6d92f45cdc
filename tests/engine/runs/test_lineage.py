"""No figure counts an image whose label trained or chose the model, or any that it descends from."""

import random
import shutil
from pathlib import Path

import pytest

from fastecb.engine.runs.folder import RunFolder
from fastecb.engine.runs.lineage import seen_by
from fastecb.engine.runs.split_record import SplitRecord
from fastecb.engine.training.run import train
from tests.engine.commands import fastecb

QUICK = {
    "model.vit": None,
    "method.name": "source_only",
    "schedule.warmup_steps": 1,
    "schedule.adapt_steps": 0,
}


@pytest.mark.parametrize("seed", range(3))
def test_each_generation_leaves_out_what_all_before_it_saw(toy_config, tmp_path, capsys, seed):
    draw, weights, learnt, chose = random.Random(seed), None, set(), set()
    for generation in range(3):
        settings = {"seed": draw.randrange(1000), "data.shots": 1, "model.cnn_weights": weights}
        result = train(config := toy_config(QUICK | settings, f"run-{generation}"))
        folder = RunFolder(config.output)
        sets = {role: set(own.digests) for role, own in SplitRecord.read(folder.path).sets.items()}
        learnt, chose = learnt | sets["labeled_target"], chose | sets["validation"]
        unseen = len(sets["whole_test"] - learnt - chose)
        assert (result["data"]["test"], result["data"]["validation"]) == (
            unseen,
            len(sets["validation"] - learnt),
        )
        # All that the next one gets is a lone file, and then not even that is left.
        weights = tmp_path / f"lone-{generation}.safetensors"
        shutil.copy(draw.choice([folder.model_file, folder.checkpoints.paths()[-1]]), weights)
        (tmp_path / f"lone-{generation - 1}.safetensors").unlink(missing_ok=True)
        for other in ([], ["data.target=street"]):
            assert f"% of {unseen} street images" in fastecb(capsys, "eval", folder.path, *other).out
        shutil.rmtree(folder.path)
    assert unseen < len(sets["whole_test"] - sets["validation"])


@pytest.mark.parametrize("name", ["model.safetensors", "checkpoints/adapt-000000000.safetensors", ""])
def test_for_a_file_that_does_not_say_its_run_folder_does(name):
    run = Path(__file__).parent / "format_2/runs/finished"
    sets, seen = SplitRecord.read(run).sets, seen_by(run / name)
    assert set(seen["learnt"]) == {*sets["source"].digests, *sets["labeled_target"].digests}
    assert set(seen["chose"]) == set(sets["validation"].digests)
