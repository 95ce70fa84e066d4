"""Calls a step that has a `serviceUrl`, and converts its request and its reply."""

from urllib.parse import urlsplit

from pyruntime._core import Code, Error, Packet
from pyruntime.graphs import codecs
from pyruntime.graphs.codecs import Encoding
from pyruntime.graphs.ir import Outcome
from pyruntime.graphs.remote import service_at
from pyruntime.graphs.remote.binary_tensors import TensorPoster, json_size_of
from pyruntime.graphs.remote.http_service import HttpService
from pyruntime.integrations.kserve import bodies
from pyruntime.integrations.kserve.callbacks import NEXT, empty_like, failure, fault
from pyruntime.integrations.kserve.graph_spec import Step
from pyruntime.integrations.kserve.headers import propagated

# For a caller who sent tensors, the code of each HTTP status. Any other 4xx is INVALID_ARGUMENT.
_CODES = {
    404: Code.NOT_FOUND,
    408: Code.DEADLINE_EXCEEDED,
    429: Code.UNAVAILABLE,
    501: Code.UNSUPPORTED,
    502: Code.UNAVAILABLE,
    503: Code.UNAVAILABLE,
    504: Code.DEADLINE_EXCEEDED,
}


class RemoteStep:
    def __init__(self, step: Step, timeout_s: int | None) -> None:
        self._step = step
        self._service = service_at(step.url)
        self._timeout_s = timeout_s
        path = urlsplit(step.url).path
        self._is_v1 = path.endswith((":predict", ":explain"))
        self._is_v2 = "/v2/" in path and path.endswith("/infer")
        self._poster = None
        if self._is_v2 and isinstance(self._service, HttpService):
            self._poster = TensorPoster(self._service)

    async def __call__(self, packet: Packet, left_s: float | None) -> Outcome:
        limits = (one for one in (self._timeout_s, left_s) if one is not None)
        timeout_s = min(limits, default=None)
        try:
            if isinstance(self._service, HttpService):
                return NEXT, await self._post(self._service, packet, timeout_s)
            if packet.code is not Code.OK:  # gRPC has no way to send it
                return NEXT, packet
            try:
                request = await bodies.to_inputs(packet)
            except Error as error:
                return NEXT, failure(packet, self._step.where, error)
            headers = propagated(packet.context.headers, False)
            reply = await self._service.infer(request, headers, timeout_s)
            return NEXT, reply.replace(is_v1=request.is_v1, model=reply.model or self._step.label)
        except Error as error:
            code, message = error.args
            return fault(packet, f"{self._step.where}: {message}", code)

    async def _post(self, service: HttpService, packet: Packet, timeout_s: float | None) -> Packet:
        body = packet.body
        headers = propagated(packet.context.headers, body is not None)
        json_size = None
        if self._poster is not None and body is None and packet.code is Code.OK:
            reply = await self._poster.post(await bodies.to_tensors(packet), headers, timeout_s)
            json_size = json_size_of(reply) if reply.status == 200 else None
        else:
            reply = await service.post(await self._request_body(packet, body), headers, timeout_s)
        answer = empty_like(packet).replace(model=self._step.label, http_status=reply.status)
        if json_size is not None:
            tensors = await codecs.decode_response(answer, reply.body, Encoding.JSON, json_size)
            return tensors.replace(is_v1=packet.is_v1)
        answer = answer.replace(body=reply.body)
        if not 200 <= reply.status <= 299:
            other = Code.INVALID_ARGUMENT if 400 <= reply.status <= 499 else Code.INTERNAL
            message = f"{self._step.where}: status {reply.status}: {bodies.excerpt(reply.body)}"
            return answer.replace(code=_CODES.get(reply.status, other), message=message)
        sent_v2_tensors = body is None and (self._is_v2 or packet.is_plain)
        if sent_v2_tensors and await _is_v2_response(reply.body):
            tensors = await codecs.decode_response(answer, reply.body, Encoding.JSON)
            return tensors.replace(is_v1=packet.is_v1)
        return answer

    async def _request_body(self, packet: Packet, body: bytes | None) -> bytes:
        if body is not None:
            # It goes as it is, unless it is a V2 response, which a V2 service could only refuse.
            if self._is_v2 and packet.http_status and await _is_v2_response(body):
                request = await codecs.decode_response(packet, body, Encoding.JSON)
                request = request.replace(outputs=packet.outputs)
                return await codecs.encode_request(request, Encoding.JSON)
            return body
        # Tensors go in the protocol that the URL shows, or else in the one that the client spoke.
        if packet.code is not Code.OK:
            return await bodies.to_json(packet)
        if packet.is_plain and not packet.parts and self._is_v1:
            return await bodies.to_v1(packet, "instances")
        if packet.is_plain and not packet.parts:
            return await codecs.encode_request(packet, Encoding.JSON)
        return await bodies.to_json(packet)


async def _is_v2_response(body: bytes) -> bool:
    found = await bodies.outline_if_json(body)
    return found is not None and bodies.is_v2_response(found)
