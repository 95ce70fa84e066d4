// Between packets, which edges carry, and the requests and responses of models.
#pragma once

#include "graph/joins.h"

namespace pyruntime {

// For a model that takes only tensors.
Request tensor_request(Packet&& packet);
// For one that takes packets.
Request packet_request(Packet&& packet);
// What a step sends to its model, if that is tensors.
Request step_request(const CallNode& step, const Signature& signature, Packets packets);

// What a response keeps of the packet that was sent.
struct Inherited {
  std::shared_ptr<const Context> context;
  std::uint16_t format = 0;  // see `PacketTags`
};
Packet response_packet(Response&& response, const Model& model, Inherited sent);

// The parameters `sequence_id`, `sequence_start` and `sequence_end` of a step's response say which
// sequence its tensors are in, as in Triton's ensembles. One of the wrong type fails the packet.
void mark_sequence(Packet& response);
// Gives the first packet the context of the first that has been marked, and so lacks the run's
// `own`.
void take_marks(Packets& packets, const Context& own);

// A graph's answer to `call`.
Response graph_response(const Call& call, Packets packets);

// See `form.Call.carries_parameters`. The packet is a response.
void carry_parameters(Packet& packet);

}  // namespace pyruntime
