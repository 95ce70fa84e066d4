// The tensor that requests, responses and packets carry: a name, a type, a shape, a reference to
// its bytes, and parameters.
#pragma once

#include <algorithm>
#include <span>
#include <variant>
#include <vector>

#include "base/datatype.h"
#include "pool/buffer_ref.h"

namespace pyruntime {

using Shape = std::vector<std::int64_t>;

// NumPy 1.26 holds no more dimensions than this.
inline constexpr std::size_t max_rank = 32;

using Value = std::variant<bool, std::int64_t, std::uint64_t, double, std::string>;

struct Parameter {
  std::string name;
  Value value;

  bool operator==(const Parameter&) const = default;
};
using Parameters = std::vector<Parameter>;

// Roughly the memory that they hold.
std::size_t weight(const Parameters& parameters);

// How an output differs from its model's configuration.
struct OutputMismatch {
  std::string model;
  std::string message;
};

struct Tensor {
  std::string name;
  DataType type = DataType::fp32;
  Shape shape;
  BufferRef data;  // row-major, and aligned to the element's size
  Parameters parameters{};
  std::shared_ptr<const OutputMismatch> mismatch{};  // whom to blame if a later step refuses it

  Tensor share() const { return {name, type, shape, data.share(), parameters, mismatch}; }
};
using Tensors = std::vector<Tensor>;

// The first tensor, spec or parameter with that name, or null.
auto* find_named(auto& items, std::string_view name) {
  const auto found = std::ranges::find_if(items, [&](auto& item) { return item.name == name; });
  return found == items.end() ? nullptr : &*found;
}

inline Tensors share_all(const Tensors& tensors) {
  Tensors shared;
  shared.reserve(tensors.size());
  for (const Tensor& tensor : tensors) shared.push_back(tensor.share());
  return shared;
}

// The parameter with which a codec marks a "loose" tensor: one that a client sent with elements
// that its datatype cannot hold, such as nulls. Its value is the content type that came with it.
inline constexpr std::string_view sent_as = "sent_as";

inline bool is_loose(const Tensor& tensor) { return find_named(tensor.parameters, sent_as); }

// Nothing if a dimension is negative, or if the tensor's size in bytes could overflow.
std::optional<std::size_t> element_count(std::span<const std::int64_t> shape);

// Such as "[2,3]".
std::string shape_text(std::span<const std::int64_t> shape);

// What is wrong with the tensor's bytes for its type and shape, if anything.
std::optional<std::string> size_problem(const Tensor& tensor);

}  // namespace pyruntime
