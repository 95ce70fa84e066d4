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

}  // namespace

Run::Run(Router& router, Core& core, Call& call)
    : router_(router),
      graph_(router.graph()),
      core_(core),
      id_(call.id),
      call_(&call),
      context_(call.request.context),
      edges_(graph_.edges().size()) {
  steps_.reserve(graph_.nodes().size());
}

void Run::start() {
  for (NodeIndex index = 0; index < graph_.nodes().size(); ++index) {
    if (is_output(graph_.nodes()[index])) mark_needed(index);
  }
  yield(Graph::input, std::move(call_->request.inputs), call_->rows);
  end_if_done();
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
    const NodeIndex target = graph_.edges()[index].target;
    if (call_ != nullptr && edges_[index].is_needed && can_fire(graph_.nodes()[target])) {
      fire(target);
    }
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

void Run::fire(NodeIndex index) {
  const Node& node = graph_.nodes()[index];
  if (const auto* step = std::get_if<CallNode>(&node.action)) return call_step(index, *step);
  answer(node);
}

void Run::call_step(NodeIndex index, const CallNode& step) {
  std::shared_ptr<Model> model = core_.registry().find(step.model, step.version);
  if (model == nullptr) return fail(step, {Code::unavailable, "its model is not loaded"});
  const Signature& signature = model->signature();
  Tensors inputs = take_inputs(graph_.nodes()[index], [&](Tensor& tensor, std::uint32_t rows) {
    if (const TensorSpec* spec = signature.input(tensor.name)) {
      fit_batch(tensor.shape, rows, spec->dims, signature.batches());
    }
  });
  Request request{context_, std::move(inputs), step.outputs};
  steps_.push_back(
      {index, core_.submit(std::move(model), std::move(request), *this, steps_.size())});
  ++open_steps_;
}

void Run::answer(const Node& node) {
  const Signature& signature = router_.signature();
  Tensors outputs = take_inputs(node, [&](Tensor& tensor, std::uint32_t rows) {
    const TensorSpec& spec = *signature.output(tensor.name);
    fit_batch(tensor.shape, rows, spec.reshape ? *spec.reshape : spec.dims, call_->rows != 0);
  });
  // In the order declared, whichever step ended first.
  std::ranges::sort(outputs, {}, [&](auto& tensor) { return signature.output(tensor.name); });
  router_.statistics().add_execution(call_->weight(), timing_);
  finish({.outputs = std::move(outputs), .timing = timing_});
}

void Run::on_response(std::uint64_t tag, Response response) {
  const NodeIndex node = steps_[tag].node;
  steps_[tag].call = 0;
  --open_steps_;
  if (response.status.ok()) {
    timing_ += response.timing;
    timing_.queue = {};  // a graph has no queue of its own
    yield(node, std::move(response.outputs), response.rows);
  } else {
    fail(std::get<CallNode>(graph_.nodes()[node].action), response.status);
  }
  end_if_done();
}

void Run::cancel() {
  finish({.status = {Code::cancelled, "the request was cancelled"}});
  end_if_done();
}

void Run::fail(const CallNode& step, const Status& status) {
  finish({.status = {status.code, text("in ", graph_.kind(), " '", router_.name(), "', step '",
                                       step.label, "': ", status.message)}});
}

void Run::finish(Response response) {
  for (const Step& step : steps_) {
    if (step.call != 0) core_.cancel(step.call);
  }
  open_steps_ = 0;
  core_.finish(*std::exchange(call_, nullptr), std::move(response));
}

void Run::end_if_done() {
  if (open_steps_ != 0) return;
  if (call_ != nullptr) {
    finish({.status = {Code::internal, text("in ", graph_.kind(), " '", router_.name(),
                                            "', no step is left that could produce an output")}});
  }
  router_.forget(id_);
}

}  // namespace pyruntime
