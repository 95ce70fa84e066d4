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

std::shared_ptr<Model> ModelRegistry::follow(std::string_view name, std::int64_t version,
                                             const Context& context) const {
  const SequenceId& id = context.sequence_id;
  std::shared_ptr<Model> current = find(name, version);
  const auto is_anothers = [&](const Model& model) {
    return version == latest_version && model.named_.contains(id);
  };
  if (current != nullptr && current->is_stateful()) {
    if (context.sequence_start) {
      note_start(*current, id, version != latest_version);
    } else if (current->holds(id) && !is_anothers(*current)) {
      return current;
    }
  }

  if (const auto replaced = replaced_.find(name); replaced != replaced_.end()) {
    for (const auto& one : std::views::reverse(replaced->second)) {
      std::shared_ptr<Model> old = one.lock();
      if (old == nullptr || old == current) continue;
      if (version != latest_version && old->version() != version) continue;
      if (is_anothers(*old) && (current == nullptr || old->version() != current->version()))
        continue;
      // A graph keeps even a START while the id has runs in it, which the START must not overtake.
      if (context.sequence_start && current != nullptr) old->abandon(id);
      if (old->holds(id) && (current != nullptr || !context.sequence_start)) return old;
    }
  }
  return current;
}

void ModelRegistry::note_start(Model& model, const SequenceId& id, bool names_version) {
  if (!names_version) {
    model.named_.erase(id);
    return;
  }
  if (model.named_.size() >= model.sweep_named_at_) {
    std::erase_if(model.named_, [&](const SequenceId& one) { return !model.holds(one); });
    model.sweep_named_at_ = 2 * model.named_.size() + 64;
  }
  model.named_.insert(id);
}

}  // namespace pyruntime
