// Test doubles for a worker process, and for a model that a Python callback answers.
#pragma once

#include <deque>

#include "scheduler/scheduler.h"
#include "testing.h"

namespace pyruntime::testing {

using Ids = std::vector<CallId>;

// Holds its batches until a test says what became of them. A subclass is its model.
class SimulatedWorker : public Worker {
 public:
  SimulatedWorker(Core& core, std::shared_ptr<Scheduler> scheduler)
      : core_(core), scheduler_(std::move(scheduler)) {
    scheduler_->add_worker(*this);
  }
  SimulatedWorker(const SimulatedWorker&) = delete;
  SimulatedWorker& operator=(const SimulatedWorker&) = delete;
  virtual ~SimulatedWorker() = default;

  void offer(BatchId batch, std::span<Call* const> calls) override {
    REQUIRE(batches_.size() < max_batches_per_worker);
    Batch& offered = batches_.emplace_back(Batch{batch, {calls.begin(), calls.end()}});
    for (const Call* call : calls) offered.ids.push_back(is_filler(call->id) ? 0 : call->id);
  }
  bool revoke(BatchId batch) override {
    REQUIRE(batches_.back().id == batch);
    if (batches_.back().is_claimed) return false;
    batches_.pop_back();
    return true;
  }
  void cancel(CallId call) override { cancelled.push_back(call); }
  void credit(CallId, std::size_t cost) override { credited += cost; }

  // The calls of each batch that it holds, with zero for a filler.
  std::vector<Ids> batches() const {
    std::vector<Ids> all;
    for (const Batch& batch : batches_) all.push_back(batch.ids);
    return all;
  }
  bool is_idle() const { return batches_.empty(); }
  bool is_dead() const { return is_dead_; }
  // Only for a model that gets no fillers, which last no longer than their offer.
  std::span<Call* const> next_calls() const { return batches_.front().calls; }

  // Says whether the batch was unclaimed until now.
  bool claim() { return !std::exchange(batches_.front().is_claimed, true); }
  void end_batch(BatchResult result) {
    result.batch = next_batch();
    batches_.pop_front();
    scheduler_->on_result(*this, std::move(result));
    core_.run_until_idle();
  }
  // Ends the batch, and leaves its calls open for `respond`.
  void leave_open() {
    BatchResult result;
    result.responses.resize(batches_.front().ids.size());
    end_batch(std::move(result));
  }
  void respond(CallId call, Response response) {
    scheduler_->on_response(*this, call, now(), std::move(response));
    core_.run_until_idle();
  }

  void die() {
    is_dead_ = true;
    scheduler_->on_worker_lost(*this, "crashed");
    batches_.clear();
    core_.run_until_idle();
  }
  void revive() {
    is_dead_ = false;
    scheduler_->add_worker(*this);
    core_.run_until_idle();
  }

  Ids cancelled;
  std::size_t credited = 0;

 protected:
  Instant now() const { return core_.now(); }
  BatchId next_batch() const { return batches_.front().id; }

 private:
  struct Batch {
    BatchId id;
    std::vector<Call*> calls;
    Ids ids{};
    bool is_claimed = false;
  };

  Core& core_;
  std::shared_ptr<Scheduler> scheduler_;
  std::deque<Batch> batches_;
  bool is_dead_ = false;
};

// Takes any tensors, and holds its calls until a test answers them.
class HeldModel : public Model {
 public:
  HeldModel(Core& core, std::string name, bool is_decoupled = false)
      : Model(core, std::move(name), 1,
              {.inputs = {}, .outputs = {}, .is_decoupled = is_decoupled, .is_schemaless = true}) {}

  bool is_ready() const override { return true; }
  std::size_t held() const { return calls_.size(); }

 protected:
  // The caller owes it a final response.
  Call& take(std::size_t place = 0) {
    return *calls_.extract(std::next(calls_.begin(), static_cast<std::ptrdiff_t>(place))).mapped();
  }

 private:
  void start(Call& call) override { calls_[call.id] = &call; }
  void cancel(Call& call) override {
    REQUIRE(calls_.erase(call.id) == 1);
    core().respond(call, {.status = {Code::cancelled, "cancelled"}});
  }

  std::map<CallId, Call*> calls_;
};

}  // namespace pyruntime::testing
