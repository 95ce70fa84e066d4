#include "codec/infer.h"

#include <algorithm>

#include "codec/protobuf.h"
#include "codec_samples.h"

namespace pyruntime::testing {
namespace {

using protobuf::WireType;
using namespace std::string_literals;

std::string varint(std::int64_t value) {
  std::string out;
  protobuf::put_varint(out, static_cast<std::uint64_t>(value));
  return out;
}

std::string field(std::uint32_t number, std::string_view bytes) {
  return text(varint(number << 3 | 2), varint(std::ssize(bytes)), bytes);
}

std::string number_field(std::uint32_t number, std::int64_t value) {
  return varint(number << 3) + varint(value);
}

std::string entry(std::uint32_t number, std::string_view name, std::string_view value) {
  return field(number, field(1, name) + field(2, value));
}

// An input X.
std::string input(std::string_view datatype, const Shape& shape, std::string_view more = "") {
  std::string out = field(1, "X") + field(2, datatype);
  for (const std::int64_t dim : shape) out += number_field(3, dim);
  return field(5, text(out, more));
}

// The message ends on a 16-byte boundary, as the transport places it.
BufferRef placed(std::string_view message) {
  const std::size_t padding = -message.size() % 16;
  return Storage().copy(text(std::string(padding, '\0'), message)).slice(padding, message.size());
}

DecodedRequest decode_message(std::string_view message) {
  ProportionateStorage storage(message.size());
  return decode_infer_proto(placed(message), storage);
}

void check_message_refused(std::string_view message, std::string_view words,
                           Code code = Code::invalid_argument) {
  check_refused([&] { decode_message(message); }, words, code);
}

// A response's fields are a request's, but for the number of the raw contents.
std::string as_request(const Response& response, std::string_view id) {
  std::string reply = "kept";
  encode_infer_proto({"model", 3, id}, response, reply);
  REQUIRE(reply.starts_with("kept"));
  std::string request;
  for (protobuf::Reader reader(std::string_view(reply).substr(4)); reader.has_more();) {
    const protobuf::Field one = reader.field();
    request += field(one.number() == 6 ? 7 : one.number(), one.bytes);
  }
  return request;
}

// Packed runs and lone elements, over several `contents` fields.
std::string typed_contents(const Tensor& tensor, CodecSamples& samples) {
  constexpr std::uint32_t lists[] = {0, 1, 4, 4, 4, 5, 2, 2, 2, 3, 0, 6, 7, 8};
  const std::uint32_t list = lists[static_cast<std::size_t>(tensor.type)];
  std::string_view rest = tensor.data.view();
  std::string out;
  if (tensor.type == DataType::bytes) {
    while (!rest.empty()) out += field(list, take_bytes_element(rest));
    return field(5, out);
  }
  visit_element_type(tensor.type, [&]<typename T>(T element) {
    std::string run;
    for (; !rest.empty(); rest.remove_prefix(sizeof(T))) {
      std::memcpy(&element, rest.data(), sizeof(T));
      auto type = sizeof(T) == 4 ? WireType::fixed32 : WireType::fixed64;
      std::string encoded(rest.substr(0, sizeof(T)));
      if constexpr (std::is_integral_v<T>) {
        type = WireType::varint;
        encoded = varint(static_cast<std::int64_t>(element));
      }
      if (samples.below(4) != 0) {
        run += encoded;
      } else {
        out += field(5, field(list, std::exchange(run, "")) + varint(tag(list, type)) + encoded);
      }
    }
    out += field(5, field(list, run));
  });
  return out;
}

std::string typed_request(const Tensor& tensor, CodecSamples& samples) {
  std::string shape;
  for (const std::int64_t dim : tensor.shape) shape += varint(dim);
  const std::string unknown =
      number_field(90, -1) + field(91, "?") + varint(92 << 3 | 5) + "four" + number_field(1, 7);
  std::string parts[] = {field(1, tensor.name), field(2, name_of(tensor.type)), field(3, shape),
                         typed_contents(tensor, samples), unknown};
  std::string message;
  for (std::size_t left = std::size(parts); left > 0; --left) {
    std::swap(parts[samples.below(left)], parts[left - 1]);
    message += parts[left - 1];
  }
  return unknown + field(5, message);
}

TEST_CASE("proto reply reads back as the same tensors") {
  for (unsigned seed = 0; seed < 1000; ++seed) {
    CAPTURE(seed);
    CodecSamples samples(seed);
    const Response response = samples.response();
    const std::string id = samples.string();

    const DecodedRequest decoded = decode_message(as_request(response, id));

    check_well_formed(decoded);
    check_same_tensors(decoded.request.inputs, response.outputs);
    REQUIRE(decoded.model == "model");
    REQUIRE(decoded.version == "3");
    REQUIRE(decoded.request.context->id == id);
    REQUIRE(decoded.request.context->parameters == response.parameters);
  }
}

TEST_CASE("proto typed contents read the same however they are laid out") {
  for (unsigned seed = 0; seed < 1000; ++seed) {
    CAPTURE(seed);
    CodecSamples samples(seed);
    Tensors sent;
    sent.push_back(samples.tensor(false));
    sent[0].parameters.clear();

    check_same_tensors(decode_message(typed_request(sent[0], samples)).request.inputs, sent);
  }
}

TEST_CASE("proto damaged message is refused or well formed") {
  int refusals = 0;
  for (unsigned seed = 0; seed < 400; ++seed) {
    CAPTURE(seed);
    CodecSamples samples(seed);
    const bool is_typed = seed % 2 == 0;
    const std::string whole = is_typed ? typed_request(samples.tensor(false), samples)
                                       : as_request(samples.response(), "id");
    for (int round = 0; round < 50; ++round) {
      const std::string message = round < 10
                                      ? whole.substr(0, samples.below(whole.size()))
                                      : samples.damaged(whole, "\0\1\2\x12\x1A\x2A\x7F\x80\xFF"s);
      try {
        check_well_formed(decode_message(message));
      } catch (const Error& error) {
        REQUIRE(error.status().code == Code::invalid_argument);
        ++refusals;
      }
    }
  }
  REQUIRE(refusals > 0);
  REQUIRE(refusals < 400 * 50);
}

TEST_CASE("proto keeps one large aligned input in the message") {
  const std::string large(16384, 'x');
  const std::string two = input("UINT8", {16384}) + input("FP64", {2048});
  const auto in_message = [](BufferRef message) {
    const std::string_view bytes = message.view();
    Storage storage;
    const DecodedRequest decoded = decode_infer_proto(std::move(message), storage);
    std::string places;
    for (const Tensor& one : decoded.request.inputs) {
      const char* data = one.data.view().data();
      REQUIRE(one.data.is_exclusive());
      REQUIRE(reinterpret_cast<std::uintptr_t>(data) % element_size(one.type) == 0);
      REQUIRE(std::ranges::count(one.data.view(), 'x') == std::ssize(one.data.view()));
      places += data >= bytes.data() && data < bytes.data() + bytes.size() ? 'y' : 'n';
    }
    return places;
  };
  const std::string raws = field(7, large) + field(7, large);
  const BufferRef shared = placed(two + raws);

  REQUIRE(in_message(placed(two + raws)) == "ny");
  REQUIRE(in_message(placed(two + raws + field(3, "a"))) == "yn");  // the FP64 is misaligned
  REQUIRE(in_message(placed(two + field(7, large) + field(7, "xxxxxxxx"))) == "yn");
  REQUIRE(in_message(shared.share()) == "nn");
}

TEST_CASE("proto protocol parameters go to their fields") {
  const DecodedRequest decoded = decode_message(
      entry(4, "priority", number_field(5, 2)) + entry(4, "timeout", number_field(2, 500)) +
      entry(4, "sequence_id", number_field(2, -1)) + entry(4, "sequence_end", number_field(1, 1)) +
      entry(4, "triton_enable_empty_final_response", number_field(1, 1)) + entry(4, "unset", "") +
      entry(4, "own", field(3, "old")) + entry(4, "own", field(3, "new")) +
      field(6, field(1, "Y") + entry(2, "classification", number_field(2, 0))));

  const Context& context = *decoded.request.context;
  REQUIRE(context.priority == 2);
  REQUIRE(context.timeout_us == 500);
  REQUIRE(context.sequence_id == SequenceId{UINT64_MAX});
  REQUIRE(!context.sequence_start);
  REQUIRE(context.sequence_end);
  REQUIRE(context.parameters == Parameters{{"own", "new"s}});
  REQUIRE(decoded.request.outputs == std::vector{"Y"s});
}

TEST_CASE("proto empty tensor needs no contents") {
  for (const DataTypeInfo& facts : datatype_info) {
    REQUIRE(decode_message(input(facts.name, {2, 0})).request.inputs.at(0).data.size() == 0);
  }
}

TEST_CASE("proto mistakes are named") {
  const std::string one_int = field(5, number_field(2, 1));
  const std::pair<std::string, std::string_view> mistakes[] = {
      {input("INT8", {1}, field(5, number_field(2, 128))),
       "input 'X': element 0: expected an integer from -128 to 127, got 128"},
      {input("UINT16", {1}, field(5, number_field(4, 65536))), "from 0 to 65535, got 65536"},
      {input("INT32", {2}, one_int), "expected 2 elements for shape [2], got 1"},
      {input("INT32", {1LL << 40}, one_int), "expected 1099511627776 elements"},
      {input("INT32", {1}), "got none in contents or raw_input_contents"},
      {input("INT64", {1}, one_int), "INT64 elements in int64_contents, got int_contents"},
      {input("FP16", {1}, one_int), "FP16 elements in raw_input_contents"},
      {input("FP32", {1}, field(5, field(6, "12345"))), "a float is cut short"},
      {input("INT32", {1}, field(5, field(2, "\x01\x80"))), "ends inside a field"},
      {input("INT32", {1}, one_int) + field(7, "1234") + field(1, "m"),
       "contents field must not be specified when using raw_input_contents for 'X' for model 'm'"},
      {input("INT8", {1}) + field(7, "1") + field(7, "2"), "each of the 1 inputs, got 2"},
      {input("INT8", {1}) + input("INT8", {1}) + field(7, "1"), "each of the 2 inputs, got 1"},
      {input("FLOAT", {1}), "input 'X': unknown datatype 'FLOAT'; expected one of BOOL, "},
      {input("FP32", {-1}), "input 'X': shape [-1] has a negative dimension"},
      {input("FP32", {1LL << 40, 1LL << 40}), "is too large"},
      {input("FP32", Shape(max_rank + 1, 1)), "at most 32 dimensions"},
      {field(5, field(1, "\xFF")), "inputs[0]: the name is not valid UTF-8"},
      {field(3, "\xED\xA0\x80"), "id is not valid UTF-8"},
      {entry(4, "priority", number_field(2, -1)), "expected an integer from 0 up, got -1"},
      {entry(4, "sequence_start", field(3, "yes")), "expected true or false, got 'yes'"},
      {entry(4, "triton_x", number_field(1, 1)), "'triton_' are reserved"},
      {"\0\0"s, "no field can have the number 0"},
      {"\x0F", "field 1 has wire type 7"},
      {"\x08" + std::string(11, '\xFF'), "longer than 10 bytes"},
  };
  for (const auto& [message, words] : mistakes) check_message_refused(message, words);
}

TEST_CASE("proto refuses incomplete extensions") {
  check_message_refused(input("FP32", {1}, entry(4, "shared_memory_region", field(3, "r"))),
                        "needs the parameter 'shared_memory_byte_size'");
  check_message_refused(field(6, field(1, "Y") + entry(2, "classification", field(3, "3"))),
                        "output 'Y': parameter 'classification'");
}

TEST_CASE("proto limits tensors and parameters") {
  const std::tuple<std::string, std::size_t, std::string_view> lists[] = {
      {input("FP32", {0}), max_tensors, "at most 8192 inputs"},
      {field(6, field(1, "Y")), max_tensors, "at most 8192 outputs"},
      {entry(4, "p", number_field(1, 1)), max_parameters, "at most 256 parameters"},
  };
  for (const auto& [item, most, words] : lists) {
    std::string message;
    for (std::size_t i = 0; i < most; ++i) message += item;
    check_well_formed(decode_message(message));
    check_message_refused(message + item, words);
  }
}

TEST_CASE("proto reply beyond 2 gib is refused") {
  const Tensor mebibyte{"Y", DataType::uint8, {1 << 20}, BufferRef::on_heap(1 << 20), {}};
  Response response;
  for (int i = 0; i < 2048; ++i) response.outputs.push_back(mebibyte.share());
  std::string out = "kept";

  check_refused([&] { encode_infer_proto({}, response, out); }, "a gRPC message holds");
  REQUIRE(out == "kept");
}

}  // namespace
}  // namespace pyruntime::testing
