// Runs a graph as a model, so that frontends, models and other graphs can call it. It starts a
// GraphExecution for each call, and owns what the executions share: the models that the steps are
// bound to, the limits on admission, step concurrency and backlog, the order of sequences, and
// statistics.
#pragma once

#include <random>

#include "core/throttled_calls.h"
#include "graph/admission_queue.h"
#include "graph/execution.h"
#include "graph/graph.h"
#include "graph/pipeline_backlog.h"
#include "graph/sequence_ordering.h"
#include "graph/step_batcher.h"
#include "graph/step_deadlines.h"

namespace pyruntime {

// One client request, in all the pipelines that it feeds: see feeds.cpp. Once none of its
// executions is active, nothing more can be fed, so the fed ones stop waiting.
struct Origin {
  std::size_t active_executions = 0;  // that have a caller to answer, or a step running
  std::map<std::weak_ptr<GraphScheduler>, CallId, std::owner_less<>> fed_executions;
};

// Counts a node's firings. Only a call or a callback takes any time.
struct NodeStatistics {
  Latency success;
  DurationCounter failure;
  std::uint64_t cancels = 0;  // among the failures
  LastError last_error;
};

class GraphScheduler final : public Model {
 public:
  // `seed` decides what the splits draw.
  GraphScheduler(Core& core, std::string name, std::int64_t version, Signature signature,
                 Graph graph, std::uint64_t seed = 0);

  const Graph& graph() const { return graph_; }
  bool is_ready() const override;
  std::size_t waiting() const override { return admission_queue_.size() + throttled_.size(); }
  std::size_t backlog() const override {
    return backlog_.busy() + (is_abandoned_ ? 0 : ordering_.open_sequences());
  }
  bool has_backlog() override {
    return backlog_.busy() != 0 || (!is_abandoned_ && ordering_.has_open_sequence());
  }
  bool is_stateful() const override { return !stateful_.nodes.empty(); }
  bool holds(const SequenceId& id) const override { return ordering_.holds(id); }
  void abandon(const SequenceId& id) override { ordering_.abandon(id); }
  void abandon_all() override { is_abandoned_ = true; }
  bool takes_packets() const override { return graph_.rules().takes_packets; }
  bool reads_headers() const override { return graph_.rules().reads_headers; }
  void filter_headers(Headers& headers) const override;
  bool is_graph() const override { return true; }
  bool may_be_stuck(DeadlockSearch& search) const override;
  // The graph's own labels, or else those of the step that produces the output.
  std::shared_ptr<const Labels> labels(std::string_view output) const override;
  // Binds each step to the model that its name means now, whatever is published later. Only a bound
  // graph keeps sequences in order.
  void bind_steps();

  // Delivers a packet to an entry node, in the fed execution for its origin or key.
  void feed(NodeIndex entry, Packet packet);

  const NodeStatistics& node_statistics(NodeIndex node) const { return states_[node].statistics; }
  NodeStatistics& node_statistics(NodeIndex node) { return states_.at(node).statistics; }
  std::uint32_t open_calls_of(NodeIndex node) const { return states_.at(node).open_calls; }
  // How often a join that no caller waited for reached the end of its window, and gave up.
  std::uint64_t dropped() const { return dropped_; }
  // Requests that it refused because of a full backlog.
  std::uint64_t refused() const { return refused_; }

 private:
  friend class GraphExecution;

  // The throttle of one step. A call's rank is its execution's id. See flow_control.cpp.
  struct GrowthThrottle final : Throttle {
    bool delays(std::uint64_t execution) override;

    GraphScheduler* scheduler = nullptr;
    bool has_grown = false;
  };

  // What all executions share of one node.
  struct NodeState {
    std::shared_ptr<Model> bound;
    std::uint32_t open_calls = 0;
    std::deque<CallId> waiting;  // executions that found it full; some may have ended
    std::shared_ptr<StepBatcher> batcher;
    NodeStatistics statistics;
    GrowthThrottle growth;
    bool feeds_only_outputs = false;
  };

  void start(Call& call) override;
  void cancel(Call& call) override;
  void update_flow_control(Call& call) override {
    if (has_begun(call)) executions_.at(call.id).update_flow_control();
  }
  bool is_stuck(const Call& call, DeadlockSearch& search) const override {
    return has_begun(call) && executions_.at(call.id).is_stuck(search);
  }
  void dispatch() override;
  void on_retire() override { std::ranges::for_each(batchers_, &StepBatcher::retire); }

  bool goes_through_admission(const Call& call) const;
  bool may_start_execution();
  bool has_begun(const Call& call) const {
    return !admission_queue_.contains(call.id) && !throttled_.contains(call);
  }
  void begin(Call& call, bool needs_admission);

  // Null if the step's model is not loaded.
  std::shared_ptr<Model> model_of(NodeIndex step) const;
  // `caller` is null in an execution that has none.
  bool takes_device_outputs(NodeIndex step, const Call* caller) const;
  bool step_has_capacity(NodeIndex step) const;
  void on_step_call_end(NodeIndex step);

  // flow_control.cpp
  CallId unthrottled_execution();
  void watch_streams();

  // execution_sequences.cpp
  std::shared_ptr<Model> model_of(NodeIndex step, const Context& context) const;
  bool is_open_at_step(const SequenceId& id) const;
  void abandon_at_step(const SequenceId& id, NodeIndex step) const;
  void resume_unblocked();
  void break_deadlock();

  std::uint32_t choose_port(const SplitNode& split);
  void record_firing(NodeIndex node, const Status& status, Duration took);

  // pipeline_backlog.cpp
  std::vector<GraphScheduler*> reachable_graphs();
  std::size_t calls_in_batches() const;
  bool is_full() const;
  // Returns whether it has answered the call with a refusal.
  bool refuse_if_backlog_full(Call& call);
  void send_batches() { std::ranges::for_each(batchers_, &StepBatcher::send_all); }
  void update_backlog(GraphExecution& execution);
  void remove_execution(GraphExecution& execution);
  void keep_alive_while_busy();

  // feeds.cpp
  bool joins_by_key(const Context& context) const;
  std::string key_of(const Context& context) const;
  static void on_origin_idle(const Origin& origin);
  void close_idle_feeds();

  Graph graph_;
  std::vector<NodeState> states_;
  std::vector<bool> delays_answer_;  // by node; false for a side step
  StepDeadlines step_deadlines_{graph_};
  bool is_bound_ = false;
  bool calls_unbound_ = false;  // it has called a model that no step is bound to
  Timer stream_check_;
  StatefulSteps stateful_;
  SequenceOrdering ordering_{
      stateful_.nodes, [this](const SequenceId& id) { return is_open_at_step(id); },
      [this](const SequenceId& id, NodeIndex step) { abandon_at_step(id, step); }};
  std::set<CallId> awaited_by_workers_;  // executions that wait in order while blocking a worker
  bool is_abandoned_ = false;
  AdmissionQueue admission_queue_;
  ThrottledCalls throttled_{core(), *this};
  Timer warmup_timer_;
  CallId oldest_execution_ = 0;
  Instant oldest_found_at_ = never;
  std::vector<std::shared_ptr<StepBatcher>> batchers_;  // those of `states_`
  std::mt19937_64 random_;
  PipelineBacklog backlog_{model_quota()};
  std::vector<NodeIndex> pipeline_steps_;  // those whose calls may add to a backlog
  bool may_feed_others_ = !graph_.rules().feeds.empty();
  std::uint64_t dropped_ = 0;
  std::uint64_t refused_ = 0;
  std::shared_ptr<Model> self_;  // keeps it alive while it has a backlog
  std::unordered_map<std::string, CallId> fed_executions_;
  std::vector<CallId> idle_feeds_;        // fed executions whose origin has become idle
  CallId last_fed_id_ = CallId{1} << 63;  // which no call's id reaches
  std::unordered_map<CallId, GraphExecution> executions_;
};

}  // namespace pyruntime
