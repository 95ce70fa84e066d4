// The graph IR in C++: nodes, and the edges that carry packets between them. Every kind of pipeline
// is compiled to it, and a GraphScheduler runs it. It mirrors pyruntime/graphs/ir.py, which
// documents each kind of node and each field.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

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
    nodes_.push_back(std::move(node));
    return static_cast<NodeIndex>(nodes_.size() - 1);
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

 private:
  GraphRules rules_;
  std::vector<Node> nodes_;
  std::vector<Edge> edges_;
};

}  // namespace pyruntime
