// The graph IR in C++: nodes, and the edges that carry packets between them. Every kind of pipeline
// is compiled to it, and a GraphScheduler runs it. It mirrors pyruntime/graphs/ir.py, which
// documents each kind of node and each field.
#pragma once

#include "core/model.h"

namespace pyruntime {

using NodeIndex = std::uint32_t;
using EdgeIndex = std::uint32_t;

enum class Join : std::uint8_t { inner, outer, any };
enum class OnError : std::uint8_t { end, yield, blame };
enum class When : std::uint8_t { always, unless_plain, for_tensor_caller };
enum class Only : std::uint8_t { success, failure, either };
enum class Hold : std::uint8_t { each, latest, lasting };

struct InputNode {};
struct EntryNode {};
struct PassNode {};
struct OutputNode {};

struct CallNode {
  std::string model;  // looked up for each call, until `GraphScheduler::bind_steps`
  std::int64_t version = 0;
  std::vector<std::string> outputs{};
  OnError on_error = OnError::end;
  bool matches_inputs = false;
  bool carries_parameters = false;
  std::uint64_t timeout_us = 0;
};

struct CallbackNode {
  std::shared_ptr<Model> model;  // takes packets, and names a port in each answer
  When when = When::always;
};

struct SplitNode {
  std::vector<std::uint32_t> weights;  // not all zero
};

struct CollectNode {
  std::vector<std::string> keys;
  std::vector<bool> hard;
};

struct Batching {
  std::int64_t rows = 0;  // zero is none
  std::uint64_t window_us = 0;
};

struct Node {
  std::variant<InputNode, EntryNode, PassNode, CallNode, CallbackNode, SplitNode, CollectNode,
               OutputNode>
      action;
  std::string label{};
  Join join = Join::inner;
  std::uint64_t window_us = 0;
  std::optional<std::pair<std::string, std::string>> metric{};
  std::optional<std::string> output_prefix{};
  Batching batching{};
  std::vector<EdgeIndex> incoming{};
  std::vector<EdgeIndex> outgoing{};

  template <typename Action>
  const Action* as() const {
    return std::get_if<Action>(&action);
  }
  template <typename Action>
  bool is() const {
    return std::holds_alternative<Action>(action);
  }
};

struct Rename {
  std::string from;
  std::string to;
};

struct Edge {
  NodeIndex source = 0;
  NodeIndex target = 0;
  std::vector<Rename> tensors{};
  bool takes_rest = false;
  std::uint32_t port = 0;
  Only only = Only::success;
  bool needs_tensor = false;
  bool is_trigger = false;
  Hold hold = Hold::each;
};

struct GraphRules {
  std::string kind;
  std::uint32_t max_calls_per_step = 0;
  bool is_schemaless = false;
  bool takes_packets = false;
  bool reads_headers = false;
  std::function<bool(const std::string&)> admits_header{};  // see `Model::filter_headers`
  std::uint32_t max_visits = 0;
  std::uint32_t max_backlog = 0;
  std::vector<std::shared_ptr<Model>> feeds{};
  std::uint64_t key_window_us = 0;

  bool outlives_answer() const { return max_backlog != 0; }
};

class Graph {
 public:
  static constexpr NodeIndex input = 0;

  explicit Graph(GraphRules rules) : rules_(std::move(rules)) { add({InputNode{}}); }

  NodeIndex add(Node node) {
    const auto index = static_cast<NodeIndex>(nodes_.size());
    if (node.is<EntryNode>()) entries_.push_back(index);
    if (node.is<CallNode>()) steps_.push_back(index);
    if (node.is<OutputNode>()) outputs_.push_back(index);
    nodes_.push_back(std::move(node));
    return index;
  }

  void connect(Edge edge) {
    invariant(edge.source < nodes_.size() && edge.target < nodes_.size());
    const auto index = static_cast<EdgeIndex>(edges_.size());
    nodes_[edge.source].outgoing.push_back(index);
    nodes_[edge.target].incoming.push_back(index);
    edges_.push_back(std::move(edge));
  }

  const GraphRules& rules() const { return rules_; }
  const std::vector<Node>& nodes() const { return nodes_; }
  const std::vector<Edge>& edges() const { return edges_; }
  // The indexes of the nodes of one kind, in order.
  const std::vector<NodeIndex>& entries() const { return entries_; }
  const std::vector<NodeIndex>& steps() const { return steps_; }  // CallNodes
  const std::vector<NodeIndex>& outputs() const { return outputs_; }

 private:
  GraphRules rules_;
  std::vector<Node> nodes_;
  std::vector<Edge> edges_;
  std::vector<NodeIndex> entries_, steps_, outputs_;
};

// Flags the nodes that some path of one edge or more leads to.
inline std::vector<bool> downstream(const Graph& graph, std::vector<NodeIndex> sources) {
  std::vector<bool> is_reached(graph.nodes().size());
  while (!sources.empty()) {
    const Node& node = graph.nodes()[sources.back()];
    sources.pop_back();
    for (const EdgeIndex edge : node.outgoing) {
      const NodeIndex target = graph.edges()[edge].target;
      if (!is_reached[target]) sources.push_back(target);
      is_reached[target] = true;
    }
  }
  return is_reached;
}

enum class Awaited : std::uint8_t { perhaps, surely };

// Flags the nodes that the answer waits for. If no step may outlive the answer, that is all of
// them. Otherwise it `perhaps` waits for those whose success leads to an output, and `surely` if
// every join on the way needs them.
inline std::vector<bool> awaited_nodes(const Graph& graph, Awaited how) {
  std::vector<bool> is_awaited(graph.nodes().size(), !graph.rules().outlives_answer());
  std::vector<NodeIndex> found = graph.outputs();
  while (!found.empty()) {
    const Node& node = graph.nodes()[found.back()];
    found.pop_back();
    if (how == Awaited::surely && node.join != Join::inner && node.incoming.size() > 1) continue;
    for (const EdgeIndex index : node.incoming) {
      const Edge& edge = graph.edges()[index];
      if (edge.only == Only::failure || is_awaited[edge.source]) continue;
      is_awaited[edge.source] = true;
      found.push_back(edge.source);
    }
  }
  return is_awaited;
}

}  // namespace pyruntime
