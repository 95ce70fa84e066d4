// What the server reads from a worker: results, streamed responses, calls, handovers and
// releases.
#include <unistd.h>

#include "../native/simulation.h"
#include "base/text.h"
#include "ipc/link_set.h"
#include "target.h"

using namespace pyruntime;
using namespace pyruntime::testing;

namespace {

constexpr std::size_t large = 8192;  // elements, which makes a tensor travel as a handle

// An input is a byte of settings, and then messages, each after two bytes of length.
bool run_channel(std::string_view input) {
  Choices choices(input);
  const unsigned settings = choices.byte();
  Pool pool(std::size_t{1} << 20);
  Simulation sim;
  Signature signature = x_to_y();
  signature.is_decoupled = (settings & 1) != 0;
  const auto model = sim.add_model("m", signature);
  FakeWorker& callee = sim.add_worker(sim.add_model("other", x_to_y()));
  LinkSet links(sim.core, pool);
  const std::shared_ptr<WorkerLink> opened = links.open();
  WorkerLink& link = *opened;
  bool is_corrupt = false;
  link.serve(model, getpid(), [&](const std::string&) { is_corrupt = true; });
  std::vector<Descriptor> fds = link.take_worker_fds();
  const SharedMemory memory(std::move(fds[channel_fd]), Access::read_write);
  ChannelPage& page = *reinterpret_cast<ChannelPage*>(memory.data());
  Outbox outbox(page.to_server);

  Ids calls;
  for (int count = 0; count < 3; ++count) {
    calls.push_back(sim.submit(model, filled("X", {large}, 0, pool)));
  }
  if ((settings & 2) != 0) sim.cancel(calls.back());
  while (!choices.rest().empty() && !is_corrupt) {
    if ((settings & 4) == 0) std::ranges::fill(page.slots, 0);  // it claims every batch
    const std::string_view message = choices.bytes(choices.two_bytes());
    outbox.post([&] {
      for (const char byte : message) outbox.put(byte);
    });
    outbox.push();
    page.server_was_rung = true;
    link.receive();
    sim.core.run_until_idle();
    if ((settings & 8) != 0 && !callee.is_idle()) callee.finish(1ms, {Code::unknown, "failed"});
    links.flush();
  }

  links.close(link, "was killed");
  model->give_up("it is dead");
  sim.core.run_until_idle();
  while (!callee.is_idle()) callee.finish(1ms, {Code::unknown, "failed"});
  REQUIRE(sim.core.open_calls() == 0);
  if ((settings & 2) != 0) calls.pop_back();
  for (const CallId call : calls) {
    for (const Tensor& output : sim.responses.at(call).outputs) REQUIRE(!size_problem(output));
  }
  sim.responses.clear();
  REQUIRE(pool.leased_bytes() == 0);
  return !is_corrupt;
}

// Writes messages as a worker does, with each tensor's bytes in the one location.
class Script {
 public:
  explicit Script(BytesLocation location) : location_(location) {}

  void result() {
    post(ToServer::result, [&] {
      put(BatchId{1}, std::size_t{1});
      out_.put(true);
      put_response(out_, response(true), put_bytes_);
      put(std::size_t{0}, Instant{}, Timing{});
    });
  }
  void stream(bool is_final) {
    post(ToServer::response, [&] {
      put(CallId{1});
      put_response(out_, response(is_final), put_bytes_);
      put(Instant{}, Timing{});
    });
  }
  void call(const char* model) {
    Request request{std::make_shared<Context>(), response(true).outputs, {"Y"}};
    request.inputs[0].name = "X";
    post(ToServer::call, [&] {
      put(ModelCallId{1});
      out_.put(model);
      put(latest_version, std::uint8_t{1}, CallId{1}, std::uint8_t{1});
      put_request(out_, request, put_bytes_);
    });
  }
  void cancel() {
    post(ToServer::cancel, [&] { put(ModelCallId{1}); });
  }
  void drop() {
    post(ToServer::dropped_slabs, [&] { put(std::size_t{1}, ArenaId{9}); });
  }
  void release() {
    out_.post_values(ToServer::release, std::uint64_t{0}, std::size_t{1}, BufferHandle{1});
  }

  std::string input(char settings) {
    out_.push();
    Inbox inbox(*ring_);
    inbox.pull();
    std::string all{settings};
    while (auto message = inbox.next()) {
      const std::string_view bytes = message->take_rest();
      all += text(two_bytes(bytes.size()), bytes);
    }
    return all;
  }

 private:
  void put(auto... values) { (out_.put(values), ...); }
  void post(ToServer kind, auto write) {
    out_.post([&] {
      put(kind);
      write();
      put(std::uint64_t{0}, std::size_t{0});
    });
  }
  static Response response(bool is_final) {
    Response made{.parameters = {{"a", true}, {"b", text("c")}}, .is_final = is_final};
    made.outputs.push_back(filled("Y", {2}));
    return made;
  }

  BytesLocation location_;
  std::unique_ptr<Ring> ring_ = std::make_unique<Ring>();
  Outbox out_{*ring_};
  std::size_t handed_over_ = 0;
  PutBytes put_bytes_ = [this](const BufferRef& bytes) {
    const Extent part{0, bytes.size()};
    put(location_);
    if (location_ == BytesLocation::in_message) out_.put(bytes.view());
    if (location_ == BytesLocation::handle) put(BufferHandle{1}, part);
    if (location_ == BytesLocation::borrowed) put(BufferHandle{1}, BufferHandle{0}, part);
    if (location_ == BytesLocation::handover) put(Extent{65536 * handed_over_++, 65536}, part);
  };
};

Strings channel_seeds() {
  Strings all;
  for (const BytesLocation location : {BytesLocation::in_message, BytesLocation::handle,
                                       BytesLocation::handover, BytesLocation::borrowed}) {
    for (const char settings : {'\0', '\1', '\x9', '\xa'}) {
      Script script(location);
      script.call(settings == 0 ? "m" : "other");
      if (settings == 1) script.cancel();
      if (settings % 2 == 1) script.stream(false);
      settings % 2 == 1 ? script.stream(true) : script.result();
      script.drop();
      script.release();
      all.push_back(script.input(settings));
    }
  }
  return all;
}

const bool has_channel_target = add_fuzz_target(
    "channel", {run_channel,
                channel_seeds,
                {"other", "\xff\xff\xff\xff\xff\xff\xff\x7f", std::string(8, '\xff')}});

}  // namespace
