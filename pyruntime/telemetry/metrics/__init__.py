"""The server's Prometheus metrics."""
