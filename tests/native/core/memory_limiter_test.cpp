#include "core/memory_limiter.h"

#include <random>
#include <vector>

#include "codec/grpc_framing.h"
#include "core/connection_quota.h"
#include "testing.h"

using namespace pyruntime;

namespace {

bool admits(Reservation& reservation, std::size_t bytes) {
  return !testing::is_refused([&] { reservation.admit(bytes, "m"); });
}

}  // namespace

TEST_CASE("floods stay within the memory limit and leave memory for another model") {
  constexpr std::size_t limit = 1 << 20;
  const auto memory_limiter = std::make_shared<MemoryLimiter>(MemoryLimiter{.limit = limit});
  std::vector<std::shared_ptr<ModelQuota>> models;
  while (models.size() < 5) models.push_back(std::make_shared<ModelQuota>(memory_limiter));
  std::mt19937 random(1);
  std::vector<Reservation> held(400);
  for (int event = 0; event < 100'000; ++event) {
    Reservation& reservation = held[random() % held.size()];
    reservation = {models[random() % 4], static_cast<Reservation::Kind>(random() % 2)};
    admits(reservation, random() % (limit / 64));
    REQUIRE(memory_limiter->bytes <= limit);
    Reservation quiet(models[4], Reservation::Kind::work);
    REQUIRE(admits(quiet, limit / 64));
  }
  REQUIRE(models[0]->refusals() != 0);
  held.clear();
  REQUIRE(memory_limiter->bytes == 0);
  REQUIRE(memory_limiter->capped_bytes == 0);
  REQUIRE(memory_limiter->client_held_bytes == 0);
}

TEST_CASE("model is paused only by clients that would be dropped") {
  const auto memory_limiter = std::make_shared<MemoryLimiter>(MemoryLimiter{.limit = 6400});
  const auto open = [&] { return std::make_shared<ModelQuota>(memory_limiter); };
  const Reservation flood(open(), Reservation::Kind::work, 6400),
      other(open(), Reservation::Kind::work, 6400);
  Reservation answer(open(), Reservation::Kind::unread, 800);
  REQUIRE(!answer.model_quota()->must_pause_model());
  answer.resize(801);
  REQUIRE(answer.model_quota()->must_pause_model());
  REQUIRE(answer.has_blocked_others());

  const Reservation small(open(), Reservation::Kind::unread, 100);
  REQUIRE(!small.model_quota()->must_pause_model());
}

TEST_CASE("one connection over its quota delays only its own calls") {
  const auto memory_limiter = std::make_shared<MemoryLimiter>(MemoryLimiter{.limit = 6400});
  const auto model = std::make_shared<ModelQuota>(memory_limiter);
  const auto connect = [&] { return std::make_shared<ConnectionQuota>(memory_limiter); };
  const auto stalled = connect(), other = connect();
  UnreadResponse answer(model, stalled, 400);
  REQUIRE(!stalled->delays(0));
  answer.resize(10'000);
  REQUIRE(stalled->delays(0));
  REQUIRE(!other->delays(0));
  REQUIRE(!model->must_pause_model());
  REQUIRE(!answer.has_blocked_others());

  const Reservation earlier(model, Reservation::Kind::work, 100);
  Reservation request(model, Reservation::Kind::work);
  REQUIRE(admits(request, 700));
  REQUIRE(!admits(request, 701));
  UnreadResponse second(model, other, 401);
  REQUIRE(model->must_pause_model());
  REQUIRE(answer.has_blocked_others());

  answer = {};
  second = {};
  REQUIRE(!stalled->delays(0));
  REQUIRE(memory_limiter->connections_over_quota == 0);
  REQUIRE(memory_limiter->over_quota_bytes == 0);
}

TEST_CASE("skipped grpc message leaves its head and the next message") {
  Storage heap;
  std::string framed = "-----0123456789";
  write_grpc_prefix(framed.data(), 10, false);
  const std::string sent = framed + framed;
  MessageReader reader(4);
  std::string_view rest = reader.read(sent, heap);
  REQUIRE(reader.needs_room());
  REQUIRE(reader.head() == "0123");
  REQUIRE(reader.size() == 10);
  reader.skip();
  rest = reader.read(rest, heap);
  REQUIRE(reader.take().view() == "0123");

  rest = reader.read(rest, heap);
  reader.make_room(heap);
  REQUIRE(reader.read(rest, heap).empty());
  REQUIRE(reader.take().view() == "0123456789");
}
