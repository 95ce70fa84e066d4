#include "route/router.h"

namespace pyruntime {
namespace {

bool is_call(const Node& node) { return std::holds_alternative<CallNode>(node.action); }

}  // namespace

Router::Router(Core& core, std::string name, std::int64_t version, Signature signature, Graph graph)
    : Model(core, std::move(name), version, std::move(signature)),
      graph_(std::move(graph)),
      rooms_(graph_.nodes().size()) {}

void Router::bind_steps() {
  std::vector<std::shared_ptr<Model>> bound(graph_.nodes().size());
  for (NodeIndex index = 0; index < bound.size(); ++index) {
    if (is_call(graph_.nodes()[index])) bound[index] = callee(index);
  }
  bound_ = std::move(bound);
}

std::shared_ptr<Model> Router::callee(NodeIndex step) const {
  if (!bound_.empty()) return bound_[step];
  const auto& call = std::get<CallNode>(graph_.nodes()[step].action);
  return core().registry().find(call.model, call.version);
}

bool Router::is_ready() const {
  for (NodeIndex index = 0; index < graph_.nodes().size(); ++index) {
    if (!is_call(graph_.nodes()[index])) continue;
    const auto model = callee(index);
    if (model == nullptr || !model->is_ready()) return false;
  }
  return true;
}

std::shared_ptr<const Labels> Router::labels(std::string_view output) const {
  if (auto own = Model::labels(output)) return own;
  const std::vector<Node>& nodes = graph_.nodes();
  for (const Edge& edge : graph_.edges()) {
    if (!std::holds_alternative<OutputNode>(nodes[edge.target].action)) continue;
    const auto tensor = std::ranges::find(edge.tensors, output, &Rename::to);
    if (tensor == edge.tensors.end() || !is_call(nodes[edge.source])) continue;
    const auto model = callee(edge.source);
    return model == nullptr ? nullptr : model->labels(tensor->from);
  }
  return nullptr;
}

void Router::start(Call& call) {
  runs_.try_emplace(call.id, *this, core(), call).first->second.start();
}

bool Router::has_room(NodeIndex step) const {
  const std::uint32_t most = graph_.max_calls_per_step();
  return most == 0 || (rooms_[step].taken < most && rooms_[step].waiting.empty());
}

void Router::free_room(NodeIndex step) {
  --rooms_[step].taken;
  if (!rooms_[step].waiting.empty()) core().wake(*this);
}

void Router::dispatch() {
  for (NodeIndex step = 0; step < rooms_.size(); ++step) {
    Room& room = rooms_[step];
    while (!room.waiting.empty() && room.taken < graph_.max_calls_per_step()) {
      const auto run = runs_.find(room.waiting.front());
      room.waiting.pop_front();
      if (run != runs_.end()) run->second.retry(step);
    }
  }
}

}  // namespace pyruntime
