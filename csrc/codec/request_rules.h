// Validation that the protobuf and JSON decoders share: limits on a request's size, and the
// parameters to which the protocol gives a meaning, such as `priority` and `sequence_id`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/text.h"
#include "codec/infer.h"
#include "core/model.h"

namespace pyruntime {

// These keep a message of tiny entries from costing many times its size.
inline constexpr std::size_t max_tensors = 8192;    // inputs, and likewise outputs
inline constexpr std::size_t max_parameters = 256;  // on the request, and on each tensor

// Throws for a client's mistake. The parts are those of `text`.
template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Parts&... parts) {
  throw Error(Code::invalid_argument, text(parts...));
}

// A client's string in quotes, cut short if it is long.
std::string quoted_text(std::string_view string);

// `error`, said of one tensor. `role` is "input" or "output"; `index` stands in for an empty name.
Error about_tensor(const Error& error, std::string_view role, std::size_t index,
                   std::string_view name);

// Runs `work`, and says any Error of that tensor. `work` may be what fills in its `name`.
void for_tensor(std::string_view role, std::size_t index, const std::string& name, auto work) {
  try {
    work();
  } catch (const Error& error) {
    throw about_tensor(error, role, index, name);
  }
}

// A copy of `bytes`, which must be UTF-8. `what` names them in the error.
std::string checked_text(std::string_view bytes, std::string_view what);

DataType checked_datatype(std::string_view name);
void add_dimension(Shape& shape, std::int64_t dimension);
// Refuses a negative dimension, and a count that overflows.
std::size_t checked_count(const Shape& shape);
[[noreturn]] void refuse_count(const Shape& shape, std::string_view found);

// Call it before adding a tensor to the `count` that the request has in this role.
void check_tensor_count(std::size_t count, std::string_view role);

void add_parameter(Parameters& parameters, std::string name, Value value);
// Like `add_parameter`, but it replaces the value of one that has this name.
void set_parameter(Parameters& parameters, std::string name, Value value);

// Makes headers, whose values are strings, parameters of a decoded request. They outrank its own.
void forward_headers(Request& request, const Parameters& headers);
void forward_header_pairs(Request& request, Headers headers);

// Each removes a parameter and returns its value, which must be of that kind. Where a name is
// repeated, here and below, the last value holds.
std::optional<bool> take_flag(Parameters& parameters, std::string_view name);
std::optional<std::uint64_t> take_unsigned(Parameters& parameters, std::string_view name);

// Moves the protocol's own parameters to their fields, and keeps the rest for the model.
void extract_request_parameters(DecodedRequest& decoded, std::string id, Parameters parameters);
// The reverse: the context's parameters, with the protocol's own among them.
Parameters protocol_parameters_of(const Context& context);
// Removes the protocol's own parameters from a response's, or from a tensor's.
void strip_protocol_parameters(Parameters& parameters);
// The same for an input. Returns whether its bytes are in shared memory.
bool extract_input_parameters(DecodedRequest& decoded, std::size_t index);
// Notes in `format` what a requested output's parameters ask for.
void extract_output_parameters(ReplyFormat& format, const std::string& name, Parameters parameters);

// A raw binary request's body is one tensor's bytes and nothing else.
// This gives `input`, which has only its bytes, the name, type and shape that the model's signature
// implies. Throws Error if it implies none.
void describe_raw_input(Tensor& input, const Model& model, Storage& storage);

}  // namespace pyruntime
