#include "codec/raw_input.h"

#include <algorithm>

#include "codec/elements.h"
#include "codec/request_rules.h"

namespace pyruntime {

void describe_raw_input(Tensor& input, const Model& model, Storage& storage) {
  const auto refuse_raw = [&](const auto&... parts) {
    refuse("a raw binary request (Inference-Header-Content-Length: 0) to model '", model.name(),
           "' ", parts...);
  };
  const Signature& signature = model.signature();
  // A model that declares no tensors gets the body as a file, under V1's name for a nameless input.
  const TensorSpec file{.name = "input-0", .type = DataType::bytes, .dims = {1}};
  if (!signature.is_schemaless && signature.inputs.size() != 1) {
    refuse_raw("needs it to have 1 input, and it has ", signature.inputs.size(),
               "; describe the inputs in JSON");
  }
  const TensorSpec& spec = signature.is_schemaless ? file : signature.inputs.front();
  if (std::ranges::count(spec.dims, -1) > 1) {
    refuse_raw("leaves the shape of input '", spec.name, "' open: ", shape_text(spec.dims),
               " has more than one variable dimension; describe the input in JSON");
  }
  input.name = spec.name;
  input.type = spec.type;
  input.shape = spec.dims;
  if (signature.batches() && !signature.is_schemaless) input.shape.insert(input.shape.begin(), 1);

  const auto variable = std::ranges::find(input.shape, -1);
  if (variable != input.shape.end()) *variable = 1;
  const std::size_t fixed_count = checked_count(input.shape);
  const std::size_t size = input.data.size();
  if (spec.type == DataType::bytes) {
    if (fixed_count != 1) {
      refuse_raw("holds one BYTES element, but input '", spec.name, "' has the shape ",
                 shape_text(spec.dims), "; describe the input in JSON");
    }
    BufferRef element = storage.allocate(sizeof(ElementLength) + size);
    put_bytes_element(element.data(), input.data.view());
    input.data = std::move(element);
  } else if (variable != input.shape.end()) {
    const std::size_t stride = fixed_count * element_size(spec.type);
    if (stride == 0 || size % stride != 0) {
      refuse_raw("has ", size, " bytes; expected a multiple of ", stride, " for input '", spec.name,
                 "', which is ", name_of(spec.type), " ", shape_text(spec.dims));
    }
    *variable = static_cast<std::int64_t>(size / stride);
  }
}

}  // namespace pyruntime
