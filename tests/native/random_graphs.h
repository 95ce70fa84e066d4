// Random schemaless graphs, with every kind of node, whose answers can still be checked.
//
// Every model adds one to its input, so each part of a graph adds something within a known range.
#pragma once

#include <random>

#include "simulation.h"

namespace pyruntime::testing {

struct Range {
  std::int32_t low = 0;
  std::int32_t high = 0;

  Range operator+(Range other) const { return {low + other.low, high + other.high}; }
  Range operator|(Range other) const {
    return {std::min(low, other.low), std::max(high, other.high)};
  }
  bool has(std::int32_t value) const { return low <= value && value <= high; }
};

struct Callee {
  std::shared_ptr<Model> model;
  Range adds;
};

// Passes on the first tensor that it is given, as Y, on port 0 if its value is a multiple of three
// and otherwise on port 1.
class FakeCallback final : public HeldModel {
 public:
  explicit FakeCallback(Core& core) : HeldModel(core, "callback") {}

  bool takes_packets() const override { return true; }

  void answer(std::size_t place, const Status& status) {
    Call& call = take(place);
    Tensors tensors = call.request.packet->all_tensors();
    Response response{.status = tensors.empty() ? Status{Code::unknown, "no tensor"} : status};
    if (response.status.ok()) {
      response.packet = std::make_shared<Packet>(Packet{call.request.context});
      response.packet->port = first_value(tensors[0]) % 3 == 0 ? 0 : 1;
      response.packet->tensors.emplace_back(std::move(tensors[0])).name = "Y";
    }
    core().respond(call, std::move(response));
    core().run_until_idle();
  }
};

class GraphMaker {
 public:
  // A node whose packets have Y, or else the input, which has X.
  struct Source {
    NodeIndex node = Graph::input;
    Range adds{};
    std::uint32_t port = 0;
  };

  // A calm graph has no limit that could fail a request.
  GraphMaker(std::mt19937& random, std::vector<Callee> callees,
             std::shared_ptr<FakeCallback> callback, bool is_pipeline, bool is_calm)
      : random_(random),
        callees_(std::move(callees)),
        callback_(std::move(callback)),
        is_calm_(is_calm),
        graph_({.kind = is_pipeline ? "pipeline" : "inference graph",
                .is_schemaless = true,
                .takes_packets = !is_pipeline,
                .max_visits = is_calm ? 0U : 3U,
                .max_backlog = is_pipeline ? (is_calm ? 1000 : 1 + below(6)) : 0}) {}

  Graph& graph() { return graph_; }

  // Any part, with others inside it down to `depth`.
  Source part(Source from, int depth) {
    if (depth == 0) return call(from);
    const auto inner = [&](Source source) { return part(source, depth - 1); };
    switch (below(is_pipeline() ? 10 : 8)) {
      case 0: {
        const NodeIndex split = add({SplitNode{{1 + below(3), below(3)}}}, from);
        return either({inner({split, from.adds, 0}), inner({split, from.adds, 1})});
      }
      case 1: {
        const NodeIndex condition =
            add({CallbackNode{callback_, static_cast<When>(below(3))}}, from);
        return either({inner({condition, from.adds, 0}), inner({condition, from.adds, 1})});
      }
      case 2:
        return join({inner(from), inner(from)});
      case 3:
        return collect({inner(from), inner(from)});
      case 4:
        return with_fallback(from);
      case 5:
        return loop(from);
      case 6:
      case 7:
        return inner(inner(from));
      case 8:
        inner(from);  // a side step
        return call(from);
      default:
        batched_call(from);
        return inner(from);
    }
  }

  Source batched_call(Source from) {
    batching_ = {2 + below(2), 1 + below(300)};
    return call(from);
  }
  void answer(Source from) { add({OutputNode{}}, from); }

  // The node is given the source's tensor, under the name `as`.
  NodeIndex add(Node node, Source from, const char* as = "Y") {
    const NodeIndex index = graph_.add(std::move(node));
    graph_.connect(edge(from, index, as));
    return index;
  }

 private:
  using Pair = std::array<Source, 2>;

  std::uint32_t below(std::size_t limit) { return static_cast<std::uint32_t>(random_() % limit); }
  bool is_pipeline() const { return graph_.rules().outlives_answer(); }
  std::uint64_t limit_us() { return is_calm_ || below(2) == 0 ? 0 : 50 + below(400); }

  static Edge edge(Source from, NodeIndex target, const char* as = "Y") {
    return {.source = from.node,
            .target = target,
            .tensors = {{from.node == Graph::input ? "X" : "Y", as}},
            .port = from.port,
            .needs_tensor = true};
  }

  Source call(Source from, const Callee& callee, OnError on_error, std::uint64_t timeout_us = 0) {
    const CallNode step{.model = callee.model->name(),
                        .version = latest_version,
                        .on_error = on_error,
                        .timeout_us = timeout_us};
    Node node{.action = step, .label = step.model, .batching = std::exchange(batching_, {})};
    return {add(std::move(node), from, "X"), from.adds + callee.adds};
  }
  const Callee& any_callee() { return callees_[below(callees_.size())]; }
  Source call(Source from) {
    if (!is_pipeline()) return call(from, any_callee(), OnError::end);
    const Source step = call(from, any_callee(), OnError::blame);
    graph_.connect({.source = step.node, .target = errors_, .only = Only::failure});
    return step;
  }

  Source either(const Pair& ways) {
    const NodeIndex node = add({PassNode{}, "", Join::any}, ways[0]);
    graph_.connect(edge(ways[1], node));
    return {node, ways[0].adds | ways[1].adds};
  }

  // The callback leaves one tensor of the several that it may be given.
  Source pick(Source from) {
    const NodeIndex callback = graph_.add({CallbackNode{callback_}});
    graph_.connect({.source = from.node, .target = callback, .takes_rest = true});
    return either({Source{callback, from.adds, 0}, Source{callback, from.adds, 1}});
  }

  Source join(const Pair& ways) {
    const auto kind = static_cast<Join>(below(3));
    const std::uint64_t window_us = kind == Join::outer ? 1 + below(200) : limit_us();
    const NodeIndex node = add({PassNode{}, "", kind, window_us}, ways[0]);
    Edge second = edge(ways[1], node);
    second.is_trigger = kind == Join::inner && below(2) == 0;
    second.hold = static_cast<Hold>(below(3));
    graph_.connect(second);
    if (second.is_trigger) return {node, ways[0].adds};
    return pick({node, ways[0].adds | ways[1].adds});
  }

  Source collect(const Pair& ways) {
    const NodeIndex node =
        add({CollectNode{{"a", "b", "c"}, {true, false, below(2) == 0}}}, ways[0]);
    graph_.connect(edge(ways[1], node));
    const Source step = call(ways[1], any_callee(), OnError::yield);
    graph_.connect({.source = step.node, .target = node, .takes_rest = true, .only = Only::either});
    graph_.connect({.source = node, .target = errors_, .only = Only::failure});
    return pick({node, ways[0].adds});
  }

  // A call whose failure, or timeout, lets its input go on in its place.
  Source with_fallback(Source from) {
    const Source step = call(from, any_callee(), OnError::yield, limit_us());
    const NodeIndex failed = graph_.add({PassNode{}, "", Join::any});
    for (const std::uint32_t port : {0U, 1U}) {
      graph_.connect({step.node, failed, {}, false, port, Only::failure, false, true});
    }
    const NodeIndex fallback = add({PassNode{}}, from);
    graph_.connect({.source = failed, .target = fallback, .is_trigger = true});
    return either({step, Source{fallback, from.adds}});
  }

  // Calls the first model until the value is a multiple of three.
  Source loop(Source from) {
    const NodeIndex top = add({PassNode{}, "", Join::any}, from);
    const NodeIndex test =
        add({CallbackNode{callback_}}, call({top}, callees_.front(), OnError::end));
    graph_.connect(edge({.node = test, .port = 1}, top));
    return {test, from.adds + Range{1, 3}};
  }

  std::mt19937& random_;
  std::vector<Callee> callees_;
  std::shared_ptr<FakeCallback> callback_;
  bool is_calm_;
  Batching batching_;  // of the next call
  Graph graph_;
  NodeIndex errors_ = graph_.add({OutputNode{}, "", Join::any});
};

}  // namespace pyruntime::testing
