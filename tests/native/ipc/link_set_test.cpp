// Many channels, whose real ends take turns in one process. Each end runs only if it has been
// woken.
#include "ipc/link_set.h"

#include <poll.h>
#include <unistd.h>

#include <random>

#include "base/text.h"
#include "echo_model.h"
#include "simulation.h"

using namespace pyruntime;
using namespace pyruntime::testing;

namespace {

bool is_readable(int fd) {
  pollfd watch{.fd = fd, .events = POLLIN, .revents = 0};
  return poll(&watch, 1, 0) == 1;
}

// The worker's loop, one step at a time.
struct SteppedWorker {
  SteppedWorker(LinkSet& links, std::shared_ptr<Scheduler> served)
      : model(std::move(served)), link(links.open()) {
    link->serve(model, getpid(), [](const std::string& fault) { FAIL(fault); });
  }

  std::vector<int> take_fds() {
    std::vector<int> taken;
    for (Descriptor& file : link->take_worker_fds()) taken.push_back(file.release());
    return taken;
  }
  bool can_run() const { return !plan || plan->can_skip || is_readable(fds[worker_doorbell_fd]); }
  void step() {
    if (plan) {
      end.sleep(*plan);
      end.end_sleep(*std::exchange(plan, std::nullopt));
    } else if (!echo_batch(end)) {
      plan = end.prepare_sleep();
      return;
    }
    end.pump();
  }
  ChannelPage& page() const { return *reinterpret_cast<ChannelPage*>(channel.data()); }

  std::shared_ptr<Scheduler> model;
  std::shared_ptr<WorkerLink> link;
  std::vector<int> fds = take_fds();
  SharedMemory channel{Descriptor(dup(fds[channel_fd])), Access::read_write};
  DeviceMemory devices;
  ServerLink end{fds, true, devices};
  std::optional<ServerLink::SleepPlan> plan;
};

struct ManyLinks {
  explicit ManyLinks(std::size_t pool_bytes = std::size_t{1} << 24) : pool(pool_bytes) {}

  SteppedWorker& add(const std::string& name) {
    return workers.emplace_back(links, sim.add_model(name, x_to_y()));
  }
  void pass() {
    sim.core.run_until_idle();
    links.flush(links.sole_busy_link());
  }
  bool serve_if_rung() {
    if (!is_readable(links.fd())) return false;
    links.receive();
    pass();
    return true;
  }
  // Until all are asleep.
  void settle() {
    for (bool has_run = true; has_run;) {
      has_run = serve_if_rung();
      for (SteppedWorker& worker : workers) {
        if (!worker.can_run()) continue;
        worker.step();
        has_run = true;
      }
    }
  }
  void kill(std::list<SteppedWorker>::iterator worker) {
    links.close(*worker->link, "was killed");
    workers.erase(worker);
    pass();
  }

  Pool pool;
  Simulation sim;
  LinkSet links{sim.core, pool};
  std::list<SteppedWorker> workers;
};

}  // namespace

TEST_CASE("no wake-up is lost among many workers, of which some die") {
  for (unsigned seed = 0; seed < std::max(scaled(20), 2U); ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    ManyLinks rig(seed % 2 == 0 ? 1 << 24 : 1 << 17);  // with a small pool, the rings fill
    for (int model = 0; model < 6; ++model) {
      const auto scheduler = rig.add(text("m", model)).model;
      if (model % 2 == 0) rig.workers.emplace_back(rig.links, scheduler);
    }
    std::map<CallId, std::int32_t> sent;
    std::size_t may_fail = 0;
    for (int event = 0; event < 1000; ++event) {
      const auto worker =
          std::next(rig.workers.begin(), std::ssize(rig.workers) * (random() % 100) / 100);
      const auto choice = random() % 100;
      if (choice < 10) {
        const auto size = static_cast<std::int64_t>(1 + random() % (1U << random() % 17));
        sent[rig.sim.submit(worker->model, filled("X", {size}, event, rig.pool))] = event;
        rig.pass();
      } else if (choice < 12 && !sent.empty()) {
        rig.sim.cancel(sent.extract(sent.rbegin()->first).key());
        rig.pass();
      } else if (choice == 12) {
        may_fail += worker->link->batches();
        rig.workers.emplace_back(rig.links, worker->model);
        rig.kill(worker);
      } else if (choice < 30) {
        rig.serve_if_rung();
      } else if (worker->can_run()) {
        worker->step();
      }
      std::size_t batches = 0;
      for (const SteppedWorker& one : rig.workers) batches += one.link->batches();
      REQUIRE((rig.links.sole_busy_link() != nullptr) == (batches == 1));
    }
    rig.settle();

    REQUIRE(rig.sim.core.open_calls() == 0);
    std::size_t failed = 0;
    for (const auto& [call, value] : sent) {
      if (rig.sim.code(call) == Code::ok) {
        REQUIRE(rig.sim.values.at(call) == std::vector{value});
      } else {
        ++failed;
      }
    }
    REQUIRE(failed <= may_fail);
    rig.sim.responses.clear();
    REQUIRE(rig.pool.leased_bytes() == 0);
  }
}

TEST_CASE("worker that stops halfway through ringing holds up no other") {
  ManyLinks rig;
  SteppedWorker& stuck = rig.add("stuck");
  const auto healthy = rig.add("healthy").model;
  const CallId first = rig.sim.submit(stuck.model);
  const CallId second = rig.sim.submit(healthy);
  rig.pass();
  stuck.page().server_was_rung = true;  // so its result comes with no ring
  rig.settle();
  REQUIRE(rig.sim.code(second) == Code::ok);
  REQUIRE(!rig.sim.responses.contains(first));

  rig.kill(rig.workers.begin());
  REQUIRE(rig.sim.code(first) == Code::ok);
}

TEST_CASE("dead worker's child that rings its doorbell is not heard") {
  ManyLinks rig;
  const Doorbell inherited(Descriptor(dup(rig.add("m").fds[server_doorbell_fd])));
  inherited.ring();
  rig.kill(rig.workers.begin());
  inherited.ring();
  REQUIRE(!is_readable(rig.links.fd()));
}

TEST_CASE("worker hands its core to the server only while its batch is the only one") {
  ManyLinks rig;
  SteppedWorker& first = rig.add("first");
  SteppedWorker& second = rig.add("second");
  rig.settle();
  rig.sim.submit(first.model);
  rig.pass();
  REQUIRE(first.page().server_is_idle);

  rig.sim.submit(second.model);
  rig.pass();
  REQUIRE(!first.page().server_is_idle);
  REQUIRE(!second.page().server_is_idle);

  while (first.can_run()) first.step();
  REQUIRE(rig.serve_if_rung());
  REQUIRE(second.page().server_is_idle);
  rig.settle();
}
