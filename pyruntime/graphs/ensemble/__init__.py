"""Triton's ensembles: checking them, and compiling them to the graph IR."""
