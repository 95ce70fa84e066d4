// Decodes the V2 JSON messages of infer.h.
#include <optional>
#include <string>
#include <utility>

#include "base/utf8.h"
#include "codec/infer.h"
#include "codec/json_data.h"
#include "codec/json_reader.h"
#include "codec/request_rules.h"

namespace pyruntime {
namespace {

// Parsers disagree on which of two values for one key counts, so neither does.
void see_once(bool& is_seen, std::string_view key) {
  if (std::exchange(is_seen, true)) refuse("the key '", key, "' is repeated");
}

void require(bool is_seen, std::string_view key) {
  if (!is_seen) refuse("the key '", key, "' is missing");
}

// Which keys a tensor's object has shown so far.
struct TensorKeys {
  bool name = false;
  bool datatype = false;
  bool shape = false;
  bool parameters = false;
  bool data = false;
};

// What to do with a parameter that is an array or an object.
enum class Compound : std::uint8_t { refused, as_text };

class InferJsonDecoder {
 public:
  InferJsonDecoder(std::string_view body, std::optional<std::size_t> header_length,
                   Storage& storage)
      : reader_(without_byte_order_mark(body.substr(0, header_length.value_or(body.size())))),
        storage_(storage) {
    if (!header_length) return;
    if (*header_length > body.size()) {
      refuse("Inference-Header-Content-Length is ", *header_length, ", but the body has ",
             body.size(), " bytes");
    }
    binary_ = body.substr(*header_length);
  }

  DecodedRequest read_request() && {
    std::string id;
    Parameters parameters;
    bool has_id = false;
    bool has_parameters = false;
    bool has_inputs = false;
    bool has_outputs = false;
    read_members("a JSON object with the key 'inputs'", [&](std::string_view key) {
      if (key == "inputs") {
        see_once(has_inputs, key);
        reader_.read_array("an array for 'inputs'", [&] {
          add_tensor(decoded_.request.inputs, "input", [&](Tensor& input) { read_input(input); });
        });
      } else if (key == "outputs") {
        see_once(has_outputs, key);
        reader_.read_array("an array for 'outputs'", [&] { add_output(); });
      } else if (key == "id") {
        see_once(has_id, key);
        id = read_text("a string for 'id'", "id");
      } else if (key == "parameters") {
        see_once(has_parameters, key);
        parameters = read_parameters(Compound::refused);
      } else {
        reader_.skip_value();
      }
    });
    reader_.expect_end();
    require(has_inputs, "inputs");
    expect_no_more_binary("input");
    accept_null_floats(decoded_.request.inputs, parameters);

    const bool wants_binary = take_flag(parameters, "binary_data_output").value_or(false);
    decoded_.format.is_all_binary = wants_binary && decoded_.request.outputs.empty();
    extract_request_parameters(decoded_, std::move(id), std::move(parameters));
    return std::move(decoded_);
  }

  DecodedResponse read_response() && {
    DecodedResponse response;
    bool has_outputs = false;
    read_members("a JSON object with the key 'outputs'", [&](std::string_view key) {
      if (key == "outputs") {
        see_once(has_outputs, key);
        reader_.read_array("an array for 'outputs'", [&] {
          add_tensor(response.outputs, "output", [&](Tensor& output) { read_result(output); });
        });
      } else if (key == "model_name") {
        response.model = read_text("a string for 'model_name'", "model_name");
      } else if (key == "model_version" && reader_.peek() == '"') {
        response.version = read_text("a string for 'model_version'", "model_version");
      } else if (key == "id") {
        response.id = read_text("a string for 'id'", "id");
      } else if (key == "parameters") {
        response.parameters = read_parameters(Compound::as_text);
      } else {
        reader_.skip_value();
      }
    });
    reader_.expect_end();
    require(has_outputs, "outputs");
    expect_no_more_binary("output");
    accept_null_floats(response.outputs, response.parameters);
    strip_protocol_parameters(response.parameters);
    return response;
  }

 private:
  void expect_no_more_binary(std::string_view role) const {
    if (!binary_ || binary_->empty()) return;
    refuse(binary_->size(), " bytes follow the JSON that no ", role,
           "'s 'binary_data_size' claims");
  }

  // A member that is null counts as absent.
  template <typename ReadMember>
  void read_members(std::string_view expected, ReadMember read_member) {
    reader_.read_object(expected, [&](std::string_view key) {
      if (!reader_.try_null()) read_member(key);
    });
  }

  std::string read_text(std::string_view expected, std::string_view what) {
    return checked_text(reader_.read_string(scratch_, expected), what);
  }

  Value read_value(std::string_view name) {
    if (auto value = try_read_value(reader_, scratch_)) return std::move(*value);
    reader_.fail(text("a string, a number, true or false for parameter ", quoted_text(name)));
  }

  Parameters read_parameters(Compound compound) {
    Parameters parameters;
    read_members("an object for 'parameters'", [&](std::string_view name) {
      if (compound == Compound::as_text && (reader_.peek() == '[' || reader_.peek() == '{')) {
        const JsonReader start = reader_;
        reader_.skip_value();
        if (name == "headers") return;  // where MLServer keeps the HTTP headers of its own call
        add_parameter(parameters, checked_text(name, "a parameter's name"),
                      checked_text(reader_.read_since(start), "a parameter's value"));
      } else {
        add_parameter(parameters, checked_text(name, "a parameter's name"), read_value(name));
      }
    });
    return parameters;
  }

  void read_shape(Shape& shape) {
    reader_.read_array("an array for 'shape'", [&] {
      std::int64_t dimension = 0;
      if (!reader_.try_read(dimension)) reader_.fail("a 64-bit integer in 'shape'");
      add_dimension(shape, dimension);
    });
  }

  template <typename Read>
  static void add_tensor(Tensors& tensors, std::string_view role, Read read) {
    check_tensor_count(tensors.size(), role);
    Tensor& tensor = tensors.emplace_back();
    for_tensor(role, tensors.size() - 1, tensor.name, [&] { read(tensor); });
  }

  // Returns whether it had 'data'.
  bool read_tensor(Tensor& tensor) {
    TensorKeys seen;
    std::string datatype;
    std::optional<JsonReader> early_data;  // it came before what is needed to read it
    std::size_t early_data_end = 0;
    LooseElements loose;
    const auto read_data = [&](JsonReader& reader) {
      tensor.data =
          read_json_data(reader, checked_datatype(datatype), tensor.shape, storage_, &loose);
    };
    read_members("an object", [&](std::string_view key) {
      if (key == "name") {
        see_once(seen.name, key);
        tensor.name = read_text("a string for 'name'", "the name");
      } else if (key == "datatype") {
        see_once(seen.datatype, key);
        datatype = reader_.read_string(scratch_, "a string for 'datatype'");
      } else if (key == "shape") {
        see_once(seen.shape, key);
        read_shape(tensor.shape);
      } else if (key == "parameters") {
        see_once(seen.parameters, key);
        tensor.parameters = read_parameters(Compound::as_text);
      } else if (key == "data") {
        see_once(seen.data, key);
        if (seen.name && seen.datatype && seen.shape) return read_data(reader_);
        early_data = reader_;
        reader_.skim_value();
        early_data_end = reader_.offset();
      } else {
        reader_.skip_value();
      }
    });
    require(seen.name, "name");
    require(seen.datatype, "datatype");
    require(seen.shape, "shape");
    tensor.type = checked_datatype(datatype);
    if (early_data) {
      read_data(*early_data);
      if (early_data->offset() != early_data_end) early_data->fail("',' and a key, or '}'");
    }
    carry_loose_elements(tensor, loose, storage_);
    return seen.data;
  }

  void read_input(Tensor& input) {
    const bool has_data = read_tensor(input);
    const auto binary_size = take_unsigned(input.parameters, "binary_data_size");
    if (!extract_input_parameters(decoded_, decoded_.request.inputs.size() - 1)) {
      complete_data(input, has_data, binary_size);
    } else if (has_data || binary_size) {
      refuse("an input in shared memory takes neither 'data' nor 'binary_data_size'");
    } else {
      checked_count(input.shape);
    }
  }

  void read_result(Tensor& output) {
    const bool has_data = read_tensor(output);
    complete_data(output, has_data, take_unsigned(output.parameters, "binary_data_size"));
    strip_protocol_parameters(output.parameters);
  }

  void complete_data(Tensor& tensor, bool has_data, std::optional<std::uint64_t> binary_size) {
    if (has_data == binary_size.has_value()) {
      refuse("expected either 'data' or the parameter 'binary_data_size', got ",
             has_data ? "both" : "neither");
    }
    if (binary_size) {
      checked_count(tensor.shape);
      tensor.data = storage_.copy(take_binary(*binary_size));
    }
  }

  std::string_view take_binary(std::uint64_t size) {
    if (size == 0) return {};
    if (!binary_) refuse("'binary_data_size' needs the header Inference-Header-Content-Length");
    if (size > binary_->size()) {
      refuse("'binary_data_size' is ", size, ", but ", binary_->size(),
             " bytes remain in the body");
    }
    const std::string_view bytes = binary_->substr(0, size);
    binary_->remove_prefix(size);
    return bytes;
  }

  void add_output() {
    auto& outputs = decoded_.request.outputs;
    check_tensor_count(outputs.size(), "output");
    std::string& name = outputs.emplace_back();
    for_tensor("output", outputs.size() - 1, name, [&] { read_output(name); });
  }

  void read_output(std::string& name) {
    Parameters parameters;
    bool has_name = false;
    bool has_parameters = false;
    read_members("an object", [&](std::string_view key) {
      if (key == "name") {
        see_once(has_name, key);
        name = read_text("a string for 'name'", "the name");
      } else if (key == "parameters") {
        see_once(has_parameters, key);
        parameters = read_parameters(Compound::as_text);
      } else {
        reader_.skip_value();
      }
    });
    require(has_name, "name");
    const bool is_binary = take_flag(parameters, "binary_data").value_or(false);
    extract_output_parameters(decoded_.format, name, std::move(parameters));
    if (!is_binary) return;
    if (decoded_.format.is_shared(name)) {
      refuse("Output can't set both 'shared_memory_region' and 'binary_data'");
    }
    decoded_.format.binary_outputs.push_back(name);
  }

  JsonReader reader_;
  std::optional<std::string_view> binary_;  // what follows the JSON, and no tensor has taken yet
  Storage& storage_;
  std::string scratch_;
  DecodedRequest decoded_;
};

}  // namespace

DecodedRequest decode_infer_json(std::string_view body, std::optional<std::size_t> header_length,
                                 Storage& storage) {
  if (header_length != 0) return InferJsonDecoder(body, header_length, storage).read_request();
  DecodedRequest decoded;
  extract_request_parameters(decoded, {}, {});
  decoded.request.inputs.emplace_back().data = storage.copy(body);
  decoded.is_raw = true;
  decoded.format.is_all_binary = true;
  return decoded;
}

DecodedResponse decode_response_json(std::string_view body,
                                     std::optional<std::size_t> header_length, Storage& storage) {
  return InferJsonDecoder(body, header_length, storage).read_response();
}

}  // namespace pyruntime
