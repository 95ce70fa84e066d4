#include "engine/bulk_jobs.h"

#include <poll.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <latch>
#include <optional>

#include "testing.h"

namespace pyruntime::testing {
namespace {

template <typename Work>
auto on_bulk_thread(Work work) {
  const auto task = std::make_shared<std::packaged_task<decltype(work())()>>(work);
  auto result = task->get_future();
  run_on_bulk_thread([task] { (*task)(); });
  return result.get();
}

TEST_CASE("every piece runs once, even inside other pieces") {
  std::vector<std::atomic<int>> runs(40 * 50);
  in_parallel(40, [&](std::size_t outer) {
    in_parallel(50, [&](std::size_t inner) { ++runs[outer * 50 + inner]; });
  });
  CHECK(std::ranges::all_of(runs, [](const auto& count) { return count == 1; }));
}

TEST_CASE("a piece's error reaches the caller once all have ended") {
  std::atomic<int> ended = 0;
  CHECK(is_refused([&] {
    in_parallel(100, [&](std::size_t index) {
      ++ended;
      if (index % 10 == 3) throw Error(Code::internal, "no");
    });
  }));
  CHECK(ended == 100);
}

TEST_CASE("bulk threads rank below the thread that gives them work") {
  const int own = getpriority(PRIO_PROCESS, 0);
  CHECK(on_bulk_thread([] { return getpriority(PRIO_PROCESS, 0); }) > std::min(own, 18));
}

#ifndef __SANITIZE_THREAD__  // it allows no thread in the child of a process that has several
TEST_CASE("a forked child has bulk threads of its own") {
  std::optional<BulkJobs> jobs(std::in_place);
  std::latch began(1);
  std::latch may_end(1);
  const auto work = [&] {
    began.count_down();
    may_end.wait();
  };
  jobs->start(work, [] {});
  began.wait();
  const pid_t child = fork();
  if (child == 0) {
    alarm(30);
    jobs.reset();
    _exit(on_bulk_thread([] { return 7; }));
  }
  may_end.count_down();
  jobs.reset();
  int status = 0;
  waitpid(child, &status, 0);
  CHECK(WEXITSTATUS(status) == 7);
}
#endif

TEST_CASE("a job ends on the loop, and is destroyed there") {
  BulkJobs jobs;
  std::array<pid_t, 3> threads{};
  std::shared_ptr<void> owned(nullptr, [&](void*) { threads[2] = gettid(); });
  jobs.start([&, held = std::move(owned)] { threads[0] = gettid(); },
             [&] { threads[1] = gettid(); });
  pollfd ready{jobs.fd(), POLLIN, 0};
  REQUIRE(poll(&ready, 1, 30'000) == 1);
  jobs.finish();
  CHECK(threads[0] != gettid());
  CHECK(threads[1] == gettid());
  CHECK(threads[2] == gettid());
}

TEST_CASE("no job runs on once its engine has gone") {
  std::atomic<int> running = 0;
  const auto owned = std::make_shared<int>();
  {
    BulkJobs jobs;
    const auto work = [&running, owned] {
      ++running;
      usleep(200);
      --running;
    };
    for (int i = 0; i < 100; ++i) jobs.start(work, [] { FAIL("the loop has gone"); });
  }
  CHECK(running == 0);
  CHECK(owned.use_count() == 1);
}

}  // namespace
}  // namespace pyruntime::testing
