"""The code that runs in worker processes, each of which serves one or more model instances.

`fork_server` forks a worker, `main` or `threads` loads its models, and the Cython loop in `native/`
executes batches. The server's side is `pyruntime.supervisor`, which nothing here imports.
"""
