// Tells a V1 body from a V2 one, and finds its tensors, without decoding them.
#include "codec/json_reader.h"
#include "codec/v1_codec.h"

namespace pyruntime {
namespace {

bool begins_with_v2_tensor(JsonReader reader) {
  if (!reader.try_symbol('[') || !reader.try_symbol('{')) return false;
  std::string scratch;
  while (reader.peek() == '"') {
    if (reader.read_string(scratch) == "datatype") return true;
    reader.expect(':', "':'");
    reader.skip_value();
    reader.try_symbol(',');
  }
  return false;
}

}  // namespace

Outline outline_json(std::string_view json) {
  JsonReader reader(json);
  Outline outline;
  outline.is_object = reader.peek() == '{';
  if (!outline.is_object) {
    reader.skip_value();
  } else {
    reader.read_object("an object", [&](std::string_view key) {
      reader.peek();
      JsonReader value = reader;
      reader.skip_value();
      const std::pair span{value.offset(), reader.offset()};
      if (key == "inputs" || key == "outputs") {
        outline.is_v2 = outline.is_v2 || begins_with_v2_tensor(value);
      } else if (key != "instances" && key != "predictions") {
        return;
      }
      outline.members[std::string(key)] = span;
    });
  }
  reader.expect_end();
  return outline;
}

}  // namespace pyruntime
