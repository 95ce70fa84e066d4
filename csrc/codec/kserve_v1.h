// KServe's V1 protocol, in which a tensor is a nested JSON array with no name, type or shape.
#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "core/signature.h"
#include "pool/buffer_ref.h"

namespace pyruntime {

// The top level of a V1 or V2 body, found without decoding its tensors.
struct Outline {
  bool is_object = false;
  bool is_v2 = false;  // its `inputs` or `outputs` begin with a tensor that has a `datatype`
  // Where the values of `instances`, `predictions`, `inputs` and `outputs` begin and end.
  std::map<std::string, std::pair<std::size_t, std::size_t>> members;
};

// Throws Error unless all of it is JSON, nested no deeper than JsonReader allows.
Outline outline_json(std::string_view json);

// Reads an object's member `key`: an array that is the sole tensor, an array of objects with one
// row of each tensor, or an object of whole tensors.
//
// `specs` have the batch dimension among their `dims`. Without any, the types come from the
// elements, which may be loose, and a tensor that has no name takes `sole_name`.
Tensors decode_v1(std::string_view json, std::string_view key, std::span<const TensorSpec> specs,
                  std::string_view sole_name, Storage& storage);

// Appends the first of those three forms that can hold the tensors. Throws Error.
void encode_v1(const Tensors& tensors, std::string& out);

// The elements that `decode_v1` would read as `type` from what `encode_v1` wrote. Throws Error.
BufferRef cast_v1(const Tensor& tensor, DataType type, Storage& storage);

// With the trailing dimensions of 1 that `dims` has and a client may leave out. After an empty
// list, it could not have shown any.
Shape padded_shape(Shape shape, const Shape& dims);

}  // namespace pyruntime
