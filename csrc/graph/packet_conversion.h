// Converts between the packets on a graph's edges and the requests and responses of models.
// GraphExecution and StepBatcher use it on both sides of every call.
#pragma once

#include "graph/joins.h"

namespace pyruntime {

// For a model that takes only tensors.
Request tensor_request(Packet&& packet);
// For a model that takes packets.
Request packet_request(Packet&& packet);
Response packet_response(Packet&& packet);
// Merges the packets at a call node into a request of tensors that fits the model's signature.
Request step_request(const CallNode& step, const Signature& signature, Packets packets);

// What a response keeps of the packet that was sent.
struct InheritedFields {
  std::shared_ptr<const Context> context;
  std::uint16_t format = 0;  // see `PacketTags`
};
Packet response_packet(Response&& response, const Model& model, InheritedFields sent);

// The parameters `sequence_id`, `sequence_start` and `sequence_end` of a step's response say which
// sequence its tensors are in, as in Triton's ensembles. One of the wrong type fails the packet.
void apply_sequence_parameters(Packet& response);
// If a step changed the sequence of one of the packets, so that its context is not the execution's
// `own`, gives that context to the first packet.
void adopt_step_sequence(Packets& packets, const Context& own);

// A graph's answer to `call`.
Response graph_response(const Call& call, Packets packets);

// Lays a response's parameters over its request's, for `CallNode::carries_parameters`.
void carry_parameters(Packet& packet);

}  // namespace pyruntime
