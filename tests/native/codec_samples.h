// Seeded tensors and damaged messages, for the tests of both codecs.
#pragma once

#include <cmath>
#include <cstring>
#include <random>
#include <string>
#include <string_view>

#include "base/text.h"
#include "base/utf8.h"
#include "codec/elements.h"
#include "codec/infer.h"
#include "testing.h"

namespace pyruntime::testing {

// Protobuf has no way to list these.
constexpr bool is_half(DataType type) { return type == DataType::fp16 || type == DataType::bf16; }

class CodecSamples {
 public:
  explicit CodecSamples(unsigned seed) : random_(seed) {}

  std::size_t below(std::size_t limit) { return random_() % limit; }

  // UTF-8 of every width, with quotes and control characters.
  std::string string() {
    std::string out;
    for (std::size_t left = below(below(8) == 0 ? 200 : 6); left > 0; --left) {
      const auto point = static_cast<char32_t>(below(below(2) == 0 ? 0x80 : 0x110000 >> below(10)));
      if (point < 0xD800 || point > 0xDFFF) append_utf8(out, point);
    }
    return out;
  }

  Parameters parameters() {
    Parameters out;
    for (std::size_t left = below(4); left > 0; --left) {
      const Value values[] = {below(2) == 0, static_cast<std::int64_t>(random_()),
                              random_() | std::uint64_t{1} << 63,
                              std::ldexp(static_cast<double>(below(999)), 3) / 16, string()};
      out.push_back({text(left, string()), values[below(std::size(values))]});
    }
    return out;
  }

  Tensor tensor(bool may_be_half = true) {
    Tensor out;
    out.name = string();
    do {
      out.type = *datatype_numbered(1 + below(datatype_info.size()));
    } while (is_half(out.type) && !may_be_half);
    for (std::size_t rank = below(4); rank > 0; --rank) {
      out.shape.push_back(static_cast<std::int64_t>(below(below(8) == 0 ? 16 : 4)));
    }
    std::string bytes;
    for (std::size_t left = *element_count(out.shape); left > 0; --left) bytes += element(out.type);
    out.data = Storage().copy(bytes);
    out.parameters = parameters();
    return out;
  }

  Response response(bool may_be_half = true) {
    Response out;
    out.parameters = parameters();
    for (std::size_t left = below(4); left > 0; --left) out.outputs.push_back(tensor(may_be_half));
    return out;
  }

  // `message` with a few bytes changed, dropped, repeated, or added from `alphabet`.
  std::string damaged(std::string message, std::string_view alphabet) {
    for (std::size_t left = 1 + below(3); left > 0 && !message.empty(); --left) {
      const std::size_t at = below(message.size());
      const std::size_t kind = below(5);
      if (kind == 0) message[at] = static_cast<char>(random_());
      if (kind == 1) message[at] = alphabet[below(alphabet.size())];
      if (kind == 2) message.insert(at, 1, alphabet[below(alphabet.size())]);
      if (kind == 3) message.erase(at, 1 + below(8));
      if (kind == 4) message.insert(at, message.substr(below(message.size()), below(16)));
    }
    return message;
  }

 private:
  // Any bits at all, but for NaNs, whose payloads JSON does not keep.
  std::string element(DataType type) {
    if (type == DataType::bytes) {
      std::string out;
      append_bytes_element(out, string());
      return out;
    }
    while (true) {
      const std::uint64_t bits = type == DataType::boolean ? below(2) : random_();
      if (type == DataType::fp32 && (bits & 0x7FFFFFFF) > 0x7F800000) continue;
      if (type == DataType::fp64 && bits << 1 > std::uint64_t{0x7FF} << 53) continue;
      return {reinterpret_cast<const char*>(&bits), element_size(type)};
    }
  }

  std::mt19937_64 random_;
};

// Fails the test if a message of `size` bytes makes a decoder ask for more than it could fill.
class ProportionateStorage : public Storage {
 public:
  explicit ProportionateStorage(std::size_t size) : most_(size * sizeof(std::uint64_t)) {}

  BufferRef allocate(std::size_t size) override {
    REQUIRE(size <= most_);
    return Storage::allocate(size);
  }

 private:
  std::size_t most_;
};

inline void check_same_tensors(const Tensors& found, const Tensors& expected) {
  REQUIRE(found.size() == expected.size());
  for (std::size_t i = 0; i < found.size(); ++i) {
    REQUIRE(found[i].name == expected[i].name);
    REQUIRE(found[i].type == expected[i].type);
    REQUIRE(found[i].shape == expected[i].shape);
    REQUIRE(found[i].parameters == expected[i].parameters);
    REQUIRE(found[i].data.view() == expected[i].data.view());
  }
}

// What a decoder promises of any request that it lets through.
inline void check_well_formed(const DecodedRequest& decoded) {
  const auto check_parameters = [](const Parameters& parameters) {
    for (const Parameter& parameter : parameters) {
      const auto* string = std::get_if<std::string>(&parameter.value);
      REQUIRE(is_utf8(parameter.name));
      REQUIRE((string == nullptr || is_utf8(*string)));
    }
  };
  REQUIRE(is_utf8(decoded.model));
  REQUIRE(is_utf8(decoded.version));
  REQUIRE(is_utf8(decoded.request.context->id));
  check_parameters(decoded.request.context->parameters);
  for (const std::string& output : decoded.request.outputs) REQUIRE(is_utf8(output));
  for (const Tensor& input : decoded.request.inputs) {
    REQUIRE(is_utf8(input.name));
    REQUIRE(input.data.is_exclusive());
    REQUIRE(input.shape.size() <= max_rank);
    REQUIRE(element_count(input.shape));
    check_parameters(input.parameters);
  }
}

template <typename Action>
void check_refused(Action action, std::string_view words, Code code = Code::invalid_argument) {
  Status status;
  try {
    action();
  } catch (const Error& error) {
    status = error.status();
  }
  INFO("wanted <", words, ">, got <", status.message, ">");
  REQUIRE(status.code == code);
  REQUIRE(status.message.find(words) != std::string::npos);
}

template <typename T>
std::string bytes_of(std::initializer_list<T> elements) {
  return {reinterpret_cast<const char*>(elements.begin()), elements.size() * sizeof(T)};
}

}  // namespace pyruntime::testing
