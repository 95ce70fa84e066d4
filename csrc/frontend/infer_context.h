// One inference request, between a transport's decoder and its encoder. It finds the model, admits
// the request against the memory limit, and applies the shared-memory and classification
// extensions, so that models see only plain tensors. Every transport uses it like this:
//
//   InferContext context(engine, decode_infer_proto(...), regions);
//   const CallId call = context.submit(caller, tag, deadline);
//   ...and for each response that comes:
//   context.prepare(response);
//   encode_infer_proto(context.header(), response, out);
//
// It belongs to the loop's thread, except that any thread may read `header` and `format`.
#pragma once

#include <memory>
#include <vector>

#include "codec/infer.h"
#include "core/model.h"
#include "trace/tracer.h"

namespace pyruntime {

// The initial capacity of a reply's buffer, so that a small reply needs one allocation.
inline constexpr std::size_t small_reply_bytes = 512;

class BulkCopies;
class Engine;
class SharedRegions;

class InferContext {
 public:
  // Throws Error if no model serves the request, or if its shared memory is not as it says.
  // `regions` is null on an endpoint that does not allow shared memory.
  InferContext(Engine& engine, DecodedRequest decoded, const SharedRegions* regions);

  const Model& model() const { return *model_; }
  // For a transport that has something to add before `submit`.
  Request& request() { return request_; }
  Arrival& arrival() { return arrival_; }

  // Throws Error if the model is decoupled. `endpoint` names what the client used.
  void require_one_response(std::string_view endpoint = "this end point") const;

  // For a model that `reads_headers`, before `submit`. A pipeline's request gets a `server_id`, but
  // not on a stream, which has no reply headers to tell it in.
  void give_headers(Headers headers, bool is_on_stream);
  // After `submit`: those that go back to the client, with any response.
  Headers reply_headers() const;

  // Before `submit`: count the request, but never refuse it for memory. For a source such as Kafka,
  // which bounds what it submits and cannot be told to try again.
  void admit_regardless() { is_refusable_ = false; }
  // Call it once. See `Engine::submit`. If it throws Error, as when the request is refused for
  // memory, there is no call.
  CallId submit(Caller& caller, std::uint64_t tag, Instant deadline = never);

  // Makes a response what the client asked for. One that cannot be so becomes an error, so look at
  // its status afterwards. A decoupled call's responses each come through here, in order.
  void prepare(Response& response);

  // After `submit`. It points into this object's model and context.
  ReplyHeader header() const { return {model_->name(), model_->version(), context_->id}; }
  const ReplyFormat& format() const { return format_; }

 private:
  void admit(std::size_t more);
  void open_regions(const SharedRegions& regions, DecodedRequest& decoded);
  void fill_inputs(std::vector<InputFill>& fills);
  BulkCopies& copies();
  bool is_pipeline() const { return model_->reads_headers() && !model_->takes_packets(); }
  void prepare_output(Tensor& output, const Tensors& all);

  Engine* engine_;
  std::shared_ptr<Model> model_;
  Request request_;
  ReplyFormat format_;
  bool is_refusable_ = true;
  Arrival arrival_;
  std::unique_ptr<TransportTrace> trace_;
  std::shared_ptr<const Context> context_;
  std::vector<std::shared_ptr<const Labels>> labels_;  // of `format_.classified_outputs`
};

}  // namespace pyruntime
