#include "core/memory_limiter.h"

#include <random>
#include <vector>

#include "check.h"
#include "codec/grpc_framing.h"
#include "core/connection_quota.h"

using namespace pyruntime;

namespace {

bool admits(Reservation& reservation, std::size_t bytes) {
  return !testing::is_refused([&] { reservation.admit(bytes, "m"); });
}

}  // namespace

TEST(floods_stay_within_the_memory_limit_and_leave_memory_for_another_model) {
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
    CHECK(memory_limiter->bytes <= limit);
    Reservation quiet(models[4], Reservation::Kind::work);
    CHECK(admits(quiet, limit / 64));
  }
  CHECK(models[0]->refusals() != 0);
  held.clear();
  CHECK(memory_limiter->bytes == 0 && memory_limiter->capped_bytes == 0 &&
        memory_limiter->client_held_bytes == 0);
}

TEST(model_is_paused_only_by_clients_that_would_be_dropped) {
  const auto memory_limiter = std::make_shared<MemoryLimiter>(MemoryLimiter{.limit = 6400});
  const auto open = [&] { return std::make_shared<ModelQuota>(memory_limiter); };
  const Reservation flood(open(), Reservation::Kind::work, 6400),
      other(open(), Reservation::Kind::work, 6400);
  Reservation answer(open(), Reservation::Kind::unread, 800);
  CHECK(!answer.model_quota()->must_pause_model());
  answer.resize(801);
  CHECK(answer.model_quota()->must_pause_model() && answer.has_blocked_others());

  const Reservation small(open(), Reservation::Kind::unread, 100);
  CHECK(!small.model_quota()->must_pause_model());
}

TEST(one_connection_over_its_quota_delays_only_its_own_calls) {
  const auto memory_limiter = std::make_shared<MemoryLimiter>(MemoryLimiter{.limit = 6400});
  const auto model = std::make_shared<ModelQuota>(memory_limiter);
  const auto connect = [&] { return std::make_shared<ConnectionQuota>(memory_limiter); };
  const auto stalled = connect(), other = connect();
  UnreadResponse answer(model, stalled, 400);
  CHECK(!stalled->delays(0));
  answer.resize(10'000);
  CHECK(stalled->delays(0) && !other->delays(0) && !model->must_pause_model());
  CHECK(!answer.has_blocked_others());

  const Reservation earlier(model, Reservation::Kind::work, 100);
  Reservation request(model, Reservation::Kind::work);
  CHECK(admits(request, 700) && !admits(request, 701));
  UnreadResponse second(model, other, 401);
  CHECK(model->must_pause_model() && answer.has_blocked_others());

  answer = {};
  second = {};
  CHECK(!stalled->delays(0) && memory_limiter->connections_over_quota == 0 &&
        memory_limiter->over_quota_bytes == 0);
}

TEST(skipped_grpc_message_leaves_its_head_and_the_next_message) {
  Storage heap;
  std::string framed = "-----0123456789";
  write_grpc_prefix(framed, false);
  const std::string sent = framed + framed;
  MessageReader reader(4);
  std::string_view rest = reader.read(sent, heap);
  CHECK(reader.needs_room() && reader.head() == "0123" && reader.size() == 10);
  reader.skip();
  rest = reader.read(rest, heap);
  CHECK(reader.take().view() == "0123");

  rest = reader.read(rest, heap);
  reader.make_room(heap);
  CHECK(reader.read(rest, heap).empty());
  CHECK(reader.take().view() == "0123456789");
}
