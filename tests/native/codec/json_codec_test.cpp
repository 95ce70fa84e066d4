#include "codec/infer.h"

#include <cstdio>
#include <cstdlib>
#include <limits>

#include "codec_samples.h"

namespace pyruntime::testing {
namespace {

using namespace std::string_literals;

DecodedRequest decode(std::string_view body, std::optional<std::size_t> header_length = {}) {
  ProportionateStorage storage(body.size());
  const BufferRef exact = Storage().copy(body);  // no terminator for a read past the end to stop at
  return decode_infer_json(exact.view(), header_length, storage);
}

// An input X, whose data comes last or first.
std::string body_of(std::string_view datatype, std::string_view shape, std::string_view data,
                    bool is_data_first = false) {
  const std::string head = text(R"("name":"X","datatype":")", datatype, R"(","shape":)", shape);
  const std::string tail = text(R"("data":)", data);
  return text(R"({"inputs":[{)", is_data_first ? tail : head, ",", is_data_first ? head : tail,
              "}]}");
}

std::string data_of(std::string_view datatype, std::string_view shape, std::string_view data) {
  const DecodedRequest last = decode(body_of(datatype, shape, data));
  check_same_tensors(decode(body_of(datatype, shape, data, true)).request.inputs,
                     last.request.inputs);
  return std::string(last.request.inputs.at(0).data.view());
}

Response response_of(DataType type, Shape shape, std::string_view bytes) {
  Response response;
  response.outputs.push_back({"Y", type, std::move(shape), Storage().copy(bytes), {}});
  return response;
}

struct Body {
  std::string bytes;
  std::optional<std::size_t> header_length;
};

// A reply is a request, but for one key. Some outputs are binary.
Body as_request(const Response& response, std::string_view id, CodecSamples& samples) {
  ReplyFormat format;
  for (const Tensor& output : response.outputs) {
    if (is_half(output.type) || samples.below(3) == 0) format.binary_outputs.push_back(output.name);
  }
  Body body{"kept", {}};
  body.header_length = encode_infer_json({"model", 3, id}, format, response, body.bytes);
  REQUIRE(body.bytes.starts_with("kept"));
  body.bytes.erase(0, 4);
  body.bytes.replace(body.bytes.find(R"("outputs")"), 4, R"( "in)");
  return body;
}

TEST_CASE("json reply reads back as the same tensors") {
  for (unsigned seed = 0; seed < 1000; ++seed) {
    CAPTURE(seed);
    CodecSamples samples(seed);
    const Response response = samples.response();
    const std::string id = samples.string();
    const Body body = as_request(response, id, samples);

    const DecodedRequest decoded = decode(body.bytes, body.header_length);

    check_well_formed(decoded);
    check_same_tensors(decoded.request.inputs, response.outputs);
    REQUIRE(decoded.request.context->id == id);
    REQUIRE(decoded.request.context->parameters == response.parameters);
  }
}

TEST_CASE("json damaged body is refused or well formed") {
  int refusals = 0;
  for (unsigned seed = 0; seed < 400; ++seed) {
    CAPTURE(seed);
    CodecSamples samples(seed);
    Body whole = as_request(samples.response(), "id", samples);
    if (seed % 8 == 0) whole = {body_of("FP32", "[2,2]", "[[1,-2.5],[3e-400,NaN]]", true), {}};
    if (seed % 8 == 1) whole = {body_of("BYTES", "[2]", R"([["\ud83d\ude00"],["]"]])", true), {}};
    for (int round = 0; round < 50; ++round) {
      const std::string body = round < 10 ? whole.bytes.substr(0, samples.below(whole.bytes.size()))
                                          : samples.damaged(whole.bytes, R"([]{}",:\u-.e09 )");
      try {
        const DecodedRequest decoded = decode(body, whole.header_length);
        REQUIRE(round >= 10);
        check_well_formed(decoded);
        if (whole.header_length) continue;
        for (const Tensor& input : decoded.request.inputs) REQUIRE(!size_problem(input));
      } catch (const Error& error) {
        REQUIRE(error.status().code == Code::invalid_argument);
        ++refusals;
      }
    }
  }
  REQUIRE(refusals > 0);
  REQUIRE(refusals < 400 * 50);
}

TEST_CASE("json data may be flat or nested and come first or last") {
  for (const char* data : {"[1,2,3,-4]", "[[1,2],[3,-4]]", " [ [ 1 ,2 ] ,\r\n\t[3, -4]\n] ",
                           "[[],1,[[2],3],[-4],[]]"}) {
    REQUIRE(data_of("INT16", "[2,2]", data) == bytes_of<std::int16_t>({1, 2, 3, -4}));
  }
  REQUIRE(data_of("BYTES", "[2]", R"([[],["]"],["}"]])") == "\1\0\0\0]\1\0\0\0}"s);
  REQUIRE(data_of("BOOL", "[]", "[true]") == "\1");
  for (const DataTypeInfo& facts : datatype_info) {
    REQUIRE(data_of(facts.name, "[2,0]", "[[],[]]").empty());
  }
}

TEST_CASE("json floats are read as doubles and then narrowed") {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  // Just above the midpoint of two floats, but as a double exactly on it, so it rounds to even.
  REQUIRE(data_of("FP32", "[1]", "[1.00000005960464477539062500001]") == bytes_of({1.0F}));
  REQUIRE(data_of("FP32", "[5]", "[3.4028235e38,Infinity,-Infinity,Inf,-Inf]") ==
          bytes_of({std::numeric_limits<float>::max(), infinity, -infinity, infinity, -infinity}));
  REQUIRE(data_of("FP64", "[6]", "[NaN,1e-400,-1e-400,5e-324,1E+2,18446744073709551616]") ==
          bytes_of({std::nan(""), 0.0, -0.0, 5e-324, 100.0, 0x1p64}));
}

TEST_CASE("json floats beside a midpoint round as strtod does") {
  for (unsigned seed = 0; seed < 200; ++seed) {
    CAPTURE(seed);
    CodecSamples samples(seed);
    std::string data;
    std::string expected;
    for (int i = 0; i < 200; ++i) {
      // An odd 25-bit number lies midway between two floats.
      const auto midpoint = static_cast<double>(1 << 24 | samples.below(1 << 24) | 1);
      const double nudge = std::ldexp(static_cast<double>(samples.below(41)) - 20, -28);
      const double value = std::ldexp(midpoint + nudge, static_cast<int>(samples.below(90)) - 45);
      char printed[64];
      (void)std::snprintf(printed, sizeof printed, "%.*f", static_cast<int>(samples.below(25)),
                          i % 2 == 0 ? value : -value);
      data += text(i == 0 ? "[" : ",", printed);
      expected += bytes_of({static_cast<float>(std::strtod(printed, nullptr))});
    }
    REQUIRE(data_of("FP32", "[200]", data + "]") == expected);
  }
}

TEST_CASE("json strings are unescaped") {
  REQUIRE(data_of("BYTES", "[1]", R"(["a\"\\\/\b\f\n\r\t\u0000\u00e9\u20AC\ud83d\ude00z"])") ==
          "\x14\0\0\0a\"\\/\b\f\n\r\t\0é€😀z"s);
  REQUIRE(data_of("BYTES", "[1]", "[\"\xFF\"]") == "\1\0\0\0\xFF"s);
}

TEST_CASE("json passes over a bom nulls and unknown keys") {
  const DecodedRequest decoded = decode(
      "\xEF\xBB\xBF"
      R"({"id":null,"other":[{"a":[1,{}],"b":"]"},[],null,true],"outputs":null,"\u0069nputs":[{
          "parameters":{"content_type":"np","headers":{"a":1},"none":null,"ids":[1, 2]},"other":{},
          "shape":[1],"data":[7],"datatype":"UINT8","name":"X"}],"parameters":null})"
      "\r\n");

  REQUIRE(decoded.request.inputs.at(0).data.view() == "\7");
  REQUIRE(decoded.request.inputs.at(0).parameters ==
          Parameters{{"content_type", "np"s}, {"ids", "[1, 2]"s}});
}

TEST_CASE("json protocol parameters go to their fields") {
  const DecodedRequest decoded = decode(R"({"inputs":[],"parameters":{"priority":2,"timeout":500,
      "sequence_id":"42","sequence_start":true,"binary_data_output":true,"own":1.0}})");

  const Context& context = *decoded.request.context;
  REQUIRE(context.priority == 2);
  REQUIRE(context.timeout_us == 500);
  REQUIRE(context.sequence_id == SequenceId{"42"});
  REQUIRE(context.sequence_start);
  REQUIRE(!context.sequence_end);
  REQUIRE(context.parameters == Parameters{{"own", 1.0}});
  REQUIRE(decoded.format.is_all_binary);
}

TEST_CASE("json named outputs are binary only if each says so") {
  const DecodedRequest decoded = decode(R"({"inputs":[],"parameters":{"binary_data_output":true},
      "outputs":[{"name":"A"},{"parameters":{"binary_data":true},"name":"B"}]})");

  REQUIRE(decoded.request.outputs == std::vector{"A"s, "B"s});
  REQUIRE(!decoded.format.is_all_binary);
  REQUIRE(decoded.format.binary_outputs == std::vector{"B"s});
}

TEST_CASE("json bad data is named wherever it comes") {
  const std::string_view mistakes[][4] = {
      {"INT8", "[2]", "[1,300]",
       "input 'X': expected an integer from -128 to 127 for INT8 "
       "element 1, got '300'"},
      {"UINT64", "[1]", "[-1]", "got '-1'"},
      {"UINT64", "[1]", "[18446744073709551616]", "from 0 to 18446744073709551615"},
      {"INT32", "[1]", "[1.5]", "got '1.5'"},
      {"INT32", "[1]", "[1e2]", "got '1e2'"},
      {"BOOL", "[1]", "[1]", "expected true or false"},
      {"BYTES", "[1]", "[{}]", "expected a string"},
      {"FP32", "[1]", R"(["1"])", "expected a number"},
      {"INT32", "[1]", "[null]", "got 'null'"},
      {"FP32", "[1]", "[1e39]", "about 3.4e38 in size for FP32 element 0, got '1e39'"},
      {"FP64", "[1]", "[1e999]", "got '1e999'"},
      {"FP32", "[1]", "[01]", "got '01'"},
      {"FP32", "[1]", "[1.]", "got '1.'"},
      {"FP32", "[1]", "[.5]", "got '.5'"},
      {"FP32", "[1]", "[nan]", "got 'nan'"},
      {"FP32", "[2]", "[1,]", "got ']'"},
      {"FP32", "[2]", "[1 2]", "expected ',' or ']'"},
      {"FP32", "[1]", "[1],[2]", "expected"},
      {"FP32", "[1]", "1", "an array for 'data'"},
      {"FP32", "[2]", "[1]", "input 'X': expected 2 elements for shape [2], got 1"},
      {"FP32", "[2]", "[1,2,3,4]", "expected 2 elements for shape [2], got 4"},
      {"FP32", "[0]", "[1]", "expected 0 elements"},
      {"FP64", "[1000000000000]", "[1]", "expected 1000000000000 elements"},
      {"FP32", "[4294967296,4294967296]", "[1]", "is too large"},
      {"FP32", "[-1]", "[1]", "shape [-1] has a negative dimension"},
      {"FP32", "[1.0]", "[1]", "integer in 'shape'"},
      {"FP16", "[1]", "[65520]", "input 'X': expected a number from -65504 to 65504"},
      {"float", "[1]", "[1]", "input 'X': unknown datatype 'float'"},
      {"BYTES", "[1]", R"(["\ud83d"])", "a whole surrogate pair"},
      {"BYTES", "[1]", R"(["\ude00\ude00"])", "a whole surrogate pair"},
      {"BYTES", "[1]", R"(["\x41"])", "an escape such as"},
      {"BYTES", "[1]", R"(["\u12g4"])", "an escape such as"},
      {"BYTES", "[1]", "[\"\n\"]", "control character"},
  };
  for (const auto& one : mistakes) {
    for (const bool is_data_first : {false, true}) {
      check_refused([&] { decode(body_of(one[0], one[1], one[2], is_data_first)); }, one[3]);
    }
  }
}

TEST_CASE("json bad envelope is named") {
  const std::string deep(100000, '[');
  const std::pair<std::string, std::string_view> mistakes[] = {
      {"", "expected a JSON object with the key 'inputs', got the end"},
      {"{}", "the key 'inputs' is missing"},
      {R"({"inputs":[]} x)", "expected the end of the JSON, got 'x' at byte 14"},
      {R"({"inputs":[],})", "a key in double quotes"},
      {R"({"inputs":[],"inputs":[]})", "the key 'inputs' is repeated"},
      {R"({"inputs":[{"shape":[]}]})", "inputs[0]: the key 'name' is missing"},
      {R"({"inputs":[{"name":"X","datatype":"BOOL","shape":[]}]})", "got neither"},
      {R"({"inputs":[],"outputs":[{}]})", "outputs[0]: the key 'name' is missing"},
      {R"({"inputs":[],"id":7})", "a string for 'id'"},
      {"{\"inputs\":[],\"id\":\"\xC0\x80\"}", "id is not valid UTF-8"},
      {R"({"inputs":[],"parameters":{"p":[]}})", "for parameter 'p'"},
      {R"({"inputs":[],"parameters":{"timeout":-1}})", "'timeout': expected an integer from 0"},
      {R"({"inputs":[],"parameters":{"sequence_id":1.5}})", "'sequence_id': expected a string or"},
      {R"({"other":[1,{"a"}]})", "expected ':'"},
      {R"({"other":)" + deep, "nests more than 100 deep"},
      {body_of("FP32", "[1]", deep), "nests more than 100 deep"},
  };
  for (const auto& one : mistakes) check_refused([&] { decode(one.first); }, one.second);
}

TEST_CASE("json binary sizes must add up to the body") {
  const std::string json = R"({"inputs":[{"name":"X","datatype":"INT8","shape":[2],
                               "parameters":{"binary_data_size":2}}]})";

  REQUIRE(decode(json + "ab", json.size()).request.inputs.at(0).data.view() == "ab");
  check_refused([&] { decode(json + "a", json.size()); }, "is 2, but 1 bytes remain");
  check_refused([&] { decode(json + "abc", json.size()); }, "1 bytes follow the JSON");
  check_refused([&] { decode(json + "ab"); }, "needs the header Inference-Header-Content-Length");
  check_refused([&] { decode(json, json.size() + 1); }, "but the body has");
}

TEST_CASE("json reply prints floats as doubles") {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  const Response response = response_of(
      DataType::fp32, {1, 6}, bytes_of({0.1F, 100000.0F, -0.0F, 0x1p-30F, -infinity, nanf("")}));
  std::string out;

  REQUIRE(!encode_infer_json({"m", 1, "a\n"}, {}, response, out));
  REQUIRE(out == R"({"id":"a\n","model_name":"m","model_version":"1","outputs":[{"name":"Y",)"
                 R"("datatype":"FP32","shape":[1,6],"data":[0.10000000149011612,100000.0,-0.0,)"
                 R"(9.313225746154785e-10,-Infinity,NaN]}]})");
}

TEST_CASE("json reply refuses what only binary can hold") {
  const Response response = response_of(DataType::bytes, {1}, "\1\0\0\0\xFF"s);
  std::string out = "kept";
  check_refused([&] { encode_infer_json({}, {}, response, out); },
                "output 'Y': element 0 is not UTF-8");
  REQUIRE(out == "kept");

  const auto json_size = encode_infer_json({}, {true, {}}, response, out);
  REQUIRE(json_size);
  REQUIRE(out.substr(4 + *json_size) == response.outputs[0].data.view());
}

TEST_CASE("json mixed elements become json texts and are written as they came") {
  const std::string data = R"(["a\"",1.50,null,true,"null"])";
  const DecodedRequest decoded = decode(body_of("BYTES", "[5]", data));
  const Tensor& mixed = decoded.request.inputs.at(0);
  std::string texts;
  for (const char* one : {R"("a\"")", "1.50", "null", "true", R"("null")"}) {
    append_bytes_element(texts, one);
  }
  REQUIRE(mixed.data.view() == texts);
  REQUIRE(mixed.parameters == Parameters{{"sent_as", ""s}, {"content_type", "pd_json"s}});

  Response response;
  response.outputs.push_back(mixed.share());
  std::string out;
  encode_infer_json({}, {}, response, out);
  REQUIRE(out.ends_with(text(R"("shape":[5],"data":)", data, "}]}")));
}

TEST_CASE("json reply quotes elements that only claim to be json") {
  Response response = response_of(DataType::bytes, {1}, "\3\0\0\0001]}"s);
  response.outputs[0].parameters = {{"sent_as", ""s}, {"content_type", "pd_json"s}};
  std::string out;
  encode_infer_json({}, {}, response, out);
  REQUIRE(out.ends_with(R"("content_type":"pd_json"},"data":["1]}"]}]})"));
}

}  // namespace
}  // namespace pyruntime::testing
