"""The pipelines on each server. A rival's module runs in that rival's own environment."""
