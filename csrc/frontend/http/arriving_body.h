// Gathers a request's body in one buffer, which ends on a 16-byte boundary so that its last tensor
// can stay where it lies. No call copies more than it is given, or than one piece.
#pragma once

#include <algorithm>
#include <cstring>
#include <optional>
#include <span>
#include <vector>

#include "codec/grpc_framing.h"
#include "pool/buffer_ref.h"

namespace pyruntime {

class ArrivingBody {
 public:
  ArrivingBody() = default;  // no bytes
  // With no `size`, the bytes go into pieces, which `join_piece` must then put together.
  ArrivingBody(std::optional<std::size_t> size, Storage& storage) : is_sized_(size.has_value()) {
    if (size.value_or(0) != 0) whole_ = allocate_message(*size, storage);
  }

  std::size_t size() const { return size_; }
  // Where the rest of a sized body goes. Bytes that were read into here are appended with no copy.
  std::span<std::byte> unfilled() const {
    return is_sized_ ? std::span(whole_.data(), whole_.size()).subspan(size_)
                     : std::span<std::byte>();
  }

  void append(std::string_view bytes, Storage& storage) {
    while (!bytes.empty()) {
      if (!is_sized_ && room_.empty()) {
        const std::size_t size = std::clamp(size_, first_piece_bytes, max_piece_bytes);
        room_ = {pieces_.emplace_back(storage.allocate(size)).data(), size};
      }
      const std::span<std::byte> target = is_sized_ ? unfilled() : room_;
      const std::size_t count = std::min(bytes.size(), target.size());
      invariant(count != 0);
      if (static_cast<const void*>(target.data()) != bytes.data()) {
        std::memcpy(target.data(), bytes.data(), count);
      }
      if (!is_sized_) room_ = room_.subspan(count);
      size_ += count;
      bytes.remove_prefix(count);
    }
  }

  // Once all has been appended.
  bool is_joined() const { return is_sized_ || joined_ == size_; }
  // Returns how many bytes it copied.
  std::size_t join_piece(Storage& storage) {
    if (joined_ == 0) whole_ = allocate_message(size_, storage);
    const BufferRef piece = std::move(pieces_[next_piece_++]);
    const std::size_t count = std::min(piece.size(), size_ - joined_);
    std::memcpy(whole_.data() + joined_, piece.data(), count);
    joined_ += count;
    return count;
  }
  BufferRef take() {
    invariant(is_joined());
    return std::exchange(*this, {}).whole_;
  }

 private:
  static constexpr std::size_t first_piece_bytes = 4 << 10;
  static constexpr std::size_t max_piece_bytes = 256 << 10;

  bool is_sized_ = true;
  std::size_t size_ = 0;
  BufferRef whole_;
  std::vector<BufferRef> pieces_;
  std::span<std::byte> room_;  // in the last piece
  std::size_t next_piece_ = 0;
  std::size_t joined_ = 0;
};

}  // namespace pyruntime
