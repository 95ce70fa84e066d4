// Protobuf's wire format, and the fields of the inference messages.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "codec/request_rules.h"

namespace pyruntime::protobuf {

static_assert(std::endian::native == std::endian::little, "tensors and protobuf are little-endian");

enum class WireType : std::uint8_t { varint = 0, fixed64 = 1, bytes = 2, fixed32 = 5 };

// A field's number and wire type. A known number with another type is an unknown field.
using Tag = std::uint32_t;

constexpr Tag tag(std::uint32_t number, WireType type = WireType::bytes) {
  return number << 3 | static_cast<Tag>(type);
}

// ModelInferRequest and ModelInferResponse.
namespace infer {
inline constexpr Tag model_name = tag(1);
inline constexpr Tag model_version = tag(2);
inline constexpr Tag id = tag(3);
inline constexpr Tag parameters = tag(4);
inline constexpr Tag inputs = tag(5);
inline constexpr Tag requested_outputs = tag(6);
inline constexpr Tag raw_input_contents = tag(7);
inline constexpr Tag outputs = tag(5);
inline constexpr Tag raw_output_contents = tag(6);
}  // namespace infer

// InferInputTensor and InferOutputTensor.
namespace tensor {
inline constexpr Tag name = tag(1);
inline constexpr Tag datatype = tag(2);
inline constexpr Tag packed_shape = tag(3);
inline constexpr Tag dimension = tag(3, WireType::varint);
inline constexpr Tag parameters = tag(4);
inline constexpr Tag contents = tag(5);
}  // namespace tensor

namespace requested_output {
inline constexpr Tag name = tag(1);
inline constexpr Tag parameters = tag(2);
}  // namespace requested_output

namespace map_entry {
inline constexpr Tag key = tag(1);
inline constexpr Tag value = tag(2);
}  // namespace map_entry

// InferParameter.
namespace parameter {
inline constexpr Tag bool_param = tag(1, WireType::varint);
inline constexpr Tag int64_param = tag(2, WireType::varint);
inline constexpr Tag string_param = tag(3);
inline constexpr Tag double_param = tag(4, WireType::fixed64);
inline constexpr Tag uint64_param = tag(5, WireType::varint);
}  // namespace parameter

struct Field {
  Tag tag = 0;
  std::string_view bytes;    // the value as it is encoded, less any length before it
  std::uint64_t varint = 0;  // the value, if it is one

  std::uint32_t number() const { return tag >> 3; }
  WireType type() const { return static_cast<WireType>(tag & 7); }
};

// Reads a message's fields, or a packed run of varints. Throws Error if they are malformed.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  bool has_more() const { return !rest_.empty(); }

  std::uint64_t varint() {
    std::uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const auto byte = static_cast<std::uint8_t>(take(1).front());
      value |= std::uint64_t{byte & 0x7FU} << shift;
      if (byte < 0x80) return value;
    }
    refuse("malformed protobuf: a varint is longer than 10 bytes");
  }

  Field field() {
    const std::uint64_t key = varint();
    if (key < tag(1, WireType::varint) || key > UINT32_MAX) {
      refuse("malformed protobuf: no field can have the number ", key >> 3);
    }
    const auto found = static_cast<Tag>(key);
    switch (static_cast<WireType>(found & 7)) {
      case WireType::bytes:
        return {found, take(varint())};
      case WireType::fixed64:
        return {found, take(8)};
      case WireType::fixed32:
        return {found, take(4)};
      case WireType::varint: {
        const char* start = rest_.data();
        const std::uint64_t value = varint();
        return {found, {start, rest_.data()}, value};
      }
    }
    refuse("malformed protobuf: field ", found >> 3, " has wire type ", found & 7);
  }

 private:
  std::string_view take(std::uint64_t size) {
    if (size > rest_.size()) refuse("malformed protobuf: the message ends inside a field");
    const std::string_view taken(rest_.data(), size);
    rest_.remove_prefix(size);
    return taken;
  }

  std::string_view rest_;
};

inline void put_varint(std::string& out, std::uint64_t value) {
  for (; value >= 0x80; value >>= 7) out += static_cast<char>(value | 0x80);
  out += static_cast<char>(value);
}

inline void put_varint(std::string& out, Tag field, std::uint64_t value) {
  put_varint(out, field);
  put_varint(out, value);
}

inline void put_double(std::string& out, Tag field, double value) {
  put_varint(out, field);
  out.append(reinterpret_cast<const char*>(&value), sizeof value);
}

inline void put_bytes(std::string& out, Tag field, std::string_view bytes) {
  put_varint(out, field, bytes.size());
  out += bytes;
}

// A field that holds whatever `put_body` appends. For small bodies: one of 128 bytes is moved.
template <typename PutBody>
void put_nested(std::string& out, Tag field, PutBody put_body) {
  put_varint(out, field, 0);
  const std::size_t start = out.size();
  put_body();
  const std::size_t size = out.size() - start;
  if (size < 0x80) {
    out[start - 1] = static_cast<char>(size);
    return;
  }
  std::string length;
  put_varint(length, size);
  out.replace(start - 1, 1, length);
}

}  // namespace pyruntime::protobuf
