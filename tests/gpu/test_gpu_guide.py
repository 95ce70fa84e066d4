"""The manual's guide to GPUs works as it is printed."""

from gpu_libraries import with_libraries
from readmes import following


def test_the_example_works_as_printed(gpu_env, tmp_path):
    with following("docs/how-to/gpu.md", tmp_path, with_libraries(gpu_env, "cupy")) as reader:
        assert any(reader.printed.values())
