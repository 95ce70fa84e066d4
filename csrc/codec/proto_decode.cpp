// Decodes the gRPC inference messages of infer.h.
#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "codec/elements.h"
#include "codec/infer.h"
#include "codec/protobuf.h"
#include "codec/request_rules.h"

namespace pyruntime {
namespace {

using protobuf::Field;
using protobuf::Reader;
using protobuf::WireType;

struct List {
  std::string_view name;
  WireType element;
};

// The fields of InferTensorContents, from number 1.
constexpr std::array<List, 8> lists{{
    {"bool_contents", WireType::varint},
    {"int_contents", WireType::varint},
    {"int64_contents", WireType::varint},
    {"uint_contents", WireType::varint},
    {"uint64_contents", WireType::varint},
    {"fp32_contents", WireType::fixed32},
    {"fp64_contents", WireType::fixed64},
    {"bytes_contents", WireType::bytes},
}};

// The list that carries a type. FP16 and BF16 have none.
const List* list_for(DataType type) {
  // clang-format off
  switch (type) {
    case DataType::boolean: return &lists[0];
    case DataType::int8: case DataType::int16: case DataType::int32: return &lists[1];
    case DataType::int64: return &lists[2];
    case DataType::uint8: case DataType::uint16: case DataType::uint32: return &lists[3];
    case DataType::uint64: return &lists[4];
    case DataType::fp32: return &lists[5];
    case DataType::fp64: return &lists[6];
    case DataType::bytes: return &lists[7];
    default: return nullptr;
  }
  // clang-format on
}

// Calls `visit` with each run of encoded elements: a packed field, or one element on its own.
template <typename Visitor>
void for_each_run(std::string_view input, DataType type, Visitor visit) {
  const List* wanted = list_for(type);
  for (Reader parts(input); parts.has_more();) {
    const Field part = parts.field();
    if (part.tag != protobuf::tensor::contents) continue;
    for (Reader contents(part.bytes); contents.has_more();) {
      const Field run = contents.field();
      if (run.number() > lists.size()) continue;
      const List& list = lists[run.number() - 1];
      if (run.type() != list.element && run.type() != WireType::bytes) continue;
      if (&list == wanted) {
        visit(run.bytes);
      } else if (!run.bytes.empty() || list.element == WireType::bytes) {
        refuse("expected ", name_of(type), " elements in ",
               wanted == nullptr ? "raw_input_contents" : wanted->name, ", got ", list.name);
      }
    }
  }
}

std::size_t elements_in(std::string_view run, DataType type) {
  if (type == DataType::bytes) return 1;
  if (type == DataType::fp32 || type == DataType::fp64) {
    if (run.size() % element_size(type) != 0) refuse("malformed protobuf: a float is cut short");
    return run.size() / element_size(type);
  }
  const auto ends_varint = [](char byte) { return (byte & 0x80) == 0; };
  return static_cast<std::size_t>(std::ranges::count_if(run, ends_varint));
}

template <typename T>
T narrowed(std::uint64_t varint, std::size_t index) {
  if constexpr (std::is_same_v<T, bool> || sizeof(T) >= sizeof(std::int32_t)) {
    return static_cast<T>(varint);
  } else {
    using Listed = std::conditional_t<std::is_signed_v<T>, std::int32_t, std::uint32_t>;
    const auto value = static_cast<Listed>(varint);
    if (!std::in_range<T>(value)) {
      refuse("element ", index, ": expected ", element_range<T>(), ", got ", value);
    }
    return static_cast<T>(value);
  }
}

template <typename T>
void read_elements(std::string_view input, DataType type, T* out) {
  std::size_t index = 0;
  for_each_run(input, type, [&](std::string_view run) {
    if constexpr (std::is_floating_point_v<T>) {
      index += run.copy(reinterpret_cast<char*>(out + index), run.size()) / sizeof(T);
    } else if constexpr (std::is_integral_v<T>) {  // FP16 and BF16 have no list
      for (Reader varints(run); varints.has_more(); ++index) {
        out[index] = narrowed<T>(varints.varint(), index);
      }
    }
  });
}

// Checks the number of elements in the typed lists of `input`, an InferInputTensor of this type and
// shape. Returns their size as they are encoded.
std::size_t check_typed_contents(std::string_view input, DataType type, const Shape& shape) {
  std::size_t count = 0;
  std::size_t encoded_size = 0;
  for_each_run(input, type, [&](std::string_view run) {
    count += elements_in(run, type);
    encoded_size += run.size();
  });
  if (count != checked_count(shape)) {
    refuse_count(shape, count == 0 ? "none in contents or raw_input_contents" : text(count));
  }
  return encoded_size;
}

void read_numbers(std::string_view input, DataType type, std::byte* out) {
  visit_element_type(type,
                     [&]<typename T>(T) { read_elements(input, type, reinterpret_cast<T*>(out)); });
}

BufferRef read_typed_contents(std::string_view input, DataType type, const Shape& shape,
                              Storage& storage) {
  const std::size_t encoded_size = check_typed_contents(input, type, shape);
  const std::size_t count = checked_count(shape);
  if (type == DataType::bytes) {
    BufferRef data = storage.allocate(count * sizeof(ElementLength) + encoded_size);
    std::byte* out = data.data();
    for_each_run(input, type, [&](std::string_view run) { out = put_bytes_element(out, run); });
    return data;
  }
  BufferRef data = storage.allocate(count * element_size(type));
  read_numbers(input, type, data.data());
  return data;
}

// The same for an input of numbers, which the result reads later. `entry` lies in `message`.
InputFill defer_typed_contents(const BufferRef& message, std::string_view entry, std::size_t index,
                               Tensor& input, Storage& storage) {
  constexpr std::size_t varint_cost = 32;
  const std::size_t count = checked_count(input.shape);
  if (count > entry.size()) check_typed_contents(entry, input.type, input.shape);  // it throws
  input.data = storage.allocate(count * element_size(input.type));
  const bool is_copied = input.type == DataType::fp32 || input.type == DataType::fp64;
  return {entry.size() * (is_copied ? 1 : varint_cost), message.share(),
          [entry, index, name = input.name, type = input.type, shape = input.shape,
           out = input.data.data()] {
            for_tensor("input", index, name, [&] {
              check_typed_contents(entry, type, shape);
              read_numbers(entry, type, out);
            });
          }};
}

// A shorter message is never worth deferring any work for.
constexpr std::size_t least_deferred_size = 16 << 10;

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
    if (field.tag == protobuf::tensor::name) {
      tensor.name = checked_text(field.bytes, "the name");
    } else if (field.tag == protobuf::tensor::datatype) {
      datatype = field.bytes;
    } else if (field.tag == protobuf::tensor::packed_shape ||
               field.tag == protobuf::tensor::dimension) {
      for (Reader dimensions(field.bytes); dimensions.has_more();) {
        add_dimension(tensor.shape, static_cast<std::int64_t>(dimensions.varint()));
      }
    } else if (field.tag == protobuf::tensor::parameters) {
      read_parameter(field.bytes, tensor.parameters);
    } else if (field.tag == protobuf::tensor::contents) {
      has_contents |= !field.bytes.empty();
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
  for_tensor("output", outputs.size() - 1, name, [&] {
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
  });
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

// Here and below, work goes into `fills` unless that is null.
void read_inputs(const BufferRef& message, bool is_raw, DecodedRequest& decoded, Storage& storage,
                 std::vector<InputFill>* fills) {
  for_each_entry(
      message.view(), protobuf::infer::inputs, [&](std::size_t index, std::string_view entry) {
        Tensor& input = decoded.request.inputs[index];
        bool has_contents = false;
        for_tensor("input", index, input.name, [&] {
          has_contents = describe_tensor(entry, input);
          if (extract_input_parameters(decoded, index)) {
            if (has_contents) refuse("an input in shared memory takes no contents");
          } else if (!is_raw && fills != nullptr && input.type != DataType::bytes) {
            fills->push_back(defer_typed_contents(message, entry, index, input, storage));
          } else if (!is_raw) {
            input.data = read_typed_contents(entry, input.type, input.shape, storage);
          }
        });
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
                        const std::vector<SharedInput>& shared, Storage& storage,
                        std::vector<InputFill>* fills) {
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
    BufferRef& data = tensors[index].data;
    if (raw.data() == sliced.data()) {
      data = message.slice(offset, raw.size());
    } else if (fills == nullptr || raw.size() < least_sliced_size) {
      data = storage.copy(raw);
    } else {
      data = storage.allocate(raw.size());
      fills->push_back({raw.size(), message.share(),
                        [raw, out = data.data()] { std::memcpy(out, raw.data(), raw.size()); }});
    }
  });
}

// Reads the field if it is one that requests and responses share.
void read_envelope(const Field& field, auto& message, std::string& id, Parameters& parameters) {
  namespace infer = protobuf::infer;
  if (field.tag == infer::model_name) message.model = checked_text(field.bytes, "model_name");
  if (field.tag == infer::model_version)
    message.version = checked_text(field.bytes, "model_version");
  if (field.tag == infer::id) id = checked_text(field.bytes, "id");
  if (field.tag == infer::parameters) read_parameter(field.bytes, parameters);
}

void read_results(std::string_view message, bool is_raw, Tensors& outputs, Storage& storage) {
  for_each_entry(message, protobuf::infer::outputs, [&](std::size_t index, std::string_view entry) {
    Tensor& output = outputs[index];
    for_tensor("output", index, output.name, [&] {
      const bool has_contents = describe_tensor(entry, output);
      if (is_raw && has_contents) refuse("expected contents or raw_output_contents, got both");
      if (!is_raw) output.data = read_typed_contents(entry, output.type, output.shape, storage);
      strip_protocol_parameters(output.parameters);
    });
  });
}

}  // namespace

DecodedRequest decode_infer_proto(BufferRef message, Storage& storage, bool may_defer) {
  DecodedRequest decoded;
  std::string id;
  Parameters parameters;
  std::size_t input_count = 0;
  std::size_t raw_count = 0;
  for (Reader reader(message.view()); reader.has_more();) {
    const Field field = reader.field();
    read_envelope(field, decoded, id, parameters);
    if (field.tag == protobuf::infer::inputs) check_tensor_count(input_count++, "input");
    if (field.tag == protobuf::infer::requested_outputs)
      read_requested_output(field.bytes, decoded);
    if (field.tag == protobuf::infer::raw_input_contents) ++raw_count;
  }
  restore_unsigned(parameters);
  extract_request_parameters(decoded, std::move(id), std::move(parameters));

  decoded.request.inputs.resize(input_count);
  auto* const fills = may_defer && message.size() >= least_deferred_size ? &decoded.fills : nullptr;
  read_inputs(message, raw_count != 0, decoded, storage, fills);
  if (raw_count == 0) return decoded;
  if (const std::size_t carried = input_count - decoded.shared_inputs.size();
      raw_count != carried) {
    refuse("expected one entry of raw_input_contents for each of the ", carried, " inputs",
           carried == input_count ? "" : " outside shared memory", ", got ", raw_count);
  }
  place_raw_contents(std::move(message), protobuf::infer::raw_input_contents,
                     decoded.request.inputs, decoded.shared_inputs, storage, fills);
  return decoded;
}

DecodedResponse decode_response_proto(BufferRef message, Storage& storage) {
  DecodedResponse response;
  std::size_t output_count = 0;
  std::size_t raw_count = 0;
  for (Reader reader(message.view()); reader.has_more();) {
    const Field field = reader.field();
    read_envelope(field, response, response.id, response.parameters);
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
                     storage, nullptr);
  return response;
}

}  // namespace pyruntime
