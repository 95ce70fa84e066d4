#include "frontend/grpc/http2_guard.h"

#include <algorithm>

namespace pyruntime {
namespace {

constexpr std::uint8_t headers_frame = 0x1;
constexpr std::uint8_t reset_frame = 0x3;
constexpr std::uint8_t continuation_frame = 0x9;

constexpr std::size_t field_overhead = 32;  // as HTTP/2 counts it

// These three are libnghttp2's own, so that clients meet the same limits with any version of it.
constexpr std::size_t max_continuations = 8;
constexpr int resets_to_retire = 1000;
constexpr Duration reset_interval = std::chrono::milliseconds(30);
// A client that has been told to go may have many more resets on their way.
constexpr int resets_to_close = 10'000;

}  // namespace

void Http2Guard::on_bytes(std::span<const std::byte> bytes, Instant now) {
  while (bytes.size() > to_skip_ && verdict_ != Verdict::close) {
    bytes = bytes.subspan(to_skip_);
    to_skip_ = 0;
    for (; !bytes.empty() && frame_header_size_ < frame_header_.size(); bytes = bytes.subspan(1)) {
      frame_header_[frame_header_size_++] = std::to_integer<std::uint8_t>(bytes.front());
    }
    if (frame_header_size_ == frame_header_.size()) on_frame(now);
  }
  to_skip_ -= std::min(to_skip_, bytes.size());
}

void Http2Guard::on_frame(Instant now) {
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

void Http2Guard::on_header_field(std::size_t name_and_value_bytes) {
  field_bytes_ += name_and_value_bytes + field_overhead;
  if (field_bytes_ > max_header_bytes) verdict_ = Verdict::close;
}

void Http2Guard::on_reset(Instant now) {
  resets_paid_at_ = std::max(resets_paid_at_, now) + reset_interval;
  const auto owed = (resets_paid_at_ - now) / reset_interval;
  if (owed > resets_to_retire) {
    verdict_ = std::max(verdict_, owed > resets_to_close ? Verdict::close : Verdict::retire);
  }
}

}  // namespace pyruntime
