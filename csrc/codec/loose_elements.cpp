#include "codec/loose_elements.h"

#include <algorithm>

#include "base/utf8.h"
#include "codec/elements.h"
#include "codec/json_reader.h"
#include "codec/json_writer.h"
#include "codec/request_rules.h"

namespace pyruntime {
namespace {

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
