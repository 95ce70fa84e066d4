// Finds the model that serves a name and a version. The repository publishes models here, and
// frontends, graphs and models' own calls look them up.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/model.h"

namespace pyruntime {

inline constexpr std::int64_t latest_version = -1;

// Zero and the empty string name no sequence.
inline bool is_sequence(const SequenceId& id) {
  const auto* number = std::get_if<std::uint64_t>(&id);
  return number != nullptr ? *number != 0 : !std::get<std::string>(id).empty();
}

class ModelRegistry {
 public:
  // Replaces all the versions of `name` at once. Calls under way keep the model they started on.
  void publish(const std::string& name, std::vector<std::shared_ptr<Model>> versions);

  // Sets the error for requests to a name that has no model, until the name is published again. The
  // message continues a sentence that begins with the name.
  void explain_absence(const std::string& name, Status why) { absences_[name] = std::move(why); }
  Status absence(std::string_view name) const {
    const auto entry = absences_.find(name);
    return entry == absences_.end() ? Status{Code::not_found, "is not found"} : entry->second;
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
  // Finds the model for a request that is about to be submitted. A sequence stays with the model
  // that it began on, even if that has since been replaced or is no longer the latest. If its START
  // named a version, requests that name none find it only while that version is the latest.
  std::shared_ptr<Model> find(std::string_view name, std::int64_t version,
                              const Context& context) const {
    return is_sequence(context.sequence_id) ? find_for_sequence(name, version, context)
                                            : find(name, version);
  }

 private:
  std::shared_ptr<Model> find_for_sequence(std::string_view name, std::int64_t version,
                                           const Context& context) const;
  static void note_start(Model& model, const SequenceId& id, bool names_version);

  std::map<std::string, std::vector<std::shared_ptr<Model>>, std::less<>> models_;
  std::map<std::string, Status, std::less<>> absences_;
  std::map<std::string, std::vector<std::weak_ptr<Model>>, std::less<>> replaced_;  // if stateful
};

}  // namespace pyruntime
