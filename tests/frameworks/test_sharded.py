"""Loading into sharded models, on real processes that talk over loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

KERNELS = {"torch": [(3, 8193), (8193, 2)], "jax": [(4096, 6), (8192, 5)]}


@pytest.mark.parametrize("framework", KERNELS)
def test_each_process_reads_only_its_own_slices(tmp_path, framework):
    generator = np.random.default_rng(0)
    kernels = {f"{i}.kernel": generator.random(shape, np.float32) for i, shape in enumerate(KERNELS[framework])}
    save_file(kernels, tmp_path / "m.safetensors")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, Path(__file__).with_name("sharded_workers.py"), framework, tmp_path / "m.safetensors"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
    workers = [subprocess.Popen([*command, str(rank), address], env=environment) for rank in range(2)]
    try:
        assert [worker.wait(240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
