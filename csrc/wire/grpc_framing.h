// What gRPC adds to HTTP/2: status codes, timeouts and length-prefixed messages.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "core/status.h"
#include "core/time.h"
#include "pool/lease.h"

namespace pyruntime {

inline constexpr std::size_t grpc_prefix_bytes = 5;
inline constexpr std::size_t max_grpc_message_bytes = INT32_MAX;  // protobuf's own limit

// The number that `grpc-status` carries.
int grpc_code(Code code);

// The start of a long message. Clients drop a reply with over 8 KiB of metadata, status and all.
std::string shorten_status(std::string_view message);

// As `grpc-message` carries it.
std::string percent_encode(std::string_view message);

// Reads `grpc-timeout`, such as "250m". Nothing if it is malformed.
std::optional<Duration> parse_grpc_timeout(std::string_view value);

// Fills in the prefix, for which the first bytes of `framed` were left free.
void write_grpc_prefix(std::string& framed);

// Room that ends on a 16-byte boundary, so that a message's last raw tensor can stay where it lies.
Lease allocate_message(std::size_t size, Storage& storage);

// Gathers one message from the pieces in which it arrives.
class MessageReader {
 public:
  // Takes bytes until the message is whole, and returns those left over. Throws Error.
  std::string_view read(std::string_view bytes, Storage& storage);

  // The part of the message still to come. Bytes put there need no copy when they are `read`.
  Lease unfilled() const { return message_.slice(filled_, message_.size() - filled_); }

  // Leaves the reader ready for another message. Throws Error if this one is not whole.
  Lease take();

 private:
  void allocate(Storage& storage);

  std::array<char, grpc_prefix_bytes> prefix_{};
  std::size_t prefix_filled_ = 0;
  Lease message_;
  std::size_t filled_ = 0;
};

}  // namespace pyruntime
