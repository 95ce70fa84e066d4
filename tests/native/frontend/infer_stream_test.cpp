#include "frontend/grpc/infer_stream.h"

#include <random>

#include "codec/infer.h"
#include "engine/engine.h"
#include "simulation.h"

using namespace pyruntime;
using namespace pyruntime::testing;

TEST_CASE("request refused for memory leaves its stream open even if it could never have run") {
  struct Unheard final : InferStream::Transport {
    void on_responses() override {}
  } transport;
  Engine engine(1 << 20, [](const std::string&) {});
  InferStream stream(engine, {}, nullptr, transport,
                     std::make_shared<ConnectionQuota>(engine.core().memory_limiter()));
  Tensors inputs;
  inputs.push_back(filled("X", {1}));

  for (const Value& sequence_id : {Value(std::int64_t{7}), Value(1.5)}) {
    std::string request;
    encode_request_proto({"unloaded", "", "its id", {{"sequence_id", sequence_id}}, inputs, {}},
                         request);

    RefusedRequest refused({Code::unavailable, "no memory"});
    refused.read(request);
    stream.refuse(refused);

    SplicedBytes out;
    REQUIRE(stream.next(out));
    const std::string& reply = out.text();
    REQUIRE(stream.is_idle());
    REQUIRE(reply.find("no memory") != std::string::npos);
    REQUIRE(reply.find("its id") != std::string::npos);
  }
}

TEST_CASE("refused request keeps its id and sequence however it is cut and whatever it carries") {
  Tensors inputs;
  inputs.push_back(filled("X", {5000}));
  const Parameters parameters{{"prompt", std::string(200'000, 'p')},
                              {std::string(70'000, 'k'), 0.5},
                              {"sequence_id", std::string(5000, 's')},
                              {"short", true}};
  std::string request;
  protobuf::put_double(request, protobuf::tag(99, protobuf::WireType::fixed64), 1);
  protobuf::put_varint(request, protobuf::tag(99, protobuf::WireType::varint), 300);
  encode_request_proto({"model", "2", "", parameters, inputs, {}}, request);
  protobuf::put_bytes(request, protobuf::infer::id, "last");

  std::mt19937 random(1);
  for (const std::size_t longest : {3, 5000, 1 << 20}) {
    RefusedRequest refused({});
    for (std::size_t at = 0, count = 0; at < request.size(); at += count) {
      count = random() % longest;
      refused.read(std::string_view(request).substr(at, count));
    }
    Storage heap;
    const DecodedRequest kept = decode_infer_proto(heap.copy(refused.envelope().value()), heap);
    CHECK(kept.model + kept.version + kept.request.context->id == "model2last");
    CHECK(kept.request.context->sequence_id == SequenceId(std::string(5000, 's')));
    CHECK(kept.request.context->parameters.empty());
  }
}
