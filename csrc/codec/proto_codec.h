// gRPC's inference messages, read and written without a protobuf library's copies.
#pragma once

#include <string>

#include "codec/infer.h"
#include "pool/buffer_ref.h"

namespace pyruntime {

// Reads a ModelInferRequest. One large raw input stays in `message` if it is aligned for its type,
// as the last one is when the message ends on a 16-byte boundary. The rest are copied to `storage`.
DecodedRequest decode_infer_proto(BufferRef message, Storage& storage);

// Appends a ModelInferResponse with raw_output_contents. If it throws, `out` is as it was.
void encode_infer_proto(const ReplyHeader& header, const ReplyFormat& format,
                        const Response& response, std::string& out);

// The client's side of the same call. The request has raw_input_contents.
void encode_request_proto(const OutgoingRequest& request, std::string& out);
DecodedResponse decode_response_proto(BufferRef message, Storage& storage);

}  // namespace pyruntime
