// Holds the packets that wait on a graph's edges in one execution, and decides when a node's join
// is met. GraphExecution calls `deliver` with each node's result, and `take` when it fires a node.
#pragma once

#include "core/packet.h"
#include "graph/graph.h"

namespace pyruntime {

using Packets = std::vector<Packet>;

// Why an edge delivered nothing although its source has fired.
enum class SkipReason : std::uint8_t { none, no_tensor, not_taken, window_expired };

class Joins {
 public:
  explicit Joins(const Graph& graph) : graph_(graph), edges_(graph.edges().size()) {}

  // From now on, only the edges that lead to these outputs carry anything.
  void need_only(const std::vector<std::string>& outputs);

  // Puts the packet on the source's matching edges, and adds their targets to `reached`.
  void deliver(NodeIndex source, Packet packet, Instant now, std::vector<NodeIndex>& reached);
  // The node has fired, but has no packet to deliver.
  void skip_outgoing(NodeIndex source);

  bool is_met(const Node& node) const;
  // Removes the oldest packet of each edge, and returns all but triggers. An `any` join takes one.
  Packets take(const Node& node);

  // When the packet that has waited longest for the node came; `never` if none waits.
  Instant oldest(const Node& node) const;
  void drop_until(const Node& node, Instant arrival);

  bool holds(EdgeIndex edge) const { return edges_[edge].size() != 0; }
  bool is_needed(EdgeIndex edge) const { return edges_[edge].is_needed; }
  SkipReason skip_reason(EdgeIndex edge) const { return edges_[edge].skip_reason; }
  bool has_skipped_edge() const { return has_skipped_edge_; }
  std::size_t longest_queue() const;
  std::size_t bytes() const { return bytes_; }

 private:
  struct Waiting {
    Waiting(Packet&& given, Instant now) : packet(std::move(given)), arrived(now) {}

    Packet packet;
    Instant arrived;
    std::size_t bytes = packet.bytes();
  };
  struct EdgeState {
    std::vector<Waiting> waiting;  // a deque would allocate even when it is empty
    std::size_t taken = 0;         // from its start
    bool is_needed = true;
    SkipReason skip_reason = SkipReason::none;

    std::size_t size() const { return waiting.size() - taken; }
    const Waiting& oldest() const { return waiting[taken]; }
  };

  Packet pop(EdgeState& edge);
  void mark_needed(const Node& node, const std::vector<std::string>& outputs);
  Packet carry(const Edge& edge, const Packet& packet) const;
  bool is_collected(const Node& node, const CollectNode& collect) const;
  void skip(EdgeState& edge, SkipReason why) {
    edge.skip_reason = why;
    has_skipped_edge_ = true;
  }

  const Graph& graph_;
  std::vector<EdgeState> edges_;
  std::size_t bytes_ = 0;
  bool has_skipped_edge_ = false;
};

// See `Context::is_from_shared_batch`.
inline void mark_shared_batch(Packet& packet) {
  if (!packet.context->is_from_shared_batch) edit(packet.context).is_from_shared_batch = true;
}

// Moves the others' tensors, in order, into the first packet, and returns that.
Packet& merge(Packets& packets);

// `packets` are those of the node's edges, in order, as far as the first hard failure at least.
Packet collect(const CollectNode& node, Packets packets);

}  // namespace pyruntime
