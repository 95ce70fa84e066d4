#include "frontend/grpc/infer_stream.h"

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

    stream.refuse(request, {Code::unavailable, "no memory"});

    std::string reply;
    REQUIRE(stream.next(reply));
    REQUIRE(stream.is_idle());
    REQUIRE(reply.find("no memory") != std::string::npos);
    REQUIRE(reply.find("its id") != std::string::npos);
  }
}
