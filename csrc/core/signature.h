// A model's declared inputs and outputs. The core checks each request against them before the model
// sees it, and each response before the caller does.
#pragma once

#include "core/request.h"

namespace pyruntime {

// The names of an output's classes, by index. An empty one is none.
using Labels = std::vector<std::string>;

struct TensorSpec {
  std::string name;
  DataType type = DataType::fp32;
  Shape dims;                      // as clients see them, without the batch's; -1 is any size
  std::optional<Shape> reshape{};  // as the model sees them
  bool is_optional = false;
  bool is_ragged = false;  // requests may share a batch though its shape differs
};

struct Signature {
  std::uint32_t max_batch_size = 0;  // zero: tensors have no batch dimension
  std::vector<TensorSpec> inputs;
  std::vector<TensorSpec> outputs;
  bool is_decoupled = false;  // a request may get any number of responses
  // The model takes and returns any tensors, whose names may repeat. A request that names no output
  // gets whatever the model returns.
  bool is_schemaless = false;
  // The model accepts loose tensors (see `sent_as`), or only passes them on.
  bool takes_loose_elements = false;

  bool batches() const { return max_batch_size != 0; }
  const TensorSpec* input(std::string_view name) const { return find_named(inputs, name); }
  const TensorSpec* output(std::string_view name) const { return find_named(outputs, name); }

  // Checks a request, reshapes its inputs for the model, and spells out "all outputs". Returns its
  // batch size, or zero without batching. Throws Error.
  std::uint32_t admit(Request& request, std::string_view model) const;

  // Reshapes an output for the client. If it does not match its spec, returns how. Such an output
  // is still delivered unchanged, with its `mismatch` set.
  std::optional<std::string> present(Tensor& tensor, std::string_view model) const;
};

// Whether `shape` is one that `dims` allows.
inline bool fits(std::span<const std::int64_t> shape, const Shape& dims) {
  return std::ranges::equal(shape, dims,
                            [](auto size, auto dim) { return dim == -1 || size == dim; });
}

// Likewise, but if the model `batches`, `shape` has a batch dimension first.
inline bool fits_batched(const Shape& shape, const Shape& dims, bool batches) {
  if (!batches) return fits(shape, dims);
  return !shape.empty() && fits(std::span(shape).subspan(1), dims);
}

}  // namespace pyruntime
