// A tensor's elements as a JSON array, and a parameter's value as a JSON scalar.
#pragma once

#include <optional>
#include <string>

#include "codec/json_reader.h"
#include "codec/loose_elements.h"
#include "core/tensor.h"

namespace pyruntime {

// Reads an array, flat or nested, that holds as many elements as the shape does. With `loose`, it
// takes loose elements too, and notes them there.
BufferRef read_json_data(JsonReader& reader, DataType type, const Shape& shape, Storage& storage,
                         LooseElements* loose = nullptr);

// Nothing, and nothing is consumed, unless a string, a number, true or false comes next.
std::optional<Value> try_read_value(JsonReader& reader, std::string& scratch);

// Appends a flat array. Throws Error if JSON cannot hold the elements.
void put_json_data(std::string& out, const Tensor& tensor);

}  // namespace pyruntime
