// One V2 inference request over HTTP, from its whole body to its reply. HttpSession runs one for
// the usual route, and Python for those that lead to it, such as SageMaker's.
//
// Work that would hold the loop up goes to a bulk thread. A large binary input stays in the body,
// and large binary outputs are sent from where the model put them, unless they are a small part of
// their block, as in a batch.
#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "core/connection_quota.h"
#include "engine/engine.h"
#include "frontend/http/reply.h"
#include "frontend/http/request_parser.h"
#include "frontend/http/url.h"
#include "frontend/infer_context.h"

namespace pyruntime {

struct HttpRequest {
  HttpHead head;
  BufferRef body{};
  Reservation reservation{};  // for a large body
  Headers forwarded{};        // those that become parameters, with names as the client wrote them
};

// The size of the JSON that starts a body, if binary tensors follow it. Throws Error.
std::optional<std::size_t> json_size_of(std::optional<std::string_view> header,
                                        std::size_t body_size);

class HttpInferCall final : public std::enable_shared_from_this<HttpInferCall>, Caller, Flushable {
 public:
  class Owner {
   public:
    // Called once, unless the call is cancelled first, and never from `start` or inside the core.
    virtual void on_reply(HttpReply reply) = 0;
    // If not, a reply's `body` is all of it.
    virtual bool takes_tail() const = 0;

   protected:
    ~Owner() = default;
  };

  // `owner`, `request` and `regions` must last until the reply or `cancel`.
  HttpInferCall(Engine& engine, Owner& owner, HttpRequest& request, ModelInUrl model,
                const SharedRegions* regions)
      : engine_(engine),
        owner_(owner),
        request_(request),
        model_(std::move(model)),
        regions_(regions) {}

  // Follow each with a pass. `start` takes the request's body and reservation.
  void start();
  void cancel();

 private:
  using Step = void (HttpInferCall::*)();

  void attempt(Step step);
  void run(Step work, bool is_slow, Step then);

  void read_head();
  void decode();
  void place_inputs();
  void copy_inputs();
  void submit();
  void call_model();
  InferContext& infer_context();  // once the model has been called
  void on_response(std::uint64_t tag, Response response) override;
  void flush() override;
  void encode();
  void finish();

  Engine& engine_;
  Owner& owner_;
  HttpRequest& request_;
  ModelInUrl model_;
  const SharedRegions* regions_;
  std::atomic<bool> is_over_ = false;

  // A bulk thread may be using these, so they outlast `cancel`.
  Status failure_;
  Instant received_;
  BufferRef body_;
  Reservation reservation_;
  std::optional<std::size_t> json_size_;
  bool is_off_loop_ = false;
  DecodedRequest decoded_;
  std::vector<std::pair<std::string_view, std::byte*>> copies_;  // from the body to an input
  std::optional<InferContext> infer_context_;
  CallId call_ = 0;  // zero unless the engine owes it a response
  Response response_;
  UnreadResponse unencoded_;
  bool has_tail_ = false;
  HttpReply reply_;
};

}  // namespace pyruntime
