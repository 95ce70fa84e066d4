// A ModelInferRequest on a stream that has been refused for memory, and is discarded as it arrives.
// This keeps the few fields that its error needs: its id, and what names its model and sequence.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "base/status.h"
#include "codec/protobuf.h"

namespace pyruntime {

class RefusedRequest {
 public:
  explicit RefusedRequest(Status why) : why_(std::move(why)) {}

  const Status& why() const { return why_; }

  // Takes the message's next bytes. Throws Error if they are not protobuf.
  void read(std::string_view bytes) {
    while (!bytes.empty()) {
      if (left_ == 0) {
        read_header(bytes.front());
        bytes.remove_prefix(1);
        continue;
      }
      const std::string_view piece = bytes.substr(0, left_);
      if (is_in_envelope()) field_ += piece.substr(0, max_kept_bytes - field_.size());
      bytes.remove_prefix(piece.size());
      left_ -= piece.size();
      if (left_ == 0) end_field();
    }
  }

  // Those fields, which form a valid message. Nothing if they were too long to keep.
  std::optional<std::string_view> envelope() const {
    return kept_.size() < max_kept_bytes ? std::optional<std::string_view>(kept_) : std::nullopt;
  }

 private:
  static constexpr std::size_t max_kept_bytes = 64 << 10;
  static constexpr std::size_t max_header_bytes = 20;  // two varints

  bool is_in_envelope() const {
    namespace infer = protobuf::infer;
    return tag_ == infer::model_name || tag_ == infer::model_version || tag_ == infer::id ||
           tag_ == infer::parameters;
  }

  // A field's header is its tag, and the varint after that if its type has one.
  void read_header(char byte) {
    field_ += byte;
    if ((byte & 0x80) != 0 && field_.size() < max_header_bytes) return;
    protobuf::Reader reader(field_);
    tag_ = reader.varint();
    const auto type = static_cast<protobuf::WireType>(tag_ & 7);
    if (type == protobuf::WireType::fixed32 || type == protobuf::WireType::fixed64) {
      left_ = type == protobuf::WireType::fixed32 ? 4 : 8;
    } else if (reader.has_more()) {
      const std::uint64_t value = reader.varint();
      if (type == protobuf::WireType::bytes) left_ = value;
      header_bytes_ = field_.size();
      if (left_ == 0) end_field();
    }
  }

  void end_field() {
    const bool is_wanted =
        tag_ == protobuf::infer::parameters ? names_sequence() : is_in_envelope();
    if (is_wanted && kept_.size() < max_kept_bytes) kept_ += field_;
    field_.clear();
  }

  // Whether the parameter in `field_`, which may have been cut short, says which sequence it is in.
  bool names_sequence() const {
    try {
      for (protobuf::Reader entry(std::string_view(field_).substr(header_bytes_));
           entry.has_more();) {
        const protobuf::Field field = entry.field();
        if (field.tag == protobuf::map_entry::key) return field.bytes == "sequence_id";
      }
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): its key is too long to be that
    }
    return false;
  }

  Status why_;
  std::string kept_;
  std::string field_;  // the start of the one that is arriving, with its header
  std::size_t header_bytes_ = 0;
  std::uint64_t tag_ = 0;
  std::uint64_t left_ = 0;  // of its bytes; zero while its header arrives
};

}  // namespace pyruntime
