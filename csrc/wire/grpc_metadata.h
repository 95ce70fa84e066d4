// What a gRPC call's metadata says about the inference requests that the call carries.
#pragma once

#include <string>
#include <string_view>

#include "wire/exchange.h"

namespace pyruntime {

struct CallMetadata {
  Parameters forwarded;  // the entries that --grpc-header-forward-pattern matches
  std::string traceparent;
  std::string tracestate;
  bool ends_on_error = false;  // a stream's first error becomes the call's status

  // Keeps an entry that means something to the server itself.
  void read(std::string_view name, std::string_view value);
  // Throws Error.
  void forward(std::string_view name, std::string_view value);
  // Before the exchange is submitted. Throws Error.
  void apply(Exchange& exchange) const;
};

}  // namespace pyruntime
