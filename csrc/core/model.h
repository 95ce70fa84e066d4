// `Model` is the interface of everything that can be called by name: a scheduler in front of
// workers, a graph, or a Python callback. A `Call` is one request to one model.
//
// The core calls a model's private methods. The model answers through `Core::respond`, and asks for
// a `dispatch` through `Core::wake`.
#pragma once

#include <unordered_set>

#include "base/timer.h"
#include "core/deadlock_search.h"
#include "core/signature.h"
#include "core/statistics.h"

namespace pyruntime {

class Core;
class Model;

// One request to one model, from its arrival until its response is delivered. The Core owns it.
struct Call {
  CallId id = 0;
  std::shared_ptr<Model> model;
  Request request;
  std::uint32_t rows = 0;  // zero for a model that does not batch
  Instant arrived;
  bool is_paused = false;  // its caller cannot take more responses for now

  // The rows that the call takes up in a batch.
  std::uint32_t weight() const { return std::max(rows, 1U); }

 private:
  friend class Core;
  friend class Retries;
  friend class Transfers;

  bool is_with_model() const { return !is_finished_ && !is_in_transit_; }

  Caller* caller_ = nullptr;  // null once nobody waits
  std::uint64_t tag_ = 0;
  Timer deadline_;
  ResponseProgress progress_;
  Code first_failure_ = Code::ok;
  bool is_cache_hit_ = false;
  bool is_finished_ = false;
  bool is_in_transit_ = false;  // Transfers holds its request, or its final response
  std::uint32_t responses_in_transit_ = 0;
};

// One version of a model.
class Model : public std::enable_shared_from_this<Model> {
 public:
  Model(Core& core, std::string name, std::int64_t version, Signature signature);
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;
  virtual ~Model() = default;

  const std::string& name() const { return name_; }
  std::int64_t version() const { return version_; }
  const Signature& signature() const { return signature_; }
  Statistics& statistics() { return *statistics_; }
  // Continues the counters of the version that this one replaces. Call it before the first call.
  void share_statistics(const Model& replaced) { statistics_ = replaced.statistics_; }
  const std::shared_ptr<ModelQuota>& model_quota() const { return model_quota_; }

  // Calls that have started and not ended.
  std::size_t open_calls() const { return open_calls_; }

  // Work that has no open call, but that a replaced version must finish: sequences and side steps.
  virtual std::size_t backlog() const { return 0; }
  // Cheap enough to ask after every event, which `backlog` may not be.
  virtual bool has_backlog() { return backlog() != 0; }
  // See `Request::packet` and `Context::headers`.
  virtual bool takes_packets() const { return false; }
  virtual bool reads_headers() const { return false; }
  // Removes those of a client's headers that the model must not see.
  virtual void filter_headers(Headers&) const {}
  // Whether it only calls other models, so that its timing is the sum of theirs.
  virtual bool is_graph() const { return false; }
  // Called when the model is replaced or the server stops. It may then no longer wait for new
  // requests, to fill a batch, say.
  void retire() {
    if (!std::exchange(is_retired_, true)) on_retire();
  }
  bool is_retired() const { return is_retired_; }
  // A quick test for deadlock searches: if it is false, none of the model's calls is stuck.
  virtual bool may_be_stuck(DeadlockSearch&) const { return true; }

  virtual bool is_ready() const = 0;
  // Requests that are not yet with a worker.
  virtual std::size_t waiting() const { return 0; }

  void set_labels(const std::string& output, Labels labels) {
    labels_[output] = std::make_shared<const Labels>(std::move(labels));
  }
  // Null if the output has none.
  virtual std::shared_ptr<const Labels> labels(std::string_view output) const {
    const auto found = labels_.find(output);
    return found == labels_.end() ? nullptr : found->second;
  }

  // Has no effect on a decoupled model, or before `Core::open_cache`.
  void enable_cache() { is_cached_ = !signature_.is_decoupled; }
  bool is_cached() const { return is_cached_; }

  // If not, its calls' inputs are all in host memory.
  bool takes_device_tensors() const { return takes_device_tensors_; }
  void take_device_tensors() { takes_device_tensors_ = true; }

  // Whether it keeps anything between a sequence's requests, or calls a model that does.
  virtual bool is_stateful() const { return false; }
  // Whether it answers all its callers in order of arrival.
  virtual bool preserves_order() const { return false; }
  // Whether the sequence began here and has not ended, so that its next request belongs here too.
  virtual bool holds(const SequenceId&) const { return false; }
  // Ends the sequence after the requests that it has here. Called when it has started again on a
  // newer version, or when one of its requests was refused or lost before it reached this model.
  virtual void abandon(const SequenceId&) {}
  // The model was unloaded, not replaced, so none of its sequences can go on.
  virtual void abandon_all() {}

 protected:
  Core& core() const { return core_; }

 private:
  friend class Core;
  friend class ModelRegistry;
  friend class Retries;
  friend class Transfers;

  // Takes a call that fits the signature. The model must give it a final response.
  virtual void start(Call& call) = 0;
  // Nobody waits for the call any more: finish it as soon as that is safe.
  virtual void cancel(Call& call) = 0;
  // The call was paused or resumed, or one of its earlier responses was delivered.
  virtual void update_flow_control(Call&) {}
  // Whether the call can never end, because it waits for instances that wait for one another.
  virtual bool is_stuck(const Call&, DeadlockSearch&) const { return false; }
  // Called after `Core::wake`, once every other ready event has been handled.
  virtual void dispatch() {}
  virtual void on_retire() {}

  Core& core_;
  std::string name_;
  std::int64_t version_;
  Signature signature_;
  std::shared_ptr<Statistics> statistics_ = std::make_shared<Statistics>();
  std::shared_ptr<ModelQuota> model_quota_;
  std::set<std::string> warned_outputs_;
  std::size_t open_calls_ = 0;
  std::map<std::string, std::shared_ptr<const Labels>, std::less<>> labels_;
  // Sequences whose START named this version, of which some may have ended.
  std::unordered_set<SequenceId> pinned_sequences_;
  std::size_t sweep_pinned_at_ = 0;
  bool is_cached_ = false;
  bool is_retired_ = false;
  bool takes_device_tensors_ = false;
  bool is_dispatch_due_ = false;
  Timer resume_timer_;
};

}  // namespace pyruntime
