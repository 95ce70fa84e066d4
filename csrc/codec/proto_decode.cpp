// Decodes the gRPC inference messages of proto_codec.h.
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "codec/proto_codec.h"
#include "codec/proto_contents.h"
#include "codec/protobuf.h"
#include "codec/request_rules.h"

namespace pyruntime {
namespace {

using protobuf::Field;
using protobuf::Reader;

// Below this, a copy is cheaper than keeping the message alive.
constexpr std::size_t least_sliced_size = 8192;

void read_value(std::string_view message, std::optional<Value>& value) {
  for (Reader reader(message); reader.has_more();) {
    const Field field = reader.field();
    if (field.tag == protobuf::parameter::bool_param) {
      value = field.varint != 0;
    } else if (field.tag == protobuf::parameter::int64_param) {
      value = static_cast<std::int64_t>(field.varint);
    } else if (field.tag == protobuf::parameter::uint64_param) {
      value = field.varint;
    } else if (field.tag == protobuf::parameter::string_param) {
      value = checked_text(field.bytes, "a parameter's value");
    } else if (field.tag == protobuf::parameter::double_param) {
      double number = 0;
      std::memcpy(&number, field.bytes.data(), sizeof number);
      value = number;
    }
  }
}

// An entry with no value is passed over.
void read_parameter(std::string_view entry, Parameters& parameters) {
  std::string_view name;
  std::optional<Value> value;
  for (Reader reader(entry); reader.has_more();) {
    const Field field = reader.field();
    if (field.tag == protobuf::map_entry::key) name = field.bytes;
    if (field.tag == protobuf::map_entry::value) read_value(field.bytes, value);
  }
  if (value) add_parameter(parameters, checked_text(name, "a parameter's name"), std::move(*value));
}

// Clients put these unsigned numbers in int64_param, where the upper half looks negative.
void restore_unsigned(Parameters& parameters) {
  for (Parameter& parameter : parameters) {
    const auto* number = std::get_if<std::int64_t>(&parameter.value);
    if (number != nullptr && (parameter.name == "sequence_id" || parameter.name == "timeout")) {
      parameter.value = static_cast<std::uint64_t>(*number);
    }
  }
}

// Reads all but the elements, and returns whether there are typed contents.
bool describe_tensor(std::string_view message, Tensor& tensor) {
  std::string_view datatype;
  bool has_contents = false;
  for (Reader reader(message); reader.has_more();) {
    const Field field = reader.field();
    switch (field.tag) {
      case protobuf::tensor::name:
        tensor.name = checked_text(field.bytes, "the name");
        break;
      case protobuf::tensor::datatype:
        datatype = field.bytes;
        break;
      case protobuf::tensor::packed_shape:
      case protobuf::tensor::dimension:
        for (Reader dimensions(field.bytes); dimensions.has_more();) {
          add_dimension(tensor.shape, static_cast<std::int64_t>(dimensions.varint()));
        }
        break;
      case protobuf::tensor::parameters:
        read_parameter(field.bytes, tensor.parameters);
        break;
      case protobuf::tensor::contents:
        has_contents |= !field.bytes.empty();
        break;
      default:
        break;
    }
  }
  tensor.type = checked_datatype(datatype);
  checked_count(tensor.shape);
  return has_contents;
}

void read_requested_output(std::string_view message, DecodedRequest& decoded) {
  std::vector<std::string>& outputs = decoded.request.outputs;
  check_tensor_count(outputs.size(), "output");
  std::string& name = outputs.emplace_back();
  try {
    Parameters parameters;
    for (Reader reader(message); reader.has_more();) {
      const Field field = reader.field();
      if (field.tag == protobuf::requested_output::name) {
        name = checked_text(field.bytes, "the name");
      } else if (field.tag == protobuf::requested_output::parameters) {
        read_parameter(field.bytes, parameters);
      }
    }
    extract_output_parameters(decoded.format, name, std::move(parameters));
  } catch (const Error& error) {
    throw about_tensor(error, "output", outputs.size() - 1, name);
  }
}

// Calls `visit` with the index and the bytes of each entry of a repeated field.
template <typename Visitor>
void for_each_entry(std::string_view message, protobuf::Tag tag, Visitor visit) {
  std::size_t index = 0;
  for (Reader reader(message); reader.has_more();) {
    const Field field = reader.field();
    if (field.tag == tag) visit(index++, field.bytes);
  }
}

void read_inputs(std::string_view message, bool is_raw, DecodedRequest& decoded, Storage& storage) {
  for_each_entry(message, protobuf::infer::inputs, [&](std::size_t index, std::string_view entry) {
    Tensor& input = decoded.request.inputs[index];
    bool has_contents = false;
    try {
      has_contents = describe_tensor(entry, input);
      if (extract_input_parameters(decoded, index)) {
        if (has_contents) refuse("an input in shared memory takes no contents");
      } else if (!is_raw) {
        input.data = read_typed_contents(entry, input.type, input.shape, storage);
      }
    } catch (const Error& error) {
      throw about_tensor(error, "input", index, input.name);
    }
    if (is_raw && has_contents) {
      // Triton's words, which its example clients look for.
      refuse("contents field must not be specified when using raw_input_contents for ",
             quoted_text(input.name), " for model ", quoted_text(decoded.model));
    }
  });
}

bool is_worth_slicing(std::string_view raw, DataType type) {
  if (raw.size() < least_sliced_size) return false;
  return type == DataType::bytes ||
         reinterpret_cast<std::uintptr_t>(raw.data()) % element_size(type) == 0;
}

// Only one tensor may stay in the message, since a block that two share is exclusive to neither.
// Those in `shared` have no entry in `field`.
void place_raw_contents(BufferRef message, protobuf::Tag field, Tensors& tensors,
                        const std::vector<SharedInput>& shared, Storage& storage) {
  const std::string_view bytes = message.view();
  const auto for_each_raw = [&](auto visit) {
    std::size_t skipped = 0;
    for_each_entry(bytes, field, [&](std::size_t entry, auto raw) {
      while (skipped < shared.size() && shared[skipped].index == entry + skipped) ++skipped;
      visit(entry + skipped, raw);
    });
  };
  std::string_view sliced;
  if (bytes.size() >= least_sliced_size && message.is_exclusive()) {
    for_each_raw([&](std::size_t index, std::string_view raw) {
      if (raw.size() >= sliced.size() && is_worth_slicing(raw, tensors[index].type)) sliced = raw;
    });
  }
  for_each_raw([&](std::size_t index, std::string_view raw) {
    const auto offset = static_cast<std::size_t>(raw.data() - bytes.data());
    tensors[index].data =
        raw.data() == sliced.data() ? message.slice(offset, raw.size()) : storage.copy(raw);
  });
}

// Reads a field that requests and responses share, and returns whether it was one.
bool read_envelope(const Field& field, std::string& model, std::string& version, std::string& id,
                   Parameters& parameters) {
  switch (field.tag) {
    case protobuf::infer::model_name:
      model = checked_text(field.bytes, "model_name");
      return true;
    case protobuf::infer::model_version:
      version = checked_text(field.bytes, "model_version");
      return true;
    case protobuf::infer::id:
      id = checked_text(field.bytes, "id");
      return true;
    case protobuf::infer::parameters:
      read_parameter(field.bytes, parameters);
      return true;
    default:
      return false;
  }
}

void read_results(std::string_view message, bool is_raw, Tensors& outputs, Storage& storage) {
  for_each_entry(message, protobuf::infer::outputs, [&](std::size_t index, std::string_view entry) {
    Tensor& output = outputs[index];
    try {
      const bool has_contents = describe_tensor(entry, output);
      if (is_raw && has_contents) refuse("expected contents or raw_output_contents, got both");
      if (!is_raw) output.data = read_typed_contents(entry, output.type, output.shape, storage);
      strip_protocol_parameters(output.parameters);
    } catch (const Error& error) {
      throw about_tensor(error, "output", index, output.name);
    }
  });
}

}  // namespace

DecodedRequest decode_infer_proto(BufferRef message, Storage& storage) {
  DecodedRequest decoded;
  std::string id;
  Parameters parameters;
  std::size_t input_count = 0;
  std::size_t raw_count = 0;
  for (Reader reader(message.view()); reader.has_more();) {
    const Field field = reader.field();
    if (read_envelope(field, decoded.model, decoded.version, id, parameters)) continue;
    switch (field.tag) {
      case protobuf::infer::inputs:
        check_tensor_count(input_count++, "input");
        break;
      case protobuf::infer::requested_outputs:
        read_requested_output(field.bytes, decoded);
        break;
      case protobuf::infer::raw_input_contents:
        ++raw_count;
        break;
      default:
        break;
    }
  }
  restore_unsigned(parameters);
  extract_request_parameters(decoded, std::move(id), std::move(parameters));

  decoded.request.inputs.resize(input_count);
  read_inputs(message.view(), raw_count != 0, decoded, storage);
  if (raw_count == 0) return decoded;
  if (const std::size_t carried = input_count - decoded.shared_inputs.size();
      raw_count != carried) {
    refuse("expected one entry of raw_input_contents for each of the ", carried, " inputs",
           carried == input_count ? "" : " outside shared memory", ", got ", raw_count);
  }
  place_raw_contents(std::move(message), protobuf::infer::raw_input_contents,
                     decoded.request.inputs, decoded.shared_inputs, storage);
  return decoded;
}

DecodedResponse decode_response_proto(BufferRef message, Storage& storage) {
  DecodedResponse response;
  std::size_t output_count = 0;
  std::size_t raw_count = 0;
  for (Reader reader(message.view()); reader.has_more();) {
    const Field field = reader.field();
    if (read_envelope(field, response.model, response.version, response.id, response.parameters)) {
      continue;
    }
    if (field.tag == protobuf::infer::outputs) check_tensor_count(output_count++, "output");
    if (field.tag == protobuf::infer::raw_output_contents) ++raw_count;
  }
  strip_protocol_parameters(response.parameters);

  response.outputs.resize(output_count);
  read_results(message.view(), raw_count != 0, response.outputs, storage);
  if (raw_count == 0) return response;
  if (raw_count != output_count) {
    refuse("expected one entry of raw_output_contents for each of the ", output_count,
           " outputs, got ", raw_count);
  }
  place_raw_contents(std::move(message), protobuf::infer::raw_output_contents, response.outputs, {},
                     storage);
  return response;
}

}  // namespace pyruntime
