#include "graph/rows.h"

#include <algorithm>
#include <cstring>

namespace pyruntime {
namespace {

// Of the first `count` elements. Each of BYTES follows its length.
std::size_t size_of_first(std::size_t count, DataType type, std::string_view bytes) {
  if (type != DataType::bytes) return count * element_size(type);
  std::size_t size = 0;
  for (std::uint32_t length = 0; count != 0; --count) {
    std::memcpy(&length, bytes.data() + size, sizeof length);
    size += sizeof length + length;
  }
  return size;
}

}  // namespace

bool has_rows(const Tensor& tensor) {
  return !tensor.shape.empty() && tensor.shape[0] > 0 && tensor.data.size() != 0;
}

bool are_alike(const Tensor& one, const Tensor& other) {
  return one.name == other.name && one.type == other.type && one.parameters == other.parameters &&
         std::ranges::equal(std::span(one.shape).subspan(1), std::span(other.shape).subspan(1));
}

Tensor concatenate_rows(std::span<const Tensor* const> parts) {
  Tensor whole = parts.back()->share();
  std::size_t size = 0;
  whole.shape[0] = 0;
  for (const Tensor* part : parts) {
    size += part->data.size();
    whole.shape[0] += part->shape[0];
  }
  whole.data = BufferRef::on_heap(size);
  std::byte* end = whole.data.data();
  for (const Tensor* part : parts) end = std::copy_n(part->data.data(), part->data.size(), end);
  return whole;
}

Tensors split_rows(const Tensor& whole, std::span<const std::int64_t> counts) {
  Tensors parts;
  std::string_view rest = whole.data.view();
  for (const std::int64_t rows : counts) {
    Tensor& part = parts.emplace_back(whole.share());
    part.shape[0] = rows;
    const std::size_t size = size_of_first(element_count(part.shape).value_or(0), part.type, rest);
    part.data = Storage().copy(rest.substr(0, size));
    rest.remove_prefix(size);
  }
  return parts;
}

}  // namespace pyruntime
