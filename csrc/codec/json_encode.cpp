// Encodes the V2 JSON messages of infer.h.
#include <algorithm>
#include <variant>

#include "codec/infer.h"
#include "codec/json_data.h"
#include "codec/json_writer.h"
#include "codec/request_rules.h"

namespace pyruntime {
namespace {

// Ends an array or an object in which a comma follows every item.
void close_list(std::string& out, char closer) {
  if (out.back() == ',') out.pop_back();
  out += closer;
}

void put_parameter(std::string& out, const Parameter& parameter) {
  put_json(out, parameter.name);
  out += ':';
  std::visit([&](const auto& value) { put_json(out, value); }, parameter.value);
  out += ',';
}

void put_tensor(std::string& out, const Tensor& tensor, bool as_binary, bool is_shared) {
  out += R"({"name":)";
  put_json(out, tensor.name);
  out += R"(,"datatype":")";
  out += name_of(tensor.type);
  out += R"(","shape":[)";
  for (const std::int64_t dim : tensor.shape) {
    put_json(out, dim);
    out += ',';
  }
  close_list(out, ']');

  const bool is_as_sent = tensor.type == DataType::bytes
                              ? !as_binary && !is_shared && holds_json(tensor)
                              : is_loose(tensor);
  const Parameters restored = is_as_sent ? parameters_as_sent(tensor) : Parameters();
  const Parameters& parameters = is_as_sent ? restored : tensor.parameters;
  if (as_binary || !parameters.empty()) {
    out += R"(,"parameters":{)";
    for (const Parameter& parameter : parameters) {
      if (parameter.name != "binary_data_size") put_parameter(out, parameter);
    }
    if (as_binary) {
      out += R"("binary_data_size":)";
      put_json(out, tensor.data.size());
    }
    close_list(out, '}');
  }
  if (!as_binary && !is_shared) {
    out += R"(,"data":)";
    put_json_data(out, tensor);
  }
  out += '}';
}

// Each of these is followed by a comma, if it writes anything.
void put_id(std::string& out, std::string_view id) {
  if (id.empty()) return;
  out += R"("id":)";
  put_json(out, id);
  out += ',';
}

void put_parameters(std::string& out, const Parameters& parameters) {
  if (parameters.empty()) return;
  out += R"("parameters":{)";
  for (const Parameter& parameter : parameters) put_parameter(out, parameter);
  close_list(out, '}');
  out += ',';
}

// Writes "inputs" or "outputs". If it throws, `out` is cut back to `start`.
void put_tensors(std::string& out, std::size_t start, std::string_view role, const Tensors& tensors,
                 const ReplyFormat& format) {
  out.append("\"").append(role).append("s\":[");
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const Tensor& tensor = tensors[index];
    try {
      put_tensor(out, tensor, format.is_binary(tensor.name), format.is_shared(tensor.name));
    } catch (const Error& error) {
      out.resize(start);
      throw about_tensor(error, role, index, tensor.name);
    }
    out += ',';
  }
  close_list(out, ']');
}

}  // namespace

void encode_infer_json_part(const ReplyHeader& header, const ReplyFormat& format,
                            const Response& response, std::string& out) {
  const std::size_t start = out.size();
  out += '{';
  put_id(out, header.id);
  out += R"("model_name":)";
  put_json(out, header.model);
  out += R"(,"model_version":")";
  put_json(out, header.version);
  out += R"(",)";
  put_parameters(out, response.parameters);
  put_tensors(out, start, "output", response.outputs, format);
  out += '}';
}

std::optional<std::size_t> encode_infer_json(const ReplyHeader& header, const ReplyFormat& format,
                                             const Response& response, std::string& out) {
  const std::size_t start = out.size();
  encode_infer_json_part(header, format, response, out);
  std::size_t binary_size = 0;
  for (const Tensor& output : response.outputs) {
    if (format.is_binary(output.name)) binary_size += output.data.size();
  }
  if (binary_size == 0) return std::nullopt;

  const std::size_t json_size = out.size() - start;
  out.reserve(out.size() + binary_size);
  for (const Tensor& output : response.outputs) {
    if (format.is_binary(output.name)) out += output.data.view();
  }
  return json_size;
}

std::size_t encode_request_json(const OutgoingRequest& request, std::string& out) {
  const std::size_t start = out.size();
  ReplyFormat format;
  // Loose elements can be sent as they came only in JSON.
  format.is_all_binary = request.is_binary && std::ranges::none_of(request.inputs, holds_json);
  out += '{';
  put_id(out, request.id);
  if (request.is_binary && request.outputs.empty()) {
    Parameters parameters = request.parameters;
    std::erase_if(parameters, [](auto& one) { return one.name == "binary_data_output"; });
    parameters.push_back({"binary_data_output", true});
    put_parameters(out, parameters);
  } else {
    put_parameters(out, request.parameters);
  }
  put_tensors(out, start, "input", request.inputs, format);
  if (!request.outputs.empty()) {
    out += R"(,"outputs":[)";
    for (const std::string& name : request.outputs) {
      out += R"({"name":)";
      put_json(out, name);
      out += request.is_binary ? R"(,"parameters":{"binary_data":true}},)" : "},";
    }
    close_list(out, ']');
  }
  out += '}';
  const std::size_t json_size = out.size() - start;
  if (format.is_all_binary) {
    for (const Tensor& input : request.inputs) out += input.data.view();
  }
  return json_size;
}

}  // namespace pyruntime
