"""How a worker, and the model in it, talks to the server about everything but inference.

`pyruntime.supervisor` is at the other end. Requests and responses travel through csrc/ipc instead.
"""
