// What the native gRPC transport leaves to Python: the socket, zlib, access keys, and the methods
// that are not inference.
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

// None of these may throw or destroy the session, and only `write` may call it.
class GrpcTransport {
 public:
  // Whether it serves this method. If so, it goes on with the call's `read`, `write` and `end`.
  // `model` is the call's Seldon-Model, or empty.
  virtual bool on_open(StreamId call, std::string_view path, std::string_view model) = 0;
  // Answers one `read`, with nothing once the client has sent its last message.
  virtual void on_message(StreamId call, std::optional<std::string_view> message) = 0;
  // One of its calls has gone, ended or not.
  virtual void on_close(StreamId call) = 0;

  // To be met with the call's `on_inflated` or `on_deflated`, or else with `end`.
  virtual void inflate(StreamId call, std::string_view encoding, std::string_view message) = 0;
  virtual void deflate(StreamId call, std::string_view encoding, std::string_view message) = 0;

  // Whether metadata of this name becomes a request parameter.
  virtual bool forwards(std::string_view name) = 0;

  virtual void write(std::string_view bytes) = 0;
  // Nothing more will be written or read.
  virtual void finish() = 0;
  // In place of `finish`, for a client that is not to be waited for.
  virtual void abort() = 0;

 protected:
  ~GrpcTransport() = default;
};

// What a session knows of --grpc-restricted-protocol. The keys themselves stay with the host.
struct GrpcGuard {
  using Secrets = std::map<std::string, std::string>;

  // Metadata of these names goes to `refusal`, and nowhere else.
  std::set<std::string, std::less<>> secret_names;
  bool restricts_inference = false;  // if not, `refusal` is asked only about the other methods
  // Why a call may not go on, or nothing if it may. It does not throw.
  std::function<std::string(std::string_view path, const Secrets& shown)> refusal;
};

struct GrpcSettings {
  bool forwards_metadata = false;          // if not, the host is never asked
  bool compresses = false;                 // inference responses, for a client that accepts that
  const SharedRegions* regions = nullptr;  // null unless the endpoint allows shared memory
  const GrpcGuard* guard = nullptr;        // null unless it restricts an API
  KeepaliveOptions keepalive{};
};

}  // namespace pyruntime
