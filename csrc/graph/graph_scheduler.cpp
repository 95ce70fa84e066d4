#include "graph/graph_scheduler.h"

#include "base/text.h"
#include "graph/graph.h"

namespace pyruntime {

GraphScheduler::GraphScheduler(Core& core, std::string name, std::int64_t version,
                               Signature signature, Graph graph, std::uint64_t seed)
    : Model(core, std::move(name), version, std::move(signature)),
      graph_(std::move(graph)),
      states_(graph_.nodes().size()),
      delays_answer_(awaited_nodes(graph_, Awaited::perhaps)),
      random_(seed) {
  take_device_tensors();
  const std::vector<Node>& nodes = graph_.nodes();
  for (NodeIndex index = 0; index < nodes.size(); ++index) {
    const Node& node = nodes[index];
    states_[index].feeds_only_outputs = std::ranges::all_of(node.outgoing, [&](EdgeIndex edge) {
      return nodes[graph_.edges()[edge].target].is<OutputNode>();
    });
    states_[index].growth.scheduler = this;
    if (node.batching.rows == 0) continue;
    states_[index].batcher = batchers_.emplace_back(std::make_shared<StepBatcher>(core, node));
  }
  if (!graph_.entries().empty())
    pipeline_steps_ = graph_.steps();  // any of them, until it is bound
}

// A last step whose outputs go to host memory copies them itself, which spares the copy worker.
bool GraphScheduler::takes_device_outputs(NodeIndex step, const Call* caller) const {
  return !states_[step].feeds_only_outputs || caller == nullptr ||
         caller->request.wants_device_outputs();
}

void GraphScheduler::bind_steps() {
  pipeline_steps_.clear();
  stateful_ = {};
  std::vector<NodeIndex> streams;
  for (const NodeIndex step : graph_.steps()) {
    NodeState& state = states_[step];
    state.bound = model_of(step);
    if (state.bound == nullptr) continue;
    if (state.bound->is_stateful()) stateful_.nodes.push_back(step);
    if (state.bound->signature().is_decoupled) streams.push_back(step);
    const auto* inner = dynamic_cast<const GraphScheduler*>(state.bound.get());
    if (inner == nullptr) continue;
    state.growth.has_grown = true;  // a call to it cannot wait once it has begun
    if (inner->graph_.rules().outlives_answer() || !inner->pipeline_steps_.empty()) {
      pipeline_steps_.push_back(step);
      may_feed_others_ = may_feed_others_ || inner->may_feed_others_;
    }
  }
  is_bound_ = true;
  stateful_.derive(graph_, streams);
}

bool GraphScheduler::may_be_stuck(DeadlockSearch& search) const {
  return calls_unbound_ || search.is_stuck(&states_, [&] {
    return std::ranges::any_of(states_, [&](const NodeState& state) {
      return state.open_calls != 0 && state.bound && state.bound->may_be_stuck(search);
    });
  });
}

std::shared_ptr<Model> GraphScheduler::model_of(NodeIndex step) const {
  if (is_bound_) return states_[step].bound;
  const auto& call = std::get<CallNode>(graph_.nodes()[step].action);
  return core().registry().find(call.model, call.version);
}

bool GraphScheduler::is_ready() const {
  return std::ranges::all_of(graph_.steps(), [&](NodeIndex step) {
    const auto model = model_of(step);
    return model != nullptr && model->is_ready();
  });
}

void GraphScheduler::filter_headers(Headers& headers) const {
  if (const auto& admits = graph_.rules().admits_header) {
    std::erase_if(headers, [&](const auto& header) { return !admits(header.first); });
  }
}

std::shared_ptr<const Labels> GraphScheduler::labels(std::string_view output) const {
  if (auto own = Model::labels(output)) return own;
  const std::vector<Node>& nodes = graph_.nodes();
  for (const Edge& edge : graph_.edges()) {
    if (!nodes[edge.target].is<OutputNode>()) continue;
    const auto tensor = std::ranges::find(edge.tensors, output, &Rename::to);
    if (tensor == edge.tensors.end() || !nodes[edge.source].is<CallNode>()) continue;
    const auto model = model_of(edge.source);
    return model == nullptr ? nullptr : model->labels(tensor->from);
  }
  return nullptr;
}

void GraphScheduler::start(Call& call) {
  if (may_feed_others_ && !call.request.context->origin) {
    edit(call.request.context).origin = std::make_shared<Origin>();
    if (call.request.packet) call.request.packet->context = call.request.context;
  }
  const bool needs_admission = goes_through_admission(call);
  if (!needs_admission ||
      (waiting() == 0 && !ThrottledCalls::must_wait(call) && may_start_execution())) {
    return begin(call, needs_admission);
  }
  admission_queue_.add(call);
  core().wake(*this);
}

// Only a client's call, or a step of one, may be made to wait. Even then, no execution of the graph
// may depend on a later one in order to end.
bool GraphScheduler::goes_through_admission(const Call& call) const {
  return (call.request.reservation.bytes() != 0 || call.request.throttle) && !is_stateful() &&
         !signature().is_decoupled && graph_.entries().empty();
}

bool GraphScheduler::may_start_execution() {
  if (!admission_queue_.has_estimate() && !warmup_timer_.is_set()) {
    warmup_timer_.set(core().timers(), core().now() + AdmissionQueue::warmup, [this] {
      admission_queue_.end_warmup();
      core().wake(*this);
    });
  }
  return admission_queue_.may_start(model_quota()->capacity_for_requests()) &&
         !model_quota()->must_pause_model();
}

void GraphScheduler::begin(Call& call, bool needs_admission) {
  if (refuse_if_backlog_full(call)) return;
  if (needs_admission) admission_queue_.on_begin();
  executions_.try_emplace(call.id, *this, core(), call.id, call.request.context)
      .first->second.start(call, needs_admission);
}

void GraphScheduler::cancel(Call& call) {
  if (!admission_queue_.remove(call.id) && !throttled_.erase(call))
    return executions_.at(call.id).cancel();
  core().respond(call, cancelled_response());
}

bool GraphScheduler::step_has_capacity(NodeIndex step) const {
  const std::uint32_t most = graph_.rules().max_calls_per_step;
  return most == 0 || (states_[step].open_calls < most && states_[step].waiting.empty());
}

void GraphScheduler::on_step_call_end(NodeIndex step) {
  --states_[step].open_calls;
  if (!states_[step].waiting.empty()) core().wake(*this);
}

void GraphScheduler::dispatch() {
  throttled_.release([this](Call& call) { admission_queue_.add(call); });
  while (admission_queue_.size() != 0 && may_start_execution()) {
    Call& call = admission_queue_.take();
    if (ThrottledCalls::must_wait(call)) {
      throttled_.add(call);
    } else {
      begin(call, true);
    }
  }
  close_idle_feeds();
  resume_unblocked();
  break_deadlock();
  for (NodeIndex step = 0; step < states_.size(); ++step) {
    NodeState& state = states_[step];
    while (!state.waiting.empty() && state.open_calls < graph_.rules().max_calls_per_step) {
      const auto execution = executions_.find(state.waiting.front());
      state.waiting.pop_front();
      if (execution != executions_.end()) execution->second.on_step_capacity(step);
    }
  }
}

std::uint32_t GraphScheduler::choose_port(const SplitNode& split) {
  const auto total = std::accumulate(split.weights.begin(), split.weights.end(), std::uint64_t{0});
  invariant(total != 0);
  std::uint32_t port = 0;
  for (std::uint64_t draw = random_() % total; draw >= split.weights[port]; ++port) {
    draw -= split.weights[port];
  }
  return port;
}

void GraphScheduler::record_firing(NodeIndex node, const Status& status, Duration took) {
  NodeStatistics& counters = states_[node].statistics;
  if (status.ok()) return counters.success.observe(took, core().now());
  counters.failure.add(took);
  counters.last_error.note(status);
  if (status.code == Code::cancelled) ++counters.cancels;
}

}  // namespace pyruntime
