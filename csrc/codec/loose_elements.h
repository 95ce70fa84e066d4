// Carries the elements of a table that JSON can hold and a tensor cannot: a null, or a number or a
// boolean among BYTES.
//
// A null among floats is NaN. BYTES become MLServer's content type pd_json, in which each element
// is a JSON text, and so survive every protocol. Where a model could mistake either for what was
// sent, the tensor gets the parameter `sent_as`, and only a model that reads tables is given it.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/tensor.h"

namespace pyruntime {

// What a reader of one tensor's JSON has met.
struct LooseElements {
  bool has_null = false;
  bool has_boolean = false;
  std::vector<std::size_t> unquoted{};  // among BYTES, where each is stored as its JSON text
};

// The parameter `content_type`, or empty.
std::string content_type_of(const Parameters& parameters);

// For a tensor that has all its parameters.
void carry_loose_elements(Tensor& tensor, const LooseElements& loose, Storage& storage);

// For BYTES whose elements are JSON texts already.
void mark_as_json(Tensor& tensor);

// A message's own content type vouches for the nulls among its floats, as a tensor's does.
void accept_null_floats(Tensors& tensors, const Parameters& of_message);

// Whether it is loose BYTES, whose elements can be written into JSON as they are.
bool holds_json(const Tensor& tensor);

// The parameters that go with a loose tensor when it is written as it was sent.
Parameters parameters_as_sent(const Tensor& tensor);

}  // namespace pyruntime
