#include "codec/json_data.h"

#include <algorithm>
#include <limits>

#include "base/utf8.h"
#include "codec/elements.h"
#include "codec/json_arrays.h"
#include "codec/json_writer.h"
#include "codec/request_rules.h"

namespace pyruntime {
namespace {

constexpr std::string_view an_array = "an array for 'data'";

// For data that is known not to fit the shape.
[[noreturn]] void refuse_data(JsonReader data, const Shape& shape) {
  std::size_t found = 0;
  data.read_flattened(an_array, [&] {
    data.skip_value();
    ++found;
  });
  refuse_count(shape, text(found));
}

// Calls `read_element` with each index, and never with one beyond the shape.
template <typename ReadElement>
void read_counted(JsonReader& reader, const Shape& shape, std::size_t count,
                  ReadElement read_element) {
  const JsonReader start = reader;
  std::size_t index = 0;
  reader.read_flattened(an_array, [&] {
    if (index == count) refuse_data(start, shape);
    read_element(index++);
  });
  if (index != count) refuse_count(shape, text(index));
}

// The text of a number, a boolean or a null, if one comes next.
std::optional<std::string_view> try_read_unquoted(JsonReader& reader, LooseElements& loose) {
  const JsonReader start = reader;
  if (bool flag = false; reader.try_read(flag)) {
    loose.has_boolean = true;
  } else if (reader.try_null()) {
    loose.has_null = true;
  } else if (double number = 0; !reader.try_read(number)) {
    return std::nullopt;
  }
  return reader.read_since(start);
}

BufferRef read_strings(JsonReader& reader, const Shape& shape, std::size_t count, Storage& storage,
                       LooseElements* loose) {
  std::string bytes;
  std::string scratch;
  read_counted(reader, shape, count, [&](std::size_t index) {
    if (reader.peek() != '"' && loose != nullptr) {
      if (const auto unquoted = try_read_unquoted(reader, *loose)) {
        loose->unquoted.push_back(index);
        return append_bytes_element(bytes, *unquoted);
      }
    }
    append_bytes_element(bytes, reader.read_string(scratch, "a string for BYTES"));
  });
  return storage.copy(bytes);
}

void put_strings(std::string& out, std::string_view rest, bool are_json) {
  for (std::size_t index = 0; !rest.empty(); ++index) {
    const std::string_view element = take_bytes_element(rest);
    if (!is_utf8(element)) {
      refuse("element ", index, " is not UTF-8, so JSON cannot hold it; ask for the output with ",
             R"("parameters": {"binary_data": true})");
    }
    if (index != 0) out += ',';
    if (are_json) {
      out += element;
    } else {
      put_json(out, element);
    }
  }
}

constexpr std::string_view content_type_key = "content_type";
constexpr std::string_view json_content_type = "pd_json";

std::string text_parameter(const Parameters& parameters, std::string_view name) {
  const auto found = std::ranges::find(parameters, name, &Parameter::name);
  const auto* value = found == parameters.end() ? nullptr : std::get_if<std::string>(&found->value);
  return value == nullptr ? std::string() : *value;
}

void remove_parameter(Parameters& parameters, std::string_view name) {
  std::erase_if(parameters, [&](const Parameter& one) { return one.name == name; });
}

// Quotes all but the unquoted elements, and of those all but the nulls if they are `all_text`.
std::string as_json_texts(std::string_view rest, const LooseElements& loose, bool all_text) {
  std::string out;
  std::string quoted;
  auto unquoted = loose.unquoted.begin();
  for (std::size_t index = 0; !rest.empty(); ++index) {
    const std::string_view element = take_bytes_element(rest);
    const bool is_unquoted = unquoted != loose.unquoted.end() && *unquoted == index;
    if (is_unquoted) ++unquoted;
    if (is_unquoted && (!all_text || element == "null")) {
      append_bytes_element(out, element);
    } else {
      quoted.clear();
      put_json(quoted, element);
      append_bytes_element(out, quoted);
    }
  }
  return out;
}

bool is_json_scalar(std::string_view element) {
  JsonReader reader(element);
  if (!is_utf8(element) || reader.peek() == '[' || reader.peek() == '{') return false;
  try {
    reader.skip_value();
    reader.expect_end();
  } catch (const Error&) {
    return false;
  }
  return true;
}

}  // namespace

BufferRef read_json_data(JsonReader& reader, DataType type, const Shape& shape, Storage& storage,
                         LooseElements* loose) {
  const std::size_t count = checked_count(shape);
  // An element takes a character, and another after it.
  if (count > reader.remaining() / 2) refuse_data(reader, shape);
  if (type == DataType::bytes) return read_strings(reader, shape, count, storage, loose);

  BufferRef data = storage.allocate(count * element_size(type));
  if (count == 0) {
    read_counted(reader, shape, count, [](std::size_t /*index*/) {});
    return data;
  }
  if (try_read_long_array(reader, type, {data.data(), data.size()})) return data;
  visit_element_type(type, [&]<typename T>(T) {
    T* const out = reinterpret_cast<T*>(data.data());
    read_counted(reader, shape, count, [&](std::size_t index) {
      if (reader.try_read(out[index])) return;
      if constexpr (!std::is_integral_v<T>) {
        if (loose != nullptr && reader.try_null()) {
          try_round(std::numeric_limits<double>::quiet_NaN(), out[index]);
          loose->has_null = true;
          return;
        }
      }
      reader.fail(text(reader.expected_element<T>(type), " element ", index));
    });
  });
  return data;
}

std::optional<Value> try_read_value(JsonReader& reader, std::string& scratch) {
  if (reader.peek() == '"') return checked_text(reader.read_string(scratch), "a parameter's value");
  if (bool flag = false; reader.try_read(flag)) return flag;
  if (std::int64_t number = 0; reader.try_read(number)) return number;
  if (std::uint64_t number = 0; reader.try_read(number)) return number;
  if (double number = 0; reader.try_read(number)) return number;
  return std::nullopt;
}

void put_json_data(std::string& out, const Tensor& tensor) {
  if (auto problem = size_problem(tensor)) throw Error(Code::internal, std::move(*problem));
  out += '[';
  if (tensor.type == DataType::bytes) {
    put_strings(out, tensor.data.view(), holds_json(tensor));
  } else {
    put_json_numbers(out, tensor.type, tensor.data.view());
  }
  out += ']';
}

std::string content_type_of(const Parameters& parameters) {
  return text_parameter(parameters, content_type_key);
}

void carry_loose_elements(Tensor& tensor, const LooseElements& loose, Storage& storage) {
  if (!loose.has_null && loose.unquoted.empty()) return;
  const std::string content_type = content_type_of(tensor.parameters);
  if (tensor.type != DataType::bytes) {
    if (content_type.empty()) set_parameter(tensor.parameters, std::string(sent_as), content_type);
    return;
  }
  // Any other content type says how to read a text, so a number stands for its own.
  const bool all_text = !content_type.empty() && content_type != "np";
  if (all_text && !loose.has_null) return;
  const bool all_numbers =
      !loose.has_null && !loose.has_boolean && loose.unquoted.size() == element_count(tensor.shape);
  if (!all_numbers) tensor.data = storage.copy(as_json_texts(tensor.data.view(), loose, all_text));
  mark_as_json(tensor);
  // A model that knows no content types reads these as their texts, which is what they were.
  if (all_numbers && !content_type.empty()) remove_parameter(tensor.parameters, sent_as);
}

void mark_as_json(Tensor& tensor) {
  set_parameter(tensor.parameters, std::string(sent_as), content_type_of(tensor.parameters));
  set_parameter(tensor.parameters, std::string(content_type_key), std::string(json_content_type));
}

void accept_null_floats(Tensors& tensors, const Parameters& of_message) {
  if (of_message.empty() || content_type_of(of_message).empty()) return;
  for (Tensor& tensor : tensors) {
    if (tensor.type != DataType::bytes) remove_parameter(tensor.parameters, sent_as);
  }
}

bool holds_json(const Tensor& tensor) {
  if (tensor.type != DataType::bytes || !is_loose(tensor) || size_problem(tensor) ||
      content_type_of(tensor.parameters) != json_content_type) {
    return false;
  }
  // Any client or model can set the parameters.
  for (std::string_view rest = tensor.data.view(); !rest.empty();) {
    if (!is_json_scalar(take_bytes_element(rest))) return false;
  }
  return true;
}

Parameters parameters_as_sent(const Tensor& tensor) {
  Parameters parameters = tensor.parameters;
  std::string content_type = text_parameter(parameters, sent_as);
  remove_parameter(parameters, sent_as);
  if (tensor.type != DataType::bytes) return parameters;
  if (content_type.empty()) {
    remove_parameter(parameters, content_type_key);
  } else {
    set_parameter(parameters, std::string(content_type_key), std::move(content_type));
  }
  return parameters;
}

}  // namespace pyruntime
