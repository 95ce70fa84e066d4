// The element types of tensors, with their names in the inference protocol and their sizes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace pyruntime {

// Numbered as `DataType` in model_config.proto.
enum class DataType : std::uint8_t {
  boolean = 1,
  uint8,
  uint16,
  uint32,
  uint64,
  int8,
  int16,
  int32,
  int64,
  fp16,
  fp32,
  fp64,
  bytes,  // each element is a 4-byte little-endian length, then that many bytes
  bf16,
};

struct DataTypeInfo {
  std::string_view name;
  std::size_t element_size;
};

inline constexpr std::array<DataTypeInfo, 14> datatype_info{{
    {"BOOL", 1},
    {"UINT8", 1},
    {"UINT16", 2},
    {"UINT32", 4},
    {"UINT64", 8},
    {"INT8", 1},
    {"INT16", 2},
    {"INT32", 4},
    {"INT64", 8},
    {"FP16", 2},
    {"FP32", 4},
    {"FP64", 8},
    {"BYTES", 0},
    {"BF16", 2},
}};

// The protocol's spelling, such as "FP32".
constexpr std::string_view name_of(DataType type) {
  return datatype_info[static_cast<std::size_t>(type) - 1].name;
}

// Zero for BYTES, whose elements vary.
constexpr std::size_t element_size(DataType type) {
  return datatype_info[static_cast<std::size_t>(type) - 1].element_size;
}

constexpr std::optional<DataType> datatype_named(std::string_view name) {
  for (std::size_t i = 0; i < datatype_info.size(); ++i) {
    if (datatype_info[i].name == name) return static_cast<DataType>(i + 1);
  }
  return std::nullopt;
}

constexpr std::optional<DataType> datatype_numbered(std::size_t number) {
  if (number < 1 || number > datatype_info.size()) return std::nullopt;
  return static_cast<DataType>(number);
}

}  // namespace pyruntime
