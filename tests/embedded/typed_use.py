"""A user's script, for mypy. It is strict, so an `ignore` that meets no error is one itself."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import assert_type

import pyruntime

inputs = {"X": np.ones(3, np.float32)}


async def program() -> None:
    with pyruntime.Server(Path("models"), http_port=0, load_model=["a", "b"]) as server:
        assert_type(server.addresses["http"], str)
        assert_type(server.infer("a", inputs, timeout=1, sequence_id="s")["Y"], NDArray[Any])
        response = await server.async_infer("a", [pyruntime.Tensor("X", inputs["X"])])
        assert_type(response.tensors[0].name(), str)
        server.infer("b", response, parameters={"seed": 1})
        async for one in server.stream("a", inputs):
            assert_type(one, pyruntime.Response)
        try:
            server.load("a", config={"max_batch_size": 8})
        except pyruntime.NotFoundError as error:
            assert_type(error, pyruntime.NotFoundError)

        server.infer("a", {"X": [1.0]})  # type: ignore[arg-type]
        server.infer("a", inputs, time_out=1)  # type: ignore[call-arg]
        server.infer("a", inputs, timeout="1")  # type: ignore[arg-type]
        pyruntime.Sever()  # type: ignore[attr-defined]
