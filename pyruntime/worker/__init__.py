"""The code that runs in worker processes, each of which serves one instance of a model.

`fork_server` forks a worker, `main` loads its model, and the Cython loop in `native/` executes
batches. The server's side is `pyruntime.supervisor`, which nothing here imports.
"""
