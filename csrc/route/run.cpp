#include "route/run.h"

#include <algorithm>

#include "core/text.h"
#include "route/router.h"

namespace pyruntime {
namespace {

// Between a model that batches and one that does not, a batch dimension of one is added or removed
// if that is what makes the tensor fit.
void fit_batch(Shape& shape, std::uint32_t rows, const Shape& dims, bool batches) {
  if (batches && rows == 0 && fits(shape, dims)) {
    shape.insert(shape.begin(), 1);
  } else if (!batches && rows == 1 && !shape.empty() && shape[0] == 1 && !fits(shape, dims)) {
    shape.erase(shape.begin());
  }
}

bool is_output(const Node& node) { return std::holds_alternative<OutputNode>(node.action); }

constexpr int tag_shift = 40;

std::uint64_t first_tag(NodeIndex node) { return std::uint64_t{node} << tag_shift; }
NodeIndex node_of(std::uint64_t tag) { return static_cast<NodeIndex>(tag >> tag_shift); }

}  // namespace

Run::Run(Router& router, Core& core, Call& call)
    : router_(router),
      graph_(router.graph()),
      core_(core),
      id_(call.id),
      call_(&call),
      edges_(graph_.edges().size()) {}

void Run::start() {
  for (NodeIndex index = 0; index < graph_.nodes().size(); ++index) {
    if (is_output(graph_.nodes()[index])) mark_needed(index);
  }
  yield(Graph::input, std::move(call_->request.inputs), call_->rows);
  conclude();
}

// Walks back from the requested outputs. A step that leads to none of them never fires.
void Run::mark_needed(NodeIndex target) {
  const Node& node = graph_.nodes()[target];
  for (const EdgeIndex index : node.incoming) {
    const Edge& edge = graph_.edges()[index];
    const auto is_wanted = [&](const Rename& tensor) { return is_requested(tensor.to); };
    if (is_output(node) && std::ranges::none_of(edge.tensors, is_wanted)) continue;
    if (std::exchange(edges_[index].is_needed, true)) return;
    mark_needed(edge.source);
  }
}

bool Run::is_requested(const std::string& output) const {
  return std::ranges::count(call_->request.outputs, output) != 0;
}

void Run::yield(NodeIndex source, Tensors tensors, std::uint32_t rows) {
  const std::vector<EdgeIndex>& outgoing = graph_.nodes()[source].outgoing;
  for (const EdgeIndex index : outgoing) {
    if (!edges_[index].is_needed) continue;
    const Edge& edge = graph_.edges()[index];
    const bool answers = is_output(graph_.nodes()[edge.target]);
    Packet& packet = edges_[index].waiting.emplace_back(Packet{{}, rows});
    for (const Rename& rename : edge.tensors) {
      if (answers && !is_requested(rename.to)) continue;
      const auto found = std::ranges::find(tensors, rename.from, &Tensor::name);
      if (found != tensors.end()) packet.tensors.emplace_back(found->share()).name = rename.to;
    }
  }
  tensors.clear();  // so that a tensor with one reader is that reader's alone
  for (const EdgeIndex index : outgoing) {
    if (edges_[index].is_needed) fire(graph_.edges()[index].target);
  }
}

bool Run::can_fire(const Node& node) const {
  return std::ranges::none_of(node.incoming, [&](EdgeIndex index) {
    return edges_[index].is_needed && edges_[index].waiting.empty();
  });
}

// Joins the oldest packet of each edge. `fit` sees each tensor with its producer's batch size.
template <typename Fit>
Tensors Run::take_inputs(const Node& node, Fit fit) {
  Tensors joined;
  for (const EdgeIndex index : node.incoming) {
    if (!edges_[index].is_needed) continue;
    std::vector<Packet>& waiting = edges_[index].waiting;
    for (Tensor& tensor : waiting.front().tensors) {
      fit(tensor, waiting.front().rows);
      joined.push_back(std::move(tensor));
    }
    waiting.erase(waiting.begin());
  }
  return joined;
}

void Run::fire(NodeIndex index, bool has_turn) {
  const Node& node = graph_.nodes()[index];
  while (call_ != nullptr && can_fire(node) && !blocked_.contains(index)) {
    const auto* step = std::get_if<CallNode>(&node.action);
    if (step == nullptr) {
      answer(node);
    } else if (std::exchange(has_turn, false) || router_.has_room(index)) {
      call_step(index, *step);
    } else {
      blocked_.insert(index);
      router_.wait_for_room(index, id_);
      regulate();
    }
  }
}

void Run::retry(NodeIndex node) {
  blocked_.erase(node);
  fire(node, true);
  regulate();
  conclude();
}

// A stream is paused if our caller has no room, or if a step after it is full.
void Run::regulate() {
  for (const auto& [tag, step] : steps_) {
    if (!step.is_decoupled) continue;
    const bool feeds_full_step = !blocked_.empty() && node_of(tag) < *blocked_.rbegin();
    core_.set_paused(step.call, call_->is_paused || feeds_full_step);
  }
}

bool Run::is_stuck(Visited& visited) const {
  return std::ranges::any_of(steps_,
                             [&](auto& open) { return core_.is_stuck(open.second.call, visited); });
}

void Run::call_step(NodeIndex index, const CallNode& step) {
  std::shared_ptr<Model> model = router_.callee(index);
  if (model == nullptr) return fail(step, {Code::unavailable, "its model is not loaded"});
  const Signature& signature = model->signature();
  Tensors inputs = take_inputs(graph_.nodes()[index], [&](Tensor& tensor, std::uint32_t rows) {
    if (const TensorSpec* spec = signature.input(tensor.name)) {
      fit_batch(tensor.shape, rows, spec->dims, signature.batches());
    }
  });
  const Request& own = call_->request;
  Request request{own.context, std::move(inputs), step.outputs, own.trace, id_, own.blocks_worker};
  const bool is_decoupled = signature.is_decoupled;
  const std::uint64_t tag = first_tag(index) + calls_made_++;
  router_.take_room(index);
  steps_.emplace(
      tag, Step{core_.submit(std::move(model), std::move(request), *this, tag), is_decoupled});
  if (is_decoupled) regulate();
}

void Run::answer(const Node& node) {
  const Signature& signature = router_.signature();
  Tensors outputs = take_inputs(node, [&](Tensor& tensor, std::uint32_t rows) {
    const TensorSpec& spec = *signature.output(tensor.name);
    fit_batch(tensor.shape, rows, spec.reshape ? *spec.reshape : spec.dims, call_->rows != 0);
  });
  // In the order declared, whichever step ended first.
  std::ranges::sort(outputs, {}, [&](auto& tensor) { return signature.output(tensor.name); });
  Response response{.outputs = std::move(outputs), .timing = timing_};
  if (!signature.is_decoupled) return finish(std::move(response));
  send_answer();
  response.is_final = false;
  answer_ = std::move(response);
}

void Run::send_answer() {
  if (answer_) core_.respond(*call_, std::move(*answer_));
  answer_.reset();
}

void Run::on_response(std::uint64_t tag, Response response) {
  const NodeIndex node = node_of(tag);
  Step& step = steps_.at(tag);
  if (!response.status.ok()) {
    fail(std::get<CallNode>(graph_.nodes()[node].action), response.status);
  } else if (step.is_decoupled) {
    if (response.is_final) {
      steps_.erase(tag);
      router_.free_room(node);
    }
    pass_on(node, std::move(response));
  } else {
    // A step after a stream keeps the stream's order, so that a join pairs what belongs together.
    step.held = std::move(response);
    for (;;) {
      const auto oldest = steps_.lower_bound(first_tag(node));
      if (oldest == steps_.end() || node_of(oldest->first) != node) break;
      std::optional<Response> ready = std::move(oldest->second.held);
      if (!ready) break;
      steps_.erase(oldest);
      router_.free_room(node);
      pass_on(node, std::move(*ready));
    }
  }
  conclude();
}

void Run::pass_on(NodeIndex node, Response response) {
  if (response.is_final) {
    timing_ += response.timing;
    timing_.queue = {};  // a graph has no queue of its own
  }
  if (!response.is_empty) yield(node, std::move(response.outputs), response.rows);
}

void Run::cancel() {
  finish({.status = {Code::cancelled, "the request was cancelled"}});
  conclude();
}

void Run::fail(const CallNode& step, const Status& status) {
  finish({.status = {status.code, text("in ", graph_.kind(), " '", router_.name(), "', step '",
                                       step.label, "': ", status.message)}});
}

void Run::finish(Response response) {
  for (const auto& [tag, step] : std::exchange(steps_, {})) {
    core_.cancel(step.call);
    router_.free_room(node_of(tag));
  }
  blocked_.clear();
  send_answer();
  if (response.status.ok()) router_.statistics().add_execution(call_->weight(), timing_);
  response.is_final = true;
  response.timing = timing_;
  core_.respond(*std::exchange(call_, nullptr), std::move(response));
}

// Follows every event.
void Run::conclude() {
  if (!steps_.empty() || !blocked_.empty()) {
    send_answer();
    return;
  }
  if (call_ != nullptr && router_.signature().is_decoupled) {
    finish(std::exchange(answer_, {}).value_or(Response{.is_empty = true}));
  } else if (call_ != nullptr) {
    finish({.status = {Code::internal, text("in ", graph_.kind(), " '", router_.name(),
                                            "', no step is left that could produce an output")}});
  }
  router_.forget(id_);
}

}  // namespace pyruntime
