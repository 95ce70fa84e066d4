#include "scheduler/sequence/controls.h"

#include <cstring>

#include "base/text.h"

namespace pyruntime {
namespace {

const Control* id_control(std::span<const Control> controls) {
  const auto found = std::ranges::find(controls, Control::Kind::id, &Control::kind);
  return found == controls.end() ? nullptr : &*found;
}

BufferRef id_bytes(DataType type, const SequenceId& id) {
  if (!is_sequence(id)) return blank(type, {1});
  if (const auto* number = std::get_if<std::uint64_t>(&id)) {
    return Storage().copy({reinterpret_cast<const char*>(number), element_size(type)});
  }
  const auto& name = std::get<std::string>(id);
  const auto length = static_cast<std::uint32_t>(name.size());
  return Storage().copy(std::string(reinterpret_cast<const char*>(&length), sizeof length) + name);
}

BufferRef value_of(const Control& control, const Context& context) {
  if (control.kind == Control::Kind::id) return id_bytes(control.type, context.sequence_id);
  bool holds = is_sequence(context.sequence_id);  // READY
  if (control.kind == Control::Kind::start) holds = context.sequence_start;
  if (control.kind == Control::Kind::end) holds = context.sequence_end;
  return (holds ? control.yes : control.no).share();
}

}  // namespace

std::string sequence_text(const SequenceId& id) {
  constexpr std::size_t longest = 200;
  if (const auto* number = std::get_if<std::uint64_t>(&id)) return text(*number);
  return text("'", std::string_view(std::get<std::string>(id)).substr(0, longest), "'");
}

std::optional<std::string> id_problem(std::span<const Control> controls, const SequenceId& id) {
  const Control* control = id_control(controls);
  if (control == nullptr) return std::nullopt;
  const auto wants = [&](const auto&... what) {
    return text("its control '", control->name, "' is ", name_of(control->type),
                ", so the sequence_id must be ", what...);
  };
  const auto* number = std::get_if<std::uint64_t>(&id);
  if ((control->type == DataType::bytes) != (number == nullptr)) {
    return wants(number == nullptr ? "an integer" : "a string");
  }
  if (element_size(control->type) != 4) return std::nullopt;
  const std::uint64_t most = control->type == DataType::int32 ? INT32_MAX : UINT32_MAX;
  return *number <= most ? std::nullopt : std::optional(wants("at most ", most));
}

SequenceId generated_id(std::span<const Control> controls, std::uint64_t number) {
  const std::uint64_t fitting = 1 + number % INT32_MAX;
  const Control* control = id_control(controls);
  if (control != nullptr && control->type == DataType::bytes) return text(fitting);
  return fitting;
}

void add_controls(std::span<const Control> controls, bool batches, Request& request) {
  for (const Control& control : controls) {
    request.inputs.push_back({control.name, control.type, Shape(batches ? 2 : 1, 1),
                              value_of(control, *request.context)});
  }
}

BufferRef blank(DataType type, const Shape& shape) {
  const std::size_t each = type == DataType::bytes ? sizeof(std::uint32_t) : element_size(type);
  BufferRef zeros = BufferRef::on_heap(element_count(shape).value_or(0) * each);
  std::memset(zeros.data(), 0, zeros.size());
  return zeros;
}

Request filler_like(const Request& example, std::span<const Control> controls, bool batches) {
  Request filler{std::make_shared<Context>(), {}, {}};
  for (const Tensor& input : example.inputs) {
    if (find_named(controls, input.name)) continue;
    filler.inputs.push_back({input.name, input.type, input.shape, blank(input.type, input.shape)});
  }
  add_controls(controls, batches, filler);
  return filler;
}

}  // namespace pyruntime
