// V1 and generate bodies, and the small parsers: base64, numbers, UTF-8 and headers' values.
#include <bit>

#include "../native/codec_samples.h"
#include "codec/base64.h"
#include "codec/grpc_framing.h"
#include "codec/infer.h"
#include "codec/json_reader.h"
#include "codec/json_writer.h"
#include "codec/kserve_v1.h"
#include "frontend/seldon_headers.h"
#include "target.h"
#include "trace/traceparent.h"

using namespace pyruntime;
using namespace pyruntime::testing;

namespace {

enum Parser : std::uint8_t { v1, generate, value, parser_count };

// The low bits choose a type, and the high ones the dimensions.
TensorSpec spec_for(const char* name, std::uint8_t choice) {
  const std::array<Shape, 8> dims{
      {{-1}, {-1, 2}, {-1, -1}, {1}, {-1, 1, 1}, {}, {2, 0}, {-1, 2, -1}}};
  return {.name = name,
          .type = datatype_numbered(choice & 15U).value_or(DataType::fp32),
          .dims = dims[choice >> 4 & 7],
          .is_optional = choice >= 128};
}

std::vector<TensorSpec> take_specs(Choices& choices) {
  std::vector<TensorSpec> specs;
  for (const char* name : {"X", "Z"}) {
    if (const std::uint8_t choice = choices.byte()) specs.push_back(spec_for(name, choice));
  }
  return specs;
}

bool read_v1(std::string_view body, const std::vector<TensorSpec>& specs) {
  const auto outline = unless_refused([&] { return outline_json(body); });
  ProportionateStorage storage(body.size());
  const auto tensors =
      unless_refused([&] { return decode_v1(body, "instances", specs, "X", storage); });
  if (outline) {
    for (const auto& [key, span] : outline->members) {
      outline_json(body.substr(span.first, span.second - span.first));
    }
  }
  if (!tensors) return false;
  for (const Tensor& tensor : *tensors) {
    REQUIRE(is_utf8(tensor.name));
    REQUIRE(tensor.shape.size() <= max_rank);
    REQUIRE(!size_problem(tensor));
    const DataType type = *datatype_numbered(1 + body.size() % datatype_info.size());
    Storage heap;
    if (auto cast = unless_refused([&] { return cast_v1(tensor, type, heap); })) {
      REQUIRE(!size_problem({"", type, tensor.shape, std::move(*cast), {}}));
    }
  }
  std::string written = R"({"instances":)";
  if (!unless_refused([&] { return encode_v1(*tensors, written), true; })) return true;
  written += '}';
  REQUIRE(is_utf8(written));
  REQUIRE(outline_json(written).members.contains("instances"));
  if (tensors->size() == 1 && !is_loose(tensors->front()) &&
      written.find("null") == std::string::npos) {
    const Tensor& tensor = tensors->front();
    const TensorSpec spec{tensor.name, tensor.type, Shape(tensor.shape.size(), -1)};
    Storage heap;
    const auto again =
        unless_refused([&] { return decode_v1(written, "instances", {&spec, 1}, "X", heap); });
    REQUIRE((again ? again->at(0).data.view() == tensor.data.view()
                   : tensor.data.size() == 0 || tensor.shape.empty()));
  }
  return true;
}

bool read_generate(std::string_view body, Signature signature) {
  ProportionateStorage storage(body.size());
  auto decoded = unless_refused([&] { return decode_generate(body, signature, storage); });
  if (!decoded) return false;
  check_well_formed(*decoded);
  if (!unless_refused([&] { return signature.admit(decoded->request, "m"); })) return true;
  const Response response{.outputs = std::move(decoded->request.inputs),
                          .parameters = decoded->request.context->parameters};
  std::string line;
  if (unless_refused([&] { return encode_generate({"m", 1, ""}, response, line), true; })) {
    REQUIRE(is_utf8(line));
    REQUIRE(outline_json(line).is_object);
    REQUIRE(line.find('\n') == std::string::npos);
  }
  return true;
}

void check_base64(std::string_view input) {
  std::string encoded;
  append_base64(encoded, input);
  REQUIRE(decode_base64(encoded) == input);
  if (const auto bytes = unless_refused([&] { return decode_base64(input); })) {
    REQUIRE(bytes->size() <= input.size());
  }
}

// The shortcut gives what the C library does, to the bit.
void check_number(std::string_view input) {
  const std::string padded = std::string(input).append(number_lookahead, ' ');
  double number = 0;
  if (const char* end = parse_short_number(padded.data(), number)) {
    const double exact = std::stod(std::string(padded.data(), end));
    REQUIRE(std::bit_cast<std::uint64_t>(number) == std::bit_cast<std::uint64_t>(exact));
  }
}

void check_string(std::string_view input) {
  if (!is_utf8(input)) return;
  std::string quoted, scratch;
  put_json(quoted, input);
  REQUIRE(JsonReader(quoted).read_string(scratch) == input);
  REQUIRE(is_utf8(shorten_status(std::string(2040, 'a').append(input))));
}

void check_header(std::string_view input) {
  if (const auto parent = parse_traceparent(input)) {
    REQUIRE(traceparent_text(*parent).substr(2, 51) == input.substr(2, 51));
  }
  REQUIRE(parse_grpc_timeout(input).value_or(Duration{}) >= Duration{});
  REQUIRE(input.find(choose_encoding(input)) != std::string_view::npos);
  for (const char symbol : percent_encode(input)) REQUIRE((symbol >= ' ' && symbol <= '~'));

  const std::string_view model = choose_model(input, "");
  REQUIRE(input.starts_with(model));
  REQUIRE(model.empty() == input.empty());
  REQUIRE(choose_model(input, model) == model);
  const std::size_t colon = std::min(input.find(':'), input.size());
  Headers headers{{std::string(input.substr(0, colon)), std::string(input.substr(colon))}};
  prepare_pipeline_headers(headers);
  REQUIRE(!request_id_in(headers).empty());
  for (const auto& header : headers) REQUIRE(header.first.starts_with("x-"));
}

bool run_text(std::string_view input) {
  Choices choices(input);
  const std::uint8_t first = choices.byte();
  std::vector<TensorSpec> specs = take_specs(choices);
  const std::string_view body = choices.rest();
  if (first % parser_count == v1) return read_v1(body, specs);
  if (first % parser_count == generate) {
    return read_generate(body, {first >= 128 ? 4U : 0U, std::move(specs), {}});
  }
  for (const auto check : {check_base64, check_number, check_string, check_header}) check(body);
  return true;
}

Strings text_seeds() {
  Strings all;
  const auto add = [&](Parser parser, int x, int z, const std::string& body) {
    all.push_back(
        std::string{static_cast<char>(parser), static_cast<char>(x), static_cast<char>(z)} + body);
  };
  for (unsigned seed = 0; seed < 24; ++seed) {
    std::string body = R"({"instances":)";
    const Response response = CodecSamples(seed).response(false);
    if (unless_refused([&] { return encode_v1(response.outputs, body), true; })) {
      add(v1, 0, 0, body + "}");
    }
  }
  for (int type = 1; type <= static_cast<int>(datatype_info.size()); ++type) {
    const auto element = type == 1 ? "true" : type == 13 ? R"("a")" : "1";
    add(v1, 16 + type, 0, text(R"({"instances":[[)", element, ",", element, "]]}"));
    add(v1, type, 13, text(R"({"instances":[{"X":)", element, R"(,"Z":{"b64":"/w=="}}]})"));
    add(v1, type, 11, text(R"({"instances":{"X":[)", element, R"(],"Z":[0.5,NaN]}})"));
    add(generate, type, 128 + 13,
        text(R"({"id":"1","X":[)", element, R"(],"Z":"z","top":0.5,"parameters":{"a":true}})"));
  }
  for (const char* header :
       {"00-0123456789abcdef0123456789abcdef-0123456789abcdef-01", "250m", "identity, gzip",
        "iris.pipeline", "x-request-id:1", "-16777217.0000000001", "QUJD-_=="}) {
    add(value, 0, 0, header);
  }
  return all;
}

const bool has_text_target = add_fuzz_target("text", {run_text,
                                                      text_seeds,
                                                      {R"("instances":)",
                                                       R"("inputs":)",
                                                       R"("predictions":)",
                                                       R"("outputs":)",
                                                       R"("datatype":)",
                                                       R"({"b64":""})",
                                                       R"("X":)",
                                                       R"("Z":)",
                                                       R"("parameters":{})",
                                                       R"("sequence_id":)",
                                                       "null",
                                                       "false",
                                                       "NaN",
                                                       "-Infinity",
                                                       "1e-400",
                                                       "1e39",
                                                       "9223372036854775808",
                                                       R"(\ud800)",
                                                       "[]",
                                                       "[[[[",
                                                       ".model"}});

}  // namespace
