#include "codec/proto_contents.h"

#include <algorithm>
#include <array>
#include <utility>

#include "codec/elements.h"
#include "codec/protobuf.h"

namespace pyruntime {
namespace {

using protobuf::Field;
using protobuf::Reader;
using protobuf::WireType;

struct List {
  std::string_view name;
  WireType element;
};

// The fields of InferTensorContents, from number 1.
constexpr std::array<List, 8> lists{{
    {"bool_contents", WireType::varint},
    {"int_contents", WireType::varint},
    {"int64_contents", WireType::varint},
    {"uint_contents", WireType::varint},
    {"uint64_contents", WireType::varint},
    {"fp32_contents", WireType::fixed32},
    {"fp64_contents", WireType::fixed64},
    {"bytes_contents", WireType::bytes},
}};

// The list that carries a type. FP16 and BF16 have none.
const List* list_for(DataType type) {
  // clang-format off
  switch (type) {
    case DataType::boolean: return &lists[0];
    case DataType::int8: case DataType::int16: case DataType::int32: return &lists[1];
    case DataType::int64: return &lists[2];
    case DataType::uint8: case DataType::uint16: case DataType::uint32: return &lists[3];
    case DataType::uint64: return &lists[4];
    case DataType::fp32: return &lists[5];
    case DataType::fp64: return &lists[6];
    case DataType::bytes: return &lists[7];
    default: return nullptr;
  }
  // clang-format on
}

// Calls `visit` with each run of encoded elements: a packed field, or one element on its own.
template <typename Visitor>
void for_each_run(std::string_view input, DataType type, Visitor visit) {
  const List* wanted = list_for(type);
  for (Reader parts(input); parts.has_more();) {
    const Field part = parts.field();
    if (part.tag != protobuf::tensor::contents) continue;
    for (Reader contents(part.bytes); contents.has_more();) {
      const Field run = contents.field();
      if (run.number() > lists.size()) continue;
      const List& list = lists[run.number() - 1];
      if (run.type() != list.element && run.type() != WireType::bytes) continue;
      if (&list == wanted) {
        visit(run.bytes);
      } else if (!run.bytes.empty() || list.element == WireType::bytes) {
        refuse("expected ", name_of(type), " elements in ",
               wanted == nullptr ? "raw_input_contents" : wanted->name, ", got ", list.name);
      }
    }
  }
}

std::size_t elements_in(std::string_view run, DataType type) {
  if (type == DataType::bytes) return 1;
  if (type == DataType::fp32 || type == DataType::fp64) {
    if (run.size() % element_size(type) != 0) refuse("malformed protobuf: a float is cut short");
    return run.size() / element_size(type);
  }
  const auto ends_varint = [](char byte) { return (byte & 0x80) == 0; };
  return static_cast<std::size_t>(std::ranges::count_if(run, ends_varint));
}

template <typename T>
T narrowed(std::uint64_t varint, std::size_t index) {
  if constexpr (std::is_same_v<T, bool> || sizeof(T) >= sizeof(std::int32_t)) {
    return static_cast<T>(varint);
  } else {
    using Listed = std::conditional_t<std::is_signed_v<T>, std::int32_t, std::uint32_t>;
    const auto value = static_cast<Listed>(varint);
    if (!std::in_range<T>(value)) {
      refuse("element ", index, ": expected ", element_range<T>(), ", got ", value);
    }
    return static_cast<T>(value);
  }
}

template <typename T>
void read_elements(std::string_view input, DataType type, T* out) {
  std::size_t index = 0;
  for_each_run(input, type, [&](std::string_view run) {
    if constexpr (std::is_floating_point_v<T>) {
      index += run.copy(reinterpret_cast<char*>(out + index), run.size()) / sizeof(T);
    } else if constexpr (std::is_integral_v<T>) {  // FP16 and BF16 have no list
      for (Reader varints(run); varints.has_more(); ++index) {
        out[index] = narrowed<T>(varints.varint(), index);
      }
    }
  });
}

}  // namespace

BufferRef read_typed_contents(std::string_view input, DataType type, const Shape& shape,
                              Storage& storage) {
  std::size_t count = 0;
  std::size_t encoded_size = 0;
  for_each_run(input, type, [&](std::string_view run) {
    count += elements_in(run, type);
    encoded_size += run.size();
  });
  if (count != checked_count(shape)) {
    refuse_count(shape, count == 0 ? "none in contents or raw_input_contents" : text(count));
  }

  if (type == DataType::bytes) {
    BufferRef data = storage.allocate(count * sizeof(ElementLength) + encoded_size);
    std::byte* out = data.data();
    for_each_run(input, type, [&](std::string_view run) { out = put_bytes_element(out, run); });
    return data;
  }
  BufferRef data = storage.allocate(count * element_size(type));
  visit_element_type(
      type, [&]<typename T>(T) { read_elements(input, type, reinterpret_cast<T*>(data.data())); });
  return data;
}

}  // namespace pyruntime
