// What gRPC adds to HTTP/2: status codes, timeouts and length-prefixed messages.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/status.h"
#include "base/time.h"
#include "pool/buffer_ref.h"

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

// Throws Error unless this `grpc-encoding` is one in which we read a compressed message.
void check_encoding(std::string_view encoding);
// Our choice from a `grpc-accept-encoding`. Empty if it lists none that we write.
std::string_view choose_encoding(std::string_view accepted);

// Fills in the prefix of a message of this size.
void write_grpc_prefix(char* prefix, std::size_t size, bool is_compressed);

// A buffer that ends on a 16-byte boundary, so that a message's last raw tensor can stay where it
// lies.
BufferRef allocate_message(std::size_t size, Storage& storage);
BufferRef copy_message(std::string_view message, Storage& storage);

// Gathers one message from the pieces in which it arrives.
class MessageReader {
 public:
  MessageReader() = default;
  // Of a longer message, it reads only this much until it is told what to do with the rest.
  explicit MessageReader(std::size_t head_bytes) : head_bytes_(head_bytes) {}

  // Takes bytes until the message is whole or `needs_room`, and returns those left over. Throws
  // Error.
  std::string_view read(std::string_view bytes, Storage& storage);

  // The part of the message still to come. Bytes put there need no copy when they are `read`.
  BufferRef unfilled() const { return message_.slice(filled_, message_.size() - filled_); }

  bool needs_room() const { return beyond_ != 0 && !is_skipping_ && filled_ == message_.size(); }
  std::string_view head() const { return message_.view(); }
  std::size_t size() const { return message_.size() + beyond_; }
  void make_room(Storage& storage);
  // The rest is dropped as it comes, and the head stands for the message.
  void skip() { is_skipping_ = true; }

  bool is_empty() const { return prefix_filled_ == 0; }
  bool is_whole() const { return prefix_filled_ == prefix_.size() && filled_ == size(); }
  bool is_compressed() const { return prefix_[0] != 0; }

  // Leaves the reader ready for another message. Throws Error if this one is not whole.
  BufferRef take();
  [[noreturn]] void refuse_unfinished() const;

 private:
  void allocate(Storage& storage);

  std::array<char, grpc_prefix_bytes> prefix_{};
  std::size_t prefix_filled_ = 0;
  BufferRef message_;
  std::size_t filled_ = 0;
  std::size_t head_bytes_ = SIZE_MAX;
  std::size_t beyond_ = 0;  // bytes to come that `message_` has no room for
  bool is_skipping_ = false;
};

}  // namespace pyruntime
