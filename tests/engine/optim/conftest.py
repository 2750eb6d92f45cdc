import pytest

from fastecb.engine.config.schema import RuntimeConfig
from fastecb.engine.distributed.world import join_world


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def one_rank(request, monkeypatch):
    """A world that runs its collectives."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with join_world(RuntimeConfig(device=request.param, force_distributed=True)) as world:
        yield world
