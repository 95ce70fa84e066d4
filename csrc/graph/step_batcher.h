// Stands between a step and its model, and holds the step's calls until they make a batch, as
// Seldon's `batch.size` does.
//
// A call that a client waits for is batched only with its like, and is answered with its own rows.
// If the batch fails or cannot be divided, each of its calls runs again alone. One whose tensors
// differ in their rows is never batched.
// The result for side work, such as a drift detector's, is about the whole batch. It goes to the
// batch's last call, or the last that has a receipt, marked `is_from_shared_batch`. The others end
// with an empty response. A failure goes to them all. A batch of either kind goes with the last of
// its calls' receipts, and the others follow that one.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <unordered_map>

#include "core/core.h"
#include "graph/graph.h"

namespace pyruntime {

class StepBatcher final : public Model, Caller {
 public:
  // Calls join only those whose tensors are alike, so that one odd request spoils no other's batch.
  // Beyond this many kinds, the oldest goes as it is.
  static constexpr std::size_t max_kinds = 16;
  // A batch this large goes, however few its rows.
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
  // Before each call.
  void send_to(std::shared_ptr<Model> model) { target_ = std::move(model); }
  void send_all();

 private:
  using GroupId = std::uint64_t;
  struct Group {
    std::map<CallId, Call*> calls;  // without those that have been cancelled
    std::int64_t rows = 0;
    std::size_t bytes = 0;
    Timer window;
    CallId sent = 0;
    std::vector<CallId> members;  // as it was sent
    std::vector<std::int64_t> counts;
  };

  void start(Call& call) override;
  void cancel(Call& call) override;
  void update_flow_control(Call&) override {}
  void on_retire() override { send_all(); }
  bool is_stuck(const Call& call, DeadlockSearch& search) const override {
    const auto batch = batch_of_.find(call.id);  // it has none while it waits to run again alone
    return batch != batch_of_.end() && core().is_stuck(batches_.at(batch->second).sent, search);
  }
  void on_response(std::uint64_t id, Response response) override;

  GroupId batch_for(const Call& call);
  void send(GroupId id);
  void send_alone(Call& call);
  void give_whole(const Group& batch, const Packet& result);
  void divide(const Group& batch, const Packet& result);
  void answer(Call& call, Packet packet);

  std::optional<CallNode> step_;  // none if the model is a host
  Batching rule_;
  std::shared_ptr<Model> target_;
  bool is_divisible_ = true;  // no output has yet lacked a row for each row of its batch
  std::map<GroupId, Group> batches_;
  std::deque<GroupId> filling_;
  std::unordered_map<CallId, GroupId> batch_of_;
  GroupId last_batch_ = 0;
  std::size_t waiting_ = 0;
};

}  // namespace pyruntime
