"""KServe: InferenceGraphs, InferenceServices, the V1 protocol and the graph router."""

# On an InferenceGraph: what a Switch answers when none of its conditions holds.
SWITCH_ANNOTATION = "pyruntime/unmatched-switch"
