// What a router does with runs that have no caller: keeping them, refusing new requests while they
// are too many, and joining what other pipelines feed it.
#include <algorithm>

#include "base/text.h"
#include "graph/graph_scheduler.h"
#include "graph/origin.h"

namespace pyruntime {

// This graph, and each with a backlog that one of its requests can add to.
std::vector<GraphScheduler*> GraphScheduler::reach() {
  std::vector<GraphScheduler*> found{this};
  const auto add = [&](Model* model) {
    auto* graph = dynamic_cast<GraphScheduler*>(model);
    if (graph != nullptr && std::ranges::count(found, graph) == 0) found.push_back(graph);
  };
  // NOLINTNEXTLINE(modernize-loop-convert): `add` appends to it
  for (std::size_t next = 0; next < found.size(); ++next) {
    const GraphScheduler& graph = *found[next];
    for (const NodeIndex step : graph.pipeline_steps_) add(graph.callee(step).get());
    for (const auto& feeder : graph.graph_.rules().feeds) add(feeder.get());
  }
  return found;
}

// Only new requests can fill a batch, so those that wait in one must not keep them out.
std::size_t GraphScheduler::calls_in_batches() const {
  std::size_t calls = 0;
  for (const NodeState& state : states_) calls += state.batcher ? state.batcher->waiting() : 0;
  for (const NodeIndex step : pipeline_steps_) {
    const auto graph = std::dynamic_pointer_cast<GraphScheduler>(callee(step));
    if (graph) calls += graph->calls_in_batches();
  }
  return calls;
}

bool GraphScheduler::is_full() const {
  const std::size_t most = graph_.rules().max_backlog;
  return most != 0 &&
         (backlog_.holds_too_much() ||
          (backlog_.requests() >= most && backlog_.requests() >= most + calls_in_batches()));
}

// A step belongs to a request that has been accepted, and whoever holds receipts bounds their
// number. An open sequence must be able to end, which may be what the backlog waits for.
bool GraphScheduler::refuses(Call& call) {
  const bool has_others = !pipeline_steps_.empty() || !graph_.rules().feeds.empty();
  if (call.request.is_step || !(has_others || is_full())) return false;
  const std::vector<GraphScheduler*> graphs = reach();
  const auto found = std::ranges::find_if(graphs, &GraphScheduler::is_full);
  const Context& context = *call.request.context;
  if (found == graphs.end() || context.tracker ||
      (!context.sequence_start && holds(context.sequence_id))) {
    return false;
  }
  const GraphScheduler& full = **found;
  const bool is_by_bytes = full.backlog_.holds_too_much();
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

void GraphScheduler::send_batches() {
  for (const NodeState& state : states_) {
    if (state.batcher) state.batcher->send_all();
  }
}

void GraphScheduler::on_retire() {
  for (const NodeState& state : states_) {
    if (state.batcher) state.batcher->retire();
  }
}

void GraphScheduler::keep(const GraphExecution& run) {
  const bool is_busy = run.is_busy();
  backlog_.set(run.id(), {.requests = is_busy ? run.requests() : 0,
                          .bytes = run.bytes() + request_overhead_bytes,
                          .will_end = is_busy || !joins_by_key(run.context())});
  stay_while_busy();
}

void GraphScheduler::forget(GraphExecution& run) {
  run.leave_sequence();
  const CallId id = run.id();
  if (graph_.rules().outlives_answer()) {
    if (run.is_fed()) {
      fed_runs_.erase(key_of(run.context()));
      if (!joins_by_key(run.context())) {
        run.context().origin->fed_runs.erase(
            std::static_pointer_cast<GraphScheduler>(shared_from_this()));
      }
    }
    backlog_.remove(id);
    stay_while_busy();
  }
  runs_.erase(id);
}

void GraphScheduler::stay_while_busy() {
  if (backlog_.busy() != 0) {
    if (!self_) self_ = shared_from_this();
  } else if (self_) {
    core().wake(*this);  // which keeps this router until the present event is over
    self_.reset();
  }
}

bool GraphScheduler::joins_by_key(const Context& context) const {
  return !context.origin || (graph_.rules().key_window_us != 0 && !context.key.empty());
}

// An origin is known by its address, which its run keeps from being reused.
std::string GraphScheduler::key_of(const Context& context) const {
  return joins_by_key(context) ? text("=", context.key)
                               : text("@", reinterpret_cast<std::uintptr_t>(context.origin.get()));
}

void GraphScheduler::feed(NodeIndex entry, Packet packet) {
  invariant(graph_.nodes().at(entry).is<EntryNode>() && graph_.rules().outlives_answer());
  const Context& context = *packet.context;
  invariant(context.origin || !context.key.empty());
  const auto [keyed, is_new] = fed_runs_.try_emplace(key_of(context));
  if (is_new) keyed->second = ++last_fed_run_;
  const CallId id = keyed->second;
  GraphExecution& run = runs_.try_emplace(id, *this, core(), id, packet.context).first->second;
  if (is_new && joins_by_key(context)) {
    run.await_entries(graph_.rules().key_window_us);
  } else if (is_new) {
    context.origin->fed_runs.emplace(std::static_pointer_cast<GraphScheduler>(shared_from_this()),
                                     id);
    run.await_entries(0);
  }
  run.feed(entry, std::move(packet));
}

void GraphScheduler::on_quiet(const Origin& origin) {
  for (const auto& [feeder, run] : origin.fed_runs) {
    const std::shared_ptr<GraphScheduler> graph = feeder.lock();
    graph->quiet_runs_.push_back(run);
    graph->core().wake(*graph);
  }
}

// A run's outer join may still fire, and feed a later pipeline. So the earliest gives up first,
// and its origin is then quiet again.
void GraphScheduler::close_quiet_runs() {
  for (const CallId id : std::exchange(quiet_runs_, {})) {
    const auto run = runs_.find(id);
    if (run == runs_.end()) continue;
    const Origin& origin = *run->second.context().origin;
    const auto feeds_this = [&](const auto& other) {
      return other.first.lock().get() != this &&
             std::ranges::count(other.first.lock()->reach(), this) != 0;
    };
    if (origin.active_runs == 0 && std::ranges::none_of(origin.fed_runs, feeds_this)) {
      run->second.close_entries();
    }
  }
}

}  // namespace pyruntime
