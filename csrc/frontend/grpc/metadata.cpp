#include "frontend/grpc/metadata.h"

#include "codec/proto_codec.h"
#include "codec/request_rules.h"
#include "frontend/seldon_headers.h"

namespace pyruntime {
namespace {

constexpr std::size_t max_header_bytes = 64 << 10;
constexpr std::size_t header_overhead = 32;  // as HTTP/2 counts it

// Not those that gRPC's libraries add to every call, nor binary ones.
bool is_clients_text(std::string_view name) {
  return name != "user-agent" && name != "accept-encoding" && name != "content-length" &&
         !name.starts_with("grpc-") && !name.ends_with("-bin");
}

}  // namespace

void CallMetadata::read(std::string_view name, std::string_view value) {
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
  header_bytes += name.size() + value.size() + header_overhead;
  if (header_bytes <= max_header_bytes) headers.emplace_back(name, value);
}

void CallMetadata::forward(std::string_view name, std::string_view value) {
  add_parameter(forwarded, std::string(name), std::string(value));
}

DecodedRequest CallMetadata::decode(BufferRef message, Storage& storage) const {
  DecodedRequest decoded = decode_infer_proto(std::move(message), storage);
  if (!model.empty()) decoded.model = std::string(choose_model(model, decoded.model));
  return decoded;
}

void CallMetadata::apply(InferContext& infer_context, bool is_on_stream) const {
  if (infer_context.model().reads_headers()) {
    if (header_bytes > max_header_bytes) {
      refuse("the call's metadata is longer than the limit of ", max_header_bytes, " bytes");
    }
    infer_context.give_headers(headers, is_on_stream);
  }
  if (!forwarded.empty()) forward_headers(infer_context.request(), forwarded);
  if (!traceparent.empty())
    infer_context.arrival() = {.traceparent = traceparent, .tracestate = tracestate};
}

}  // namespace pyruntime
