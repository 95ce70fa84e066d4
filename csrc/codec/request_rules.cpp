#include "codec/request_rules.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/utf8.h"
#include "codec/elements.h"

namespace pyruntime {
namespace {

std::optional<Value> take(Parameters& parameters, std::string_view name) {
  const auto last = std::find_if(parameters.rbegin(), parameters.rend(),
                                 [&](const Parameter& one) { return one.name == name; });
  if (last == parameters.rend()) return std::nullopt;
  Value value = std::move(last->value);
  std::erase_if(parameters, [&](const Parameter& one) { return one.name == name; });
  return value;
}

void drop_overridden(Parameters& parameters) {
  if (parameters.size() < 2) return;
  Parameters kept;
  kept.reserve(parameters.size());
  for (Parameter& parameter : parameters) {
    set_parameter(kept, std::move(parameter.name), std::move(parameter.value));
  }
  parameters = std::move(kept);
}

[[noreturn]] void refuse_value(std::string_view name, std::string_view expected,
                               const Value& found) {
  std::string shown = "a floating-point number";
  if (const auto* flag = std::get_if<bool>(&found)) shown = *flag ? "true" : "false";
  if (const auto* number = std::get_if<std::int64_t>(&found)) shown = text(*number);
  if (const auto* number = std::get_if<std::uint64_t>(&found)) shown = text(*number);
  if (const auto* string = std::get_if<std::string>(&found)) shown = quoted_text(*string);
  refuse("parameter '", name, "': expected ", expected, ", got ", shown);
}

std::optional<std::uint64_t> as_unsigned(const Value& value) {
  if (const auto* number = std::get_if<std::uint64_t>(&value)) return *number;
  const auto* number = std::get_if<std::int64_t>(&value);
  if (number == nullptr || *number < 0) return std::nullopt;
  return static_cast<std::uint64_t>(*number);
}

SequenceId take_sequence_id(Parameters& parameters) {
  auto value = take(parameters, "sequence_id");
  if (!value) return {};
  if (const auto number = as_unsigned(*value)) return *number;
  auto* string = std::get_if<std::string>(&*value);
  if (string == nullptr) refuse_value("sequence_id", "a string or an integer from 0 up", *value);
  return string->empty() ? SequenceId{} : SequenceId{std::move(*string)};
}

std::optional<SharedRange> take_shared_range(Parameters& parameters) {
  if (parameters.empty()) return std::nullopt;
  auto region = take(parameters, "shared_memory_region");
  const auto offset = take_unsigned(parameters, "shared_memory_offset");
  const auto size = take_unsigned(parameters, "shared_memory_byte_size");
  if (!region && !offset && !size) return std::nullopt;
  if (!region || !size) {
    refuse("a tensor in shared memory needs the parameter 'shared_memory_",
           region ? "byte_size'" : "region'");
  }
  auto* name = std::get_if<std::string>(&*region);
  if (name == nullptr) refuse_value("shared_memory_region", "a string", *region);
  return SharedRange{std::move(*name), offset.value_or(0), *size};
}

}  // namespace

std::string quoted_text(std::string_view string) {
  constexpr std::size_t longest = 100;
  return text("'", string.substr(0, longest), string.size() > longest ? "...'" : "'");
}

Error about_tensor(const Error& error, std::string_view role, std::size_t index,
                   std::string_view name) {
  const std::string tensor =
      name.empty() ? text(role, "s[", index, "]") : text(role, " ", quoted_text(name));
  return {error.status().code, text(tensor, ": ", error.status().message)};
}

std::string checked_text(std::string_view bytes, std::string_view what) {
  if (!is_utf8(bytes)) refuse(what, " is not valid UTF-8");
  return std::string(bytes);
}

DataType checked_datatype(std::string_view name) {
  if (const auto type = datatype_named(name)) return *type;
  std::string names;
  for (const DataTypeInfo& facts : datatype_info) {
    names += text(names.empty() ? "" : ", ", facts.name);
  }
  refuse("unknown datatype ", quoted_text(name), "; expected one of ", names);
}

void add_dimension(Shape& shape, std::int64_t dimension) {
  constexpr std::size_t usual_rank = 4;
  if (shape.size() == max_rank) refuse("a shape may have at most ", max_rank, " dimensions");
  shape.reserve(usual_rank);
  shape.push_back(dimension);
}

std::size_t checked_count(const Shape& shape) {
  if (const auto count = element_count(shape)) return *count;
  if (std::ranges::min(shape) >= 0) refuse("shape ", shape_text(shape), " is too large");
  refuse("shape ", shape_text(shape), " has a negative dimension; give the tensor's actual size");
}

void refuse_count(const Shape& shape, std::string_view found) {
  refuse("expected ", checked_count(shape), " elements for shape ", shape_text(shape), ", got ",
         found);
}

void check_tensor_count(std::size_t count, std::string_view role) {
  if (count == max_tensors) refuse("a request may have at most ", max_tensors, " ", role, "s");
}

void add_parameter(Parameters& parameters, std::string name, Value value) {
  if (parameters.size() == max_parameters) {
    refuse("expected at most ", max_parameters, " parameters");
  }
  parameters.push_back({std::move(name), std::move(value)});
}

void set_parameter(Parameters& parameters, std::string name, Value value) {
  const auto earlier = std::ranges::find(parameters, name, &Parameter::name);
  if (earlier == parameters.end()) {
    add_parameter(parameters, std::move(name), std::move(value));
  } else {
    earlier->value = std::move(value);
  }
}

void forward_headers(Request& request, const Parameters& headers) {
  constexpr auto reserved =
      std::to_array<std::string_view>({"sequence_id", "sequence_start", "sequence_end", "priority",
                                       "timeout", "headers", "binary_data_output"});
  auto context = std::make_shared<Context>(*request.context);
  for (const auto& [name, value] : headers) {
    const std::string header = text("Header ", quoted_text(name));
    if (name.starts_with("triton_") || std::ranges::count(reserved, name) != 0) {
      refuse(header, " is reserved for Triton usage and cannot be forwarded");
    }
    set_parameter(context->parameters, checked_text(name, header),
                  checked_text(std::get<std::string>(value), header));
  }
  request.context = std::move(context);
}

void forward_header_pairs(Request& request, Headers headers) {
  Parameters parameters;
  for (auto& [name, value] : headers) add_parameter(parameters, std::move(name), std::move(value));
  forward_headers(request, parameters);
}

std::optional<bool> take_flag(Parameters& parameters, std::string_view name) {
  const auto value = take(parameters, name);
  if (!value) return std::nullopt;
  if (const auto* flag = std::get_if<bool>(&*value)) return *flag;
  refuse_value(name, "true or false", *value);
}

std::optional<std::uint64_t> take_unsigned(Parameters& parameters, std::string_view name) {
  const auto value = take(parameters, name);
  if (!value) return std::nullopt;
  if (const auto number = as_unsigned(*value)) return number;
  refuse_value(name, "an integer from 0 up", *value);
}

void extract_request_parameters(DecodedRequest& decoded, std::string id, Parameters parameters) {
  auto context = std::make_shared<Context>();
  decoded.request.context = context;
  context->id = std::move(id);
  if (parameters.empty()) return;

  context->priority = take_unsigned(parameters, "priority").value_or(0);
  context->timeout_us = take_unsigned(parameters, "timeout").value_or(0);
  context->sequence_id = take_sequence_id(parameters);
  context->sequence_start = take_flag(parameters, "sequence_start").value_or(false);
  context->sequence_end = take_flag(parameters, "sequence_end").value_or(false);
  decoded.format.wants_empty_final =
      take_flag(parameters, "triton_enable_empty_final_response").value_or(false);
  for (const Parameter& parameter : parameters) {
    if (parameter.name.starts_with("triton_")) {
      refuse("parameter ", quoted_text(parameter.name),
             ": names that start with 'triton_' are reserved");
    }
  }
  drop_overridden(parameters);
  context->parameters = std::move(parameters);
}

Parameters protocol_parameters_of(const Context& context) {
  Parameters parameters = context.parameters;
  // Servers read these from int64_param, and some from nowhere else.
  const auto number = [](std::uint64_t value) {
    return std::in_range<std::int64_t>(value) ? Value(static_cast<std::int64_t>(value))
                                              : Value(value);
  };
  if (context.priority != 0) parameters.push_back({"priority", number(context.priority)});
  if (context.timeout_us != 0) parameters.push_back({"timeout", number(context.timeout_us)});
  if (const auto* name = std::get_if<std::string>(&context.sequence_id)) {
    parameters.push_back({"sequence_id", *name});
  } else if (const auto id = std::get<std::uint64_t>(context.sequence_id); id != 0) {
    parameters.push_back({"sequence_id", number(id)});
  }
  if (context.sequence_start) parameters.push_back({"sequence_start", true});
  if (context.sequence_end) parameters.push_back({"sequence_end", true});
  return parameters;
}

void strip_protocol_parameters(Parameters& parameters) {
  take(parameters, "binary_data_size");
  drop_overridden(parameters);
}

bool extract_input_parameters(DecodedRequest& decoded, std::size_t index) {
  Parameters& parameters = decoded.request.inputs[index].parameters;
  std::optional<SharedRange> range = take_shared_range(parameters);
  strip_protocol_parameters(parameters);
  if (range) decoded.shared_inputs.push_back({index, std::move(*range)});
  return range.has_value();
}

void extract_output_parameters(ReplyFormat& format, const std::string& name,
                               Parameters parameters) {
  const std::uint64_t classes = take_unsigned(parameters, "classification").value_or(0);
  if (std::optional<SharedRange> range = take_shared_range(parameters)) {
    if (classes != 0) refuse("Output can't set both 'shared_memory_region' and 'classification'");
    format.shared_outputs.push_back({name, std::move(*range)});
  } else if (classes != 0) {
    format.classified_outputs.push_back({name, classes});
  }
}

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
