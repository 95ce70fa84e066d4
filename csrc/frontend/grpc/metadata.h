// The metadata of a gRPC call that affects its inference requests. GrpcCall fills it in from the
// headers, and then decodes each request through it.
#pragma once

#include <string>
#include <string_view>

#include "frontend/infer_context.h"

namespace pyruntime {

struct CallMetadata {
  Parameters forwarded;  // the entries that --grpc-header-forward-pattern matches
  std::string traceparent;
  std::string tracestate;
  std::string model;             // Seldon-Model
  Headers headers;               // the client's own: most calls have none
  std::size_t header_bytes = 0;  // of those, including any that were past the limit
  bool ends_on_error = false;    // a stream's first error becomes the call's status

  // Takes any entry but HTTP/2's own.
  void read(std::string_view name, std::string_view value);
  // Throws Error.
  void forward(std::string_view name, std::string_view value);
  // Reads a ModelInferRequest, for the model that the metadata names, if it does. Throws Error.
  DecodedRequest decode(BufferRef message, Storage& storage) const;
  // Before the request is submitted. Throws Error.
  void apply(InferContext& infer_context, bool is_on_stream) const;
};

}  // namespace pyruntime
