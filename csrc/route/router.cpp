#include "route/router.h"

namespace pyruntime {

Router::Router(Core& core, std::string name, std::int64_t version, Signature signature, Graph graph)
    : Model(core, std::move(name), version, std::move(signature)),
      graph_(std::move(graph)),
      rooms_(graph_.nodes().size()) {}

bool Router::is_ready() const {
  return std::ranges::all_of(graph_.nodes(), [&](const Node& node) {
    const auto* step = std::get_if<CallNode>(&node.action);
    if (step == nullptr) return true;
    const auto model = core().registry().find(step->model, step->version);
    return model != nullptr && model->is_ready();
  });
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
