// The bodies of HTTP's generate extension: one flat JSON object each way.
#pragma once

#include <string>
#include <string_view>

#include "codec/infer.h"
#include "core/signature.h"
#include "pool/buffer_ref.h"

namespace pyruntime {

// A key that names one of the signature's inputs is that input, and any other is a parameter.
// For a schemaless model, arrays, objects and the top level's strings are inputs.
DecodedRequest decode_generate(std::string_view body, const Signature& signature, Storage& storage);

// Appends one line of JSON. It throws for an output that JSON cannot hold.
void encode_generate(const ReplyHeader& header, const Response& response, std::string& out);

}  // namespace pyruntime
