// Room in the budget for a request, asked for as early as its size and its model are known.
#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "core/model.h"

namespace pyruntime {

class Engine;

// The allowance of the model that a client names, or else the one that all other requests share.
std::shared_ptr<ModelQuota> quota_of(Engine& engine, std::string_view model,
                                     std::string_view version);

// For a request of which little has been read. Throws Error if there is no room.
Reservation reserve(Engine& engine, std::string_view model, std::string_view version,
                    std::size_t bytes);

// Roughly the memory that a waiting request holds.
std::size_t weight(const Request& request);

// Makes `request.charge` cover a decoded request, and `more` bytes. Throws Error likewise.
void admit(Model& model, Request& request, std::size_t more = 0);

// What the first bytes of a ModelInferRequest say.
struct RequestHead {
  explicit RequestHead(std::string_view bytes);

  std::string_view model;
  std::string_view version;
  // The fields before its tensors, which are a message too. Nothing if they go on past these bytes.
  std::optional<std::string_view> envelope;
};

}  // namespace pyruntime
