#include "route/router.h"

#include <algorithm>
#include <numeric>

#include "core/text.h"
#include "route/paths.h"

namespace pyruntime {
namespace {

// SplitMix64.
std::uint64_t next_random(std::uint64_t& state) {
  std::uint64_t bits = state += 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

// A context that has no key is known by its address, which its run keeps from being reused.
std::string key_of(const Context& context) {
  return context.key.empty() ? text("@", reinterpret_cast<std::uintptr_t>(&context))
                             : text("=", context.key);
}

}  // namespace

Router::Router(Core& core, std::string name, std::int64_t version, Signature signature, Graph graph,
               std::uint64_t seed)
    : Model(core, std::move(name), version, std::move(signature)),
      graph_(std::move(graph)),
      states_(graph_.nodes().size()),
      delays_answer_(awaited_nodes(graph_, Awaited::perhaps)),
      has_entries_(std::ranges::any_of(graph_.nodes(), &Node::is<EntryNode>)),
      random_(seed),
      backlog_(graph_.rules().max_backlog) {
  find_host_readers();
  if (!states_[Graph::input].feeds_gather) take_device_tensors();
}

void Router::find_host_readers() {
  const std::vector<Node>& nodes = graph_.nodes();
  std::vector<NodeIndex> readers;
  for (NodeIndex index = 0; index < nodes.size(); ++index) {
    if (nodes[index].is<GatherNode>()) readers.push_back(index);
    states_[index].only_answers = std::ranges::all_of(nodes[index].outgoing, [&](EdgeIndex edge) {
      return nodes[graph_.edges()[edge].target].is<OutputNode>();
    });
  }
  // Back from each gather, through the nodes that pass tensors on.
  while (!readers.empty()) {
    const Node& reader = nodes[readers.back()];
    readers.pop_back();
    for (const EdgeIndex edge : reader.incoming) {
      const NodeIndex source = graph_.edges()[edge].source;
      const bool is_new = !std::exchange(states_[source].feeds_gather, true);
      if (is_new && !nodes[source].is<CallNode>()) readers.push_back(source);
    }
  }
}

// A last step whose outputs go to the host copies them itself, which saves a hop to the mover.
bool Router::takes_device_outputs(NodeIndex step, const Call* caller) const {
  const NodeState& state = states_[step];
  return !state.feeds_gather &&
         (!state.only_answers || caller == nullptr || caller->request.wants_device_outputs());
}

void Router::bind_steps() {
  for (NodeIndex index = 0; index < states_.size(); ++index) {
    if (graph_.nodes()[index].is<CallNode>()) states_[index].bound = callee(index);
  }
  is_bound_ = true;
  stateful_ = StatefulSteps::of(graph_, [this](NodeIndex step) { return callee(step); });
}

bool Router::may_be_stuck(Visited& visited) const {
  return calls_unbound_ || visited.is_stuck(&states_, [&] {
    return std::ranges::any_of(states_, [&](const NodeState& state) {
      return state.open_calls != 0 && state.bound && state.bound->may_be_stuck(visited);
    });
  });
}

std::shared_ptr<Model> Router::callee(NodeIndex step) const {
  if (is_bound_) return states_[step].bound;
  const auto& call = std::get<CallNode>(graph_.nodes()[step].action);
  return core().registry().find(call.model, call.version);
}

bool Router::is_ready() const {
  for (NodeIndex index = 0; index < graph_.nodes().size(); ++index) {
    if (!graph_.nodes()[index].is<CallNode>()) continue;
    const auto model = callee(index);
    if (model == nullptr || !model->is_ready()) return false;
  }
  return true;
}

std::shared_ptr<const Labels> Router::labels(std::string_view output) const {
  if (auto own = Model::labels(output)) return own;
  const std::vector<Node>& nodes = graph_.nodes();
  for (const Edge& edge : graph_.edges()) {
    if (!nodes[edge.target].is<OutputNode>()) continue;
    const auto tensor = std::ranges::find(edge.tensors, output, &Rename::to);
    if (tensor == edge.tensors.end() || !nodes[edge.source].is<CallNode>()) continue;
    const auto model = callee(edge.source);
    return model == nullptr ? nullptr : model->labels(tensor->from);
  }
  return nullptr;
}

void Router::start(Call& call) {
  const bool has_place = takes_place_in_line(call);
  if (!has_place || (line_.size() == 0 && has_room_for_run())) return begin(call, has_place);
  line_.add(call);
  core().wake(*this);
}

// Only a client's call, and only where no run can need a later one in order to end.
bool Router::takes_place_in_line(const Call& call) const {
  return call.request.charge.bytes() != 0 && !is_stateful() && !signature().is_decoupled &&
         !has_entries_;
}

bool Router::has_room_for_run() {
  if (!line_.is_tried() && !trial_.is_set()) {
    trial_.set(core().timers(), core().now() + Line::trial, [this] {
      line_.end_trial();
      core().wake(*this);
    });
  }
  return line_.lets_run(allowance()->room()) && !allowance()->must_hold_back();
}

void Router::begin(Call& call, bool has_place) {
  if (has_place) line_.on_begin();
  runs_.try_emplace(call.id, *this, core(), call.id, call.request.context)
      .first->second.start(call, has_place);
}

void Router::cancel(Call& call) {
  if (!line_.remove(call.id)) return runs_.at(call.id).cancel();
  core().respond(call, {.status = {Code::cancelled, "the request was cancelled"}});
}

void Router::feed(NodeIndex entry, Packet packet) {
  invariant(graph_.nodes().at(entry).is<EntryNode>() && graph_.rules().outlives_answer());
  std::string key = key_of(*packet.context);
  const auto open = fed_runs_.find(key);
  const bool is_repeat = open != fed_runs_.end() && !runs_.at(open->second).awaits(entry);
  if (is_repeat && !make_room(packet.bytes()) && !is_watched(*packet.context)) {
    ++dropped_;
    return;
  }
  const auto [keyed, is_new] = fed_runs_.try_emplace(std::move(key));
  if (is_new) keyed->second = ++last_fed_run_;
  const CallId id = keyed->second;
  Run& run = runs_.try_emplace(id, *this, core(), id, packet.context).first->second;
  if (is_new) run.await_entries();
  run.feed(entry, std::move(packet));
}

bool Router::has_room(NodeIndex step) const {
  const std::uint32_t most = graph_.rules().max_calls_per_step;
  return most == 0 || (states_[step].open_calls < most && states_[step].waiting.empty());
}

void Router::free_room(NodeIndex step) {
  --states_[step].open_calls;
  if (!states_[step].waiting.empty()) core().wake(*this);
}

void Router::dispatch() {
  while (line_.size() != 0 && has_room_for_run()) begin(line_.take(), true);
  give_turns();
  break_deadlock();
  for (NodeIndex step = 0; step < states_.size(); ++step) {
    NodeState& state = states_[step];
    while (!state.waiting.empty() && state.open_calls < graph_.rules().max_calls_per_step) {
      const auto run = runs_.find(state.waiting.front());
      state.waiting.pop_front();
      if (run != runs_.end()) run->second.retry(step);
    }
  }
}

std::uint32_t Router::draw(const SplitNode& split) {
  const auto total = std::accumulate(split.weights.begin(), split.weights.end(), std::uint64_t{0});
  invariant(total != 0);
  std::uint32_t port = 0;
  for (std::uint64_t lot = next_random(random_) % total; lot >= split.weights[port]; ++port) {
    lot -= split.weights[port];
  }
  return port;
}

std::optional<Packet> Router::gather(NodeIndex node, const GatherNode& rule, Packet packet) {
  std::unique_ptr<Gatherer>& gatherer = states_[node].gatherer;
  if (!gatherer) gatherer = std::make_unique<Gatherer>();
  return gatherer->add(std::move(packet), rule.rows, dropped_);
}

void Router::count(NodeIndex node, const Status& status, Duration took) {
  NodeStatistics& tallies = states_[node].statistics;
  if (status.ok()) return tallies.success.observe(took, core().now());
  tallies.failure.add(took);
  if (status.code == Code::cancelled) ++tallies.cancels;
}

// An idle run makes way for a newcomer. A busy one does not, or under overload none would finish.
bool Router::make_room(std::size_t bytes) {
  while (!backlog_.has_room(bytes)) {
    const std::optional<CallId> idle = backlog_.oldest_idle();
    if (!idle) return false;
    ++dropped_;
    forget(runs_.at(*idle));
  }
  return true;
}

bool Router::keep(const Run& run) {
  if (!backlog_.contains(run.id())) {
    const std::size_t bytes = run.bytes();
    if (!make_room(bytes) && !is_watched(run.context())) {
      ++dropped_;
      return false;
    }
    backlog_.add(run.id(), bytes);
  } else if (run.is_fed()) {
    backlog_.resize(run.id(), run.requests(), run.bytes());
  }
  backlog_.set_idle(run.id(), !run.is_busy());
  if (watchlist_) report(run, run.is_busy() && is_watched(run.context()));
  stay_while_busy();
  return true;
}

void Router::forget(Run& run) {
  run.leave_sequence();
  const CallId id = run.id();
  if (graph_.rules().outlives_answer()) {
    if (run.is_fed()) fed_runs_.erase(key_of(run.context()));
    backlog_.remove(id);
    if (watchlist_) report(run, false);
    stay_while_busy();
  }
  runs_.erase(id);
}

void Router::report(const Run& run, bool is_awaited) {
  if (is_awaited) {
    if (awaited_.insert(run.id()).second) watchlist_->begin_work(run.context().key);
  } else if (awaited_.erase(run.id()) != 0) {
    watchlist_->end_work(run.context().key);
  }
}

void Router::stay_while_busy() {
  if (backlog_.busy() != 0) {
    if (!self_) self_ = shared_from_this();
  } else if (self_) {
    core().wake(*this);  // which keeps this router until the present event is over
    self_.reset();
  }
}

}  // namespace pyruntime
