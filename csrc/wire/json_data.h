// A tensor's elements as a JSON array.
#pragma once

#include <string>

#include "core/tensor.h"
#include "wire/json_reader.h"

namespace pyruntime {

// Reads an array, flat or nested, that holds as many elements as the shape does.
Lease read_json_data(JsonReader& reader, DataType type, const Shape& shape, Storage& storage);

// Appends a flat array. Throws Error if JSON cannot hold the elements.
void put_json_data(std::string& out, const Tensor& tensor);

}  // namespace pyruntime
