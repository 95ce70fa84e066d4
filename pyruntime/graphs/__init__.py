"""The graph IR, Triton's ensembles, and what the compilers of other pipeline dialects share."""
