// Makes a BufferRef of bytes that something else holds, such as a string, without copying them.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "pool/buffer_ref.h"

namespace pyruntime {

template <typename Owner>
class OwnerBlock final : public Block {
 public:
  OwnerBlock(std::string_view bytes, Owner owner)
      : Block(reinterpret_cast<std::byte*>(const_cast<char*>(bytes.data())), bytes.size(), nullptr),
        owner_(std::move(owner)) {}

 private:
  void destroy() noexcept override { delete this; }

  Owner owner_;
};

// `owner` is destroyed with the last reference. Moving it must not move the bytes.
template <typename Owner>
BufferRef owned_bytes(std::string_view bytes, Owner owner) {
  return BufferRef(*new OwnerBlock<Owner>(bytes, std::move(owner)));
}

inline BufferRef owned_bytes(std::string bytes) {
  auto owner = std::make_unique<std::string>(std::move(bytes));
  const std::string_view view = *owner;
  return owned_bytes(view, std::move(owner));
}

}  // namespace pyruntime
