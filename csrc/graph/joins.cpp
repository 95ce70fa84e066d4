#include "graph/joins.h"

namespace pyruntime {
namespace {

// Whether the edge carries the packet as it is, or with a new name for its one tensor.
bool only_renames(const Edge& edge, const Packet& packet) {
  if (edge.tensors.empty()) return edge.takes_rest;
  return edge.tensors.size() == 1 && packet.tensors.size() == 1 && packet.parts.empty() &&
         edge.tensors.front().from == packet.tensors.front().name;
}

}  // namespace

void Joins::need_only(const std::vector<std::string>& outputs) {
  for (EdgeState& edge : edges_) edge.is_needed = false;
  for (const NodeIndex output : graph_.outputs()) mark_needed(graph_.nodes()[output], outputs);
}

void Joins::mark_needed(const Node& node, const std::vector<std::string>& outputs) {
  const auto is_wanted = [&](const Rename& one) {
    return std::ranges::count(outputs, one.to) != 0;
  };
  for (const EdgeIndex index : node.incoming) {
    const Edge& edge = graph_.edges()[index];
    if (node.is<OutputNode>() && std::ranges::none_of(edge.tensors, is_wanted)) continue;
    if (std::exchange(edges_[index].is_needed, true)) return;
    mark_needed(graph_.nodes()[edge.source], outputs);
  }
}

// It takes the packet, so that a tensor with one reader ends up that reader's alone.
void Joins::deliver(NodeIndex source, Packet packet, Instant now, std::vector<NodeIndex>& reached) {
  const Only outcome = packet.status.ok() ? Only::success : Only::failure;
  const std::uint32_t port = packet.port;
  const std::vector<EdgeIndex>& outgoing = graph_.nodes()[source].outgoing;
  for (const EdgeIndex index : outgoing) {
    const Edge& edge = graph_.edges()[index];
    EdgeState& state = edges_[index];
    if (!state.is_needed) continue;
    if (edge.port != port || (edge.only != Only::either && edge.only != outcome)) {
      if (edge.only != Only::failure) skip(state, SkipReason::not_taken);
      continue;
    }
    std::optional<Packet> part;
    if (index == outgoing.back() && only_renames(edge, packet)) {
      if (!edge.tensors.empty()) packet.tensors.front().name = edge.tensors.front().to;
      packet.port = 0;
    } else {
      part = carry(edge, packet);
    }
    Packet& carried = part ? *part : packet;
    if (edge.needs_tensor && carried.tensors.empty()) {
      skip(state, SkipReason::no_tensor);
      continue;
    }
    if (edge.is_trigger) carried = Packet{std::move(carried.context)};
    if (edge.hold != Hold::each && state.size() != 0) pop(state);
    bytes_ += state.waiting.emplace_back(std::move(carried), now).bytes;
    state.skip_reason = SkipReason::none;
    reached.push_back(edge.target);
  }
}

Packet Joins::pop(EdgeState& edge) {
  bytes_ -= edge.oldest().bytes;
  Packet packet = std::move(edge.waiting[edge.taken++].packet);
  if (edge.taken >= edge.size()) {
    const auto taken = static_cast<std::ptrdiff_t>(std::exchange(edge.taken, 0));
    edge.waiting.erase(edge.waiting.begin(), edge.waiting.begin() + taken);
  }
  return packet;
}

Packet Joins::carry(const Edge& edge, const Packet& packet) const {
  if (edge.takes_rest && edge.tensors.empty()) return packet.share();
  Packet carried = packet.envelope();
  const auto add = [&](const Tensor& tensor, const std::string& name) {
    carried.tensors.emplace_back(tensor.share()).name = name;
  };
  if (!graph_.rules().is_schemaless) {  // declared names are unique, and come in the reader's order
    for (const Rename& rename : edge.tensors) {
      if (const Tensor* found = find_named(packet.tensors, rename.from)) add(*found, rename.to);
    }
    return carried;
  }
  for (const Tensor& tensor : packet.tensors) {
    const std::size_t before = carried.tensors.size();
    for (const Rename& rename : edge.tensors) {
      if (rename.from == tensor.name) add(tensor, rename.to);
    }
    if (edge.takes_rest && carried.tensors.size() == before) add(tensor, tensor.name);
  }
  return carried;
}

void Joins::skip_outgoing(NodeIndex source) {
  for (const EdgeIndex index : graph_.nodes()[source].outgoing) {
    skip(edges_[index], SkipReason::not_taken);
  }
}

bool Joins::is_met(const Node& node) const {
  if (const auto* keyed = node.as<CollectNode>()) return is_collected(node, *keyed);
  bool has_new_packet = false;
  for (const EdgeIndex index : node.incoming) {
    if (holds(index)) {
      has_new_packet = has_new_packet || graph_.edges()[index].hold != Hold::lasting;
    } else if (is_needed(index) && node.join != Join::any) {
      return false;
    }
  }
  return has_new_packet;
}

bool Joins::is_collected(const Node& node, const CollectNode& collect) const {
  for (std::size_t position = 0; position < node.incoming.size(); ++position) {
    const EdgeState& edge = edges_[node.incoming[position]];
    if (edge.size() == 0) return false;
    if (collect.hard.at(position) && !edge.oldest().packet.status.ok()) break;
  }
  return true;
}

Packets Joins::take(const Node& node) {
  Packets taken;
  std::shared_ptr<const Context> triggers_context;
  for (const EdgeIndex index : node.incoming) {
    EdgeState& state = edges_[index];
    if (state.size() == 0) continue;
    const Edge& edge = graph_.edges()[index];
    Packet packet = edge.hold == Hold::lasting ? state.oldest().packet.share() : pop(state);
    if (edge.is_trigger) {
      triggers_context = std::move(packet.context);
    } else {
      taken.push_back(std::move(packet));
    }
    if (node.join == Join::any) break;
  }
  if (taken.empty()) taken.push_back({std::move(triggers_context)});
  return taken;
}

Instant Joins::oldest(const Node& node) const {
  Instant oldest = never;
  for (const EdgeIndex index : node.incoming) {
    if (holds(index) && graph_.edges()[index].hold != Hold::lasting) {
      oldest = std::min(oldest, edges_[index].oldest().arrived);
    }
  }
  return oldest;
}

void Joins::drop_until(const Node& node, Instant arrival) {
  for (const EdgeIndex index : node.incoming) {
    if (graph_.edges()[index].hold == Hold::lasting) continue;
    EdgeState& edge = edges_[index];
    while (edge.size() != 0 && edge.oldest().arrived <= arrival) {
      pop(edge);
      skip(edge, SkipReason::window_expired);
    }
  }
}

std::size_t Joins::longest_queue() const {
  std::size_t longest = 0;
  for (const EdgeState& edge : edges_) longest = std::max(longest, edge.size());
  return longest;
}

Packet& merge(Packets& packets) {
  Packet& merged = packets.front();
  for (Packet& packet : std::span(packets).subspan(1)) {
    std::ranges::move(packet.tensors, std::back_inserter(merged.tensors));
    if (packet.context->is_from_shared_batch) mark_shared_batch(merged);
  }
  return merged;
}

Packet collect(const CollectNode& node, Packets packets) {
  Packet whole{packets.front().context};
  for (std::size_t position = 0; position < packets.size(); ++position) {
    if (node.hard.at(position) && !packets[position].status.ok())
      return std::move(packets[position]);
    if (packets[position].context->is_from_shared_batch) mark_shared_batch(whole);
    whole.parts.push_back({node.keys.at(position), std::move(packets[position])});
  }
  return whole;
}

}  // namespace pyruntime
