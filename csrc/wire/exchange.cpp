#include "wire/exchange.h"

#include <utility>

#include "engine/engine.h"

namespace pyruntime {

Exchange::Exchange(Engine& engine, DecodedRequest decoded)
    : engine_(&engine),
      model_(engine.find(decoded.model, decoded.version)),
      request_(std::move(decoded.request)),
      format_(std::move(decoded.format)) {}

CallId Exchange::submit(Caller& caller, std::uint64_t tag, Instant deadline) {
  invariant(context_ == nullptr);
  context_ = request_.context;
  return engine_->submit(model_, std::move(request_), caller, tag, deadline);
}

void Exchange::prepare(Response& /*response*/) const {}

}  // namespace pyruntime
