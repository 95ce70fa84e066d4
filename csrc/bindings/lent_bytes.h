// Passes large messages between the transports and Python without copying them.
#pragma once

#include "bindings/bindings.h"
#include "pool/owned_bytes.h"

namespace pyruntime {

// Bytes that Python reads through a memoryview, with no copy.
struct LentBytes {
  explicit LentBytes(BufferRef lent) : bytes(std::move(lent)) {}
  LentBytes(LentBytes&&) = default;

  BufferRef bytes;
};

inline py::object lend(BufferRef bytes) {
  constexpr std::size_t longest_copied = 32 << 10;  // lending takes longer
  if (bytes.size() <= longest_copied) return py::bytes(bytes.view());
  return py::memoryview(py::cast(LentBytes(std::move(bytes))));
}

// The reverse, for any contiguous buffer.
inline BufferRef borrow(const py::buffer& bytes) {
  py::buffer_info buffer = bytes.request();
  const std::string_view view(static_cast<const char*>(buffer.ptr),
                              static_cast<std::size_t>(buffer.size * buffer.itemsize));
  return owned_bytes(view, std::move(buffer));
}

}  // namespace pyruntime
