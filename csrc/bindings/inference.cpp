// `_core.Inference`, through which HTTP's generate routes and an embedded server run a request.

#include <algorithm>
#include <deque>
#include <optional>
#include <utility>

#include "bindings/embedded.h"
#include "bindings/packets.h"
#include "codec/infer.h"
#include "codec/request_rules.h"
#include "core/connection_quota.h"
#include "frontend/infer_context.h"
#include "frontend/seldon_headers.h"

namespace pyruntime {
namespace {

// One call, from its decoded request to its encoded replies. `response_` is the current one.
class Inference final : Caller, Flushable {
 public:
  Inference(py::object owner, Engine& engine, std::string&& model, std::string&& version,
            DecodedRequest&& decoded, Arrival arrival = {})
      : owner_(std::move(owner)),
        engine_(engine),
        decoded_(std::move(decoded)),
        arrival_(std::move(arrival)) {
    decoded_.model = std::move(model);
    decoded_.version = std::move(version);
  }
  Inference(const Inference&) = delete;
  Inference& operator=(const Inference&) = delete;
  ~Inference() { abandon(); }

  static std::unique_ptr<Inference> from_generate(py::object owner, std::string model,
                                                  std::string version, const py::buffer& body,
                                                  bool is_off_loop) {
    auto& engine = owner.cast<Engine&>();
    const Instant received = engine.tracer().now_if_on();
    const Signature signature = engine.look_up(model, version)->signature();  // it may be unloaded
    const py::buffer_info buffer = body.request();
    const std::string_view bytes(static_cast<const char*>(buffer.ptr),
                                 static_cast<std::size_t>(buffer.size));
    DecodedRequest decoded = with_storage(
        engine, is_off_loop, [&](Storage& to) { return decode_generate(bytes, signature, to); });
    return std::make_unique<Inference>(std::move(owner), engine, std::move(model),
                                       std::move(version), std::move(decoded),
                                       Arrival{Protocol::http, received});
  }

  static std::unique_ptr<Inference> from_local(py::object owner, std::string model,
                                               std::string version, std::string id,
                                               const py::dict& parameters, const py::list& inputs,
                                               std::vector<std::string> outputs) {
    auto& engine = owner.cast<Engine&>();
    DecodedRequest decoded =
        local_request(std::move(id), parameters, inputs, std::move(outputs), engine.pool());
    return std::make_unique<Inference>(std::move(owner), engine, std::move(model),
                                       std::move(version), std::move(decoded));
  }

  void forward(Headers headers) {
    invariant(!infer_context_);
    forward_header_pairs(decoded_.request, std::move(headers));
  }

  void take_over(Reservation& reservation) {
    decoded_.request.reservation = std::move(reservation);
  }

  bool has_blocked_others() { return unread_.has_blocked_others(); }

  void join_trace(std::string traceparent, std::string tracestate) {
    arrival_.traceparent = std::move(traceparent);
    arrival_.tracestate = std::move(tracestate);
  }

  void start_stream(py::object on_responses, std::optional<std::uint64_t> timeout_us,
                    const py::object& headers) {
    stream_ = std::make_unique<std::deque<Response>>();
    quota_ = std::make_shared<ConnectionQuota>(engine_.core().memory_limiter());
    start(std::move(on_responses), timeout_us, headers);
  }

  void start(py::object on_done, std::optional<std::uint64_t> timeout_us,
             const py::object& headers) {
    invariant(!infer_context_);
    is_refused_ = true;  // until it has been submitted
    decoded_.request.throttle = quota_;
    infer_context_ = std::make_unique<InferContext>(engine_, std::move(decoded_), nullptr);
    if (!stream_) infer_context_->require_one_response();
    if (engine_.tracer().is_on()) infer_context_->arrival() = std::move(arrival_);
    if (infer_context_->model().reads_headers()) {
      infer_context_->give_headers(headers().cast<Headers>(), false);
    }
    const Instant deadline = timeout_us ? after(Engine::now(), microseconds(*timeout_us)) : never;
    call_ = infer_context_->submit(*this, 0, deadline);
    is_refused_ = false;
    on_done_ = std::move(on_done);
    engine_.run_pass_soon();
  }

  bool next_response() {
    response_ = {};
    unread_.resize(unread_.bytes() - std::exchange(current_weight_, 0));
    if (stream_->empty()) return false;
    response_ = std::move(stream_->front());
    stream_->pop_front();
    current_weight_ = response_.weight();
    if (!response_.is_empty) infer_context_->prepare(response_);
    return true;
  }

  bool is_final() const { return response_.is_final; }
  bool is_empty() const { return response_.is_empty && response_.status.ok(); }

  void pause() { engine_.pause(call_); }

  void resume() {
    engine_.resume(call_);
    engine_.run_pass();
  }

  void cancel() {
    abandon();
    engine_.run_pass();
  }

  void close() {
    // A refusal may have ended a sequence, which a shutdown could be waiting for.
    const bool needs_pass =
        call_ != 0 || is_refused_ || stream_ || std::ranges::any_of(response_.outputs, is_pooled);
    abandon();
    response_ = {};
    unread_ = {};
    // A request that was refused is still here, and a traceback may keep us until a full GC.
    Request& unsent = infer_context_ ? infer_context_->request() : decoded_.request;
    unsent.inputs.clear();
    unsent.host_copies.reset();
    unsent.reservation = {};
    if (needs_pass) engine_.run_pass();
  }

  std::size_t printed_bytes() const {
    std::size_t total = 0;
    for (const Tensor& output : response_.outputs) total += output.data.size();
    return total;
  }

  py::bytes generate_reply(bool is_off_loop) const {
    const ReplyHeader header = reply_header();
    std::string line;
    without_gil_if(is_off_loop, [&] { encode_generate(header, response_, line); });
    return line;
  }

  HeldPacket take_reply() {
    const ReplyHeader header = reply_header();
    auto context = std::make_shared<Context>();
    context->id = header.id;
    return {owner_,
            {.context = std::move(context),
             .tensors = std::exchange(response_.outputs, {}),
             .parameters = std::exchange(response_.parameters, {}),
             .model = std::string(header.model),
             .version = header.version}};
  }

 private:
  static bool is_pooled(const Tensor& tensor) { return tensor.data.arena() != nullptr; }

  ReplyHeader reply_header() const {
    invariant(infer_context_ && (stream_ || call_ == 0));
    if (!response_.status.ok()) throw Error(response_.status.code, response_.status.message);
    return infer_context_->header();
  }

  // Python hears when the pass ends, so that it never runs in the middle of the core's work.
  void on_response(std::uint64_t, Response response) override {
    if (response.is_final) call_ = 0;
    if (!unread_.model_quota()) unread_ = {infer_context_->model().model_quota(), quota_};
    unread_.resize(unread_.bytes() + response.weight());
    if (stream_) {
      stream_->push_back(std::move(response));
    } else {
      infer_context_->prepare(response);
      response_ = std::move(response);
    }
    engine_.flush_later(*this);
  }

  void flush() override {
    // The call may destroy `this`.
    const py::object on_done = call_ == 0 ? std::move(on_done_) : py::object(on_done_);
    guarded(on_done, [&] { on_done(); });
  }

  void abandon() {
    if (call_ != 0) engine_.cancel(std::exchange(call_, 0));
    engine_.withdraw(*this);
    on_done_ = {};
    if (stream_) stream_->clear();
  }

  py::object owner_;  // keeps the engine, and so the pool, for as long as the tensors below
  Engine& engine_;
  DecodedRequest decoded_;  // until `start`
  Arrival arrival_;         // likewise
  std::unique_ptr<InferContext> infer_context_;
  Response response_;
  std::unique_ptr<std::deque<Response>> stream_;  // the responses after it
  UnreadResponse unread_;                         // for both
  std::shared_ptr<ConnectionQuota> quota_;        // null unless it is a stream
  std::size_t current_weight_ = 0;
  py::object on_done_;
  CallId call_ = 0;
  bool is_refused_ = false;
};

}  // namespace

void bind_inference(py::module_& module) {
  py::class_<Inference>(module, "Inference")
      .def_static("from_generate", &Inference::from_generate)
      .def_static("from_local", &Inference::from_local)
      .def("forward_headers", &Inference::forward)
      .def("take_over", &Inference::take_over)
      .def("has_blocked_others", &Inference::has_blocked_others)
      .def("join_trace", &Inference::join_trace)
      .def("start", &Inference::start)
      .def("start_stream", &Inference::start_stream)
      .def("next_response", &Inference::next_response)
      .def_property_readonly("is_final", &Inference::is_final)
      .def_property_readonly("is_empty", &Inference::is_empty)
      .def("pause", &Inference::pause)
      .def("resume", &Inference::resume)
      .def("cancel", &Inference::cancel)
      .def("close", &Inference::close)
      .def("printed_bytes", &Inference::printed_bytes)
      .def("generate_reply", &Inference::generate_reply)
      .def("take_reply", &Inference::take_reply);

  module.def("choose_model", [](std::string_view header, std::string_view model) {
    return lossy_str(choose_model(header, model));
  });
  module.attr("SMALLEST_POOLED_TENSOR") = smallest_pooled_tensor;
}

}  // namespace pyruntime
