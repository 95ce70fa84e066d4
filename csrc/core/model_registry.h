// Finds the model that serves a name and a version. The repository publishes models here, and
// frontends, graphs and models' own calls look them up.
#pragma once

#include <ranges>

#include "core/model.h"

namespace pyruntime {

inline constexpr std::int64_t latest_version = -1;

class ModelRegistry {
 public:
  // Replaces all the versions of `name` at once. Calls under way keep the model they started on.
  void publish(const std::string& name, std::vector<std::shared_ptr<Model>> versions) {
    std::ranges::sort(versions, {}, &Model::version);
    std::vector<std::weak_ptr<Model>>& replaced = replaced_[name];
    std::erase_if(replaced, [](auto& old) { return old.expired(); });
    const auto& before = models_[name];
    for (const auto& old : before) {
      const bool has_gone = std::ranges::count(versions, old) == 0;
      if (has_gone) old->retire();
      if (!old->is_stateful() || !(has_gone || (old == before.back() && old != versions.back()))) {
        continue;
      }
      std::erase_if(replaced, [&](auto& one) { return one.lock() == old; });
      replaced.push_back(old);
    }
    if (versions.empty()) {
      for (const auto& old : std::exchange(replaced, {})) old.lock()->abandon_all();
      models_.erase(name);
    } else {
      models_[name] = std::move(versions);
      absences_.erase(name);
    }
    if (replaced.empty()) replaced_.erase(name);
  }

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
                                           const Context& context) const {
    const SequenceId& id = context.sequence_id;
    std::shared_ptr<Model> current = find(name, version);
    const auto is_pinned_elsewhere = [&](const Model& model) {
      return version == latest_version && model.pinned_sequences_.contains(id);
    };
    if (current != nullptr && current->is_stateful()) {
      if (context.sequence_start) {
        note_start(*current, id, version != latest_version);
      } else if (current->holds(id) && !is_pinned_elsewhere(*current)) {
        return current;
      }
    }

    if (const auto replaced = replaced_.find(name); replaced != replaced_.end()) {
      for (const auto& one : std::views::reverse(replaced->second)) {
        std::shared_ptr<Model> old = one.lock();
        if (old == nullptr || old == current) continue;
        if (version != latest_version && old->version() != version) continue;
        if (is_pinned_elsewhere(*old) &&
            (current == nullptr || old->version() != current->version()))
          continue;
        // A graph that has executions with this id keeps even a START, which must not overtake
        // them.
        if (context.sequence_start && current != nullptr) old->abandon(id);
        if (old->holds(id) && (current != nullptr || !context.sequence_start)) return old;
      }
    }
    return current;
  }

  static void note_start(Model& model, const SequenceId& id, bool names_version) {
    std::unordered_set<SequenceId>& pinned = model.pinned_sequences_;
    if (!names_version) {
      pinned.erase(id);
      return;
    }
    if (pinned.size() >= model.sweep_pinned_at_) {
      std::erase_if(pinned, [&](const SequenceId& one) { return !model.holds(one); });
      model.sweep_pinned_at_ = 2 * pinned.size() + 64;
    }
    pinned.insert(id);
  }

  std::map<std::string, std::vector<std::shared_ptr<Model>>, std::less<>> models_;
  std::map<std::string, Status, std::less<>> absences_;
  std::map<std::string, std::vector<std::weak_ptr<Model>>, std::less<>> replaced_;  // if stateful
};

}  // namespace pyruntime
