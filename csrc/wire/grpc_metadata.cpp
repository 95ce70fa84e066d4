#include "wire/grpc_metadata.h"

#include "wire/request_rules.h"

namespace pyruntime {

void CallMetadata::read(std::string_view name, std::string_view value) {
  if (name == "traceparent") {
    traceparent = value;
  } else if (name == "tracestate") {
    tracestate = value;
  } else if (name == "triton_grpc_error") {
    ends_on_error = value == "true";
  }
}

void CallMetadata::forward(std::string_view name, std::string_view value) {
  add_parameter(forwarded, std::string(name), std::string(value));
}

void CallMetadata::apply(Exchange& exchange) const {
  if (!forwarded.empty()) forward_headers(exchange.request(), forwarded);
  if (!traceparent.empty())
    exchange.arrival() = {.traceparent = traceparent, .tracestate = tracestate};
}

}  // namespace pyruntime
