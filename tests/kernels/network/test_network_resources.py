import re
import struct

import numpy as np
import pytest

from benchmarks.resources import TARGETS, compile_in_subprocess


@pytest.mark.slow
def test_the_network_kernels_compile_for_every_target_with_no_spills():
    found = compile_in_subprocess("tests.kernels.network.network_launches:launch_all")
    assert {entry.target for entry in found} == set(TARGETS)
    assert not [entry[:5] for entry in found if entry.spill_bytes or entry.shared_bytes >= 99 * 1024]


@pytest.mark.slow
def test_batch_norm_has_no_spill_and_no_device_wide_barrier_in_any_variant():
    found = compile_in_subprocess("tests.kernels.network.network_launches:launch_resnet_layers", [86])
    assert not [entry[:5] for entry in found if entry.spill_bytes or entry.shared_bytes >= 99 * 1024]
    assert not [entry.kernel for entry in found if re.search(r"\b(atom|red|membar|fence)\.", entry.ptx)]


@pytest.mark.slow
def test_in_float64_the_compiled_constants_are_float64_too():
    """The interpreter would not show one that the compiler rounded to float32."""
    found = compile_in_subprocess("tests.kernels.network.network_launches:launch_all_in_float64", [86])
    assert all(entry.shared_bytes < 99 * 1024 for entry in found)
    code = "".join(entry.ptx for entry in found)
    for constant in (1e-5, 0.1, 0.7071067811865476, -1.3257480647361592):
        assert f"0d{struct.pack('>d', constant).hex().upper()}" in code
        assert f"0d{struct.pack('>d', float(np.float32(constant))).hex().upper()}" not in code
