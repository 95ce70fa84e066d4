// Formats a TraceRecord for Triton's trace files and for the OpenTelemetry exporter.
#include "trace/record.h"

#include "base/half.h"
#include "base/utf8.h"
#include "codec/elements.h"
#include "codec/json_writer.h"

namespace pyruntime {
namespace {

// A JSON string. If the bytes are not UTF-8, those beyond ASCII are spelled like \xff.
std::string quoted(std::string_view bytes) {
  std::string spelled;
  if (!is_utf8(bytes)) {
    for (const char one : bytes) {
      const auto byte = static_cast<unsigned char>(one);
      spelled += byte < 0x80 ? std::string(1, one) : "\\x" + hex_text(byte).substr(14);
    }
    bytes = spelled;
  }
  std::string out;
  put_json(out, bytes);
  return out;
}

template <typename T>
void put_numbers(std::string& out, std::string_view bytes, const auto& widen) {
  for (std::size_t at = 0; at < bytes.size() / sizeof(T); ++at) {
    const auto number = widen(element_at<T>(bytes, at));
    char printed[max_printed_size];
    out.append(printed, std::to_chars(printed, std::end(printed), number).ptr) += ',';
  }
}

// A row of CSV.
std::string elements_text(const Tensor& tensor) {
  std::string out;
  std::string_view bytes = tensor.data.view();
  if (tensor.type == DataType::bytes) {
    while (!bytes.empty()) {
      out += '"';
      for (const char byte : take_bytes_element(bytes)) out.append(byte == '"' ? 2 : 1, byte);
      out += "\",";
    }
  } else if (tensor.type == DataType::boolean) {
    put_numbers<std::uint8_t>(out, bytes, [](auto byte) { return byte == 0 ? 0 : 1; });
  } else {
    visit_element_type(tensor.type, [&]<typename T>(T) {
      put_numbers<T>(out, bytes, [](T element) { return +widened(element); });
    });
  }
  if (!out.empty()) out.pop_back();
  return out;
}

std::string tensor_text(const Tensor& tensor) {
  const std::string shape = shape_text(tensor.shape);
  return text(R"({"name":)", quoted(tensor.name), R"(,"data":)", quoted(elements_text(tensor)),
              R"(,"shape":")", shape.substr(1, shape.size() - 2), R"(","dtype":")",
              name_of(tensor.type), R"("})");
}

std::string stamp_text(const Timestamp& stamp) {
  const Duration time = stamp.at.time_since_epoch();
  return text(R"({"name":")", stamp.name, R"(","ns":)", time.count(), "}");
}

std::string joined(const auto& items, const auto& text_of) {
  std::string out;
  for (const auto& item : items) out.append(out.empty() ? "" : ",") += text_of(item);
  return out;
}

// The start of an object, which both formats go on with.
std::string call_text(const CallRecord& call) {
  std::string out = text(R"({"id":)", call.id, R"(,"model_name":)", quoted(call.model),
                         R"(,"model_version":)", call.version);
  if (!call.request_id.empty()) out += text(R"(,"request_id":)", quoted(call.request_id));
  if (call.parent != 0) out += text(R"(,"parent_id":)", call.parent);
  return out;
}

}  // namespace

std::string triton_text(const TraceRecord& record) {
  return joined(record.calls, [&](const CallRecord& call) {
    std::string out = call_text(call) + "}";
    const std::string next = text(R"(,{"id":)", call.id);
    const auto put_stamps = [&](const std::vector<Timestamp>& stamps) {
      if (!record.has_timestamps) return;
      for (const Timestamp& one : stamps)
        out += text(next, R"(,"timestamps":[)", stamp_text(one), "]}");
    };
    if (call.parent == 0) put_stamps(record.transport);
    put_stamps(call.stamps);
    for (const auto& [activity, tensor] : call.tensors) {
      out += text(next, R"(,"activity":")", activity, R"(","tensor":)", tensor_text(tensor), "}");
    }
    return out;
  });
}

std::string spans_text(const TraceRecord& record) {
  const std::string calls = joined(record.calls, [&](const CallRecord& call) {
    return text(call_text(call), R"(,"span":)", record.span_of(call.id), R"(,"compute_span":)",
                record.compute_span_of(call.id), R"(,"step":)", quoted(call.step), R"(,"error":)",
                call.status.ok() ? "null" : quoted(call.status.message), R"(,"stamps":[)",
                joined(call.stamps, stamp_text), "]}");
  });
  return text(R"({"trace":")", hex_text(record.client.trace), R"(","client_span":)",
              record.client.span, R"(,"state":)", quoted(record.state), R"(,"span":)",
              record.root_span, R"(,"stamps":[)", joined(record.transport, stamp_text),
              R"(],"calls":[)", calls, "]}\n");
}

}  // namespace pyruntime
