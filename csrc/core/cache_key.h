// The key of the response cache: everything in a request that can change the model's response.
#pragma once

#include <string>
#include <vector>

#include "core/request.h"

namespace pyruntime {

class Model;

// Two keys are equal only if every byte is. The hash just ends most comparisons early.
class CacheKey {
 public:
  // The key shares the request's tensors, which is cheap, and enough for a lookup.
  CacheKey(const Model& model, const Request& request);

  // Copies the tensors, so that the key can be stored while the model overwrites its inputs.
  void detach();

  const Model& model() const { return *model_; }
  std::size_t bytes() const;
  bool operator<(const CacheKey& other) const;

 private:
  const Model* model_;
  std::size_t hash_ = 0;
  std::string description_;
  std::vector<BufferRef> inputs_;
};

}  // namespace pyruntime
