#include "codec/spliced_bytes.h"

#include <doctest/doctest.h>

#include <algorithm>

using namespace pyruntime;

TEST_CASE("unsent reply keeps a large output, but not a batch that it is a small part of") {
  constexpr std::size_t size = 1 << 20;
  for (const std::size_t part : {size, size / 4}) {
    const BufferRef batch = BufferRef::on_heap(size);
    std::fill_n(batch.data(), size, std::byte{7});
    SplicedBytes out(true);
    out.append(batch.slice(0, part));
    REQUIRE(out.front() == batch.view().substr(0, part));
    REQUIRE((out.front().data() == batch.view().data()) == (part == size));
  }
}

TEST_CASE("tensor counts in full until its last byte is sent") {
  constexpr std::size_t size = 1 << 20;
  SplicedBytes out(true);
  out.append(BufferRef::on_heap(size));
  out.consume(size - 1);
  REQUIRE(out.held_bytes() == size);
  out.consume(1);
  REQUIRE(out.held_bytes() == 0);
}
