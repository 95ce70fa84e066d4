"""`pyruntime verify` on an ensemble whose steps run on a GPU."""

import numpy as np
from gpu_models import ADD_ONE, numbers, serve_on_gpus, write_step
from harness import write_chain

from pyruntime.tools.verify.command import main


def test_tensors_that_pass_between_steps_on_a_gpu_are_verified(gpu_env, tmp_path):
    write_step(tmp_path / "models", "inc", ADD_ONE)
    write_chain(tmp_path / "models", "twice", ["inc", "inc"])
    np.savez(tmp_path / "input.npz", X=numbers(50_000))
    with serve_on_gpus(tmp_path / "models", env=gpu_env) as server:
        assert main(["twice", f"--input={tmp_path}/input.npz", f"--url={server.http}"]) == 0
