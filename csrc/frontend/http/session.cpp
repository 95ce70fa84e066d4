#include "frontend/http/session.h"

#include <array>
#include <charconv>
#include <new>

#include "frontend/admission.h"
#include "frontend/read_fairness.h"
#include "pool/owned_bytes.h"

namespace pyruntime {
namespace {

constexpr std::size_t shared_buffer_bytes = 64 << 10;
constexpr std::size_t min_direct_read_bytes = 16 << 10;
constexpr std::size_t max_remembered_answers = 256;

void put_number(std::string& out, std::size_t number, int base = 10) {
  std::array<char, 20> digits;
  out.append(digits.begin(), std::to_chars(digits.begin(), digits.end(), number, base).ptr);
}

}  // namespace

HttpSession::HttpSession(Engine& engine, HttpTransport& transport, HttpEndpoint& endpoint,
                         const SharedRegions* regions, HttpTimeLimits time_limits)
    : engine_(engine),
      transport_(transport),
      endpoint_(endpoint),
      regions_(regions),
      time_limits_(time_limits),
      parser_(endpoint.max_body_bytes) {
  watch_time_limits();
}

// ---- Reading.

std::span<std::byte> HttpSession::shared_buffer() {
  thread_local std::vector<std::byte> shared(shared_buffer_bytes);
  return shared;
}

// The middle of a large body goes from the socket straight to its place.
std::span<std::byte> HttpSession::direct_target() const {
  if (!arriving_ || !unparsed_.empty()) return {};
  const std::span<std::byte> unfilled = arriving_->body.unfilled();
  if (unfilled.size() < min_direct_read_bytes) return {};
  return unfilled.first(std::min(unfilled.size(), bulk_slice_bytes(endpoint_.is_encrypted)));
}

std::span<std::byte> HttpSession::read_buffer() const {
  const std::span<std::byte> target = direct_target();
  return target.empty() ? shared_buffer() : target;
}

void HttpSession::receive(std::size_t count) {
  const std::span<std::byte> buffer = read_buffer();
  invariant(count <= buffer.size());
  const std::string_view bytes(reinterpret_cast<const char*>(buffer.data()), count);
  bytes_in_ += static_cast<std::int64_t>(count);
  if (is_done_) {
    transport_.discard_input();
  } else {
    unparsed_ += unparsed_.empty() ? parse(bytes) : bytes;
    start_next();
    settle();
  }
  if (count > bulk_read_bytes) transport_.count_bulk(count);
}

// Returns what must wait, since one read can hold thousands of pipelined requests.
std::string_view HttpSession::parse(std::string_view bytes) {
  using Event = HttpRequestParser::Event;
  while (!is_done_ && requests_.size() <= 1) {
    const Event event = parser_.next(bytes);
    if (event == Event::none) break;
    try {
      if (event == Event::head) {
        on_head();
      } else if (event == Event::end) {
        on_end();
      } else if (event == Event::error && is_skipping_) {
        stop_reading();  // the request has had its answer
      } else if (event == Event::error) {
        refuse_arriving(error_reply(parser_.error().status, parser_.error().message), true);
      } else if (!is_skipping_) {
        if (!arriving_->request.head.body_size) {
          admit(arriving_->body.size() + parser_.body().size());
        }
        arriving_->body.append(parser_.body(), storage_for(*arriving_));
      }
    } catch (const Error& error) {
      refuse_arriving(error_reply(error.status()), false);
    } catch (const std::bad_alloc&) {
      refuse_arriving(error_reply(no_memory()), true);
    }
  }
  return is_done_ ? "" : bytes;
}

void HttpSession::on_head() {
  arriving_ = std::make_unique<Exchange>(HttpRequest{std::exchange(parser_.head(), {})});
  HttpRequest& request = arriving_->request;
  HttpHead& head = request.head;
  owes_continue_ = head.expects_continue;
  if (endpoint_.serves_inference && head.method() == "POST" && !head.find("content-encoding")) {
    arriving_->model = match_infer_url(head.url());
  }
  if (std::optional<HttpReply> refusal = check_access(*arriving_)) {
    return refuse_arriving(std::move(*refusal), false);
  }
  for (const std::string& name : endpoint_.secret_names) head.remove(name);
  if (endpoint_.forwards_headers) {
    head.for_each([&](std::string_view name, std::string_view value) {
      if (forwards(name)) request.forwarded.emplace_back(name, value);
    });
  }
  admit(head.body_size.value_or(0));
  arriving_->body = ArrivingBody(head.body_size, storage_for(*arriving_));
}

// Python decides, unless no key is needed and the request is no web page's, for a Host that has
// passed before.
std::optional<HttpReply> HttpSession::check_access(const Exchange& exchange) {
  const HttpHead& head = exchange.request.head;
  const bool may_need_key =
      exchange.model ? endpoint_.restricts_inference : !endpoint_.secret_names.empty();
  const std::string_view host = head.find("host").value_or("");
  auto& own_hosts = endpoint_.own_hosts;
  const bool is_unknown_host = endpoint_.checks_origin && !own_hosts.contains(host);
  if (!may_need_key && !is_unknown_host && !(endpoint_.checks_origin && head.find("origin"))) {
    return std::nullopt;
  }
  std::optional<HttpReply> refusal = transport_.refusal(head);
  if (!refusal && is_unknown_host) {
    if (own_hosts.size() == max_remembered_answers) own_hosts.clear();
    own_hosts.emplace(host);
  }
  return refusal;
}

bool HttpSession::forwards(std::string_view name) {
  auto& known = endpoint_.is_forwarded;
  if (const auto found = known.find(name); found != known.end()) return found->second;
  if (known.size() == max_remembered_answers) known.clear();
  return known.emplace(name, transport_.forwards(name)).first->second;
}

// Python's bodies stay out of the pool, because a traceback may keep one until a full GC.
Storage& HttpSession::storage_for(const Exchange& exchange) const {
  static Storage heap;
  return exchange.model ? engine_.pool() : heap;
}

void HttpSession::admit(std::size_t body_bytes) {
  admit_http_body(engine_, arriving_->request.reservation, arriving_->request.head.url(),
                  body_bytes);
}

void HttpSession::on_end() {
  if (std::exchange(is_skipping_, false)) return;
  const bool is_last = is_draining_ || !arriving_->request.head.keeps_alive;
  requests_.push_back(std::move(arriving_));
  owes_continue_ = is_timing_arrival_ = false;
  if (is_last) stop_reading();
}

// Answers the request that has begun, and drops the rest of its body as it comes.
void HttpSession::refuse_arriving(HttpReply reply, bool is_last) {
  HttpHead& head = arriving_ ? arriving_->request.head : parser_.head();
  // A client that waits for "100 Continue" may or may not send its body after this.
  is_last |= owes_continue_ || is_draining_ || !head.keeps_alive;
  requests_.push_back(std::make_unique<Exchange>(HttpRequest{std::move(head)}));
  requests_.back()->refusal = std::move(reply);
  arriving_.reset();
  is_skipping_ = true;
  is_timing_arrival_ = false;
  if (is_last) stop_reading();
}

void HttpSession::stop_reading() {
  is_done_ = true;
  owes_continue_ = false;
  arriving_.reset();
}

void HttpSession::drop_requests() {
  stop_reading();
  if (call_) std::exchange(call_, nullptr)->cancel();
  requests_.clear();
  is_answering_ = is_streaming_ = false;
}

bool HttpSession::on_eof(bool cannot_wait) {
  drop_requests();
  if (cannot_wait) write_slices(false);
  is_finished_ |= unwritten_.empty();
  return !is_finished_;
}

void HttpSession::drain() {
  is_draining_ = true;
  if (!has_begun()) stop_reading();
  settle();
}

// ---- Answering.

void HttpSession::resume() {
  is_resume_due_ = false;
  write_slices();
  if (!is_backed_up() && unread_.model_quota()) {
    unread_ = {};
    reader_timer_.clear();
    if (is_streaming_) transport_.resume_stream();
  }
  if (!unparsed_.empty()) {
    parsed_ = unparsed_.size() - parse(std::string_view(unparsed_).substr(parsed_)).size();
    if (parsed_ == unparsed_.size()) {
      std::string().swap(unparsed_);
      parsed_ = 0;
    }
  }
  start_next();
  settle();
}

void HttpSession::start_next() {
  if (requests_.empty() || is_answering_ || is_resume_due_ || is_backed_up()) return;
  Exchange& exchange = *requests_.front();
  HttpRequest& request = exchange.request;
  // Only now, because an unread reply to its own client could have kept it waiting.
  request.reservation.set_kind(Reservation::Kind::work);
  if (!join_body(exchange)) return;
  is_answering_ = true;
  if (exchange.refusal) return respond(std::move(*exchange.refusal));
  request.body = exchange.body.take();
  if (!exchange.model) {
    return transport_.serve({request.head, std::move(request.body), std::move(request.reservation),
                             std::move(request.forwarded)});
  }
  HttpInferCall::Owner& owner = *this;
  call_ = std::make_shared<HttpInferCall>(engine_, owner, request, std::move(*exchange.model),
                                          regions_);
  call_->start();
}

// Returns false if it must go on later.
bool HttpSession::join_body(Exchange& exchange) {
  try {
    while (!exchange.body.is_joined()) {
      const std::size_t copied = exchange.body.join_piece(storage_for(exchange));
      if (copied > bulk_read_bytes && !transport_.count_bulk(copied)) return false;
    }
  } catch (const std::bad_alloc&) {
    exchange.refusal = error_reply(no_memory());
  }
  return true;
}

void HttpSession::on_reply(HttpReply reply) {
  const std::shared_ptr<HttpInferCall> ended = std::move(call_);
  if (reply.coding.empty()) return respond(std::move(reply));
  transport_.compress(std::move(reply));
}

void HttpSession::respond(HttpReply reply, bool has_more, std::string_view url) {
  if (!is_answering_) return;
  const HttpHead& head = requests_.front()->request.head;
  const std::size_t size = reply.body_size();
  const bool is_streamed = has_more || is_streaming_;
  const bool is_chunked = is_streamed && !head.is_http_1_0;
  if (is_streamed && !is_chunked) {  // the body ends when the connection does
    stop_reading();
    requests_.resize(1);
  }
  std::string start = is_streaming_ ? "" : reply_head(reply, is_streamed);
  if (is_chunked && size != 0) {
    put_number(start, size, 16);
    start += "\r\n";
  }
  if (is_chunked) {
    const std::string end = text(size != 0 ? "\r\n" : "", has_more ? "" : "0\r\n\r\n");
    if (reply.tail.empty()) reply.body += end;
    if (!reply.tail.empty()) reply.tail.push_back(owned_bytes(end));
  }
  put(std::move(start), head.method() == "HEAD" ? HttpReply{} : std::move(reply));
  if (is_backed_up()) hold_reply(url.empty() ? head.url() : url, size);

  is_streaming_ = has_more;
  if (has_more) return;
  is_answering_ = false;
  requests_.pop_front();
  if ((!requests_.empty() || !unparsed_.empty()) && !std::exchange(is_resume_due_, true)) {
    transport_.resume_soon();
  }
  settle();
}

std::string HttpSession::reply_head(const HttpReply& reply, bool is_streamed) const {
  std::string out;
  out.reserve(128 + reply.headers.size());
  out += "HTTP/1.1 ";
  put_number(out, static_cast<std::size_t>(reply.status));
  out += ' ';
  // A graph passes on a remote step's status, which may be any three digits.
  if (const auto known = endpoint_.phrases.find(reply.status); known != endpoint_.phrases.end()) {
    out += known->second;
  }
  if (!is_streamed) {
    out += "\r\nContent-Length: ";
    put_number(out, reply.body_size());
  } else if (!requests_.front()->request.head.is_http_1_0) {
    out += "\r\nTransfer-Encoding: chunked";
  }
  const bool is_last = is_done_ && requests_.size() == 1;
  out += is_last ? "\r\nConnection: close\r\n" : "\r\nConnection: keep-alive\r\n";
  out.append(reply.headers).append("\r\n");
  return out;
}

// Writes `start` and then the reply's body, behind what is already waiting.
void HttpSession::put(std::string start, HttpReply reply) {
  if (unwritten_.empty() && reply.body.size() <= max_copied_body_bytes) {
    bytes_out_ += std::ssize(start) + std::ssize(reply.body);
    transport_.write(start, reply.body);
  } else {
    unwritten_.push_back(owned_bytes(std::move(start)));
    unwritten_.push_back(owned_bytes(std::move(reply.body)));
  }
  for (BufferRef& part : reply.tail) unwritten_.push_back(std::move(part));
  write_slices();
}

void HttpSession::write_slices(bool may_wait) {
  while (!unwritten_.empty() && !(may_wait && is_socket_full_)) {
    BufferRef& first = unwritten_.front();
    const std::size_t size = std::min(first.size(), bulk_slice_bytes(endpoint_.is_encrypted));
    BufferRef slice = first.slice(0, size);
    first = first.slice(size, first.size() - size);
    if (first.size() == 0) unwritten_.pop_front();
    bytes_out_ += static_cast<std::int64_t>(size);
    transport_.write(std::move(slice));
    // However short a write is, it costs a system call.
    const std::size_t cost = std::max(size, bulk_read_bytes);
    if (may_wait && !unwritten_.empty() && !transport_.count_bulk(cost)) return;
  }
}

// Counts a reply against the memory limit until the socket has taken it.
void HttpSession::hold_reply(std::string_view url, std::size_t bytes) {
  if (unread_.model_quota()) return unread_.resize(std::max(bytes, unread_.bytes()));
  const ModelInUrl model = model_in_url(url);
  unread_ = {quota_of(engine_, model.name, model.version),
             std::make_shared<ConnectionQuota>(engine_.core().memory_limiter()), bytes};
  reader_ = {};
  watch_reader();
}

// ---- Waiting.

// Acts on whatever has changed.
void HttpSession::settle() {
  if (is_finished_) return;
  if (owes_continue_ && requests_.empty()) {
    owes_continue_ = false;
    put("HTTP/1.1 100 Continue\r\n\r\n", {});
  }
  watch_time_limits();
  if (is_done_ && requests_.empty() && unwritten_.empty()) {
    is_finished_ = true;
    return transport_.finish();
  }
  // Reading goes on behind one request, because that is how we learn that its client left.
  const bool wants_input = requests_.size() <= 1 && (unparsed_.empty() || is_done_);
  if (std::exchange(wants_input_, wants_input) != wants_input) transport_.want_input(wants_input);
  if (has_begun() && !sender_timer_.is_set()) {
    sender_ = {};
    watch_sender();
  }
}

// Answers 408 if a request stops arriving. One timer covers many that each come in time.
void HttpSession::watch_sender() {
  const Instant due = Engine::now() + StallDetector::check_period(ClientWait::send);
  sender_timer_.set(engine_.core().timers(), due, [this] {
    if (!has_begun() || !wants_input_) return;
    const bool blocks = arriving_ && arriving_->request.reservation.has_blocked_others();
    const StallVerdict verdict = sender_.check(Engine::now(), ClientWait::send, bytes_in_, blocks);
    if (verdict == StallVerdict::keep) return watch_sender();
    const std::string_view problem =
        verdict == StallVerdict::stalled
            ? "the server is overloaded, and the body has stalled for 3 s"
            : "no more of the request came for 60 s; is its Content-Length too large?";
    refuse_arriving(error_reply(408, problem), true);
    transport_.resume_soon();
  });
}

// It goes on after `finish` or a half-close, for as long as the client is behind.
void HttpSession::watch_reader() {
  // Both are asked, because each answers for the time since it was last asked.
  const bool holds_memory = unread_.has_blocked_others();
  const bool holds_model = is_streaming_ && transport_.has_stream_blocked_others();
  const auto delivered = bytes_out_ - static_cast<std::int64_t>(transport_.undelivered_bytes());
  const Instant now = Engine::now();
  if (reader_.check(now, ClientWait::read, delivered, holds_memory || holds_model) !=
      StallVerdict::keep) {
    is_finished_ = true;
    return transport_.abort();
  }
  reader_timer_.set(engine_.core().timers(), now + StallDetector::check_period(ClientWait::read),
                    [this] { watch_reader(); });
}

void HttpSession::watch_time_limits() {
  if (time_limits_.read == Duration::max() && time_limits_.idle == Duration::max()) return;
  const bool is_waiting = requests_.empty() && !is_done_;
  const bool is_arriving = is_waiting && has_begun();
  if (std::exchange(is_timing_arrival_, is_arriving) && is_arriving) return;
  const Duration limit = is_arriving ? time_limits_.read : time_limits_.idle;
  limit_timer_.set(engine_.core().timers(), is_waiting ? after(Engine::now(), limit) : never,
                   [this] {
                     stop_reading();
                     transport_.resume_soon();
                   });
}

void admit_http_body(Engine& engine, Reservation& reservation, std::string_view url,
                     std::size_t body_bytes) {
  if (reservation.model_quota()) {
    admit_larger(reservation, body_bytes);
  } else if (body_bytes > max_unreserved_http_bytes) {
    const ModelInUrl model = model_in_url(url);
    reservation = admit_arriving(engine, model.name, model.version, body_bytes);
  }
}

}  // namespace pyruntime
