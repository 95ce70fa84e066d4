#include "frontend/admission.h"

#include <charconv>

#include "codec/protobuf.h"
#include "core/packet.h"
#include "engine/engine.h"

namespace pyruntime {
namespace {

std::shared_ptr<Model> named(Engine& engine, std::string_view model, std::string_view version) {
  std::int64_t number = latest_version;
  if (!version.empty()) std::from_chars(version.begin(), version.end(), number);
  return engine.core().registry().find(model, number);
}

const std::shared_ptr<ModelQuota>& quota_of(Engine& engine, const Model* model) {
  return model != nullptr ? model->model_quota() : engine.core().common_quota();
}

Reservation::Claim claim_of(bool may_continue) {
  return may_continue ? Reservation::Claim::continuing : Reservation::Claim::usual;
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
  return quota_of(engine, named(engine, model, version).get());
}

Reservation reserve(Engine& engine, std::string_view model, std::string_view version,
                    std::size_t bytes) {
  const std::shared_ptr<Model> found = named(engine, model, version);
  Reservation reservation(quota_of(engine, found.get()), Reservation::Kind::arriving);
  // Twice the overhead, so that what it decodes to is seldom more, and needs no second admission.
  reservation.admit(bytes + 2 * request_overhead_bytes, found ? model : "",
                    claim_of(found && found->is_stateful()));
  return reservation;
}

void admit(Model& model, Request& request, std::size_t more) {
  const Context& context = *request.context;
  const bool is_stateful = model.is_stateful();
  const bool continues = is_stateful && !context.sequence_start && model.holds(context.sequence_id);
  Reservation& reservation = request.reservation;
  // `reserve` could not tell whether it was right to favour a stateful model's request.
  if (reservation.model_quota() != model.model_quota() || (is_stateful && !continues)) {
    reservation = Reservation(model.model_quota(), Reservation::Kind::work);
  }
  reservation.become(Reservation::Kind::work);
  reservation.admit(weight(request) + more, model.name(), claim_of(continues));
}

RequestHead::RequestHead(std::string_view bytes) {
  try {
    std::size_t end = 0;
    for (protobuf::Reader reader(bytes); reader.has_more();) {
      if (protobuf::Reader(reader).varint() >= protobuf::infer::inputs) {
        envelope = bytes.substr(0, end);
        return;
      }
      const protobuf::Field field = reader.field();
      if (field.tag == protobuf::infer::model_name) model = field.bytes;
      if (field.tag == protobuf::infer::model_version) version = field.bytes;
      end = static_cast<std::size_t>(field.bytes.data() - bytes.data()) + field.bytes.size();
    }
  } catch (const Error&) {
    envelope.reset();  // the bytes end inside a field
  }
}

}  // namespace pyruntime
