// Both real ends of a channel, in one process, taking turns.
#include <unistd.h>

#include <random>

#include "base/text.h"
#include "echo_model.h"
#include "ipc/link_set.h"
#include "simulation.h"

using namespace pyruntime;
using namespace pyruntime::testing;

namespace {

struct Rig {
  explicit Rig(std::size_t pool_bytes = std::size_t{1} << 24) : pool(pool_bytes) {
    link->serve(model, getpid(),
                [this](const std::string& problem) { complaints.push_back(problem); });
  }

  std::vector<int> take_fds() {
    std::vector<int> fds;
    for (Descriptor& file : link->take_worker_fds()) fds.push_back(file.release());
    channel = Descriptor(dup(fds[channel_fd]));
    return fds;
  }

  void serve() {
    links.receive();
    sim.core.run_until_idle();
    links.flush();
  }

  void work() {
    worker.pump();
    echo_batch(worker);
  }

  Pool pool;
  Simulation sim;
  std::shared_ptr<Scheduler> model = sim.add_model("m", x_to_y());
  LinkSet links{sim.core, pool};
  std::shared_ptr<WorkerLink> link = links.open();
  Descriptor channel;
  DeviceMemory devices;
  ServerLink worker{take_fds(), true, devices};
  std::vector<std::string> complaints;
};

}  // namespace

TEST_CASE("tensors of any size cross a channel whole even when the pool is full") {
  for (unsigned seed = 0; seed < 20; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    Rig rig(seed % 2 == 0 ? 1 << 24 : 1 << 17);
    std::map<CallId, Tensor> sent;
    for (int event = 0; event < 1000 || rig.sim.core.open_calls() != 0; ++event) {
      REQUIRE(event < 100'000);
      const auto choice = random() % 20;
      if (choice < 2 && event < 1000) {
        const auto size = static_cast<std::int64_t>(random() % (1U << random() % 17));
        const Tensor input = filled("X", {size}, event, rig.pool);
        sent[rig.sim.submit(rig.model, input.share())] = filled("X", {size}, event);
      } else if (choice == 2 && !sent.empty()) {
        rig.sim.cancel(sent.rbegin()->first);
        sent.erase(sent.rbegin()->first);
      } else if (choice < 12) {
        rig.serve();
      } else {
        rig.work();
      }
    }
    for (const auto& [call, input] : sent) {
      REQUIRE(rig.sim.responses.at(call).outputs.at(0).data.view() == input.data.view());
    }
    rig.sim.responses.clear();
    REQUIRE(!sent.empty());
    REQUIRE(rig.complaints.empty());
    REQUIRE(rig.pool.leased_bytes() == 0);
  }
}

TEST_CASE("input returned as output is the same memory") {
  Rig rig;
  Tensor input = filled("X", {100'000}, 5, rig.pool);
  const std::byte* place = input.data.data();
  const CallId call = rig.sim.submit(rig.model, std::move(input));
  rig.serve();
  rig.work();
  rig.work();
  rig.serve();
  const BufferRef& output = rig.sim.responses.at(call).outputs.at(0).data;
  REQUIRE(output.data() == place);
  REQUIRE(output.is_exclusive());
}

TEST_CASE("worker that sleeps on a full ring is woken when it has been read") {
  Rig rig(1 << 17);
  const SharedMemory memory(std::move(rig.channel), Access::read_write);
  ChannelPage& page = *reinterpret_cast<ChannelPage*>(memory.data());
  rig.sim.submit(rig.model, filled("X", {100'000}));
  while (!page.worker_needs_room) {
    rig.serve();
    rig.work();
    rig.worker.pump();
  }
  page.worker_needs_room = false;  // as the server does, late, for a read before the ring refilled
  REQUIRE(!rig.worker.prepare_sleep().can_skip);
  rig.serve();
  REQUIRE(!page.worker_is_asleep);
  rig.links.close(*rig.link, "was killed");
  rig.sim.core.run_until_idle();
}

TEST_CASE("result sent just before a crash still counts") {
  Rig rig;
  const CallId call = rig.sim.submit(rig.model);
  rig.serve();
  rig.work();
  rig.work();
  rig.links.close(*rig.link, "crashed");
  rig.sim.core.run_until_idle();
  REQUIRE(rig.sim.code(call) == Code::ok);
}

TEST_CASE("garbled result never harms the server") {
  std::size_t complaints = 0;
  for (unsigned seed = 0; seed < 500; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    Rig rig;
    const CallId call = rig.sim.submit(rig.model, filled("X", {seed % 2 == 0 ? 4 : 4096}));
    rig.serve();
    rig.work();
    rig.work();
    const SharedMemory memory(std::move(rig.channel), Access::read_write);
    Ring& ring = reinterpret_cast<ChannelPage*>(memory.data())->to_server;
    ring.bytes[random() % ring.written] = static_cast<char>(random());
    rig.serve();
    rig.links.close(*rig.link, "was killed");
    rig.sim.core.run_until_idle();
    REQUIRE(rig.sim.responses.contains(call));
    complaints += rig.complaints.size();
    rig.sim.responses.clear();
    REQUIRE(rig.pool.leased_bytes() == 0);
  }
  REQUIRE(complaints > 100);
}
