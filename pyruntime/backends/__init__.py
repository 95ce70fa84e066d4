"""Backends, each of which loads and runs one kind of model inside a worker process.

`base.py` is the public interface that a worker calls. Each built-in backend is a package whose
`backend.py` has the class that pyproject.toml registers. The package checks that its framework is
installed before anything imports it, so a missing one gets an error that names the extra.

    python                 Triton's Python backend; `pb_utils.py` is `triton_python_backend_utils`
    onnx, pytorch,         turn a model file into a function of arrays, which
    tensorflow, tensorrt   `common/batching.py` calls once for each batch
    sklearn, xgboost,      turn a request's tensors into a table, with `common/tabular`
    lightgbm
    fil                    Triton's backend for forests, on XGBoost, LightGBM or Treelite
    huggingface, mlserver  take any tensors, and also read MLServer's model-settings.json
"""
