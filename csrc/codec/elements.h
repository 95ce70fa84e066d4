// Reads and writes a tensor's elements as C++ values, for the codecs that print or parse them.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <string>
#include <string_view>
#include <type_traits>

#include "base/datatype.h"
#include "base/half.h"
#include "base/status.h"
#include "base/text.h"

namespace pyruntime {

// Calls `visit` with a zero of the type that holds one element. Not for BYTES.
template <typename Visitor>
void visit_element_type(DataType type, Visitor visit) {
  // clang-format off
  switch (type) {
    case DataType::boolean: return visit(bool{});
    case DataType::uint8: return visit(std::uint8_t{});
    case DataType::uint16: return visit(std::uint16_t{});
    case DataType::uint32: return visit(std::uint32_t{});
    case DataType::uint64: return visit(std::uint64_t{});
    case DataType::int8: return visit(std::int8_t{});
    case DataType::int16: return visit(std::int16_t{});
    case DataType::int32: return visit(std::int32_t{});
    case DataType::int64: return visit(std::int64_t{});
    case DataType::fp16: return visit(Fp16{});
    case DataType::bf16: return visit(Bf16{});
    case DataType::fp32: return visit(float{});
    case DataType::fp64: return visit(double{});
    default: invariant(false);
  }
  // clang-format on
}

// A model's BOOL byte may be neither 0 nor 1, and a C++ bool may not, so it is read as a byte.
template <typename T>
T element_at(std::string_view bytes, std::size_t index) {
  std::conditional_t<std::is_same_v<T, bool>, std::uint8_t, T> stored{};
  std::memcpy(&stored, bytes.data() + index * sizeof stored, sizeof stored);
  return static_cast<T>(stored);
}

// Whether a number is in the range of a float's type, and so becomes the element that is nearest.
template <typename T, typename Number>
bool try_round(Number number, T& element) {
  if constexpr (std::is_floating_point_v<T>) {
    element = static_cast<T>(number);
  } else {
    element = T::nearest(static_cast<double>(number));
  }
  return !std::isinf(widened(element)) || std::isinf(number);
}

// What an element may be, for an error message.
template <typename T>
std::string element_range() {
  if constexpr (std::is_same_v<T, bool>) {
    return "true or false";
  } else if constexpr (std::is_same_v<T, Fp16>) {
    return "a number from -65504 to 65504";
  } else if constexpr (!std::is_integral_v<T>) {
    return text("a number of at most about ", sizeof(T) == 8 ? "1.8e308" : "3.4e38", " in size");
  } else {
    using Limits = std::numeric_limits<T>;
    return text("an integer from ", Limits::min(), " to ", Limits::max());
  }
}

// The length that comes before each element of a BYTES tensor.
using ElementLength = std::uint32_t;

// Writes one BYTES element, and returns where the next one goes.
inline std::byte* put_bytes_element(std::byte* out, std::string_view element) {
  if (element.size() > std::numeric_limits<ElementLength>::max()) {
    throw Error(Code::invalid_argument, "a BYTES element must be smaller than 4 GiB");
  }
  const auto length = static_cast<ElementLength>(element.size());
  std::memcpy(out, &length, sizeof length);
  element.copy(reinterpret_cast<char*>(out + sizeof length), length);
  return out + sizeof length + length;
}

inline void append_bytes_element(std::string& out, std::string_view element) {
  const std::size_t end = out.size();
  out.resize(end + sizeof(ElementLength) + element.size());
  put_bytes_element(reinterpret_cast<std::byte*>(&out[end]), element);
}

// Removes the first element from bytes that have passed `size_problem`.
inline std::string_view take_bytes_element(std::string_view& rest) {
  ElementLength length = 0;
  std::memcpy(&length, rest.data(), sizeof length);
  const std::string_view element = rest.substr(sizeof length, length);
  rest.remove_prefix(sizeof length + length);
  return element;
}

}  // namespace pyruntime
