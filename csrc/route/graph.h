// The one form to which every dialect of pipeline is compiled: nodes, and edges that carry ordered
// lists of tensors between them. A node fires each time all of its edges have delivered.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "core/status.h"

namespace pyruntime {

using NodeIndex = std::uint32_t;
using EdgeIndex = std::uint32_t;

// Yields the request's tensors.
struct InputNode {};

// Sends what arrives to a model, which may be a graph, and yields its response.
struct CallNode {
  std::string label;  // names the step in errors
  std::string model;  // looked up for each call, until `Router::bind_steps`
  std::int64_t version;
  std::vector<std::string> outputs;
};

// Answers the caller with what arrives.
struct OutputNode {};

struct Node {
  std::variant<InputNode, CallNode, OutputNode> action;
  std::vector<EdgeIndex> incoming{};
  std::vector<EdgeIndex> outgoing{};
};

struct Rename {
  std::string from;
  std::string to;
};

// Delivers whenever its source yields, even if none of its tensors is there: they may be optional.
struct Edge {
  NodeIndex source;
  NodeIndex target;
  std::vector<Rename> tensors;
};

class Graph {
 public:
  static constexpr NodeIndex input = 0;

  // `kind` is the dialect's word for a graph, for errors. A step has at most `max_calls_per_step`
  // calls open at a time, across all requests; zero is any number.
  explicit Graph(std::string kind, std::uint32_t max_calls_per_step = 0)
      : kind_(std::move(kind)), max_calls_per_step_(max_calls_per_step), nodes_{{InputNode{}}} {}

  NodeIndex add(decltype(Node::action) action) {
    nodes_.push_back({std::move(action)});
    return static_cast<NodeIndex>(nodes_.size() - 1);
  }

  void connect(NodeIndex source, NodeIndex target, std::vector<Rename> tensors) {
    invariant(source < target && target < nodes_.size());
    const auto index = static_cast<EdgeIndex>(edges_.size());
    nodes_[source].outgoing.push_back(index);
    nodes_[target].incoming.push_back(index);
    edges_.push_back({source, target, std::move(tensors)});
  }

  const std::string& kind() const { return kind_; }
  std::uint32_t max_calls_per_step() const { return max_calls_per_step_; }
  const std::vector<Node>& nodes() const { return nodes_; }
  const std::vector<Edge>& edges() const { return edges_; }

 private:
  std::string kind_;
  std::uint32_t max_calls_per_step_;
  std::vector<Node> nodes_;
  std::vector<Edge> edges_;
};

}  // namespace pyruntime
