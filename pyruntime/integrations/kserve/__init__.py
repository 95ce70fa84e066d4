"""KServe: InferenceGraphs, InferenceServices, the V1 protocol and the graph router."""

PLATFORM = "kserve_inference_graph"  # in an InferenceGraph's metadata
# On an InferenceGraph: what a Switch answers when none of its conditions holds.
SWITCH_ANNOTATION = "pyruntime/unmatched-switch"
