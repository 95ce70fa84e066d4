// Encodes the gRPC inference messages of infer.h.
#include <string>
#include <variant>

#include "codec/infer.h"
#include "codec/protobuf.h"

namespace pyruntime {
namespace {

using protobuf::put_bytes;
using protobuf::put_nested;
using protobuf::put_varint;

// No protobuf library reads more.
constexpr std::size_t max_message_size = INT32_MAX;
// A tag and a length.
constexpr std::size_t max_field_overhead = 6;

void put_value(std::string& out, const Value& value) {
  using namespace protobuf::parameter;
  if (const auto* flag = std::get_if<bool>(&value)) {
    put_varint(out, bool_param, *flag ? 1 : 0);
  } else if (const auto* integer = std::get_if<std::int64_t>(&value)) {
    put_varint(out, int64_param, static_cast<std::uint64_t>(*integer));
  } else if (const auto* natural = std::get_if<std::uint64_t>(&value)) {
    put_varint(out, uint64_param, *natural);
  } else if (const auto* real = std::get_if<double>(&value)) {
    protobuf::put_double(out, double_param, *real);
  } else {
    put_bytes(out, string_param, std::get<std::string>(value));
  }
}

void put_parameters(std::string& out, protobuf::Tag field, const Parameters& parameters) {
  for (const Parameter& parameter : parameters) {
    put_nested(out, field, [&] {
      put_bytes(out, protobuf::map_entry::key, parameter.name);
      put_nested(out, protobuf::map_entry::value, [&] { put_value(out, parameter.value); });
    });
  }
}

void describe_tensor(std::string& out, const Tensor& tensor) {
  put_bytes(out, protobuf::tensor::name, tensor.name);
  put_bytes(out, protobuf::tensor::datatype, name_of(tensor.type));
  if (!tensor.shape.empty()) {
    put_nested(out, protobuf::tensor::packed_shape, [&] {
      for (const std::int64_t dim : tensor.shape) put_varint(out, static_cast<std::uint64_t>(dim));
    });
  }
  put_parameters(out, protobuf::tensor::parameters, tensor.parameters);
}

// The fields of a message that its tensors go in, and what to say if they do not fit.
struct TensorFields {
  protobuf::Tag descriptions;
  protobuf::Tag contents;
  std::string_view message;
  std::string_view remedy;
};

constexpr TensorFields input_fields{protobuf::infer::inputs, protobuf::infer::raw_input_contents,
                                    "request", "send a smaller batch"};
constexpr TensorFields output_fields{protobuf::infer::outputs, protobuf::infer::raw_output_contents,
                                     "response", "ask for fewer outputs or a smaller batch"};

// Describes the tensors of the message that began at `start`, and checks that their bytes will fit.
// Returns the most that those take.
std::size_t describe_tensors(std::string& out, std::size_t start, const Tensors& tensors,
                             const TensorFields& fields) {
  std::size_t raw_size = 0;
  for (const Tensor& tensor : tensors) {
    put_nested(out, fields.descriptions, [&] { describe_tensor(out, tensor); });
    raw_size += max_field_overhead + tensor.data.size();
  }
  if (const std::size_t size = out.size() - start + raw_size; size > max_message_size) {
    out.resize(start);
    refuse("the ", fields.message, " takes ", size, " bytes, and a gRPC message holds ",
           max_message_size, "; ", fields.remedy);
  }
  return raw_size;
}

// All but the outputs' bytes. Returns the most that those take.
std::size_t describe_response(const ReplyHeader& header, const Response& response,
                              std::string& out) {
  const std::size_t start = out.size();
  put_bytes(out, protobuf::infer::model_name, header.model);
  put_bytes(out, protobuf::infer::model_version, std::to_string(header.version));
  if (!header.id.empty()) put_bytes(out, protobuf::infer::id, header.id);
  put_parameters(out, protobuf::infer::parameters, response.parameters);
  return describe_tensors(out, start, response.outputs, output_fields);
}

void put_contents(std::string& out, std::size_t raw_size, const Tensors& tensors,
                  const TensorFields& fields) {
  out.reserve(out.size() + raw_size);
  for (const Tensor& tensor : tensors) put_bytes(out, fields.contents, tensor.data.view());
}

}  // namespace

void encode_infer_proto(const ReplyHeader& header, const Response& response, std::string& out) {
  put_contents(out, describe_response(header, response, out), response.outputs, output_fields);
}

void encode_infer_proto(const ReplyHeader& header, const Response& response, SplicedBytes& out) {
  std::string& text = out.text();
  std::size_t raw_size = describe_response(header, response, text);
  for (const Tensor& output : response.outputs) {
    if (out.splices(output.data)) raw_size -= output.data.size();
  }
  text.reserve(text.size() + raw_size);
  for (const Tensor& output : response.outputs) {
    put_varint(text, output_fields.contents, output.data.size());
    out.append(output.data);
  }
}

void encode_request_proto(const OutgoingRequest& request, std::string& out) {
  const std::size_t start = out.size();
  if (!request.model.empty()) put_bytes(out, protobuf::infer::model_name, request.model);
  if (!request.version.empty()) put_bytes(out, protobuf::infer::model_version, request.version);
  if (!request.id.empty()) put_bytes(out, protobuf::infer::id, request.id);
  put_parameters(out, protobuf::infer::parameters, request.parameters);
  for (const std::string& name : request.outputs) {
    put_nested(out, protobuf::infer::requested_outputs,
               [&] { put_bytes(out, protobuf::requested_output::name, name); });
  }
  const std::size_t raw_size = describe_tensors(out, start, request.inputs, input_fields);
  put_contents(out, raw_size, request.inputs, input_fields);
}

}  // namespace pyruntime
