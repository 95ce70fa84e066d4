#include "core/model_registry.h"

#include <ranges>

namespace pyruntime {

void ModelRegistry::publish(const std::string& name, std::vector<std::shared_ptr<Model>> versions) {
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

std::shared_ptr<Model> ModelRegistry::find_for_sequence(std::string_view name, std::int64_t version,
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
      if (is_pinned_elsewhere(*old) && (current == nullptr || old->version() != current->version()))
        continue;
      // A graph keeps even a START while it has executions with this id, so that the START cannot
      // overtake them.
      if (context.sequence_start && current != nullptr) old->abandon(id);
      if (old->holds(id) && (current != nullptr || !context.sequence_start)) return old;
    }
  }
  return current;
}

void ModelRegistry::note_start(Model& model, const SequenceId& id, bool names_version) {
  if (!names_version) {
    model.pinned_sequences_.erase(id);
    return;
  }
  if (model.pinned_sequences_.size() >= model.sweep_pinned_at_) {
    std::erase_if(model.pinned_sequences_,
                  [&](const SequenceId& one) { return !model.holds(one); });
    model.sweep_pinned_at_ = 2 * model.pinned_sequences_.size() + 64;
  }
  model.pinned_sequences_.insert(id);
}

}  // namespace pyruntime
