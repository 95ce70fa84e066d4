"""Builds the transcript for `pyruntime verify`, from the calls that the core recorded."""

from pyruntime import _core
from pyruntime._core import Code, Error, Packet
from pyruntime.common.transcript import (
    RecordedCall,
    RecordedEdge,
    RecordedNode,
    RecordedTensor,
    Role,
)
from pyruntime.graphs import ir
from pyruntime.repository.catalog import Catalog


def assemble(recorded: _core.Transcript, engine: _core.Engine, catalog: Catalog) -> RecordedCall:
    """The request's own call. Raises Error."""
    calls: dict[int, RecordedCall] = {}
    graphs: dict[int, ir.Graph] = {}
    for id_, parent, node, model, number, request, response, ns in recorded.take(engine):
        if parent and (node is None or parent not in graphs):
            continue  # a Python model made this call, and will again when it is replayed
        call = calls[id_] = _call(node, model, number, request)
        if response is not None and response.code is not Code.CANCELLED:
            call.outputs, call.seconds = _tensors(response), ns / 1e9
            call.error = None if response.code is Code.OK else response.message
        if node is not None:
            calls[parent].calls.append(call)
            if node >= len(graphs[parent].nodes):
                raise _reloaded(calls[parent].model)
            if not isinstance(graphs[parent].nodes[node], ir.CallNode):
                call.obstacle = "it runs on another server"
                continue
            if graphs[parent].nodes[node].batch_rows:
                call.obstacle = "it runs on several requests' rows"
                continue
        if model not in catalog or not (version := catalog[model].versions.get(number)):
            raise _reloaded(model)
        if version.fused:
            why = f"{model!r} has fused steps, which cannot be recorded; leave out --fuse-steps"
            raise Error(Code.INVALID_ARGUMENT, why)
        if version.config.HasField("sequence_batching"):
            call.obstacle = "it is stateful"
        elif version.config.response_cache.enable and engine.has_cache:
            call.obstacle = "its answers are cached"
        if version.graph is not None:
            graphs[id_], call.nodes = version.graph, _nodes(version.graph)
            call.renames_freely = version.graph.takes_packets
    return next(iter(calls.values()))


def _reloaded(model: str) -> Error:
    return Error(Code.UNAVAILABLE, f"{model!r} was replaced while the request ran; try again")


def _call(node: int | None, model: str, version: int, request: Packet) -> RecordedCall:
    context = request.context
    return RecordedCall(
        node=node,
        model=model,
        version=version,
        request_id=context.id,
        parameters=context.parameters,
        headers=context.headers,
        inputs=_tensors(request),
        requested=request.outputs,
    )


def _tensors(packet: Packet) -> list[RecordedTensor]:
    return [
        RecordedTensor(t.name, t.datatype, t.shape, t.data, t.parameters) for t in packet.tensors
    ]


def _nodes(graph: ir.Graph) -> list[RecordedNode]:
    nodes = [RecordedNode(_role(node), node.label, []) for node in graph.nodes]
    for edge in graph.edges:
        if not edge.is_trigger and edge.only is not ir.Only.FAILURE:
            recorded = RecordedEdge(edge.source, list(edge.tensors), edge.takes_rest)
            nodes[edge.target].edges.append(recorded)
    return nodes


def _role(node: ir.Node) -> Role:
    match node:
        case ir.InputNode():
            return Role.INPUT
        case ir.OutputNode():
            return Role.OUTPUT
        case ir.CallNode() | ir.CallbackNode(metric=tuple()):
            return Role.STEP
    return Role.ROUTING
