// The interface between the gRPC code in C++ and Python, which owns the socket or the grpcio call,
// zlib, the access keys, and every method other than inference.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "frontend/grpc/keepalive.h"

namespace pyruntime {

class SharedRegions;

using StreamId = std::int32_t;

// pyruntime/frontends/grpc/transport.py implements this. No method may throw or destroy the
// session, and only `write` may call back into it.
class GrpcTransport {
 public:
  // Offers a call that is not inference. If Python serves the method, it returns true, and later
  // uses the call's `read`, `write` and `end`. `model` is its Seldon-Model metadata, or empty.
  virtual bool on_open(StreamId call, std::string_view path, std::string_view model) = 0;
  // The result of one `read`: a message, or nothing once the client has sent its last.
  virtual void on_message(StreamId call, std::optional<std::string_view> message) = 0;
  // A call that Python accepted is gone, whether or not it had ended.
  virtual void on_close(StreamId call) = 0;

  // Python later calls the call's `on_inflated` or `on_deflated`, or else its `end`.
  virtual void inflate(StreamId call, std::string_view encoding, std::string_view message) = 0;
  virtual void deflate(StreamId call, std::string_view encoding, std::string_view message) = 0;

  // Whether metadata of this name becomes a request parameter.
  virtual bool forwards(std::string_view name) = 0;

  // Sends bytes to the client.
  virtual void write(std::string_view bytes) = 0;
  // Nothing more will be written or read.
  virtual void finish() = 0;
  // Like `finish`, but without waiting for the client to read what has been written.
  virtual void abort() = 0;

 protected:
  ~GrpcTransport() = default;
};

// Checks the keys of restricted APIs (--grpc-restricted-protocol). The keys stay in Python.
struct GrpcGuard {
  using Secrets = std::map<std::string, std::string>;

  // Metadata of these names goes to `refusal`, and nowhere else.
  std::set<std::string, std::less<>> secret_names;
  bool restricts_inference = false;  // if not, `refusal` is asked only about the other methods
  // Why a call is refused, or an empty string if it is allowed. It does not throw.
  std::function<std::string(std::string_view path, const Secrets& given)> refusal;
};

struct GrpcSettings {
  bool forwards_metadata = false;          // if not, `GrpcTransport::forwards` is never called
  bool compresses = false;                 // inference responses, for a client that accepts that
  const SharedRegions* regions = nullptr;  // null unless the endpoint allows shared memory
  const GrpcGuard* guard = nullptr;        // null unless it restricts an API
  KeepaliveOptions keepalive{};
};

}  // namespace pyruntime
