#include "core/host_copies.h"

#include "simulation.h"

namespace pyruntime::testing {
namespace {

// Its copies end when the test says so.
struct HeldCopies final : HostCopies {
  std::optional<Status> fill_inputs(Done done) override {
    pending = std::move(done);
    return std::nullopt;
  }
  std::optional<Status> write_outputs(const Tensors& outputs, Done done) override {
    if (outputs.empty()) return Status{};
    pending = std::move(done);
    return std::nullopt;
  }
  void stop_writing() override { is_stopped = true; }

  Done pending;
  bool is_stopped = false;
};

struct CopyingClient final : Caller {
  void on_response(std::uint64_t, Response response) override {
    codes.push_back(response.status.code);
  }

  std::vector<Code> codes;
};

struct CopyingServer {
  CallId submit(CopyingClient& client, bool has_copies) {
    Request request{std::make_shared<Context>(), {}, {}};
    request.inputs.push_back(filled("X", {1}));
    if (has_copies) request.host_copies = copies;
    const CallId call = sim.core.submit(model, std::move(request), client, 0);
    sim.core.run_until_idle();
    return call;
  }
  void end_copy(const Status& outcome = {}) {
    std::exchange(copies->pending, nullptr)(outcome);
    sim.core.run_until_idle();
  }

  Simulation sim;
  std::shared_ptr<Scheduler> model = sim.add_model("m", x_to_y());
  FakeWorker& worker = sim.add_worker(model);
  std::shared_ptr<HeldCopies> copies = std::make_shared<HeldCopies>();
  CopyingClient bulky;
  CopyingClient other;
};

TEST_CASE_FIXTURE(CopyingServer, "a copy holds back its own client's requests and nobody else's") {
  const CallId large = submit(bulky, true);
  const CallId next = submit(bulky, false);
  submit(other, false);
  worker.finish();
  CHECK(other.codes == std::vector{Code::ok});
  CHECK(worker.is_idle());

  end_copy();
  REQUIRE(worker.batches().front() == Ids{large});
  worker.finish();
  REQUIRE(worker.batches().front() == Ids{next});
  worker.finish();
  CHECK(bulky.codes.size() == 1);
  end_copy();
  CHECK(bulky.codes == std::vector{Code::ok, Code::ok});
  CHECK(sim.core.open_calls() == 0);
}

TEST_CASE_FIXTURE(CopyingServer, "a request whose inputs cannot be filled reaches no model") {
  submit(bulky, true);
  end_copy({Code::invalid_argument, "truncated"});
  CHECK(worker.is_idle());
  CHECK(bulky.codes == std::vector{Code::invalid_argument});
}

TEST_CASE_FIXTURE(CopyingServer, "a cancelled call keeps its tensors until their copy has ended") {
  const CallId call = submit(bulky, true);
  SUBCASE("of its inputs") {}
  SUBCASE("of its outputs") {
    end_copy();
    worker.finish();
  }
  sim.cancel(call);
  CHECK(copies->is_stopped);
  CHECK(model->open_calls() == 1);

  end_copy();
  CHECK(worker.is_idle());
  CHECK(bulky.codes.empty());
  CHECK(sim.core.open_calls() == 0);
}

}  // namespace
}  // namespace pyruntime::testing
