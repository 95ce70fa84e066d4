// A gRPC connection: HTTP/2 frames, metadata and messages, between a slow socket and slow models.
//
// An input is a list of steps, each a kind, flags, a stream and a payload. Most kinds are a frame
// whose length is filled in, so that the fuzzer gets past libnghttp2 and into our code.
#include <cstring>
#include <set>

#include "../native/simulation.h"
#include "base/text.h"
#include "codec/infer.h"
#include "frontend/grpc/session.h"
#include "target.h"

using namespace pyruntime;
using namespace pyruntime::testing;

namespace {

enum Step : std::uint8_t {
  data_frame = 0,
  headers_frame = 1,
  reset_frame = 3,
  settings_frame = 4,
  window_frame = 8,
  continuation_frame = 9,  // the last that HTTP/2 defines
  message_frame,           // DATA, with gRPC's prefix filled in too
  loose_bytes,
  models_answer,
  python_works,
  socket_fills,
  server_drains,
  step_count,
};
constexpr unsigned ends_stream = 1, ends_headers = 4, is_compressed = 64;

std::string big_endian(std::size_t number, int size) {
  std::string bytes;
  while (size-- > 0) bytes += static_cast<char>(number >> (8 * size));
  return bytes;
}

std::size_t from_big_endian(std::string_view bytes) {
  std::size_t number = 0;
  for (const unsigned char byte : bytes) number = number << 8 | byte;
  return number;
}

std::string frame(unsigned type, unsigned flags, unsigned stream, std::string_view payload) {
  return text(big_endian(payload.size(), 3), big_endian(type, 1), big_endian(flags, 1),
              big_endian(stream, 4), payload);
}

// Answers with its inputs.
class Echo final : public HeldModel {
 public:
  using HeldModel::HeldModel;

  bool reads_headers() const override { return name() == "p"; }

  void answer() {
    const bool streams = signature().is_decoupled;
    while (held() != 0) {
      Call& call = take();
      core().respond(call, {.outputs = std::move(call.request.inputs), .is_final = !streams});
      if (streams) core().respond(call, {.is_empty = true});
    }
  }
};

// Python's part. Its one method is an echo, and its compression changes nothing.
class Connection final : GrpcTransport {
 public:
  explicit Connection(GrpcSettings settings) {
    for (const char* name : {"m", "d", "p"}) {
      models_.push_back(std::make_shared<Echo>(engine_.core(), name, *name == 'd'));
      engine_.core().publish(name, {models_.back()});
    }
    session_.emplace(engine_, static_cast<GrpcTransport&>(*this), settings);
    receive("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(settings_frame, 0, 0, ""));
  }

  void take(Step step, unsigned flags, unsigned stream, std::string_view payload) {
    if (step <= continuation_frame) receive(frame(step, flags, stream, payload));
    if (step == loose_bytes) receive(payload);
    if (step == message_frame) {
      const std::string prefix =
          big_endian((flags & is_compressed) != 0, 1) + big_endian(payload.size(), 4);
      receive(frame(data_frame, flags & ends_stream, stream, text(prefix, payload)));
    }
    if (step == models_answer) {
      for (const auto& model : models_) model->answer();
    }
    if (step == python_works) work();
    if (step == socket_fills) flags != 0 ? session_->pause_writing() : session_->resume_writing();
    if (step == server_drains) session_->drain();
    engine_.run_pass();
  }

  // The client leaves. Returns whether it was sent any message.
  bool close() {
    session_.reset();
    engine_.run_pass();
    REQUIRE(engine_.core().open_calls() == 0);
    REQUIRE(engine_.pool().leased_bytes() == 0);
    bool has_message = false;
    std::set<std::size_t> ended;
    for (Choices frames(written_); !frames.rest().empty();) {
      const std::size_t size = from_big_endian(frames.bytes(3));
      const unsigned type = frames.byte(), flags = frames.byte();
      const std::size_t stream = from_big_endian(frames.bytes(4));
      REQUIRE(frames.bytes(size).size() == size);
      if (type != data_frame && type != headers_frame) continue;
      REQUIRE(!ended.contains(stream));
      if ((flags & ends_stream) != 0) ended.insert(stream);
      has_message = has_message || type == data_frame;
    }
    return has_message;
  }

 private:
  using Chore = std::function<void(GrpcCall&)>;

  void receive(std::string_view bytes) {
    while (!bytes.empty() && !is_finished_) {
      const std::span<std::byte> buffer = session_->read_buffer();
      const std::size_t count = bytes.copy(reinterpret_cast<char*>(buffer.data()), buffer.size());
      bytes.remove_prefix(count);
      session_->receive(count);
    }
  }

  void work() {
    for (const auto& [id, chore] : std::exchange(chores_, {})) {
      if (GrpcCall* call = session_->find(id)) chore(*call);
      engine_.run_pass();
    }
  }

  bool on_open(StreamId id, std::string_view path, std::string_view) override {
    if (path != "/echo") return false;
    REQUIRE(python_calls_.insert(id).second);
    chores_.emplace_back(id, &GrpcCall::read);
    return true;
  }
  void on_message(StreamId id, std::optional<std::string_view> message) override {
    REQUIRE(python_calls_.contains(id));
    chores_.emplace_back(id, [copy = std::optional<std::string>(message)](GrpcCall& call) {
      if (!copy) return call.end({});
      call.write(*copy);
      call.read();
    });
  }
  void on_close(StreamId id) override { REQUIRE(python_calls_.erase(id) == 1); }
  void inflate(StreamId id, std::string_view, BufferRef message) override {
    chores_.emplace_back(id, [copy = text(message.view())](GrpcCall& call) {
      call.on_inflated(Storage().copy(copy));
    });
  }
  void deflate(StreamId id, std::string_view, std::vector<BufferRef> pieces) override {
    std::string whole;
    for (const BufferRef& piece : pieces) whole += piece.view();
    chores_.emplace_back(id, [whole](GrpcCall& call) { call.on_deflated(Storage().copy(whole)); });
  }
  bool forwards(std::string_view name) override { return !name.starts_with("x-"); }
  void write(std::string_view bytes) override {
    REQUIRE(!is_finished_);
    written_ += bytes;
  }
  bool count_bulk(std::size_t) override { return true; }
  void finish() override { REQUIRE(!std::exchange(is_finished_, true)); }
  void abort() override { finish(); }

  // The pool is sparse, so a message that only claims to be large costs nothing there.
  Engine engine_{std::size_t{1} << 38, [](const std::string&) {}};
  std::vector<std::shared_ptr<Echo>> models_;
  std::vector<std::pair<StreamId, Chore>> chores_;
  std::set<StreamId> python_calls_;
  std::string written_;
  bool is_finished_ = false;
  std::optional<GrpcSession> session_;
};

bool run_grpc(std::string_view input) {
  Choices choices(input);
  const unsigned settings = choices.byte();
  Connection connection(
      {.forwards_metadata = (settings & 1) != 0, .compresses = (settings & 2) != 0});
  while (!choices.rest().empty()) {
    const auto step = static_cast<Step>(choices.byte() % step_count);
    const unsigned flags = choices.byte(), stream = choices.byte();
    connection.take(step, flags, stream, choices.bytes(choices.two_bytes()));
  }
  return connection.close();
}

std::string step(Step kind, unsigned flags = 0, unsigned stream = 0,
                 std::string_view payload = "") {
  return text(big_endian(kind, 1), big_endian(flags, 1), big_endian(stream, 1),
              two_bytes(payload.size()), payload);
}

// As HPACK spells a short one out.
std::string field(std::string_view name, std::string_view value) {
  return text(big_endian(name.size(), 2), name, big_endian(value.size(), 1), value);
}

const Strings metadata{
    field("grpc-timeout", "9S"),        field("grpc-timeout", "1n"),
    field("grpc-encoding", "gzip"),     field("grpc-accept-encoding", "deflate,gzip"),
    field("triton_grpc_error", "true"), field("seldon-model", "p.pipeline"),
    field("x-request-id", "1"),         field("priority", "1"),
    field("traceparent", "00-1-1-01")};

std::string request(const char* model, std::int64_t elements) {
  Tensors inputs;
  inputs.push_back(filled("X", {elements}));
  std::string message;
  encode_request_proto({model, "", "1", {}, inputs, {}}, message);
  return message;
}

Strings grpc_seeds() {
  const std::string service = "/inference.GRPCInferenceService/";
  const Strings interruptions{"", step(socket_fills, 1), step(server_drains),
                              step(reset_frame, 0, 1, big_endian(8, 4)),
                              step(settings_frame, 0, 0, big_endian(4, 2) + big_endian(3, 4))};
  Strings all;
  for (const std::string& path :
       {service + "ModelInfer", service + "ModelStreamInfer", text("/echo")}) {
    for (const std::string& entry : metadata) {
      const std::string headers = field(":method", "POST") + field(":scheme", "http") +
                                  field(":authority", "a") + field(":path", path) +
                                  field("content-type", "application/grpc") + entry;
      const std::string message =
          request(all.size() % 4 == 3 ? "d" : "m", entry == metadata[3] ? 300 : 2);
      const unsigned flags = entry == metadata[2] ? is_compressed : 0;
      const std::string work = step(python_works) + step(models_answer) + step(python_works);
      all.push_back(big_endian(3, 1) + step(headers_frame, ends_headers, 1, headers) +
                    (path.ends_with("ModelInfer") ? "" : step(message_frame, flags, 1, message)) +
                    step(message_frame, flags | ends_stream, 1, message) +
                    interruptions[all.size() % interruptions.size()] + work +
                    step(window_frame, 0, 1, big_endian(999, 4)) + step(socket_fills, 0) + work);
    }
  }
  return all;
}

const bool has_grpc_target = add_fuzz_target("grpc", {run_grpc, grpc_seeds, metadata});

}  // namespace
