// A tensor's elements as a JSON array, and a parameter's value as a JSON scalar.
//
// Tabular JSON can hold values that a tensor's datatype cannot: a null, or a number or a boolean
// among strings. These are called loose elements, and they reach a model unchanged. A null among
// floats becomes NaN. A BYTES tensor takes MLServer's content type pd_json, in which each element
// is its JSON text. Where a model could mistake either for ordinary data, the tensor is marked with
// the parameter `sent_as`, and only a model that reads tables accepts it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "codec/json_reader.h"
#include "core/tensor.h"

namespace pyruntime {

// The loose elements that a decoder has found in one tensor.
struct LooseElements {
  bool has_null = false;
  bool has_boolean = false;
  std::vector<std::size_t> unquoted{};  // among BYTES, where each is stored as its JSON text
};

// The parameter `content_type`, or empty.
std::string content_type_of(const Parameters& parameters);

// Converts and marks the tensor as described above. Its parameters must be complete.
void carry_loose_elements(Tensor& tensor, const LooseElements& loose, Storage& storage);

// Marks BYTES whose elements are JSON texts already.
void mark_as_json(Tensor& tensor);

// Unmarks float tensors if the message has a content type, under which a null may stand for NaN.
void accept_null_floats(Tensors& tensors, const Parameters& of_message);

// Whether it is loose BYTES, whose elements can be written into JSON as they are.
bool holds_json(const Tensor& tensor);

// The parameters that go with a loose tensor when it is written as it was sent.
Parameters parameters_as_sent(const Tensor& tensor);

// Reads an array, flat or nested, that holds as many elements as the shape does. With `loose`, it
// takes loose elements too, and notes them there.
BufferRef read_json_data(JsonReader& reader, DataType type, const Shape& shape, Storage& storage,
                         LooseElements* loose = nullptr);

// Nothing, and nothing is consumed, unless a string, a number, true or false comes next.
std::optional<Value> try_read_value(JsonReader& reader, std::string& scratch);

// Appends a flat array. Throws Error if JSON cannot hold the elements.
void put_json_data(std::string& out, const Tensor& tensor);

}  // namespace pyruntime
