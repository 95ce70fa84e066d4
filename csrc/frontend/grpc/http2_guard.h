// Protects a gRPC connection from floods of HTTP/2 resets and headers, which cost a client little
// and the server much. GrpcSession shows it every byte before libnghttp2, and acts on its verdict.
//
// libnghttp2 has limited resets only since 1.57 and CONTINUATION frames since 1.61, and does not
// report the frames of a stream that it has refused. So this reads the frames' headers itself.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "base/time.h"

namespace pyruntime {

class Http2Guard {
 public:
  // Of one call's headers, as they are sent, and again once they are decompressed.
  static constexpr std::size_t max_header_bytes = 256 << 10;

  enum class Verdict : std::uint8_t {
    serve,
    retire,  // finish the open calls, and take no other
    close,
  };

  // It never goes back to an earlier value.
  Verdict verdict() const { return verdict_; }

  // All that the client sends, in order, and in pieces of any size.
  void on_bytes(std::span<const std::byte> bytes, Instant now);
  void on_header_block() { field_bytes_ = 0; }
  void on_header_field(std::size_t name_and_value_bytes);
  // Also for those that a client provokes from the server, since they too free a stream's place.
  void on_reset(Instant now);

 private:
  void on_frame(Instant now);

  static constexpr std::size_t preface_bytes = 24;

  Verdict verdict_ = Verdict::serve;
  std::size_t to_skip_ = preface_bytes;
  std::array<std::uint8_t, 9> frame_header_{};
  std::size_t frame_header_size_ = 0;
  std::size_t block_bytes_ = 0;
  std::size_t block_frames_ = 0;
  std::size_t field_bytes_ = 0;
  Instant resets_paid_at_{};  // a leaky bucket: each reset moves this later
};

}  // namespace pyruntime
