// The V2 inference protocol over HTTP: a JSON body, which binary tensors may follow.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "codec/infer.h"
#include "pool/buffer_ref.h"

namespace pyruntime {

// `header_length` is the request's Inference-Header-Content-Length: the size of its JSON part. Zero
// makes it a raw binary request.
DecodedRequest decode_infer_json(std::string_view body, std::optional<std::size_t> header_length,
                                 Storage& storage);

// Appends the body, and returns the size of its JSON part if binary data follows that. It throws
// for an output that JSON cannot hold, and `out` is then unchanged.
std::optional<std::size_t> encode_infer_json(const ReplyHeader& header, const ReplyFormat& format,
                                             const Response& response, std::string& out);

// The client's side of the same call. The request has no binary data.
void encode_request_json(const OutgoingRequest& request, std::string& out);
DecodedResponse decode_response_json(std::string_view body,
                                     std::optional<std::size_t> header_length, Storage& storage);

}  // namespace pyruntime
