// One request's way through a graph. Only leases move: no tensor's bytes are read.
#pragma once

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

  // Each of these three may end the run, which destroys it.
  void start();
  void cancel();
  void on_response(std::uint64_t tag, Response response) override;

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
    NodeIndex node;
    CallId call;  // zero once answered
  };

  void mark_needed(NodeIndex target);
  bool is_requested(const std::string& output) const;
  void yield(NodeIndex source, Tensors tensors, std::uint32_t rows);
  bool can_fire(const Node& node) const;
  template <typename Fit>
  Tensors take_inputs(const Node& node, Fit fit);
  void fire(NodeIndex index);
  void call_step(NodeIndex index, const CallNode& step);
  void answer(const Node& node);
  void fail(const CallNode& step, const Status& status);
  void finish(Response response);
  void end_if_done();

  Router& router_;
  const Graph& graph_;
  Core& core_;
  CallId id_;
  Call* call_;  // null once answered
  std::shared_ptr<const Context> context_;
  std::vector<EdgeState> edges_;
  std::vector<Step> steps_;
  std::size_t open_steps_ = 0;
  Timing timing_;
};

}  // namespace pyruntime
