"""KServe: InferenceGraphs, InferenceServices, the V1 protocol and the graph router."""
