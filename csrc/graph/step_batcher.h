// Batches one graph step's calls across executions, for a node that sets `batch_rows`. It is a
// model that stands between the step and the real model, and concatenates the calls' tensors by
// rows. A model's own dynamic batching is in scheduler/dynamic_batcher.h.
//
// - If clients wait for the calls, each gets its own rows of the result. If the batch fails or
//   cannot be split, each call runs again alone. A call with unequal rows is not batched.
// - For side work, such as a drift detector, the result is about the whole batch. It goes to the
//   last tracked call, or else the last call, marked `is_from_shared_batch`. The others get an
//   empty response. A failure goes to them all.
// - Either kind of batch carries its last CompletionTracker, which the other trackers follow.
#pragma once

#include "core/core.h"
#include "graph/graph.h"

namespace pyruntime {

class StepBatcher final : public Model, Caller {
 public:
  // Only calls whose tensors can be concatenated share a batch, so one odd request spoils no
  // other's. With more than this many batches filling, the oldest is sent as it is.
  static constexpr std::size_t max_kinds = 16;
  // A batch this large is sent, however few rows it has.
  static constexpr std::size_t max_bytes = std::size_t{32} << 20;
  // How long a client waits for others, unless the step has a window.
  static constexpr Duration client_window = std::chrono::seconds(1);

  StepBatcher(Core& core, const Node& node);

  bool is_ready() const override { return true; }
  bool takes_packets() const override { return true; }
  // The calls whose batch has not been sent.
  std::size_t waiting() const override { return waiting_; }
  bool may_be_stuck(DeadlockSearch& search) const override { return target_->may_be_stuck(search); }

  // Whether the call waits for others.
  bool is_filling(CallId call) const {
    const auto batch = batch_of_.find(call);
    return batch != batch_of_.end() && batches_.at(batch->second).sent == 0;
  }

  const Model* target() const { return target_.get(); }
  // Sets the real model. The execution calls it before each call.
  void send_to(std::shared_ptr<Model> model) { target_ = std::move(model); }
  void send_all() {
    while (!filling_.empty()) send(filling_.front());
  }

 private:
  using PendingId = std::uint64_t;
  struct PendingBatch {
    std::map<CallId, Call*> calls;  // without those that have been cancelled
    std::int64_t rows = 0;
    std::size_t bytes = 0;
    Timer window;
    CallId sent = 0;
    std::vector<CallId> members;       // as it was sent
    std::vector<std::int64_t> counts;  // their rows
  };

  void start(Call& call) override;
  void cancel(Call& call) override;
  void on_retire() override { send_all(); }
  bool is_stuck(const Call& call, DeadlockSearch& search) const override {
    const auto batch = batch_of_.find(call.id);  // it has none while it waits to run again alone
    return batch != batch_of_.end() && core().is_stuck(batches_.at(batch->second).sent, search);
  }
  void on_response(std::uint64_t id, Response response) override;

  PendingId batch_for(const Call& call);
  void send(PendingId id);
  void send_alone(Call& call);
  void send_whole_result(const PendingBatch& batch, const Packet& result);
  void send_rows_of_result(const PendingBatch& batch, const Packet& result);

  std::optional<CallNode> step_;  // none for a callback node
  Batching rule_;
  std::shared_ptr<Model> target_;
  bool is_divisible_ = true;  // so far, every output has had as many rows as its batch
  std::map<PendingId, PendingBatch> batches_;
  std::deque<PendingId> filling_;
  std::unordered_map<CallId, PendingId> batch_of_;
  PendingId last_batch_ = 0;
  std::size_t waiting_ = 0;
};

}  // namespace pyruntime
