"""Seeded packets to and from the V2 protocol. The oracles are protobuf and json."""

import asyncio
import json
import struct
import threading

import numpy as np
import pytest
from tensors import LISTABLE, TYPES, listed, random_array, random_text, raw
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse

from pyruntime import _core
from pyruntime._core import Context, Encoding, Engine, Error, Packet, Tensor
from pyruntime.graphs import codecs

SEEDS = range(30)
FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}


@pytest.fixture(scope="module")
def blank():
    context = Context().replace(headers=[(b"x-user", b"ann")], key=b"k")
    engine = Engine(64 << 20, print)
    yield Packet(engine, context)
    *_, leased = engine.host_pool
    assert leased == 0


def random_parameters(rng):
    values = [True, False, -3, 2**40, 0.25, random_text(rng)]
    return {f"p{i}{random_text(rng)}": values[rng.integers(6)] for i in range(rng.integers(3))}


def random_tensors(seed, datatypes):
    """Each is (name, datatype, array, parameters). Names repeat."""
    rng = np.random.default_rng(seed)
    chosen = map(str, rng.choice(list(datatypes), rng.integers(6)))
    return [
        (f"t{rng.integers(2)}", one, random_array(rng, one, True), random_parameters(rng))
        for one in chosen
    ]


def expected(tensors):
    return [(name, kind, list(a.shape), raw(a), more) for name, kind, a, more in tensors]


def contents(packet):
    return [(t.name, t.datatype, t.shape, bytes(t.data), t.parameters) for t in packet.tensors]


def holding(blank, tensors):
    return blank.replace(tensors=[Tensor(*tensor) for tensor in expected(tensors)])


def as_json(tensors):
    return [
        {"name": n, "datatype": d, "shape": a.shape, "data": listed(a).tolist(), "parameters": p}
        for n, d, a, p in tensors
    ]


def from_json(entries):
    def array(entry):
        if entry["datatype"] == "BYTES":
            return np.array([element.encode() for element in entry["data"]], object)
        return np.array(entry["data"], TYPES[entry["datatype"]][0])

    return [
        (e["name"], e["datatype"], e["shape"], raw(array(e)), e.get("parameters", {}))
        for e in entries
    ]


def proto_parameters(parameters):
    return {name: {FIELDS[type(value)]: value} for name, value in parameters.items()}


def plain(parameters):
    return {name: value.ListFields()[0][1] for name, value in parameters.items()}


def as_proto(tensors, is_typed):
    return [
        {"name": n, "datatype": d, "shape": a.shape, "parameters": proto_parameters(p)}
        | ({"contents": {TYPES[d][1]: a.ravel().tolist()}} if is_typed else {})
        for n, d, a, p in tensors
    ]


def from_proto(entries, raws):
    pairs = zip(entries, raws, strict=True)
    return [(e.name, e.datatype, list(e.shape), data, plain(e.parameters)) for e, data in pairs]


def test_json_is_read_as_a_request_and_as_a_response(blank):
    for seed in SEEDS:
        tensors = random_tensors(seed, LISTABLE)
        for key, decode in (("inputs", codecs.decode_request), ("outputs", codecs.decode_response)):
            message = json.dumps({key: as_json(tensors)}, sort_keys=seed % 2).encode()

            packet = asyncio.run(decode(blank, message, Encoding.JSON))

            assert contents(packet) == expected(tensors), seed


def test_json_is_written_as_a_request_and_as_a_response(blank):
    for seed in SEEDS:
        tensors = random_tensors(seed, LISTABLE)
        for key, encode in (("inputs", codecs.encode_request), ("outputs", codecs.encode_response)):
            message = asyncio.run(encode(holding(blank, tensors), Encoding.JSON))

            assert from_json(json.loads(message)[key]) == expected(tensors), seed


@pytest.mark.parametrize("is_typed", [False, True])
@pytest.mark.parametrize("is_off_loop", [False, True])
def test_protobuf_is_read_as_a_request_and_as_a_response(blank, is_typed, is_off_loop):
    for seed in SEEDS:
        tensors = random_tensors(seed, LISTABLE if is_typed else TYPES)
        entries = as_proto(tensors, is_typed)
        raws = [] if is_typed else [raw(array) for _, _, array, _ in tensors]
        for decode, message in (
            (_core.decode_request, ModelInferRequest(inputs=entries, raw_input_contents=raws)),
            (_core.decode_response, ModelInferResponse(outputs=entries, raw_output_contents=raws)),
        ):
            packet = decode(blank, message.SerializeToString(), Encoding.PROTO, None, is_off_loop)

            assert contents(packet) == expected(tensors), seed


def test_protobuf_is_written_as_a_request_and_as_a_response(blank):
    for seed in SEEDS:
        tensors = random_tensors(seed, TYPES)
        packet = holding(blank, tensors)

        ask = ModelInferRequest.FromString(
            asyncio.run(codecs.encode_request(packet, Encoding.PROTO, "m", "2"))
        )
        answer = ModelInferResponse.FromString(
            asyncio.run(codecs.encode_response(packet, Encoding.PROTO))
        )

        assert (ask.model_name, ask.model_version) == ("m", "2")
        assert from_proto(ask.inputs, ask.raw_input_contents) == expected(tensors), seed
        assert from_proto(answer.outputs, answer.raw_output_contents) == expected(tensors), seed


@pytest.mark.parametrize("encoding", Encoding)
def test_a_request_keeps_all_that_it_says_and_the_headers_that_it_came_with(blank, encoding):
    own = {"priority": 2, "timeout": 9, "sequence_id": 2**63 + 1, "sequence_start": True}
    request = {"id": "7", "parameters": own | {"a": "b"}, "inputs": [], "outputs": [{"name": "Y"}]}
    first = _core.decode_request(blank, json.dumps(request).encode(), Encoding.JSON, None, False)

    message = _core.encode_request(first, encoding, "", "", False)
    packet = _core.decode_request(blank, message, encoding, None, False)

    assert json.loads(_core.encode_request(packet, Encoding.JSON, "", "", False)) == request
    assert packet.context.parameters == {"a": "b"}
    assert (packet.context.headers, packet.context.key) == ([(b"x-user", b"ann")], b"k")


@pytest.mark.parametrize("encoding", Encoding)
def test_a_response_keeps_its_model_parameters_and_id(blank, encoding):
    response = {"id": "7", "model_name": "m", "model_version": "3", "parameters": {"a": 1}}
    sent = json.dumps(response | {"outputs": []}).encode()
    first = _core.decode_response(blank, sent, Encoding.JSON, None, False)

    message = _core.encode_response(first, encoding, False)
    packet = _core.decode_response(blank, message, encoding, None, False)

    assert (packet.model, packet.version, packet.parameters) == ("m", 3, {"a": 1})
    assert (packet.context.id, packet.context.key) == ("7", b"k")


def test_a_response_may_have_nulls_a_named_version_and_binary_data(blank):
    output = {"name": "Y", "datatype": "FP16", "shape": [1], "parameters": {"binary_data_size": 2}}
    response = {"model_name": "", "model_version": "v1.2", "id": None, "outputs": [output]}
    head = json.dumps(response | {"parameters": {"headers": {"a": "b"}}}).encode()

    like = blank.replace(model="step")
    packet = _core.decode_response(like, head + b"ab", Encoding.JSON, len(head), False)

    assert (packet.model, packet.version, packet.parameters) == ("step", 0, {})
    assert contents(packet) == [("Y", "FP16", [1], b"ab", {})]


def test_parts_are_written_under_their_keys(blank):
    part = blank.replace(tensors=[Tensor("Y", "INT32", [1], struct.pack("<i", 4))])
    packet = blank.replace(parts=[("a", part), ("b", part)])

    outputs = json.loads(_core.encode_response(packet, Encoding.JSON, False))["outputs"]

    assert [(out["name"], out["data"]) for out in outputs] == [("a.Y", [4]), ("b.Y", [4])]


Y = {"name": "Y", "datatype": "FP32", "shape": [2]}
SHARED = {"shared_memory_region": "r", "shared_memory_byte_size": 8}


@pytest.mark.parametrize(
    ("decode", "message", "problem"),
    [
        (_core.decode_response, {"predictions": [1]}, "'outputs' is missing"),
        (_core.decode_response, {"outputs": [Y | {"data": [1]}]}, "output 'Y': expected 2 elem"),
        (_core.decode_request, {"inputs": [Y | {"parameters": SHARED}]}, "shared memory"),
        (_core.decode_response, ModelInferResponse(outputs=[Y]), "output 'Y': expected 2 elem"),
        (
            _core.decode_response,
            ModelInferResponse(outputs=[Y], raw_output_contents=[b"abcd"]),
            "output 'Y': expected 8 bytes",
        ),
        (
            _core.decode_response,
            ModelInferResponse(outputs=[Y], raw_output_contents=[bytes(8)] * 2),
            "each of the 1 outputs, got 2",
        ),
        (
            _core.decode_request,
            ModelInferRequest(inputs=[Y], raw_input_contents=[b"abcd"]),
            "input 'Y': expected 8 bytes",
        ),
    ],
)
def test_a_bad_message_is_refused_with_its_reason(blank, decode, message, problem):
    with pytest.raises(Error, match=problem):
        if isinstance(message, dict):
            decode(blank, json.dumps(message).encode(), Encoding.JSON, None, False)
        else:
            decode(blank, message.SerializeToString(), Encoding.PROTO, None, False)


@pytest.mark.parametrize("encoding", Encoding)
def test_a_damaged_response_is_refused_or_can_be_written_again(blank, encoding):
    refused = 0
    for seed in range(200):
        rng = np.random.default_rng(seed)
        small = [one for one in random_tensors(seed, LISTABLE) if one[2].size < 100]
        message = bytearray(_core.encode_response(holding(blank, small), encoding, False))
        message[rng.integers(len(message))] = rng.integers(256)
        try:
            packet = _core.decode_response(blank, message, encoding, None, False)
        except Error:
            refused += 1
        else:
            ModelInferResponse.FromString(_core.encode_response(packet, Encoding.PROTO, False))
    assert 0 < refused < 200


def test_only_a_large_message_leaves_the_loops_thread(blank, monkeypatch):
    threads, encode = [], _core.encode_response

    def watched(*arguments):
        threads.append(threading.current_thread() is threading.main_thread())
        return encode(*arguments)

    monkeypatch.setattr(_core, "encode_response", watched)
    for count in (1, 100_000):
        packet = blank.replace(tensors=[Tensor("Y", "UINT8", [count], bytes(count))])
        asyncio.run(codecs.encode_response(packet, Encoding.JSON))

    assert threads == [True, False]
