// The V2 protocol's messages, as JSON with binary data or as protobuf, and what follows a decoder:
// raw inputs, BYTES prefixes, a signature's checks, classification, and the packet codecs.
#include "../native/codec_samples.h"
#include "../native/simulation.h"
#include "codec/grpc_framing.h"
#include "codec/infer.h"
#include "codec/kserve_v1.h"
#include "codec/packet_codec.h"
#include "codec/protobuf.h"
#include "codec/request_rules.h"
#include "target.h"

using namespace pyruntime;
using namespace pyruntime::testing;

namespace {

// The bits of an input's first byte.
constexpr unsigned is_response = 1, has_json_size = 2, is_packet = 4, batches = 8;

const Packet& blank() {
  static const Packet packet{std::make_shared<Context>()};
  return packet;
}

Packet decode(const EncodedMessage& message, bool as_response) {
  ProportionateStorage storage(message.bytes.size() + 2);
  return (as_response ? decode_response_packet : decode_request_packet)(blank(), message, storage);
}

std::string encode(const Packet& packet, Encoding encoding, bool as_response) {
  if (!as_response) return encode_request_packet(packet, packet.tensors, encoding, "m", "1");
  const Response response{.outputs = packet.all_tensors(), .parameters = packet.parameters};
  return encode_response_packet(packet, response, encoding);
}

// What was read can be written, and then reads as the same.
void check_round_trips(const Packet& packet, bool as_response) {
  for (const Encoding encoding : {Encoding::proto, Encoding::json}) {
    const auto written = unless_refused([&] { return encode(packet, encoding, as_response); });
    if (!written) {
      REQUIRE(encoding == Encoding::json);  // which has no bytes but UTF-8
      continue;
    }
    const Packet again = decode({*written, encoding}, as_response);
    REQUIRE(encode(again, encoding, as_response) == *written);
    REQUIRE(again.context->id == packet.context->id);
    REQUIRE(again.outputs == packet.outputs);
    REQUIRE(again.context->sequence_id == packet.context->sequence_id);
    if (encoding == Encoding::json) {
      REQUIRE(is_utf8(*written));
      REQUIRE(outline_json(*written).is_object);
      continue;
    }
    for (std::size_t i = 0; i < packet.tensors.size(); ++i) {
      const Tensor& tensor = packet.tensors[i];
      REQUIRE(again.tensors.at(i).data.view() == tensor.data.view());
      REQUIRE(again.tensors[i].shape == tensor.shape);
      REQUIRE(again.tensors[i].type == tensor.type);
    }
  }
}

Signature signature_for(unsigned flags) {
  const std::array<Shape, 4> dims{{{-1}, {2, -1}, {1}, {0, -1}}};
  const DataType type = datatype_numbered(flags >> 4).value_or(DataType::fp32);
  return {.max_batch_size = (flags & batches) != 0 ? 4U : 0U,
          .inputs = {{"X", type, dims[flags >> 4 & 3]}},
          .outputs = {spec("Y")}};
}

// As the server would, for a model that answers with its inputs.
void serve(DecodedRequest decoded, unsigned flags) {
  check_well_formed(decoded);
  if (!decoded.shared_inputs.empty()) return;
  Signature signature = signature_for(flags);
  if (decoded.is_raw) {
    Core core([](const std::string&) {});
    Storage heap;
    describe_raw_input(decoded.request.inputs.at(0), QueueScheduler(core, "m", 1, signature, {}),
                       heap);
  } else if (flags >> 4 == 0) {
    signature = {
        .max_batch_size = signature.max_batch_size, .inputs{}, .outputs{}, .is_schemaless = true};
  }
  const std::uint32_t rows = signature.admit(decoded.request, "m");
  Response response{.outputs = std::move(decoded.request.inputs)};
  for (Tensor& tensor : response.outputs) {
    REQUIRE(!size_problem(tensor));
    const std::size_t alignment = std::max<std::size_t>(element_size(tensor.type), 1);
    REQUIRE(reinterpret_cast<std::uintptr_t>(tensor.data.data()) % alignment == 0);
    for (const ClassifiedOutput& wanted : decoded.format.classified_outputs) {
      const Labels labels{"first", "", "third"};
      classify(tensor, rows != 0, wanted.classes, &labels);
      REQUIRE(!size_problem(tensor));
    }
  }
  std::string body;
  const auto json_size = encode_infer_json({"m", 1, "id"}, decoded.format, response, body);
  REQUIRE(
      outline_json(std::string_view(body).substr(0, json_size.value_or(body.size()))).is_object);
}

bool run(const EncodedMessage& message, unsigned flags) {
  if ((flags & (is_packet | is_response)) != 0) {
    const bool as_response = (flags & is_response) != 0;
    const auto packet = unless_refused([&] { return decode(message, as_response); });
    if (packet) check_round_trips(*packet, as_response);
    return packet.has_value();
  }
  ProportionateStorage storage(message.bytes.size() + 2);
  const auto served = unless_refused([&] {
    serve(message.encoding == Encoding::json
              ? decode_infer_json(message.bytes, message.json_size, storage)
              : decode_infer_proto(copy_message(message.bytes, storage), storage),
          flags);
    return true;
  });
  return served.has_value();
}

bool run_json(std::string_view input) {
  Choices choices(input);
  const unsigned flags = choices.byte();
  const std::size_t binary_size = choices.two_bytes();  // from the end, so that the JSON can grow
  EncodedMessage message{choices.rest()};
  if ((flags & has_json_size) != 0) message.json_size = message.bytes.size() - binary_size;
  return run(message, flags);
}

bool run_proto(std::string_view input) {
  Choices choices(input);
  const unsigned flags = choices.byte();
  return run({choices.rest(), Encoding::proto}, flags);
}

std::string flag_byte(unsigned flags) { return {static_cast<char>(flags)}; }

Strings sample_messages(Encoding encoding, const std::string& prefix) {
  Strings seeds;
  for (unsigned seed = 0; seed < 48; ++seed) {
    Response response = CodecSamples(seed).response(encoding == Encoding::proto);
    Packet packet{blank().context, std::move(response.outputs), 0, response.parameters};
    const unsigned flags = std::array{0U, is_response, is_packet}[seed % 3];
    seeds.push_back(flag_byte(flags) + prefix + encode(packet, encoding, flags == is_response));
  }
  return seeds;
}

Strings json_seeds() {
  Strings seeds = sample_messages(Encoding::json, two_bytes(0));
  const auto add = [&](unsigned flags, const std::string& json, const std::string& binary) {
    seeds.push_back(flag_byte(flags | has_json_size) + two_bytes(binary.size()) + json + binary);
  };
  for (unsigned type = 1; type <= datatype_info.size(); ++type) {
    add(type << 4, "", std::string(16, '\0'));
    const std::string start = text(R"({"inputs":[{"name":"X","shape":[2,2],"datatype":")",
                                   datatype_info[type - 1].name, R"(",)");
    const std::string end = R"(}],"outputs":[{"name":"X","parameters":{"classification":2}}]})";
    const std::size_t size = 4 * element_size(*datatype_numbered(type));
    add(batches, start + R"("data":[[1,0],[1e1,-0.25]])" + end, "");
    add(0, text(start, R"("parameters":{"binary_data_size":)", size == 0 ? 16 : size, "}", end),
        std::string(size == 0 ? 16 : size, '\0'));
  }
  add(0,
      R"({"id":"\u00e9\ud83d\ude00","parameters":{"sequence_id":"s","sequence_start":true,)"
      R"("priority":1,"timeout":9,"binary_data_output":true},"inputs":[{"name":"X","shape":[1],)"
      R"("datatype":"FP32","parameters":{"shared_memory_region":"r","shared_memory_byte_size":4,)"
      R"("shared_memory_offset":0}}],"outputs":[{"name":"Y","parameters":{"binary_data":true}}]})",
      "");
  add(is_response,
      R"({"model_name":"m","model_version":"1","outputs":[{"name":"Y","shape":[1],)"
      R"("datatype":"BYTES","parameters":{"binary_data_size":5}}]})",
      {"\1\0\0\0a", 5});
  return seeds;
}

// Our encoder writes only raw contents, and no output's parameters.
Strings proto_seeds() {
  using namespace protobuf;
  Strings seeds = sample_messages(Encoding::proto, "");
  for (unsigned field = 1; field <= 8; ++field) {
    for (const auto& facts : datatype_info) {
      std::string out = flag_byte(field % 2 == 0 ? 0 : is_packet);
      put_nested(out, infer::inputs, [&] {
        put_bytes(out, tensor::name, "X");
        put_bytes(out, tensor::datatype, facts.name);
        put_bytes(out, tensor::packed_shape, field == 6 ? "\2" : field >= 7 ? "\1" : "\x8");
        out += text("\x2a\x0a", flag_byte(field << 3 | 2), "\x8\1\1\1\1\1\1\1\1");
      });
      out += "\x32\x19\x0a\1X\x12\x14\x0a\x0e" + std::string("classification") + "\x12\2\x10\2";
      seeds.push_back(out);
    }
  }
  return seeds;
}

Strings words(Strings own) {
  for (const auto& facts : datatype_info) own.emplace_back(facts.name);
  own.insert(own.end(), {"sequence_id", "sequence_start", "sequence_end", "priority", "timeout",
                         "binary_data", "binary_data_size", "binary_data_output", "classification",
                         "shared_memory_region", "shared_memory_byte_size", "shared_memory_offset",
                         "triton_enable_empty_final_response"});
  return own;
}

const bool has_json = add_fuzz_target(
    "json", {run_json, json_seeds,
             words({R"("inputs":)", R"("outputs":)", R"("parameters":{})", R"("data":[])",
                    R"("shape":[0])", R"("id":"")", "null", "true", "NaN", "-Infinity", "1e-400",
                    "1e39", "9223372036854775807", "18446744073709551616", R"(\ud800)", "[[[["})});
const bool has_proto = add_fuzz_target(
    "protobuf", {run_proto, proto_seeds,
                 words({"\xff\xff\xff\xff\xff\xff\xff\xff\x7f", "\xff\xff\xff\xff\x0f"})});

}  // namespace
