// Admission control: when a client's request reserves memory, and so when it may be refused with
// 503 or UNAVAILABLE. core/memory_limiter.h decides whether it fits. Every transport uses this.
//
// 1. A large request calls `admit_arriving` as soon as its size and its model are known, before its
//    body is stored. If it is refused, the transport discards the body as it arrives.
// 2. A body that turns out larger, because it is chunked or compressed, calls `admit_larger`.
// 3. Every request goes through `admit_decoded`, which InferContext calls just before it submits.
//
// A body that does not name its model (compressed gRPC, SageMaker, Vertex AI) counts against one
// common quota until step 3. Kafka records count, but are never refused.
#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "core/model.h"

namespace pyruntime {

class Engine;

// A request up to this size skips step 1: it takes about as much as its connection or call does.
inline constexpr std::size_t max_unreserved_http_bytes = 16 << 10;
inline constexpr std::size_t max_unreserved_grpc_bytes = request_overhead_bytes;

// These three throw Error if the request does not fit.
Reservation admit_arriving(Engine& engine, std::string_view model, std::string_view version,
                           std::size_t body_bytes);
void admit_larger(Reservation& reservation, std::size_t body_bytes);
// Makes `request.reservation` cover the request, and `more` bytes that it is about to take.
void admit_decoded(Model& model, Request& request, std::size_t more = 0);

// The quota of the model that a client names, or the common one if there is no such model.
std::shared_ptr<ModelQuota> quota_of(Engine& engine, std::string_view model,
                                     std::string_view version);

// Roughly the memory that a waiting request holds.
std::size_t weight(const Request& request);

// What the first bytes of a gRPC ModelInferRequest say, for step 1.
struct RequestHead {
  explicit RequestHead(std::string_view bytes);

  std::string_view model;
  std::string_view version;
};

}  // namespace pyruntime
