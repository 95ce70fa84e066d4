"""The callback nodes between an InferenceGraph's steps: conditions, conversions and errors.

KServe distinguishes a step's *reply*, of any status, from a *fault*, which ends the request.
"""

import re
from collections.abc import Sequence

import msgspec

from pyruntime._core import Code, Error, Packet
from pyruntime.graphs.ir import Outcome
from pyruntime.integrations.kserve import bodies
from pyruntime.integrations.kserve.conditions import Condition, NotJsonError, first_match

# Ports. A packet that leaves by FAULT goes straight to the caller.
NEXT = 0
FAULT = 1
SKIP = 2  # past a step that is not to run; a Switch's steps have the ports after it

_FILLED_LIST = re.compile(rb"\[\s*[^\s\]]")
_UNMATCHED = "None of the routes matched with the switch condition"  # KServe's words


def empty_like(template: Packet) -> Packet:
    return Packet(template.engine, template.context)


def fault(template: Packet, cause: str, code: Code = Code.INTERNAL, status: int = 500) -> Outcome:
    body = msgspec.json.encode({"error": "Failed to process request", "cause": cause})
    failed = empty_like(template).replace(code=code, message=cause)
    return FAULT, failed.replace(body=body, http_status=status)


def failure(template: Packet, where: str, error: Error) -> Packet:
    code, message = error.args
    return empty_like(template).replace(code=code, message=f"{where}: {message}")


def name_sole_tensor(name: str, packet: Packet) -> Outcome:
    """Renames a sole tensor for a pipeline, which is schemaless, so the core cannot match it."""
    tensors = packet.tensors
    if len(tensors) == 1 and tensors[0].name != name:
        packet = packet.replace(tensors=[tensors[0].renamed(name)], parts=[])
    return NEXT, packet


async def prepare_inputs(where: str, inputs: bodies.ModelInputs, packet: Packet) -> Outcome:
    """A model cannot take an error, so the step fails with the one that it was given."""
    if packet.code is not Code.OK:
        return SKIP, packet
    try:
        return NEXT, await bodies.to_inputs(packet, inputs)
    except Error as error:
        return SKIP, failure(packet, where, error)


async def map_predictions(packet: Packet) -> Outcome:
    if (body := packet.body) is None:
        is_predictions = packet.is_v1 and packet.code is Code.OK and not packet.parts
        return NEXT, packet.replace(model="") if is_predictions else packet
    found = await bodies.outline_if_json(body)
    span = found.members.get("predictions") if found else None
    if span is None or not _FILLED_LIST.match(body, span[0]):
        return NEXT, packet
    mapped = b"".join((b'{"instances":', memoryview(body)[span[0] : span[1]], b"}"))
    return NEXT, empty_like(packet).replace(body=mapped)


async def check_condition(where: str, condition: Condition, packet: Packet) -> Outcome:
    """If it is not met, the Sequence ends with this reply and 200, even if it had failed."""
    try:
        if await first_match(packet, [condition]) is not None:
            return NEXT, packet
    except NotJsonError:
        return invalid_response(packet)
    except Error as error:
        return _condition_fault(packet, where, error)
    if packet.code is Code.OK and not packet.http_status:
        return SKIP, packet
    return SKIP, empty_like(packet).replace(body=await bodies.to_json(packet), http_status=200)


def invalid_response(packet: Packet) -> Outcome:
    return fault(packet, "invalid response")  # KServe's words


async def switch(
    where: str, conditions: Sequence[Condition | None], unmatched_status: int | None, packet: Packet
) -> Outcome:
    try:
        index = await first_match(packet, conditions)
    except NotJsonError:
        index = None
    except Error as error:
        return _condition_fault(packet, where, error)
    if index is not None:
        return SKIP + 1 + index, packet
    if unmatched_status is None:
        return SKIP, packet
    code = Code.NOT_FOUND if unmatched_status == 404 else Code.INTERNAL
    return fault(packet, _UNMATCHED, code, unmatched_status)


async def require_object(where: str, packet: Packet) -> Outcome:
    """An Ensemble can only merge JSON objects."""
    if (body := packet.body) is not None:
        found = await bodies.outline_if_json(body)
        if found is None or not found.is_object:
            shown = bodies.excerpt(body) or "nothing"
            return fault(packet, f"{where}: an Ensemble needs a JSON object, but got {shown}")
    return NEXT, packet


def timed_out(where: str, seconds: int, packet: Packet) -> Outcome:
    return fault(packet, f"{where}: no reply in {seconds} s", Code.DEADLINE_EXCEEDED)


async def answer_with_tensors(packet: Packet) -> Outcome:
    try:
        return NEXT, await bodies.to_tensors(packet)
    except Error as error:
        problem = f"the graph's reply is not tensors, so call it at :predict: {error.args[1]}"
        return NEXT, empty_like(packet).replace(code=Code.INTERNAL, message=problem)


def _condition_fault(packet: Packet, where: str, error: Error) -> Outcome:
    code, message = error.args
    return fault(packet, f"{where}: the condition needs the tensors as JSON: {message}", code)
