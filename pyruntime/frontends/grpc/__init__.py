"""KServe v2 over gRPC: two transports, and the one table of methods that they serve."""
