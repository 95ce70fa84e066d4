// The allocator, the pool's limit, and what becomes of a worker's arena.
#include "pool/pool.h"

#include <sys/stat.h>

#include <cstring>
#include <random>

#include "base/text.h"
#include "testing.h"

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

TEST_CASE("blocks never overlap and arenas together stay within the limit") {
  for (unsigned seed = 0; seed < 20; ++seed) {
    CAPTURE(seed);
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
          REQUIRE((old.end() <= extent->offset || extent->end() <= old.offset));
        REQUIRE(one.contains(extent->offset, extent->size));
        own.push_back(*extent);
      }
      REQUIRE(usage_table.total() <= usage_table.limit());
    }
    for (const std::size_t who : {0, 1}) {
      for (const Extent& extent : held[who]) allocators[who].free(extent);
      allocators[who].trim();
      allocators[who].trim();
    }
    REQUIRE(usage_table.total() == 0);
    REQUIRE(allocators[0].allocate(4 * megabyte));
  }
}

TEST_CASE("freed block stays warm until a whole period has not used it") {
  Pool pool(8 * megabyte);
  BufferRef buffer_ref = pool.allocate(megabyte);
  const Arena& arena = *buffer_ref.arena();
  const std::byte* place = buffer_ref.data();
  std::memset(buffer_ref.data(), 1, buffer_ref.size());
  buffer_ref = {};
  pool.trim();
  REQUIRE(memory_of(arena) == megabyte);
  REQUIRE(pool.allocate(megabyte).data() == place);
  pool.trim();
  pool.trim();
  REQUIRE(memory_of(arena) == 0);
  REQUIRE(pool.usage_table().total() == 0);
}

TEST_CASE("full pool falls back to the heap") {
  Pool pool(megabyte);
  const BufferRef first = pool.allocate(megabyte);
  const BufferRef second = pool.allocate(megabyte);
  REQUIRE(first.arena() != nullptr);
  REQUIRE(second.arena() == nullptr);
  REQUIRE(second.size() == megabyte);
}

TEST_CASE("worker cannot hand over memory that is not its to give") {
  Pool pool(8 * megabyte);
  const auto arena = pool.add_worker_arena();
  arena->set_owner({[](Extent) {}, nullptr});
  const BufferRef held = arena->adopt({2 * megabyte, 2 * megabyte});
  REQUIRE(is_refused(*arena, {megabyte, 2 * megabyte}));
  REQUIRE(is_refused(*arena, {3 * megabyte, 2 * megabyte}));
  REQUIRE(is_refused(*arena, {8 * megabyte, megabyte}));
  REQUIRE(is_refused(*arena, {megabyte, 0 - megabyte}));
  REQUIRE(is_refused(*arena, {1, megabyte}));
  REQUIRE(is_refused(*arena, {0, 0}));
  REQUIRE(!is_refused(*arena, {megabyte, megabyte}));
  REQUIRE(!is_refused(*arena, {4 * megabyte, megabyte}));
}

TEST_CASE("dead workers arena keeps only the tensors still in use") {
  Pool pool(8 * megabyte);
  const auto arena = pool.add_worker_arena();
  std::memset(arena->data(), 7, 3 * megabyte);
  BufferRef held = arena->adopt({megabyte, megabyte});
  arena->orphan();
  REQUIRE(memory_of(*arena) == megabyte);
  REQUIRE(pool.usage_table().total() == megabyte);
  REQUIRE(held.view() == std::string(megabyte, 7));
  held = {};
  REQUIRE(memory_of(*arena) == 0);
  REQUIRE(pool.usage_table().total() == 0);
}
