// The open requests of one ModelStreamInfer call, and the order of their responses. GrpcCall owns
// one for each such call: it gives messages to `submit`, and takes responses from `next`.
//
// A decoupled model's responses go out as they come. All others keep the order of their requests.
// When too many responses wait here, the models that send them are paused, and no more requests are
// taken. A request that is refused for memory gets an error response, and ends its sequence.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "core/connection_quota.h"
#include "core/model.h"
#include "frontend/grpc/metadata.h"
#include "frontend/grpc/refused_request.h"
#include "frontend/infer_context.h"

namespace pyruntime {

// Tells an InferStream whether it must keep reading although its model is busy.
//
// An open sequence with no request left to run keeps its slot until its next request is read, and
// the stream's other requests may be waiting for that slot. To stop reading would then deadlock.
class StreamSequences {
  struct Sequence {
    std::size_t unanswered = 0;
    bool has_ended = false;
  };
  using Sequences = std::map<std::pair<const Model*, SequenceId>, Sequence>;

 public:
  using Handle = std::optional<Sequences::iterator>;

  bool needs_more_requests() const { return idle_ != 0 || has_lost_count_; }

  Handle on_request(const Model& model, const Context& context) {
    has_lost_count_ |= sequences_.size() >= max_sequences;
    if (has_lost_count_) return std::nullopt;
    const auto [handle, is_new] = sequences_.try_emplace({&model, context.sequence_id});
    if (handle->second.unanswered++ == 0 && !is_new) --idle_;
    handle->second.has_ended = context.sequence_end;
    return handle;
  }

  void on_response(Handle handle) {
    if (!handle || --(*handle)->second.unanswered != 0) return;
    if ((*handle)->second.has_ended) {
      sequences_.erase(*handle);
    } else {
      ++idle_;
    }
  }

 private:
  static constexpr std::size_t max_sequences = 4096;  // a client may never end them

  Sequences sequences_;
  std::size_t idle_ = 0;  // open sequences with no unanswered request
  bool has_lost_count_ = false;
};

// Follow `submit`, `next` and destruction with `Engine::run_pass`.
class InferStream final : Caller {
 public:
  class Transport {
   public:
    // `next` has something to give. This comes in the middle of a pass, and may call any method
    // of the stream, but not destroy it.
    virtual void on_responses() = 0;

   protected:
    ~Transport() = default;
  };

  InferStream(Engine& engine, CallMetadata metadata, const SharedRegions* regions,
              Transport& transport, std::shared_ptr<ConnectionQuota> connection);
  InferStream(const InferStream&) = delete;
  InferStream& operator=(const InferStream&) = delete;
  ~InferStream() { cancel(); }

  // `next_bytes` is the size of the next message, if that is known and has yet to be admitted.
  bool takes_request(std::size_t next_bytes) const;
  // Whether another request like the last would take its model past half of its quota. The stream
  // then stops reading until its own requests end, if it safely can, to avoid a refusal.
  bool is_model_busy() const {
    const std::size_t held = request_quota_->bytes();  // if none, waiting would free nothing
    return held != 0 && held + last_request_bytes_ > request_quota_->capacity() / 2;
  }
  // Whether every request has had its last response taken.
  bool is_idle() const { return open_.empty(); }

  // Starts a ModelInferRequest. A bad one is answered like any other, so look at `next`.
  void submit(BufferRef message, Reservation reservation = {});
  // Answers a request that was discarded. Throws the Error that ends the call, if there is no
  // telling whose it was.
  void refuse(const RefusedRequest& request);
  // Appends a ModelStreamInferResponse, if one is ready. Throws the Error that ends the call, if
  // the client asked for that, and then leaves `out` as it was.
  bool next(SplicedBytes& out);
  // The quotas of the last request's model, and of the model whose response `next` gave last.
  const std::shared_ptr<ModelQuota>& request_quota() const { return request_quota_; }
  const std::shared_ptr<ModelQuota>& response_quota() const { return response_quota_; }
  // Drops every request and response.
  void cancel();

 private:
  using Tag = std::uint64_t;

  struct OpenRequest {
    std::string id;
    std::optional<InferContext> infer_context;  // none if the request could not be submitted
    CallId call = 0;                            // zero unless the engine owes a response
    std::size_t window_share = 0;
    bool is_decoupled = false;
    bool is_paused = false;
    bool is_in_sequence = false;
    StreamSequences::Handle sequence;
    std::optional<Response> early;  // it waits for the responses of earlier requests
    Reservation early_reservation;
  };

  struct ReadyResponse {
    Tag tag = 0;
    Response response;
    UnreadResponse reservation;
  };

  // For requests that keep their order. While many responses wait for the first, only it may start.
  struct OrderThrottle final : Throttle {
    explicit OrderThrottle(std::shared_ptr<ConnectionQuota> own) : quota(std::move(own)) {}

    bool delays(Tag tag) override {
      return quota->is_exceeded() || (early_bytes > quota->limit() && tag != first);
    }
    ConnectionQuota* connection() override { return quota.get(); }

    std::shared_ptr<ConnectionQuota> quota;
    std::size_t early_bytes = 0;
    Tag first = 0;
  };

  bool can_pause_reading() const;
  void end_sequence(const DecodedRequest& refused);
  const std::shared_ptr<ModelQuota>& model_quota(const OpenRequest& open) const;
  void on_response(Tag tag, Response response) override;
  void accept(Tag tag, Response response);
  void push(Tag tag, Response response);
  void resume_senders();
  void write(OpenRequest& open, Response response, SplicedBytes& out) const;

  Engine& engine_;
  CallMetadata metadata_;
  const SharedRegions* regions_;
  Transport& transport_;
  std::shared_ptr<OrderThrottle> order_;
  Tag last_tag_ = 0;
  std::unordered_map<Tag, OpenRequest> open_;
  std::size_t window_used_ = 0;        // by `open_`
  std::size_t largest_response_ = 0;   // so far, or declared, of those that keep their order
  std::size_t outside_sequences_ = 0;  // of the calls that the engine has not ended
  StreamSequences sequences_;
  std::shared_ptr<ModelQuota> request_quota_;
  std::size_t last_request_bytes_ = 0;
  std::shared_ptr<ModelQuota> response_quota_;
  std::deque<Tag> ordered_;
  std::deque<ReadyResponse> ready_;
  std::size_t ready_bytes_ = 0;
  std::vector<Tag> paused_;
};

}  // namespace pyruntime
