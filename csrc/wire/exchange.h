// One inference call, between a transport's decoder and its encoder.
//
// Every transport goes through here, so that the protocol's extensions are written once:
//
//   Exchange exchange(engine, decode_infer_proto(...));
//   const CallId call = exchange.submit(caller, tag, deadline);
//   ...and for each response that comes:
//   exchange.prepare(response);
//   encode_infer_proto(exchange.header(), exchange.format(), response, out);
//
// It belongs to the loop's thread, but for `header` and `format`, which any thread may read.
#pragma once

#include <memory>

#include "core/model.h"
#include "wire/infer.h"

namespace pyruntime {

class Engine;

class Exchange {
 public:
  // Throws Error if no model serves the request.
  Exchange(Engine& engine, DecodedRequest decoded);

  const Model& model() const { return *model_; }
  // For a transport that has something to add before `submit`.
  Request& request() { return request_; }

  // Call it once. See `Engine::submit`. If it throws Error, there is no call.
  CallId submit(Caller& caller, std::uint64_t tag, Instant deadline = never);

  // Makes a response what the client asked for. One that cannot be so becomes an error, so look at
  // its status afterwards. A decoupled call's responses each come through here, in order.
  void prepare(Response& response) const;

  // After `submit`. It points into this object's model and context.
  ReplyHeader header() const { return {model_->name(), model_->version(), context_->id}; }
  const ReplyFormat& format() const { return format_; }

 private:
  Engine* engine_;
  std::shared_ptr<Model> model_;
  Request request_;
  ReplyFormat format_;
  std::shared_ptr<const Context> context_;
};

}  // namespace pyruntime
