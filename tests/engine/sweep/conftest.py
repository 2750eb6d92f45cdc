import pytest
import yaml

from tests import toy


@pytest.fixture
def sweep_file(toy_config, tmp_path):
    toy.write_config(toy_config(), tmp_path / "toy.yaml")

    def write(**settings):
        path = tmp_path / "sweep.yaml"
        settings = {"base": "toy.yaml", "output": str(tmp_path / "sweep")} | settings
        path.write_text(yaml.safe_dump(settings, sort_keys=False))
        return path

    return write
