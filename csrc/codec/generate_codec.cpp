// Decodes and encodes the generate extension's bodies: see infer.h.
#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>
#include <variant>

#include "base/utf8.h"
#include "codec/elements.h"
#include "codec/json_data.h"
#include "codec/json_reader.h"
#include "codec/json_writer.h"
#include "codec/kserve_v1.h"
#include "codec/request_rules.h"

namespace pyruntime {
namespace {

// The innermost variable dimension takes what the fixed ones leave, and the others are 1.
Shape shape_for(std::size_t count, const TensorSpec& spec, bool batches) {
  Shape dims = spec.dims;
  if (batches) dims.insert(dims.begin(), -1);
  Shape shape = dims;
  std::ranges::replace(shape, -1, 1);
  const std::size_t fixed = checked_count(shape);
  const auto variable = std::ranges::find(dims.rbegin(), dims.rend(), -1);
  if (variable != dims.rend() && fixed != 0) {
    shape[static_cast<std::size_t>(dims.rend() - variable) - 1] =
        static_cast<std::int64_t>(count / fixed);
  }
  if (checked_count(shape) != count) {
    refuse(count, " elements do not fill ", shape_text(dims), ", where -1 is any size");
  }
  return shape;
}

std::size_t count_elements(JsonReader reader) {
  if (reader.peek() != '[') return 1;
  std::size_t count = 0;
  reader.read_array("an array", [&] {
    if (reader.peek() == '[') reader.fail("an element of a flat array");
    reader.skip_value();
    ++count;
  });
  return count;
}

class Decoder {
 public:
  Decoder(std::string_view json, const Signature& signature, Storage& storage)
      : reader_(json), signature_(signature), storage_(storage) {}

  DecodedRequest read_request() && {
    reader_.read_object("a JSON object", [&](std::string_view key) {
      if (reader_.try_null()) return;
      if (key == "parameters") {
        reader_.read_object("an object for 'parameters'", [&](std::string_view name) {
          if (!reader_.try_null()) read_member(name);
        });
        return;
      }
      if (key == "id") {  // which the model also gets, like any other key
        JsonReader ahead = reader_;
        context_->id = checked_text(ahead.read_string(scratch_, "a string for 'id'"), "id");
      }
      // A model that declares no inputs may look for a text among either.
      if (signature_.is_schemaless && key != "id" && reader_.peek() == '"')
        add_undeclared_input(key, reader_);
      read_member(key);
    });
    reader_.expect_end();
    decoded_.request.context = std::move(context_);
    return std::move(decoded_);
  }

 private:
  void read_member(std::string_view name) {
    if (const TensorSpec* spec = signature_.input(name)) {
      add_input(*spec);
    } else if (signature_.is_schemaless && (reader_.peek() == '[' || reader_.peek() == '{')) {
      add_undeclared_input(name, reader_);
      reader_.skip_value();
    } else {
      set_parameter(context_->parameters, checked_text(name, "a key"), read_value(name));
    }
  }

  Value read_value(std::string_view name) {
    if (auto value = try_read_value(reader_, scratch_)) return std::move(*value);
    refuse("parameter ", quoted_text(name), " has invalid type: the model has no such input, and ",
           "a parameter is a string, a number, true or false");
  }

  void add_input(const TensorSpec& spec) {
    Tensors& inputs = decoded_.request.inputs;
    if (std::ranges::find(inputs, spec.name, &Tensor::name) != inputs.end()) {
      refuse("input '", spec.name, "' already exists in request");
    }
    Tensor input{.name = spec.name, .type = spec.type, .shape = {}, .data = {}, .parameters = {}};
    for_tensor("input", inputs.size(), spec.name, [&] {
      input.shape = shape_for(count_elements(reader_), spec, signature_.batches());
      LooseElements loose;
      LooseElements* const allowed = signature_.takes_loose_elements ? &loose : nullptr;
      input.data = reader_.peek() == '['
                       ? read_json_data(reader_, spec.type, input.shape, storage_, allowed)
                       : read_scalar(spec.type);
      carry_loose_elements(input, loose, storage_);
    });
    inputs.push_back(std::move(input));
  }

  // Its type and shape are those of the value, as in V1, where an object is its own JSON text.
  void add_undeclared_input(std::string_view name, JsonReader ahead) {
    Tensors& inputs = decoded_.request.inputs;
    check_tensor_count(inputs.size(), "input");
    const bool is_array = ahead.peek() == '[';
    const JsonReader start = ahead;
    ahead.skip_value();
    std::string body = R"({"inputs":{)";
    put_json(body, checked_text(name, "a key"));
    body += is_array ? ":" : ":[";
    body += ahead.read_since(start);
    body += is_array ? "}}" : "]}}";
    for (Tensor& input : decode_v1(body, "inputs", {}, name, storage_)) {
      inputs.push_back(std::move(input));
    }
  }

  BufferRef read_scalar(DataType type) {
    if (type == DataType::bytes) {
      const std::string_view element = reader_.read_string(scratch_, "a string for BYTES");
      BufferRef data = storage_.allocate(sizeof(ElementLength) + element.size());
      put_bytes_element(data.data(), element);
      return data;
    }
    BufferRef data = storage_.allocate(element_size(type));
    visit_element_type(type, [&]<typename T>(T element) {
      if (!reader_.try_read(element)) reader_.fail(reader_.expected_element<T>(type));
      std::memcpy(data.data(), &element, sizeof element);
    });
    return data;
  }

  JsonReader reader_;
  const Signature& signature_;
  Storage& storage_;
  std::string scratch_;
  std::shared_ptr<Context> context_ = std::make_shared<Context>();
  DecodedRequest decoded_;
};

// Writes an object's keys. Of two members with one name, the first stays.
class Members {
 public:
  explicit Members(std::string& out) : out_(out) {}

  bool begin(std::string_view name) {
    if (std::ranges::find(names_, name) != names_.end()) return false;
    out_ += names_.empty() ? '{' : ',';
    names_.push_back(name);
    put_json(out_, name);
    out_ += ':';
    return true;
  }

 private:
  std::string& out_;
  std::vector<std::string_view> names_;
};

// A tensor of one element goes without the brackets.
void put_output(std::string& out, const Tensor& output) {
  const std::size_t start = out.size();
  put_json_data(out, output);
  if (element_count(output.shape) == 1) {
    out.pop_back();
    out.erase(start, 1);
  }
}

}  // namespace

DecodedRequest decode_generate(std::string_view body, const Signature& signature,
                               Storage& storage) {
  return Decoder(without_byte_order_mark(body), signature, storage).read_request();
}

void encode_generate(const ReplyHeader& header, const Response& response, std::string& out) {
  Members members(out);
  if (!header.id.empty() && members.begin("id")) put_json(out, header.id);
  if (members.begin("model_name")) put_json(out, header.model);
  if (members.begin("model_version")) put_json(out, text(header.version));
  for (const Parameter& parameter : response.parameters) {
    if (!members.begin(parameter.name)) continue;
    std::visit([&](const auto& value) { put_json(out, value); }, parameter.value);
  }
  for (const Tensor& output : response.outputs) {
    try {
      if (members.begin(output.name)) put_output(out, output);
    } catch (const Error& error) {
      const Status& status = error.status();
      const char* where = status.code == Code::invalid_argument ? " on the infer route" : "";
      throw Error(status.code, text("output '", output.name, "': ", status.message, where));
    }
  }
  out += '}';
}

}  // namespace pyruntime
