// Decodes the KServe V1 bodies of kserve_v1.h, inferring shapes and types from the nesting.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "codec/base64.h"
#include "codec/elements.h"
#include "codec/json_data.h"
#include "codec/json_reader.h"
#include "codec/json_writer.h"
#include "codec/kserve_v1.h"
#include "codec/request_rules.h"

namespace pyruntime {
namespace {

// It holds every element of every numeric type exactly.
using Number = long double;
static_assert(std::numeric_limits<Number>::digits >= 64);

template <typename T>
bool try_narrow(Number number, T& element) {
  if constexpr (std::is_same_v<T, bool>) {
    return false;
  } else if constexpr (std::is_integral_v<T>) {
    using Limits = std::numeric_limits<T>;
    const bool is_in_range = number >= Limits::min() && number <= Limits::max();
    if (!is_in_range || number != std::trunc(number)) return false;
    element = static_cast<T>(number);
    return true;
  } else {
    return try_round(number, element);
  }
}

// An integer may be written as 1.0, and null is a float that is missing.
template <typename T>
bool try_element(JsonReader& reader, T& element) {
  if (reader.try_read(element)) return true;
  if constexpr (!std::is_integral_v<T>) {
    return reader.try_null() && try_round(std::numeric_limits<double>::quiet_NaN(), element);
  } else {
    constexpr double most_exact = 0x1p53;
    JsonReader ahead = reader;
    double number = 0;
    if (!ahead.try_read(number) || std::abs(number) >= most_exact) return false;
    if (!try_narrow(number, element)) return false;
    reader = ahead;
    return true;
  }
}

bool is_empty_list(JsonReader reader) { return reader.try_symbol('[') && reader.try_symbol(']'); }

// Empty unless an object with a member comes next.
std::string first_key(JsonReader reader) {
  std::string scratch;
  if (!reader.try_symbol('{') || reader.peek() != '"') return {};
  return std::string(reader.read_string(scratch));
}

// One tensor, whose shape is learnt from the first values and then holds for the rest.
class Column {
 public:
  Column(std::string_view json, std::string name, const TensorSpec* spec)
      : json_(json), name_(std::move(name)), spec_(spec) {
    if (spec != nullptr) type_ = spec->type;
  }

  const std::string& name() const { return name_; }
  std::int64_t reads() const { return reads_; }
  bool is_mixed() const { return is_mixed_; }

  // Forgets the elements, and keeps what they showed of the type and the shape.
  void restart() {
    reads_ = 0;
    bytes_.clear();
  }

  void read(JsonReader& reader) {
    for_tensor("input", 0, name_, [&] { read_nested(reader, 0); });
    ++reads_;
  }

  Tensor finish(bool is_by_rows, Storage& storage) && {
    if (is_by_rows) shape_.insert(shape_.begin(), reads_);
    if (spec_ != nullptr) shape_ = padded_shape(std::move(shape_), spec_->dims);
    Tensor tensor{
        std::move(name_), type_.value_or(DataType::fp64), shape_, storage.copy(bytes_), {}};
    if (is_mixed_) mark_as_json(tensor);
    return tensor;
  }

 private:
  void read_nested(JsonReader& reader, std::size_t depth) {
    if (reader.peek() != '[') {
      if (depth != shape_.size()) reader.fail("an array, as in the rows before");
      has_element_ = true;
      read_element(reader);
      return;
    }
    if (depth == shape_.size()) {
      if (has_element_) reader.fail("a single value, as in the rows before");
      if (depth + 1 == max_rank) refuse("it nests more than ", depth, " arrays deep");
      shape_.push_back(-1);
    }
    std::int64_t length = 0;
    reader.read_array("an array", [&] {
      read_nested(reader, depth + 1);
      ++length;
    });
    if (shape_[depth] == -1) shape_[depth] = length;
    if (shape_[depth] != length) {
      refuse("the array that ends at byte ", reader.offset(), " has ", length,
             " items, and those before it have ", shape_[depth]);
    }
  }

  void read_element(JsonReader& reader) {
    const DataType type = spec_ != nullptr ? spec_->type : infer_type(reader);
    if (is_mixed_ && reader.peek() != '"' && reader.peek() != '{') {
      const JsonReader start = reader;
      reader.skip_value();
      return append_bytes_element(bytes_, reader.read_since(start));
    }
    if (type == DataType::bytes) return read_bytes(reader);
    visit_element_type(type, [&]<typename T>(T element) {
      if (!try_element(reader, element)) reader.fail(reader.expected_element<T>(type));
      bytes_.append(reinterpret_cast<const char*>(&element), sizeof element);
    });
  }

  // Numbers are INT64 until one is not an integer. Elements of several kinds are BYTES.
  DataType infer_type(JsonReader ahead) {
    const char first = ahead.peek();
    const DataType kind = first == '"' || first == '{'   ? DataType::bytes
                          : first == 't' || first == 'f' ? DataType::boolean
                                                         : DataType::int64;
    DataType type = type_.value_or(kind);
    if (kind != (type == DataType::fp64 ? DataType::int64 : type) && !is_mixed_) {
      is_mixed_ = true;
      type = DataType::bytes;
    }
    if (std::int64_t whole = 0; type == DataType::int64 && !ahead.try_read(whole)) {
      for (std::size_t offset = 0; offset < bytes_.size(); offset += sizeof whole) {
        std::memcpy(&whole, &bytes_[offset], sizeof whole);
        const auto number = static_cast<double>(whole);
        std::memcpy(&bytes_[offset], &number, sizeof number);
      }
      type = DataType::fp64;
    }
    type_ = type;
    return type;
  }

  // A string, {"b64": STRING}, or any other object, which stands for its own JSON text.
  void read_bytes(JsonReader& reader) {
    std::string scratch;
    std::string_view element;
    if (reader.peek() != '{') {
      element = reader.read_string(scratch, "a string for BYTES");
    } else if (first_key(reader) == "b64") {
      reader.expect('{', "'{'");
      reader.read_string(scratch);
      reader.expect(':', "':'");
      scratch = decode_base64(reader.read_string(scratch, "a string for 'b64'"));
      reader.expect('}', "'}' after 'b64'");
      element = scratch;
    } else {
      const std::size_t start = reader.offset();
      reader.skip_value();
      element = json_.substr(start, reader.offset() - start);
    }
    if (!is_mixed_) return append_bytes_element(bytes_, element);
    std::string quoted;
    put_json(quoted, element);
    append_bytes_element(bytes_, quoted);
  }

  std::string_view json_;
  std::string name_;
  const TensorSpec* spec_;
  std::optional<DataType> type_;
  Shape shape_;  // of one read
  bool has_element_ = false;
  bool is_mixed_ = false;  // its elements are of several kinds, so each is kept as a JSON text
  std::int64_t reads_ = 0;
  std::string bytes_;
};

class V1Decoder {
 public:
  V1Decoder(std::string_view json, JsonReader& reader, std::span<const TensorSpec> specs)
      : json_(json), reader_(reader), specs_(specs) {}

  Tensors read(std::string_view sole_name, Storage& storage) && {
    const JsonReader start = reader_;
    const bool is_by_rows = read_columns(sole_name);
    // What came before a column proved mixed was not kept as it was written.
    if (std::ranges::any_of(columns_, &Column::is_mixed)) {
      for (Column& one : columns_) one.restart();
      reader_ = start;
      read_columns(sole_name);
    }
    Tensors tensors;
    for (Column& one : columns_) tensors.push_back(std::move(one).finish(is_by_rows, storage));
    return tensors;
  }

 private:
  // Returns whether each row named its tensors.
  bool read_columns(std::string_view sole_name) {
    JsonReader first_row = reader_;
    const bool is_list = first_row.try_symbol('[');
    if (is_list) first_row.try_symbol('[');  // KServe's servers also take lists of rows
    const bool is_by_rows = is_list && names_tensors(first_row);
    if (is_by_rows) {
      std::int64_t row = 0;
      reader_.read_flattened("an array", [&] { read_named(row++); });
    } else if (names_tensors(reader_)) {
      read_named(0);
    } else if (specs_.size() <= 1) {
      column(specs_.empty() ? sole_name : specs_.front().name).read(reader_);
    } else if (is_empty_list(reader_)) {
      read_no_rows();
    } else {
      read_sole_required();
    }
    return is_by_rows;
  }

  // Whether an object comes next whose keys are the names of tensors, rather than an element.
  bool names_tensors(JsonReader reader) const {
    if (reader.peek() != '{') return false;
    const std::string key = first_key(reader);
    const bool takes_objects = specs_.size() == 1 && specs_.front().type == DataType::bytes;
    return takes_objects ? key == specs_.front().name : key != "b64";
  }

  void read_no_rows() {
    for (const TensorSpec& spec : specs_) {
      JsonReader again = reader_;
      if (!spec.is_optional) column(spec.name).read(again);
    }
    reader_.skip_value();
  }

  void read_sole_required() {
    if (std::ranges::count(specs_, false, &TensorSpec::is_optional) != 1) {
      refuse("the model has several inputs, so each instance must be an object with the keys ",
             quoted_names(specs_));
    }
    column(std::ranges::find(specs_, false, &TensorSpec::is_optional)->name).read(reader_);
  }

  void read_named(std::int64_t row) {
    reader_.read_object("an object, as in the rows before", [&](std::string_view key) {
      Column& named = column(key);
      if (named.reads() > row) refuse("instance ", row, " repeats ", quoted_text(key));
      if (named.reads() < row) refuse("instance 0 lacks ", quoted_text(key));
      named.read(reader_);
    });
    for (const Column& one : columns_) {
      if (one.reads() == row) refuse("instance ", row, " lacks ", quoted_text(one.name()));
    }
  }

  Column& column(std::string_view name) {
    if (const auto known = indices_.find(name); known != indices_.end()) {
      return columns_[known->second];
    }
    const auto spec = std::ranges::find(specs_, name, &TensorSpec::name);
    if (spec == specs_.end() && !specs_.empty()) {
      refuse("there is no input ", quoted_text(name), "; the model's inputs are ",
             quoted_names(specs_));
    }
    check_tensor_count(columns_.size(), "input");
    indices_.emplace(name, columns_.size());
    return columns_.emplace_back(json_, checked_text(name, "a key"),
                                 specs_.empty() ? nullptr : &*spec);
  }

  std::string_view json_;
  JsonReader& reader_;
  std::span<const TensorSpec> specs_;
  std::vector<Column> columns_;
  std::map<std::string, std::size_t, std::less<>> indices_;
};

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

Tensors decode_v1(std::string_view json, std::string_view key, std::span<const TensorSpec> specs,
                  std::string_view sole_name, Storage& storage) {
  JsonReader reader(json);
  Tensors tensors;
  reader.read_object("an object", [&](std::string_view found) {
    if (found == key) {
      tensors = V1Decoder(json, reader, specs).read(sole_name, storage);
    } else {
      reader.skip_value();
    }
  });
  reader.expect_end();
  return tensors;
}

BufferRef cast_v1(const Tensor& tensor, DataType type, Storage& storage) {
  if (tensor.data.size() == 0) return storage.allocate(0);
  for (const DataType apart : {DataType::bytes, DataType::boolean}) {
    if (tensor.type == apart || type == apart) {
      refuse("it is ", name_of(tensor.type), ", which cannot become ", name_of(type));
    }
  }
  const std::size_t count = tensor.data.size() / element_size(tensor.type);
  BufferRef data = storage.allocate(count * element_size(type));
  for (std::size_t index = 0; index < count; ++index) {
    Number number = 0;
    visit_element_type(tensor.type, [&]<typename T>(T) {
      number = widened(element_at<T>(tensor.data.view(), index));
    });
    visit_element_type(type, [&]<typename T>(T element) {
      if (!try_narrow(number, element)) {
        refuse("element ", index, " is not ", element_range<T>(), ", as ", name_of(type), " needs");
      }
      std::memcpy(data.data() + index * sizeof element, &element, sizeof element);
    });
  }
  return data;
}

Shape padded_shape(Shape shape, const Shape& dims) {
  const bool is_empty = !shape.empty() && shape.back() == 0;
  while (shape.size() < dims.size() && (is_empty || dims[shape.size()] == 1)) {
    shape.push_back(std::max<std::int64_t>(dims[shape.size()], 0));
  }
  return shape;
}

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
