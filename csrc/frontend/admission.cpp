#include "frontend/admission.h"

#include <charconv>

#include "codec/protobuf.h"
#include "core/packet.h"
#include "engine/engine.h"

namespace pyruntime {
namespace {

std::shared_ptr<Model> find_model(Engine& engine, std::string_view model,
                                  std::string_view version) {
  std::int64_t number = latest_version;
  if (!version.empty()) std::from_chars(version.begin(), version.end(), number);
  return engine.core().registry().find(model, number);
}

const std::shared_ptr<ModelQuota>& quota_of(Engine& engine, const Model* model) {
  return model != nullptr ? model->model_quota() : engine.core().common_quota();
}

Reservation::Priority priority_of(bool is_in_open_sequence) {
  return is_in_open_sequence ? Reservation::Priority::open_sequence : Reservation::Priority::normal;
}

// Twice the overhead, so that the decoded request is seldom larger, and needs no second admission.
std::size_t with_overhead(std::size_t body_bytes) {
  return body_bytes + 2 * request_overhead_bytes;
}

}  // namespace

std::size_t weight(const Request& request) {
  const Context& context = *request.context;
  std::size_t bytes = request_overhead_bytes + context.id.size() + weight(context.parameters);
  for (const auto& [name, value] : context.headers) bytes += name.size() + value.size();
  for (const Tensor& input : request.inputs) bytes += input.data.size() + weight(input.parameters);
  return bytes + (request.packet ? request.packet->bytes() : 0);
}

std::shared_ptr<ModelQuota> quota_of(Engine& engine, std::string_view model,
                                     std::string_view version) {
  return quota_of(engine, find_model(engine, model, version).get());
}

Reservation admit_arriving(Engine& engine, std::string_view model, std::string_view version,
                           std::size_t body_bytes) {
  const std::shared_ptr<Model> found = find_model(engine, model, version);
  Reservation reservation(quota_of(engine, found.get()), Reservation::Kind::arriving);
  reservation.admit(with_overhead(body_bytes), found ? model : "",
                    priority_of(found && found->is_stateful()));
  return reservation;
}

void admit_larger(Reservation& reservation, std::size_t body_bytes) {
  reservation.admit(with_overhead(body_bytes), "");
}

void admit_decoded(Model& model, Request& request, std::size_t more) {
  const Context& context = *request.context;
  const bool is_stateful = model.is_stateful();
  const bool continues = is_stateful && !context.sequence_start && model.holds(context.sequence_id);
  Reservation& reservation = request.reservation;
  // `admit_arriving` assumed that a stateful model's request continues a sequence. If it does not,
  // it is admitted again.
  if (reservation.model_quota() != model.model_quota() || (is_stateful && !continues)) {
    reservation = Reservation(model.model_quota(), Reservation::Kind::work);
  }
  reservation.set_kind(Reservation::Kind::work);
  reservation.admit(weight(request) + more, model.name(), priority_of(continues));
}

RequestHead::RequestHead(std::string_view bytes) {
  try {
    for (protobuf::Reader reader(bytes); reader.has_more();) {
      if (protobuf::Reader(reader).varint() >= protobuf::infer::inputs) return;
      const protobuf::Field field = reader.field();
      if (field.tag == protobuf::infer::model_name) model = field.bytes;
      if (field.tag == protobuf::infer::model_version) version = field.bytes;
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the bytes end inside a field
  }
}

}  // namespace pyruntime
