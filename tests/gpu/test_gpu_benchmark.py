"""benchmarks/gpu.py, at its smallest."""

from gpu_libraries import run_python, with_libraries
from harness import ROOT


def test_the_benchmark_finds_that_hops_between_cupy_steps_copy_nothing(gpu_env):
    env = with_libraries(gpu_env, "cupy", "cuda")
    flags = "--megabytes=1", "--rounds=2", "--only", "hops", "regions", "copies"
    printed = run_python(ROOT / "benchmarks/gpu.py", *flags, env=env)
    assert "Bytes copied in hops | 0\n" in printed
    assert printed.count("Gathering") == 4
    assert printed.count("in CUDA shared memory") == 2
