"""Real pipelines on pyruntime, on its rivals, and with no server at all."""
