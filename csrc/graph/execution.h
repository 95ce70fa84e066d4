// One request's way through a graph. Only leases move: no tensor's bytes are read.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "core/completion_tracker.h"
#include "core/core.h"
#include "graph/joins.h"
#include "graph/packet_conversion.h"
#include "graph/reachability.h"

namespace pyruntime {

class GraphScheduler;

class GraphExecution final : public Caller {
 public:
  GraphExecution(GraphScheduler& graph_scheduler, Core& core, CallId id,
                 std::shared_ptr<const Context> context);
  GraphExecution(const GraphExecution&) = delete;
  GraphExecution& operator=(const GraphExecution&) = delete;
  ~GraphExecution() = default;

  // Each of these eight may end the run, which destroys it.
  void start(Call& call, bool has_place);  // in the router's Line
  void feed(NodeIndex entry, Packet packet);
  void close_entries();  // nothing more will be fed
  void cancel();
  void on_response(std::uint64_t tag, Response response) override;
  void retry(NodeIndex node);      // its turn has come at a step that was full
  void take_turn(NodeIndex node);  // its sequence's earlier runs have passed a stateful step
  void give_up_turn(NodeIndex node);

  // In place of `start`, for a run that has no caller. The window is for entries that have none.
  void await_entries(std::uint64_t window_us);
  // Resumes the streams that need no longer be paused.
  void update_flow_control();
  // Whether a stream is paused while a step is full.
  bool is_throttled() const { return !paused_.empty() && !blocked_.empty(); }
  // Lets its streams outrun a full step, if that step waits for a paused sender.
  void release_streams(DeadlockSearch& search);
  bool is_reader_stuck(std::uint64_t tag, DeadlockSearch& search) const override;
  // Whether one of its calls of the step can still end.
  bool advances_at(NodeIndex node, DeadlockSearch& search) const;
  void leave_sequence();
  bool is_stuck(DeadlockSearch& search) const;
  // A step at which its turn will never come, for the reason that `Model::is_stuck` gives.
  std::optional<NodeIndex> vain_turn(DeadlockSearch& search) const;
  bool awaits_turn() const { return call_ != nullptr && !out_of_turn_.empty(); }

  CallId id() const { return id_; }
  const Context& context() const { return *context_; }
  bool is_calling_from_line() const { return has_place_ && call_ != nullptr && !steps_.empty(); }
  bool is_fed() const { return is_fed_; }
  bool is_busy() const { return !steps_.empty() || !blocked_.empty(); }
  // How many requests' worth of work it has.
  std::size_t requests() const;
  std::size_t bytes() const { return joins_.bytes() + step_bytes_; }

 private:
  struct Step {
    CallId call = 0;
    std::shared_ptr<Model> model;
    Inherited sent;
    std::size_t bytes = 0;
    Instant started;
    Instant deadline = never;
    std::optional<Response> held{};  // until the node's earlier calls are answered
  };

  static constexpr int tag_shift = 40;
  static std::uint64_t first_tag(NodeIndex node) { return std::uint64_t{node} << tag_shift; }
  static NodeIndex node_of(std::uint64_t tag) { return static_cast<NodeIndex>(tag >> tag_shift); }

  // Firing nodes: run.cpp.
  void yield(NodeIndex source, Packet&& packet);
  void advance();
  void fire(NodeIndex index, bool has_turn = false);
  void act(NodeIndex index);
  void answer(Packets packets);
  void send_answer();
  void finish(Response&& response);
  void stop();
  void conclude();
  void set_active(bool is_active);
  // False if it only waits for other requests, or for pipelines, whose runs speak for themselves.
  bool is_working() const;
  void weigh(std::size_t held);

  // Calling models and hosts: run_steps.cpp.
  void call_model(NodeIndex index, const CallNode& step, Packets packets);
  bool is_asked(const CallbackNode& host, const Packet& packet) const;
  void call(NodeIndex index, std::shared_ptr<Model> model, Request&& request, std::uint16_t format);
  void pass_on(NodeIndex index, const Step& step, Response&& response);
  void fail_step(NodeIndex index, Packet packet);
  void end_at_step(NodeIndex index, Response failure);
  bool is_calling(NodeIndex index) const;
  std::vector<NodeIndex> busy_nodes() const;
  bool end_if_unfit(NodeIndex index, const Signature& signature, const Request& request);
  NodeIndex step_to_blame(NodeIndex index, Status& status) const;

  // Pausing streams: run_streams.cpp.
  void pause_if_due(std::uint64_t tag);
  bool must_pause(NodeIndex stream) const;
  bool feeds_full_step(NodeIndex stream, const auto& counts) const;

  // growth.cpp
  void throttle(NodeIndex index, Request& step) const;

  // Stateful steps: sequences.cpp.
  void join_sequence(std::vector<std::string> outputs);
  bool must_wait_turn(NodeIndex node);
  void pass_turn(NodeIndex node);
  bool needs_no_room(NodeIndex node) const;
  bool is_stuck_before(NodeIndex node, DeadlockSearch& search) const;
  std::vector<bool> nodes_to_come() const;

  // Joins that are not met: run_waiting.cpp.
  void watch(NodeIndex index);
  void on_window_end(NodeIndex index);
  void fire_unmet(NodeIndex index);
  bool awaits_entry() const;
  bool resolve_silence();
  std::optional<NodeIndex> outer_join_to_fire(const Reachability& reachability) const;
  Status silence_status(const Reachability& reachability) const;

  GraphScheduler& graph_scheduler_;
  const Graph& graph_;
  Core& core_;
  CallId id_;
  std::shared_ptr<const Context> context_;
  Call* call_ = nullptr;  // null once answered
  bool is_fed_ = false;
  bool is_stopped_ = false;
  bool is_active_ = false;       // as its origin counts it
  bool was_gathered_ = false;    // its rows went into a batch whose result is another run's
  bool is_in_sequence_ = false;  // it takes turns with that sequence's other runs
  // It was cancelled, or is a START or an END that failed. So a stateful step that it has not
  // called would go on with a gap, or with an earlier sequence's state, or keep its slot.
  bool breaks_sequence_ = false;
  std::set<const Model*> called_;  // of stateful steps
  Joins joins_;
  std::vector<NodeIndex> reached_;       // nodes that may have become able to fire
  std::map<std::uint64_t, Step> steps_;  // open calls by tag: by node, and then in order
  std::size_t step_bytes_ = 0;
  std::set<std::uint64_t> paused_;  // the tags of streams
  bool outruns_steps_ = false;      // a full step does not pause them
  std::uint64_t calls_made_ = 0;
  std::map<NodeIndex, std::uint32_t> visits_;  // kept only under a limit
  std::set<NodeIndex> blocked_;                // steps that could fire, if they were not full
  std::set<NodeIndex> out_of_turn_;            // those of them that wait for an earlier run instead
  std::set<NodeIndex> overdue_;         // and of these, outer joins that wait for no more packets
  std::map<NodeIndex, Timer> windows_;  // of joins that are partly met, and entries not yet fed
  std::optional<Response> answer_;      // unsent, until we know whether it is the last
  Timing timing_;
  std::optional<CompletionTracker::Work> work_;
  Reservation reservation_;
  std::size_t first_reservation_ = 0;  // which covers the request, unless a caller's charge does
  std::size_t request_bytes_ = 0;
  std::size_t made_bytes_ = 0;  // by its steps and entries, in all
  std::size_t growth_ = 0;
  bool has_place_ = false;
};

}  // namespace pyruntime
