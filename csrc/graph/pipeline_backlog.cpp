// The GraphScheduler's handling of its backlog: it keeps those executions alive, and refuses new
// requests while its own backlog, or that of a pipeline that it calls or feeds, is full.

#include "base/text.h"
#include "graph/graph_scheduler.h"

namespace pyruntime {

// This graph, and each with a backlog that one of its requests can add to.
std::vector<GraphScheduler*> GraphScheduler::reachable_graphs() {
  std::vector<GraphScheduler*> found{this};
  const auto add = [&](Model* model) {
    auto* graph = dynamic_cast<GraphScheduler*>(model);
    if (graph != nullptr && std::ranges::count(found, graph) == 0) found.push_back(graph);
  };
  // NOLINTNEXTLINE(modernize-loop-convert): `add` appends to it
  for (std::size_t next = 0; next < found.size(); ++next) {
    const GraphScheduler& graph = *found[next];
    for (const NodeIndex step : graph.pipeline_steps_) add(graph.model_of(step).get());
    for (const auto& feeder : graph.graph_.rules().feeds) add(feeder.get());
  }
  return found;
}

// Only new requests can fill a batch, so those that wait in one must not keep them out.
std::size_t GraphScheduler::calls_in_batches() const {
  std::size_t calls = 0;
  for (const auto& batcher : batchers_) calls += batcher->waiting();
  for (const NodeIndex step : pipeline_steps_) {
    const auto graph = std::dynamic_pointer_cast<GraphScheduler>(model_of(step));
    if (graph) calls += graph->calls_in_batches();
  }
  return calls;
}

bool GraphScheduler::is_full() const {
  const std::size_t most = graph_.rules().max_backlog;
  return most != 0 &&
         (backlog_.is_over_memory_share() ||
          (backlog_.requests() >= most && backlog_.requests() >= most + calls_in_batches()));
}

// Three kinds of call are never refused. A step belongs to a request that has been accepted. The
// source of tracked requests limits their number itself. And an open sequence must be able to end,
// since the backlog may be waiting for that.
bool GraphScheduler::refuse_if_backlog_full(Call& call) {
  const bool has_others = !pipeline_steps_.empty() || !graph_.rules().feeds.empty();
  if (call.request.is_step || !(has_others || is_full())) return false;
  const std::vector<GraphScheduler*> graphs = reachable_graphs();
  const auto found = std::ranges::find_if(graphs, &GraphScheduler::is_full);
  const Context& context = *call.request.context;
  if (found == graphs.end() || context.tracker ||
      (!context.sequence_start && holds(context.sequence_id))) {
    return false;
  }
  const GraphScheduler& full = **found;
  const bool is_by_bytes = full.backlog_.is_over_memory_share();
  if (is_by_bytes) std::ranges::for_each(graphs, &GraphScheduler::send_batches);
  if (context.sequence_start) abandon(context.sequence_id);
  ++refused_;
  const std::string why = text("the server is overloaded: ", full.graph_.rules().kind, " '",
                               full.name(), "' still has steps to run for ", full.backlog_.busy(),
                               " earlier requests; try again later, or raise ",
                               is_by_bytes ? "--max-waiting-bytes" : "--pipeline-max-backlog");
  core().respond(call, {.status = {Code::unavailable, why}});
  return true;
}

void GraphScheduler::update_backlog(GraphExecution& execution) {
  const bool is_busy = execution.is_busy();
  backlog_.set(execution.backlog_entry(),
               {.requests = is_busy ? execution.requests() : 0,
                .bytes = execution.bytes() + request_overhead_bytes,
                .will_end = is_busy || !joins_by_key(execution.context())});
  keep_alive_while_busy();
}

void GraphScheduler::remove_execution(GraphExecution& execution) {
  execution.leave_sequence();
  if (const Context& context = execution.context(); execution.is_fed()) {
    fed_executions_.erase(key_of(context));
    if (!joins_by_key(context))
      context.origin->fed_executions.erase(
          std::static_pointer_cast<GraphScheduler>(shared_from_this()));
  }
  if (graph_.rules().outlives_answer()) {
    backlog_.set(execution.backlog_entry(), {});
    keep_alive_while_busy();
  }
  executions_.erase(execution.id());
}

void GraphScheduler::keep_alive_while_busy() {
  if (backlog_.busy() != 0) {
    if (!self_) self_ = shared_from_this();
  } else if (self_) {
    core().wake(*this);  // which keeps this object alive until the present event is over
    self_.reset();
  }
}

}  // namespace pyruntime
