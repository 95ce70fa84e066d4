// The metadata of a gRPC call that affects its inference requests. GrpcCall fills it in from the
// headers, and then decodes each request through it.
#pragma once

#include <string>
#include <string_view>

#include "codec/infer.h"
#include "codec/request_rules.h"
#include "frontend/infer_context.h"
#include "frontend/seldon_headers.h"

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
  void read(std::string_view name, std::string_view value) {
    if (name == "traceparent") {
      traceparent = value;
    } else if (name == "tracestate") {
      tracestate = value;
    } else if (name == "triton_grpc_error") {
      ends_on_error = value == "true";
    } else if (name == seldon_model_header) {
      model = value;
    }
    if (!is_clients_text(name)) return;
    header_bytes += name.size() + value.size() + 32;  // as HTTP/2 counts it
    if (header_bytes <= max_metadata_bytes) headers.emplace_back(name, value);
  }

  // Throws Error.
  void forward(std::string_view name, std::string_view value) {
    add_parameter(forwarded, std::string(name), std::string(value));
  }

  // Reads a ModelInferRequest, for the model that the metadata names, if it does. Throws Error.
  DecodedRequest decode(BufferRef message, Storage& storage) const {
    DecodedRequest decoded = decode_infer_proto(std::move(message), storage, true);
    if (!model.empty()) decoded.model = std::string(choose_model(model, decoded.model));
    return decoded;
  }

  // Before the request is submitted. Throws Error.
  void apply(InferContext& infer_context, bool is_on_stream) const {
    if (infer_context.model().reads_headers()) {
      if (header_bytes > max_metadata_bytes) {
        refuse("the call's metadata is longer than the limit of ", max_metadata_bytes, " bytes");
      }
      infer_context.give_headers(headers, is_on_stream);
    }
    if (!forwarded.empty()) forward_headers(infer_context.request(), forwarded);
    if (!traceparent.empty())
      infer_context.arrival() = {.traceparent = traceparent, .tracestate = tracestate};
  }

 private:
  static constexpr std::size_t max_metadata_bytes = 64 << 10;

  // Not those that gRPC's libraries add to every call, nor binary ones.
  static bool is_clients_text(std::string_view name) {
    return name != "user-agent" && name != "accept-encoding" && name != "content-length" &&
           !name.starts_with("grpc-") && !name.ends_with("-bin");
  }
};

}  // namespace pyruntime
