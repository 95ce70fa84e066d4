// A graph as a model: any frontend or other graph can call it.
#pragma once

#include <unordered_map>

#include "route/graph.h"
#include "route/run.h"

namespace pyruntime {

class Router final : public Model {
 public:
  Router(Core& core, std::string name, std::int64_t version, Signature signature, Graph graph)
      : Model(core, std::move(name), version, std::move(signature)), graph_(std::move(graph)) {}

  const Graph& graph() const { return graph_; }

  bool is_ready() const override {
    return std::ranges::all_of(graph_.nodes(), [&](const Node& node) {
      const auto* step = std::get_if<CallNode>(&node.action);
      if (step == nullptr) return true;
      const auto model = core().registry().find(step->model, step->version);
      return model != nullptr && model->is_ready();
    });
  }

 private:
  friend class Run;

  void start(Call& call) override {
    runs_.try_emplace(call.id, *this, core(), call).first->second.start();
  }
  void cancel(Call& call) override { runs_.at(call.id).cancel(); }
  void forget(CallId call) { runs_.erase(call); }

  Graph graph_;
  std::unordered_map<CallId, Run> runs_;
};

}  // namespace pyruntime
