// One request's way through a graph. Only leases move: no tensor's bytes are read.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "core/core.h"
#include "route/graph.h"

namespace pyruntime {

class Router;

class Run final : public Caller {
 public:
  Run(Router& router, Core& core, Call& call);
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  ~Run() = default;

  // Each of these four may end the run, which destroys it.
  void start();
  void cancel();
  void on_response(std::uint64_t tag, Response response) override;
  void retry(NodeIndex node);  // its turn has come at a step that was full

  void regulate();
  bool is_stuck(Visited& visited) const;

 private:
  // What an edge delivers.
  struct Packet {
    Tensors tensors;
    std::uint32_t rows;  // the producer's batch size; zero if it does not batch
  };
  struct EdgeState {
    bool is_needed = false;
    std::vector<Packet> waiting;
  };
  struct Step {
    CallId call;
    bool is_decoupled;
    std::optional<Response> held{};  // until the node's earlier calls are answered
  };

  void mark_needed(NodeIndex target);
  bool is_requested(const std::string& output) const;
  void yield(NodeIndex source, Tensors tensors, std::uint32_t rows);
  bool can_fire(const Node& node) const;
  template <typename Fit>
  Tensors take_inputs(const Node& node, Fit fit);
  void fire(NodeIndex index, bool has_turn = false);
  void call_step(NodeIndex index, const CallNode& step);
  void pass_on(NodeIndex node, Response response);
  void answer(const Node& node);
  void send_answer();
  void fail(const CallNode& step, const Status& status);
  void finish(Response response);
  void conclude();

  Router& router_;
  const Graph& graph_;
  Core& core_;
  CallId id_;
  Call* call_;  // null once answered
  std::vector<EdgeState> edges_;
  std::map<std::uint64_t, Step> steps_;  // open calls by tag: by node, and then in order
  std::uint64_t calls_made_ = 0;
  std::set<NodeIndex> blocked_;     // steps that could fire, if they were not full
  std::optional<Response> answer_;  // unsent, until we know whether it is the last
  Timing timing_;
};

}  // namespace pyruntime
