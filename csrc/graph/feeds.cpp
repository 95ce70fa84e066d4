// A pipeline can feed its results to the entry nodes of other pipelines. A fed execution has no
// caller, and must join only packets that come from the same client request, or have the same key.
// An `Origin`, which travels in the Context, identifies that request.
#include "base/text.h"
#include "graph/graph_scheduler.h"

namespace pyruntime {

bool GraphScheduler::joins_by_key(const Context& context) const {
  return !context.origin || (graph_.rules().key_window_us != 0 && !context.key.empty());
}

// An origin is identified by its address, which cannot be reused while the execution holds it.
std::string GraphScheduler::key_of(const Context& context) const {
  return joins_by_key(context) ? text("=", context.key)
                               : text("@", reinterpret_cast<std::uintptr_t>(context.origin.get()));
}

void GraphScheduler::feed(NodeIndex entry, Packet packet) {
  invariant(graph_.nodes().at(entry).is<EntryNode>() && graph_.rules().outlives_answer());
  const Context& context = *packet.context;
  invariant(context.origin || !context.key.empty());
  const auto [keyed, is_new] = fed_executions_.try_emplace(key_of(context));
  if (is_new) keyed->second = ++last_fed_id_;
  const CallId id = keyed->second;
  GraphExecution& execution =
      executions_.try_emplace(id, *this, core(), id, packet.context).first->second;
  if (is_new && joins_by_key(context)) {
    execution.await_entries(graph_.rules().key_window_us);
  } else if (is_new) {
    context.origin->fed_executions.emplace(
        std::static_pointer_cast<GraphScheduler>(shared_from_this()), id);
    execution.await_entries(0);
  }
  execution.feed(entry, std::move(packet));
}

void GraphScheduler::on_origin_idle(const Origin& origin) {
  for (const auto& [feeder, execution] : origin.fed_executions) {
    const std::shared_ptr<GraphScheduler> graph = feeder.lock();
    graph->idle_feeds_.push_back(execution);
    graph->core().wake(*graph);
  }
}

// When an execution stops waiting, its outer join may fire and feed a later pipeline. So the most
// upstream one is closed first, and the others when the origin is next idle.
void GraphScheduler::close_idle_feeds() {
  for (const CallId id : std::exchange(idle_feeds_, {})) {
    const auto execution = executions_.find(id);
    if (execution == executions_.end()) continue;
    const Origin& origin = *execution->second.context().origin;
    const auto feeds_this = [&](const auto& other) {
      return other.first.lock().get() != this &&
             std::ranges::count(other.first.lock()->reachable_graphs(), this) != 0;
    };
    if (origin.active_executions == 0 && std::ranges::none_of(origin.fed_executions, feeds_this)) {
      execution->second.close_entries();
    }
  }
}

}  // namespace pyruntime
