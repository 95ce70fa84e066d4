#include "core/signature.h"

#include "base/text.h"

namespace pyruntime {
namespace {

template <typename... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw Error(Code::invalid_argument, text(parts...));
}

std::string dims_text(Shape dims, bool batches) {
  if (batches) dims.insert(dims.begin(), -1);
  return shape_text(dims);
}

// `shape` fits `from`. The variable dimensions of `to` take those of `from`, in order.
Shape reshaped(const Shape& shape, const Shape& from, const Shape& to, bool batches) {
  const std::size_t first = batches ? 1 : 0;
  Shape result;
  if (batches) result.push_back(shape[0]);
  std::size_t variable = 0;
  for (std::int64_t dim : to) {
    if (dim == -1) {
      while (from.at(variable) != -1) ++variable;
      dim = shape[first + variable++];
    }
    result.push_back(dim);
  }
  return result;
}

void check_size(const Tensor& tensor, std::string_view model) {
  if (const auto problem = size_problem(tensor)) {
    refuse("input byte size mismatch for input '", tensor.name, "' for model '", model,
           "': ", *problem);
  }
}

[[noreturn]] void refuse_loose(const Tensor& tensor, std::string_view model) {
  if (tensor.type == DataType::bytes) {
    refuse("input '", tensor.name, "' has a null, a number or a boolean, but model '", model,
           "' expects a string for BYTES");
  }
  refuse("input '", tensor.name, "' has a null, but model '", model, "' expects a number for ",
         name_of(tensor.type), "; write NaN, or give the input a content_type such as \"np\"");
}

// The caller's error, unless the tensor is an output that its own model got wrong.
template <typename... Parts>
[[noreturn]] void refuse_tensor(const Tensor& tensor, const Parts&... parts) {
  if (!tensor.mismatch) refuse(parts...);
  throw Error({.code = Code::internal,
               .message = text(tensor.mismatch->message, ", so it was refused: ", parts...),
               .is_bad_output = true,
               .producer = {tensor.mismatch, &tensor.mismatch->model}});
}

void check_input(const Tensor& tensor, const TensorSpec& spec, bool batches,
                 std::string_view model) {
  if (tensor.type != spec.type) {
    refuse_tensor(tensor, "inference input '", tensor.name, "' data-type is '",
                  name_of(tensor.type), "', but model '", model, "' expects '", name_of(spec.type),
                  "'");
  }
  if (!fits_batched(tensor.shape, spec.dims, batches)) {
    refuse_tensor(tensor, "unexpected shape for input '", tensor.name, "' for model '", model,
                  "'. Expected ", dims_text(spec.dims, batches), ", got ", shape_text(tensor.shape),
                  batches ? ". The first dimension is the batch's, as max_batch_size is set" : "");
  }
  check_size(tensor, model);
}

std::optional<std::string> reshape_output(Tensor& tensor, const TensorSpec& spec, bool batches) {
  const Shape& dims = spec.reshape ? *spec.reshape : spec.dims;
  if (fits_batched(tensor.shape, dims, batches)) {
    if (spec.reshape) tensor.shape = reshaped(tensor.shape, dims, spec.dims, batches);
  } else if (!fits_batched(tensor.shape, spec.dims, batches)) {
    return text("has shape ", shape_text(tensor.shape), ", but its configuration says ",
                dims_text(dims, batches));
  }
  if (tensor.type == spec.type) return std::nullopt;
  return text("is ", name_of(tensor.type), ", but its configuration says ", name_of(spec.type));
}

}  // namespace

std::uint32_t Signature::admit(Request& request, std::string_view model) const {
  for (const Tensor& tensor : request.inputs) {
    if (!takes_loose_elements && is_loose(tensor)) refuse_loose(tensor, model);
  }
  if (is_schemaless) {
    for (const Tensor& tensor : request.inputs) check_size(tensor, model);
    return 0;
  }
  std::int64_t rows = 0;
  for (Tensor& tensor : request.inputs) {
    const TensorSpec* spec = input(tensor.name);
    if (spec == nullptr) {
      refuse("unexpected inference input '", tensor.name, "' for model '", model,
             "', whose inputs are ", quoted_names(inputs));
    }
    if (find_named(request.inputs, tensor.name) != &tensor) {
      refuse("input '", tensor.name, "' is given more than once for model '", model, "'");
    }
    check_input(tensor, *spec, batches(), model);
    if (batches()) {
      if (&tensor != &request.inputs.front() && tensor.shape[0] != rows) {
        refuse("input '", tensor.name, "' batch size does not match other inputs for '", model,
               "'. Expected ", rows, ", got ", tensor.shape[0]);
      }
      rows = tensor.shape[0];
    }
    if (spec->reshape) tensor.shape = reshaped(tensor.shape, spec->dims, *spec->reshape, batches());
  }
  if (rows > max_batch_size) {
    refuse("inference request batch-size must be <= ", max_batch_size, " for '", model, "', got ",
           rows);
  }
  for (const TensorSpec& spec : inputs) {
    if (!spec.is_optional && find_named(request.inputs, spec.name) == nullptr) {
      refuse("missing required input '", spec.name, "' for model '", model, "', whose inputs are ",
             quoted_names(inputs));
    }
  }

  for (const std::string& name : request.outputs) {
    if (output(name) == nullptr) {
      refuse("unexpected inference output '", name, "' for model '", model, "', whose outputs are ",
             quoted_names(outputs));
    }
  }
  if (request.outputs.empty()) {
    for (const TensorSpec& spec : outputs) request.outputs.push_back(spec.name);
  }
  return static_cast<std::uint32_t>(rows);
}

std::optional<std::string> Signature::present(Tensor& tensor, std::string_view model) const {
  const TensorSpec* spec = output(tensor.name);
  if (spec == nullptr) return std::nullopt;
  std::optional<std::string> problem = reshape_output(tensor, *spec, batches());
  if (problem) {  // an ensemble passes on its step's
    std::string message =
        tensor.mismatch ? tensor.mismatch->message
                        : text("output '", tensor.name, "' of model '", model, "' ", *problem);
    tensor.mismatch = std::make_shared<OutputMismatch>(std::string(model), std::move(message));
  }
  return problem;
}

}  // namespace pyruntime
