// Requests from the program that embeds the server. Nothing is encoded.
#pragma once

#include <cstring>
#include <tuple>

#include "bindings/bindings.h"
#include "codec/infer.h"
#include "codec/request_rules.h"

namespace pyruntime {

// A shorter copy takes less time than getting the GIL back may.
inline constexpr std::size_t smallest_unlocked_copy = std::size_t{256} * 1024;

inline Parameters read_parameters(const py::dict& values) {
  Parameters parameters;
  for (const auto [name, value] : values) {
    add_parameter(parameters, name.cast<std::string>(), value.cast<Value>());
  }
  return parameters;
}

inline BufferRef copy_buffer(const py::buffer& buffer, Storage& storage) {
  const py::buffer_info source = buffer.request();
  invariant(PyBuffer_IsContiguous(source.view(), 'C') != 0);
  BufferRef copy = storage.allocate(static_cast<std::size_t>(source.view()->len));
  if (copy.size() != 0) {
    without_gil_if(copy.size() >= smallest_unlocked_copy,
                   [&] { return std::memcpy(copy.data(), source.ptr, copy.size()); });
  }
  return copy;
}

inline Tensor read_input(py::handle input, std::size_t index, Storage& storage) {
  const auto [name, number, shape, buffer, parameters] =
      input.cast<std::tuple<std::string, std::size_t, Shape, py::buffer, py::dict>>();
  try {
    const std::optional<DataType> type = datatype_numbered(number);
    if (!type) refuse("no datatype has the number ", number);
    Tensor tensor{name, *type, {}, {}, read_parameters(parameters)};
    for (const std::int64_t dimension : shape) add_dimension(tensor.shape, dimension);
    strip_protocol_parameters(tensor.parameters);
    tensor.data = copy_buffer(buffer, storage);
    if (const auto problem = size_problem(tensor)) refuse(*problem);
    return tensor;
  } catch (const Error& error) {
    throw about_tensor(error, "input", index, name);
  }
}

// Copies each of `inputs`, a (name, datatype, shape, row-major buffer, parameters), to `storage`.
// Any thread may call it, even for the pool: blocks are taken and dropped under the GIL, which the
// loop never lets go of while it is in the allocator.
inline DecodedRequest local_request(std::string id, const py::dict& parameters,
                                    const py::list& inputs, std::vector<std::string> outputs,
                                    Storage& storage) {
  DecodedRequest decoded;
  extract_request_parameters(decoded, std::move(id), read_parameters(parameters));
  if (!outputs.empty()) check_tensor_count(outputs.size() - 1, "output");
  decoded.request.outputs = std::move(outputs);
  Tensors& tensors = decoded.request.inputs;
  for (const py::handle input : inputs) {
    check_tensor_count(tensors.size(), "input");
    tensors.push_back(read_input(input, tensors.size(), storage));
  }
  return decoded;
}

}  // namespace pyruntime
