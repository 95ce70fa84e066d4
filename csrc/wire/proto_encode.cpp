#include <string>
#include <variant>

#include "wire/proto_codec.h"
#include "wire/protobuf.h"

namespace pyruntime {
namespace {

using protobuf::put_bytes;
using protobuf::put_nested;
using protobuf::put_varint;

// No protobuf library reads more.
constexpr std::size_t max_message_size = INT32_MAX;
// A tag and a length.
constexpr std::size_t max_field_overhead = 6;

struct PutValue {
  std::string& out;

  void operator()(bool flag) const {
    put_varint(out, protobuf::parameter::bool_param, flag ? 1 : 0);
  }
  void operator()(std::int64_t number) const {
    put_varint(out, protobuf::parameter::int64_param, static_cast<std::uint64_t>(number));
  }
  void operator()(std::uint64_t number) const {
    put_varint(out, protobuf::parameter::uint64_param, number);
  }
  void operator()(double number) const {
    protobuf::put_double(out, protobuf::parameter::double_param, number);
  }
  void operator()(const std::string& string) const {
    put_bytes(out, protobuf::parameter::string_param, string);
  }
};

void put_parameters(std::string& out, protobuf::Tag field, const Parameters& parameters) {
  for (const Parameter& parameter : parameters) {
    put_nested(out, field, [&] {
      put_bytes(out, protobuf::map_entry::key, parameter.name);
      put_nested(out, protobuf::map_entry::value,
                 [&] { std::visit(PutValue{out}, parameter.value); });
    });
  }
}

void describe_output(std::string& out, const Tensor& output) {
  put_bytes(out, protobuf::tensor::name, output.name);
  put_bytes(out, protobuf::tensor::datatype, name_of(output.type));
  if (!output.shape.empty()) {
    put_nested(out, protobuf::tensor::packed_shape, [&] {
      for (const std::int64_t dim : output.shape) put_varint(out, static_cast<std::uint64_t>(dim));
    });
  }
  put_parameters(out, protobuf::tensor::parameters, output.parameters);
}

}  // namespace

void encode_infer_proto(const ReplyHeader& header, const ReplyFormat& /*format*/,
                        const Response& response, std::string& out) {
  const std::size_t start = out.size();
  put_bytes(out, protobuf::infer::model_name, header.model);
  put_bytes(out, protobuf::infer::model_version, std::to_string(header.version));
  if (!header.id.empty()) put_bytes(out, protobuf::infer::id, header.id);
  put_parameters(out, protobuf::infer::parameters, response.parameters);

  std::size_t raw_size = 0;
  for (const Tensor& output : response.outputs) {
    put_nested(out, protobuf::infer::outputs, [&] { describe_output(out, output); });
    raw_size += max_field_overhead + output.data.size();
  }
  if (const std::size_t size = out.size() - start + raw_size; size > max_message_size) {
    out.resize(start);
    refuse("the response takes ", size, " bytes, and a gRPC message holds ", max_message_size,
           "; ask for fewer outputs or a smaller batch");
  }
  out.reserve(out.size() + raw_size);
  for (const Tensor& output : response.outputs) {
    put_bytes(out, protobuf::infer::raw_output_contents, output.data.view());
  }
}

}  // namespace pyruntime
