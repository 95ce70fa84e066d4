// A graph as a model: any frontend or other graph can call it.
#pragma once

#include <deque>
#include <unordered_map>
#include <unordered_set>

#include "core/throttled_calls.h"
#include "graph/admission_queue.h"
#include "graph/backlog.h"
#include "graph/execution.h"
#include "graph/graph.h"
#include "graph/origin.h"
#include "graph/sequence_ordering.h"
#include "graph/step_batcher.h"
#include "graph/step_deadlines.h"

namespace pyruntime {

// A node's firings. Only a call or a host takes any time.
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
    return backlog_.busy() + (is_abandoned_ ? 0 : turns_.open_sequences());
  }
  bool has_backlog() override {
    return backlog_.busy() != 0 || (!is_abandoned_ && turns_.has_open_sequence());
  }
  bool is_stateful() const override { return !stateful_.nodes.empty(); }
  bool holds(const SequenceId& id) const override { return turns_.holds(id); }
  void abandon(const SequenceId& id) override { turns_.abandon(id, stateful_.nodes); }
  void abandon_all() override { is_abandoned_ = true; }
  bool takes_packets() const override { return graph_.rules().takes_packets; }
  bool reads_headers() const override { return graph_.rules().reads_headers; }
  void filter_headers(Headers& headers) const override;
  bool is_graph() const override { return true; }
  bool echoes_sequence() const override { return !signature().is_schemaless; }
  bool may_be_stuck(DeadlockSearch& search) const override;
  // Its own, or else those of the step that makes the output.
  std::shared_ptr<const Labels> labels(std::string_view output) const override;
  // From now on, calls the models that the steps name now, whatever is published later. Only
  // then does it keep sequences in order.
  void bind_steps();

  // Brings a packet to an entry, in the callerless run of its context's origin or key.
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

  // Of one step. Its ranks are runs. See growth.cpp.
  struct GrowthThrottle final : Throttle {
    bool holds(std::uint64_t run) override;

    GraphScheduler* graph_scheduler = nullptr;
    bool has_grown = false;
  };

  // What all runs share of one node.
  struct NodeState {
    std::shared_ptr<Model> bound;
    std::uint32_t open_calls = 0;
    std::deque<CallId> waiting;  // runs that found it full, of which some may have ended
    std::shared_ptr<StepBatcher> batcher;
    NodeStatistics statistics;
    GrowthThrottle growth;
    bool only_answers = false;
  };

  void start(Call& call) override;
  void cancel(Call& call) override;
  void update_flow_control(Call& call) override {
    if (has_begun(call)) runs_.at(call.id).update_flow_control();
  }
  bool is_stuck(const Call& call, DeadlockSearch& search) const override {
    return has_begun(call) && runs_.at(call.id).is_stuck(search);
  }
  void dispatch() override;
  void on_retire() override;

  bool takes_place_in_line(const Call& call) const;
  bool has_room_for_run();
  bool has_begun(const Call& call) const {
    return !admission_queue_.contains(call.id) && !throttled_.contains(call);
  }
  void begin(Call& call, bool has_place);

  // Null if the step's model is not loaded.
  std::shared_ptr<Model> callee(NodeIndex step) const;
  // `caller` is null in a run that has none.
  bool takes_device_outputs(NodeIndex step, const Call* caller) const;
  bool has_room(NodeIndex step) const;
  void wait_for_room(NodeIndex step, CallId run) { states_[step].waiting.push_back(run); }
  void take_room(NodeIndex step) { ++states_[step].open_calls; }
  void free_room(NodeIndex step);

  // growth.cpp
  bool limits_growth() const;
  CallId last_run_to_go_on();

  // run_streams.cpp
  void watch_streams();
  bool is_full_in_vain(NodeIndex step, DeadlockSearch& search) const;

  // sequences.cpp
  std::shared_ptr<Model> callee(NodeIndex step, const Context& context) const;
  bool is_held_by_step(const SequenceId& id) const;
  void end_at(const SequenceId& id, NodeIndex step) const;
  void give_turns();
  void break_deadlock();

  std::uint32_t draw(const SplitNode& split);
  void count(NodeIndex node, const Status& status, Duration took);

  // backlog.cpp
  std::vector<GraphScheduler*> reach();
  std::size_t calls_in_batches() const;
  bool is_full() const;
  // If so, it has answered the call.
  bool refuses(Call& call);
  void send_batches();
  void keep(const GraphExecution& run);
  void forget(GraphExecution& run);
  void stay_while_busy();
  bool joins_by_key(const Context& context) const;
  std::string key_of(const Context& context) const;
  static void on_quiet(const Origin& origin);
  void close_quiet_runs();

  Graph graph_;
  std::vector<NodeState> states_;
  std::vector<bool> delays_answer_;  // by node; false of a side step
  StepDeadlines step_deadlines_{graph_};
  bool is_bound_ = false;
  bool calls_unbound_ = false;  // it has called a model that no step is bound to
  Timer stream_check_;
  StatefulSteps stateful_;
  SequenceOrdering turns_{[this](const SequenceId& id) { return is_held_by_step(id); },
                          [this](const SequenceId& id, NodeIndex step) { end_at(id, step); }};
  std::set<CallId> blocking_;  // runs that waited for a turn while a worker waited for them
  bool is_abandoned_ = false;
  AdmissionQueue admission_queue_;
  ThrottledCalls throttled_{core(), *this};  // taken out of the line
  Timer trial_;
  CallId oldest_run_ = 0;
  Instant oldest_run_found_ = never;
  bool has_batches_ = false;
  bool has_entries_;
  std::uint64_t random_;
  Backlog backlog_{model_quota()};
  std::vector<NodeIndex> pipeline_steps_;  // those whose calls may add to a backlog
  bool leads_to_feeding_ = !graph_.rules().feeds.empty();
  std::uint64_t dropped_ = 0;
  std::uint64_t refused_ = 0;
  std::shared_ptr<Model> self_;  // in place of the calls that kept it, while it has a backlog
  std::unordered_map<std::string, CallId> fed_runs_;
  std::vector<CallId> quiet_runs_;         // fed ones, whose origin had no active run
  CallId last_fed_run_ = CallId{1} << 63;  // which no call's id reaches
  std::unordered_map<CallId, GraphExecution> runs_;
};

}  // namespace pyruntime
