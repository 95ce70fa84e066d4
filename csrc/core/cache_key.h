// All of a request that can change a model's answer.
#pragma once

#include <string>
#include <vector>

#include "core/request.h"

namespace pyruntime {

class Model;

// Two keys are equal only if every byte is. The hash just ends most comparisons early.
class CacheKey {
 public:
  // Refers to the request's tensors, so it is cheap, and fit only for looking up.
  CacheKey(const Model& model, const Request& request);

  // Takes its own copy of the tensors, which a model may then overwrite.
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
