"""A 4-bit base under the Sharders that split it, on one GPU."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.gpu


@pytest.mark.skipif(not torch.cuda.is_available(), reason="tests/sharding/test_sharded_qlora.py does this on a CPU")
@pytest.mark.skipif(not find_spec("bitsandbytes"), reason="no bitsandbytes")
@pytest.mark.skipif(torch.__version__ < "2.12" and not find_spec("deepspeed"), reason="no Sharder for 4 bits")
def test_a_packed_base_trains_as_bitsandbytes_own_layers_do(saved_model):
    """In a process of its own, as a process group lasts."""
    model = saved_model(head_dim=32, hidden_size=64, intermediate_size=128, initializer_range=0.1)
    command = [sys.executable, "-m", "tests.gpu.sharded_qlora", str(model)]
    loopback = os.environ | {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=loopback, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert "passed" in done.stdout
