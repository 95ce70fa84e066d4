#include "core/tensor.h"

#include <cstring>

#include "base/text.h"

namespace pyruntime {
namespace {

std::optional<std::string> bytes_problem(std::string_view rest, std::size_t expected) {
  std::size_t found = 0;
  for (; !rest.empty(); ++found) {
    std::uint32_t length = 0;
    if (rest.size() < sizeof length) return text("element ", found, " has an incomplete length");
    std::memcpy(&length, rest.data(), sizeof length);
    rest.remove_prefix(sizeof length);
    if (length > rest.size()) {
      return text("element ", found, " claims ", length, " bytes, but ", rest.size(), " remain");
    }
    rest.remove_prefix(length);
  }
  if (found == expected) return std::nullopt;
  return text("expected ", expected, " BYTES elements, got ", found);
}

}  // namespace

std::optional<std::size_t> element_count(std::span<const std::int64_t> shape) {
  // Dimensions beside a zero count too, because NumPy multiplies them for its strides.
  constexpr std::int64_t most = INT64_MAX / 8;
  std::int64_t product = 1;
  bool is_empty = false;
  for (const std::int64_t dim : shape) {
    if (dim < 0 || dim > most / product) return std::nullopt;
    is_empty = is_empty || dim == 0;
    product *= std::max<std::int64_t>(dim, 1);
  }
  return is_empty ? 0 : static_cast<std::size_t>(product);
}

std::size_t weight(const Parameters& parameters) {
  std::size_t bytes = 0;
  for (const auto& [name, value] : parameters) {
    const auto* words = std::get_if<std::string>(&value);
    bytes += sizeof(Parameter) + name.size() + (words == nullptr ? 0 : words->size());
  }
  return bytes;
}

std::string shape_text(std::span<const std::int64_t> shape) {
  std::string out = "[";
  for (const std::int64_t dim : shape) out += text(out.size() > 1 ? "," : "", dim);
  return out + "]";
}

std::optional<std::string> size_problem(const Tensor& tensor) {
  const auto count = element_count(tensor.shape);
  if (!count) return text("shape ", shape_text(tensor.shape), " is negative or too large");
  if (tensor.type == DataType::bytes) return bytes_problem(tensor.data.view(), *count);
  const std::size_t expected = *count * element_size(tensor.type);
  if (tensor.data.size() == expected) return std::nullopt;
  return text("expected ", expected, " bytes for ", name_of(tensor.type), " ",
              shape_text(tensor.shape), ", got ", tensor.data.size());
}

}  // namespace pyruntime
