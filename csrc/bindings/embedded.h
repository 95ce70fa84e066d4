// Requests from the program that embeds the server, and their replies. Nothing is encoded.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <vector>

#include "bindings/packets.h"
#include "codec/infer.h"

namespace pyruntime {

// Copies each of `inputs`, a (name, datatype, shape, row-major buffer, parameters), to `storage`.
// Any thread may call it, even for the pool: blocks are taken and dropped under the GIL, which the
// loop never lets go of while it is in the allocator.
DecodedRequest local_request(std::string id, const pybind11::dict& parameters,
                             const pybind11::list& inputs, std::vector<std::string> outputs,
                             Storage& storage);

// Takes the response's outputs.
HeldPacket local_reply(pybind11::object engine, const ReplyHeader& header, Response& response);

}  // namespace pyruntime
