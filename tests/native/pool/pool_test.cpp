// The allocator, the pool's limit, and what becomes of a worker's arena.
#include "pool/pool.h"

#include <sys/stat.h>

#include <cstring>
#include <random>

#include "base/text.h"
#include "check.h"

using namespace pyruntime;

namespace {

constexpr std::size_t megabyte = 1 << 20;

std::size_t memory_of(const Arena& arena) {
  struct stat facts{};
  fstat(arena.file().get(), &facts);
  return static_cast<std::size_t>(facts.st_blocks) * 512;
}

bool is_refused(WorkerArena& arena, Extent extent) {
  return testing::is_refused([&] { (void)arena.adopt(extent); });
}

}  // namespace

TEST(blocks_never_overlap_and_arenas_together_stay_within_the_limit) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    testing::note() = text("(seed ", seed, ")");
    std::mt19937 random(seed);
    UsageTable usage_table(4 * megabyte);
    const Arena one(1, 4 * megabyte);
    const Arena other(2, 4 * megabyte);
    std::array<Allocator, 2> allocators{{{one, usage_table, 0}, {other, usage_table, 1}}};
    std::array<std::vector<Extent>, 2> held;
    for (int event = 0; event < 2000; ++event) {
      const std::size_t who = random() % 2;
      std::vector<Extent>& own = held[who];
      if (random() % 50 == 0) allocators[who].trim();
      if (!own.empty() && random() % 2 == 0) {
        std::swap(own[random() % own.size()], own.back());
        allocators[who].free(own.back());
        own.pop_back();
      } else if (const auto extent = allocators[who].allocate(1 + random() % megabyte)) {
        for (const Extent& old : own)
          CHECK(old.end() <= extent->offset || extent->end() <= old.offset);
        CHECK(one.contains(extent->offset, extent->size));
        own.push_back(*extent);
      }
      CHECK(usage_table.total() <= usage_table.limit());
    }
    for (const std::size_t who : {0, 1}) {
      for (const Extent& extent : held[who]) allocators[who].free(extent);
      allocators[who].trim();
      allocators[who].trim();
    }
    CHECK(usage_table.total() == 0 && allocators[0].allocate(4 * megabyte));
  }
}

TEST(freed_block_stays_warm_until_a_whole_period_has_not_used_it) {
  Pool pool(8 * megabyte);
  BufferRef buffer_ref = pool.allocate(megabyte);
  const Arena& arena = *buffer_ref.arena();
  const std::byte* place = buffer_ref.data();
  std::memset(buffer_ref.data(), 1, buffer_ref.size());
  buffer_ref = {};
  pool.trim();
  CHECK(memory_of(arena) == megabyte && pool.allocate(megabyte).data() == place);
  pool.trim();
  pool.trim();
  CHECK(memory_of(arena) == 0 && pool.usage_table().total() == 0);
}

TEST(full_pool_falls_back_to_the_heap) {
  Pool pool(megabyte);
  const BufferRef first = pool.allocate(megabyte);
  const BufferRef second = pool.allocate(megabyte);
  CHECK(first.arena() != nullptr && second.arena() == nullptr && second.size() == megabyte);
}

TEST(worker_cannot_hand_over_memory_that_is_not_its_to_give) {
  Pool pool(8 * megabyte);
  const auto arena = pool.add_worker_arena();
  arena->set_owner({[](Extent) {}, nullptr});
  const BufferRef held = arena->adopt({2 * megabyte, 2 * megabyte});
  CHECK(is_refused(*arena, {megabyte, 2 * megabyte}));
  CHECK(is_refused(*arena, {3 * megabyte, 2 * megabyte}));
  CHECK(is_refused(*arena, {8 * megabyte, megabyte}));
  CHECK(is_refused(*arena, {megabyte, 0 - megabyte}));
  CHECK(is_refused(*arena, {1, megabyte}) && is_refused(*arena, {0, 0}));
  CHECK(!is_refused(*arena, {megabyte, megabyte}) && !is_refused(*arena, {4 * megabyte, megabyte}));
}

TEST(dead_workers_arena_keeps_only_the_tensors_still_in_use) {
  Pool pool(8 * megabyte);
  const auto arena = pool.add_worker_arena();
  std::memset(arena->data(), 7, 3 * megabyte);
  BufferRef held = arena->adopt({megabyte, megabyte});
  arena->orphan();
  CHECK(memory_of(*arena) == megabyte && pool.usage_table().total() == megabyte);
  CHECK(held.view() == std::string(megabyte, 7));
  held = {};
  CHECK(memory_of(*arena) == 0 && pool.usage_table().total() == 0);
}
