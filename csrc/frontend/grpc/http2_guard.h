// Protects a gRPC connection from floods of HTTP/2 resets and headers, which cost a client little
// and the server much. GrpcSession shows it every byte before libnghttp2, and acts on its verdict.
//
// libnghttp2 has limited resets only since 1.57 and CONTINUATION frames since 1.61, and does not
// report the frames of a stream that it has refused. So this reads the frames' headers itself.
#pragma once

#include <algorithm>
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
  void on_bytes(std::span<const std::byte> bytes, Instant now) {
    while (bytes.size() > to_skip_ && verdict_ != Verdict::close) {
      bytes = bytes.subspan(to_skip_);
      to_skip_ = 0;
      for (; !bytes.empty() && frame_header_size_ < frame_header_.size();
           bytes = bytes.subspan(1)) {
        frame_header_[frame_header_size_++] = std::to_integer<std::uint8_t>(bytes.front());
      }
      if (frame_header_size_ == frame_header_.size()) on_frame(now);
    }
    to_skip_ -= std::min(to_skip_, bytes.size());
  }

  void on_header_block() { field_bytes_ = 0; }
  void on_header_field(std::size_t name_and_value_bytes) {
    field_bytes_ += name_and_value_bytes + field_overhead;
    if (field_bytes_ > max_header_bytes) verdict_ = Verdict::close;
  }

  // Also for those that a client provokes from the server, since they too free a stream's place.
  void on_reset(Instant now) {
    resets_paid_at_ = std::max(resets_paid_at_, now) + reset_interval;
    const auto owed = (resets_paid_at_ - now) / reset_interval;
    if (owed > resets_to_retire) {
      verdict_ = std::max(verdict_, owed > resets_to_close ? Verdict::close : Verdict::retire);
    }
  }

 private:
  static constexpr std::uint8_t headers_frame = 0x1;
  static constexpr std::uint8_t reset_frame = 0x3;
  static constexpr std::uint8_t continuation_frame = 0x9;

  static constexpr std::size_t preface_bytes = 24;
  static constexpr std::size_t field_overhead = 32;  // as HTTP/2 counts it

  // These three are libnghttp2's own, so that clients meet the same limits with any version of it.
  static constexpr std::size_t max_continuations = 8;
  static constexpr int resets_to_retire = 1000;
  static constexpr Duration reset_interval = std::chrono::milliseconds(30);
  // A client that has been told to go may have many more resets on their way.
  static constexpr int resets_to_close = 10'000;

  void on_frame(Instant now) {
    frame_header_size_ = 0;
    to_skip_ = (std::size_t{frame_header_[0]} << 16) | (std::size_t{frame_header_[1]} << 8) |
               frame_header_[2];
    const std::uint8_t type = frame_header_[3];
    if (type == reset_frame) on_reset(now);
    if (type == headers_frame) block_bytes_ = block_frames_ = 0;
    if (type == headers_frame || type == continuation_frame) {
      block_bytes_ += to_skip_;
      ++block_frames_;
      if (block_bytes_ > max_header_bytes || block_frames_ > 1 + max_continuations) {
        verdict_ = Verdict::close;
      }
    }
  }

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
