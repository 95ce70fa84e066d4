// One request's progress through a graph. The GraphScheduler creates an execution for each call,
// and for each origin or key that it is fed.
//
// Each event (the start, a step's response, a timer) puts packets on edges. Nodes whose joins are
// then met fire: they call a model, pass a packet on, or answer the caller. Only references to
// tensors move, and their bytes are never read.
#pragma once

#include "core/completion_tracker.h"
#include "core/core.h"
#include "graph/joins.h"
#include "graph/packet_conversion.h"
#include "graph/pipeline_backlog.h"
#include "graph/reachability.h"

namespace pyruntime {

class GraphScheduler;

class GraphExecution final : public Caller {
 public:
  GraphExecution(GraphScheduler& scheduler, Core& core, CallId id,
                 std::shared_ptr<const Context> context);
  GraphExecution(const GraphExecution&) = delete;
  GraphExecution& operator=(const GraphExecution&) = delete;

  // Each of these eight events may end the execution, which destroys it.
  void start(Call& call, bool needs_admission);
  void feed(NodeIndex entry, Packet packet);
  void close_entries();  // nothing more will be fed
  void cancel();
  void on_response(std::uint64_t tag, Response response) override;
  void on_step_capacity(NodeIndex node);  // a step that was full can take its call
  void resume_in_order(NodeIndex node);   // its sequence's earlier executions have passed the step
  void fail_deadlocked(NodeIndex node);

  // Replaces `start` for a fed execution. The window is for entries with none of their own.
  void await_entries(std::uint64_t window_us);
  // Resumes the streams that need no longer be paused.
  void update_flow_control();
  // Whether a stream is paused while a step is full.
  bool is_paused_by_full_step() const { return !paused_.empty() && !blocked_.empty(); }
  // Stops pausing streams for a full step, if that step is deadlocked on a paused sender.
  void release_streams(DeadlockSearch& search);
  bool is_reader_stuck(std::uint64_t tag, DeadlockSearch& search) const override;
  void leave_sequence();
  bool is_stuck(DeadlockSearch& search) const;
  // A stateful step at which it waits for an earlier execution that is deadlocked.
  std::optional<NodeIndex> deadlocked_step(DeadlockSearch& search) const;
  bool waits_for_earlier_execution() const { return call_ != nullptr && !out_of_order_.empty(); }

  CallId id() const { return id_; }
  const Context& context() const { return *context_; }
  bool is_admitted_and_calling() const {
    return needs_admission_ && call_ != nullptr && !steps_.empty();
  }
  PipelineBacklog::Entry& backlog_entry() { return backlog_entry_; }
  bool is_fed() const { return is_fed_; }
  bool is_busy() const { return !steps_.empty() || !blocked_.empty(); }
  // How many requests' worth of work it has.
  std::size_t requests() const;
  std::size_t bytes() const { return joins_.bytes() + step_bytes_; }

 private:
  struct StepCall {
    CallId call = 0;
    std::shared_ptr<Model> model;
    InheritedFields sent;
    std::size_t bytes = 0;
    Instant started;
    Instant deadline = never;
    std::optional<Response> held{};  // until the node's earlier calls are answered
  };

  static constexpr int tag_shift = 40;
  static std::uint64_t first_tag(NodeIndex node) { return std::uint64_t{node} << tag_shift; }
  static NodeIndex node_of(std::uint64_t tag) { return static_cast<NodeIndex>(tag >> tag_shift); }

  // Firing nodes: execution.cpp.
  void emit(NodeIndex source, Packet&& packet) {
    joins_.deliver(source, std::move(packet), core_.now(), reached_);
  }
  void fire_reached();
  void try_fire(NodeIndex index, bool has_capacity = false);
  void fire(NodeIndex index);
  void answer(Packets packets);
  void send_answer();
  void finish(Response&& response);
  void stop();
  void after_event();
  void set_active(bool is_active);
  // False if it only waits for other requests, or nested pipelines, which report for themselves.
  bool is_working() const;
  void update_reservation(std::size_t held);

  // Calling models and callbacks: execution_steps.cpp.
  void call_model(NodeIndex index, const CallNode& step, Packets packets);
  bool needs_callback(const CallbackNode& callback, const Packet& packet) const;
  void call(NodeIndex index, std::shared_ptr<Model> model, Request&& request, std::uint16_t format);
  void handle_response(NodeIndex index, const StepCall& step, Response&& response);
  void fail_step(NodeIndex index, Packet packet);
  void end_at_step(NodeIndex index, Response failure);
  bool is_calling(NodeIndex index) const;
  std::vector<NodeIndex> busy_nodes() const;
  bool fail_if_input_mismatched(NodeIndex index, const Signature& signature,
                                const Request& request);
  NodeIndex step_to_blame(NodeIndex index, Status& status) const;

  // Pausing streams and throttling steps: flow_control.cpp.
  void pause_if_due(std::uint64_t tag);
  bool must_pause(NodeIndex stream) const;
  bool feeds_full_step(NodeIndex stream, const auto& counts) const;
  bool feeds_deadlocked_step(NodeIndex stream, DeadlockSearch& search) const;
  // Whether one of its calls of the step can still end.
  bool advances_at(NodeIndex node, DeadlockSearch& search) const;
  void throttle(NodeIndex index, Request& step) const;

  // Stateful steps: execution_sequences.cpp.
  void join_sequence(std::vector<std::string> outputs);
  bool block_if_out_of_order(NodeIndex node);
  void on_step_passed(NodeIndex node);
  bool ignores_step_limit(NodeIndex node) const;
  bool is_stuck_before(NodeIndex node, DeadlockSearch& search) const;

  // Joins that are not met: execution.cpp.
  void set_window(NodeIndex index, Instant end);
  void update_window(NodeIndex index);
  void on_window_end(NodeIndex index);
  void fire_unmet(NodeIndex index);
  bool awaits_entry() const;
  bool resolve_dead_ends();
  std::optional<NodeIndex> outer_join_to_fire(const Reachability& reachability) const;
  Status no_output_status(const Reachability& reachability) const;

  GraphScheduler& scheduler_;
  const Graph& graph_;
  Core& core_;
  CallId id_;
  std::shared_ptr<const Context> context_;
  Call* call_ = nullptr;  // null once answered
  bool is_fed_ = false;
  bool is_stopped_ = false;
  bool is_active_ = false;              // it is counted in `Origin::active_executions`
  bool was_merged_into_batch_ = false;  // another execution got that batch's result
  bool is_in_sequence_ = false;         // it keeps order with its sequence's other executions
  // It was cancelled, or is a START or an END that failed. The sequence must then be abandoned at
  // each stateful step that it did not call, which would otherwise see a gap, or keep stale state
  // or a slot.
  bool breaks_sequence_ = false;
  std::set<const Model*> called_;  // of stateful steps
  Joins joins_;
  std::vector<NodeIndex> reached_;           // nodes that may have become able to fire
  std::map<std::uint64_t, StepCall> steps_;  // open calls by tag: by node, and then in order
  std::size_t step_bytes_ = 0;
  std::set<std::uint64_t> paused_;   // the tags of streams
  bool ignores_full_steps_ = false;  // set to break a deadlock
  std::uint64_t calls_made_ = 0;
  std::map<NodeIndex, std::uint32_t> visits_;  // kept only under a limit
  std::set<NodeIndex> blocked_;                // steps that could fire, if they were not full
  std::set<NodeIndex> out_of_order_;           // those of them that wait for an earlier execution
  std::set<NodeIndex> overdue_;         // of those, the outer joins that wait for no more packets
  std::map<NodeIndex, Timer> windows_;  // of joins that are partly met, and entries not yet fed
  std::optional<Response> answer_;      // unsent, until we know whether it is the last
  Timing timing_;
  std::optional<CompletionTracker::Work> work_;
  PipelineBacklog::Entry backlog_entry_;
  Reservation reservation_;
  std::size_t first_reservation_ = 0;  // for the request itself, unless its caller reserved that
  std::size_t request_bytes_ = 0;
  std::size_t produced_bytes_ = 0;  // by its steps and entries, in all
  std::size_t growth_ = 0;
  bool needs_admission_ = false;
};

}  // namespace pyruntime
