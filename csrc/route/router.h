// A graph as a model: any frontend or other graph can call it.
#pragma once

#include <deque>
#include <unordered_map>

#include "route/graph.h"
#include "route/run.h"

namespace pyruntime {

class Router final : public Model {
 public:
  Router(Core& core, std::string name, std::int64_t version, Signature signature, Graph graph);

  const Graph& graph() const { return graph_; }
  bool is_ready() const override;
  // Its own, or else those of the step that makes the output.
  std::shared_ptr<const Labels> labels(std::string_view output) const override;
  // From now on, calls the models that the steps name now, whatever is published later.
  void bind_steps();

 private:
  friend class Run;

  // One step's share of the graph's `max_calls_per_step`.
  struct Room {
    std::uint32_t taken = 0;
    std::deque<CallId> waiting;  // runs, of which some may have ended
  };

  void start(Call& call) override;
  void cancel(Call& call) override { runs_.at(call.id).cancel(); }
  void regulate(Call& call) override { runs_.at(call.id).regulate(); }
  bool is_stuck(const Call& call, Visited& visited) const override {
    return runs_.at(call.id).is_stuck(visited);
  }
  void dispatch() override;

  // Null if the step's model is not loaded.
  std::shared_ptr<Model> callee(NodeIndex step) const;
  void forget(CallId run) { runs_.erase(run); }
  bool has_room(NodeIndex step) const;
  void wait_for_room(NodeIndex step, CallId run) { rooms_[step].waiting.push_back(run); }
  void take_room(NodeIndex step) { ++rooms_[step].taken; }
  void free_room(NodeIndex step);

  Graph graph_;
  std::vector<std::shared_ptr<Model>> bound_;  // by node; empty until `bind_steps`
  std::vector<Room> rooms_;
  std::unordered_map<CallId, Run> runs_;
};

}  // namespace pyruntime
