// The packets that wait on a graph's edges in one run, and the nodes that they let fire.
#pragma once

#include <vector>

#include "core/packet.h"
#include "graph/graph.h"

namespace pyruntime {

using Packets = std::vector<Packet>;

// Why an edge has nothing for its node, though its source has fired.
enum class Silence : std::uint8_t { none, no_tensor, other_way, too_late };

class Joins {
 public:
  explicit Joins(const Graph& graph) : graph_(graph), edges_(graph.edges().size()) {}

  // From now on, only the edges that lead to these outputs carry anything.
  void need_only(const std::vector<std::string>& outputs);

  // Adds the nodes that it reaches to `reached`.
  void deliver(NodeIndex source, Packet packet, Instant now, std::vector<NodeIndex>& reached);
  // The node has fired, and yields nothing.
  void withhold(NodeIndex source);

  bool is_met(const Node& node) const;
  // The oldest packet of each edge that has one, but for triggers. An `any` join takes one packet.
  Packets take(const Node& node);

  // When the packet that has waited longest for the node came; `never` if none waits.
  Instant oldest(const Node& node) const;
  void drop_until(const Node& node, Instant arrival);

  bool holds(EdgeIndex edge) const { return edges_[edge].size() != 0; }
  bool is_needed(EdgeIndex edge) const { return edges_[edge].is_needed; }
  Silence silence(EdgeIndex edge) const { return edges_[edge].silence; }
  // Whether any edge has been silent.
  bool has_gaps() const { return has_gaps_; }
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
    std::vector<Waiting> waiting;  // a deque would allocate for each edge of each run
    std::size_t taken = 0;         // from its start
    bool is_needed = true;
    Silence silence = Silence::none;

    std::size_t size() const { return waiting.size() - taken; }
    const Waiting& oldest() const { return waiting[taken]; }
  };

  Packet pop(EdgeState& edge);
  void mark_needed(const Node& node, const std::vector<std::string>& outputs);
  Packet carry(const Edge& edge, const Packet& packet) const;
  bool is_collected(const Node& node, const CollectNode& collect) const;
  void silence(EdgeState& edge, Silence why);

  const Graph& graph_;
  std::vector<EdgeState> edges_;
  std::size_t bytes_ = 0;
  bool has_gaps_ = false;
};

// See `Context::is_from_shared_batch`.
void mark_others_rows(Packet& packet);

// Moves the others' tensors, in order, into the first packet, and returns that.
Packet& merge(Packets& packets);

// `packets` are those of the node's edges, in order, as far as the first hard failure at least.
Packet collect(const CollectNode& node, Packets packets);

}  // namespace pyruntime
