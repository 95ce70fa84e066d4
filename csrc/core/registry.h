// Which model answers to a name and a version.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/model.h"

namespace pyruntime {

inline constexpr std::int64_t latest_version = -1;

class Registry {
 public:
  // Replaces all the versions of `name` at once. Calls under way keep the model they started on.
  void publish(const std::string& name, std::vector<std::shared_ptr<Model>> versions) {
    std::ranges::sort(versions, {}, &Model::version);
    if (versions.empty()) {
      models_.erase(name);
    } else {
      models_[name] = std::move(versions);
      absences_.erase(name);
    }
  }

  // `why` ends a sentence that begins with the name, until the name is published again.
  void explain_absence(const std::string& name, std::string why) {
    absences_[name] = std::move(why);
  }
  std::string_view absence(std::string_view name) const {
    const auto entry = absences_.find(name);
    return entry == absences_.end() ? "is not found" : std::string_view(entry->second);
  }

  // Null if there is none.
  std::shared_ptr<Model> find(std::string_view name, std::int64_t version) const {
    const auto entry = models_.find(name);
    if (entry == models_.end()) return nullptr;
    const auto& versions = entry->second;
    if (version == latest_version) return versions.back();
    const auto found = std::ranges::find(versions, version, &Model::version);
    return found == versions.end() ? nullptr : *found;
  }

 private:
  std::map<std::string, std::vector<std::shared_ptr<Model>>, std::less<>> models_;
  std::map<std::string, std::string, std::less<>> absences_;
};

}  // namespace pyruntime
