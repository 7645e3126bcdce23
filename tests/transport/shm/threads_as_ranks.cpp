// The shm protocol with threads as ranks on one mapping and no LibTorch, for ThreadSanitizer.

#include <cstdio>
#include <numeric>
#include <random>
#include <thread>

#include "support/stress.h"
#include "transport/shm/algorithms.h"

namespace {

using namespace shardwise::detail;
using Values = std::vector<int32_t>;

constexpr size_t kCapacity = 32 << 10;  // so that most calls take several rounds

Block block_of(Values& values, size_t first, size_t count) {
  return Block::flat(reinterpret_cast<std::byte*>(values.data() + first), count * sizeof(int32_t));
}

std::vector<Block> parts_of(Values& values, size_t ranks) {
  std::vector<Block> parts(ranks);
  const size_t length = values.size() / ranks;
  for (size_t rank = 0; rank < ranks; ++rank) parts[rank] = block_of(values, rank * length, length);
  return parts;
}

/// One rank's calls. Value i of rank r's input is `i + 1000 * r + call`. Returns how many are
/// wrong.
int play(ShmBuffers& buffers, int calls) {
  ShmAlgorithms algorithms(buffers);
  const Kernel sum = kernel_sets().front().find(Element::Int32, shardwise::ReduceOp::Sum);
  const int size = buffers.size();
  const int me = buffers.rank();
  std::mt19937 random(size);
  int wrong = 0;
  for (int call = 0; call < calls; ++call) {
    const int part = static_cast<int>(random() % (random() % 8 == 0 ? 12'000 : 50));
    const int whole = part * size;
    Values in(whole);
    Values out(whole);
    const auto value = [&](int rank, int i) { return i + 1000 * rank + call; };
    const auto total = [&](int i) { return size * (i + call) + 500 * size * (size - 1); };
    const auto expect = [&](int count, auto expected) {
      for (int i = 0; i < count; ++i) wrong += out[i] != expected(i) ? 1 : 0;
    };
    for (int i = 0; i < whole; ++i) in[i] = value(me, i);
    // Long enough for the others to fall asleep.
    if (random() % (20 * size) == static_cast<unsigned>(me))
      std::this_thread::sleep_for(std::chrono::milliseconds(2));

    std::byte* const result = block_of(out, 0, whole).data;
    switch (random() % 5) {
      case 0:
        algorithms.all_reduce(1, block_of(in, 0, whole), result, sum);
        expect(whole, total);
        break;
      case 1:
        algorithms.reduce_scatter(2, parts_of(in, size), result, sum);
        expect(part, [&](int i) { return total(me * part + i); });
        break;
      case 2:
        algorithms.all_gather(3, block_of(in, 0, part), parts_of(out, size));
        expect(whole, [&](int i) { return value(i / part, i % part); });
        break;
      case 3:
        algorithms.all_to_all(4, parts_of(in, size), parts_of(out, size));
        expect(whole, [&](int i) { return value(i / part, me * part + i % part); });
        break;
      default:
        try {
          algorithms.all_reduce(me == 0 ? 5 : 6, block_of(in, 0, whole), result, sum);
          ++wrong;
        } catch (const CallMismatch&) {
          expect(whole, [](int) { return 0; });
        }
    }
  }
  buffers.leave();
  return wrong;
}

}  // namespace

int main() {
  std::atomic<int> wrong = 0;
  for (const int size : {2, 3, 4, 8}) {
    const size_t bytes = ShmBuffers::bytes_for(size, kCapacity);
    const auto segment = Segment::attach(Segment::random_name(), 0);
    if (!segment || !segment->reserve(0, bytes)) return 2;
    segment->remove_name();
    const Mapping memory = segment->map(0, bytes);
    const FailureDetector detector(60, nullptr);
    std::vector<int> ranks(size);
    std::iota(ranks.begin(), ranks.end(), 0);
    std::vector<std::jthread> threads;
    threads.reserve(size);
    for (const int rank : ranks) {
      threads.emplace_back([&, rank] {
        ShmBuffers buffers(memory.get(), kCapacity, rank, ranks, detector);
        wrong += play(buffers, stress_count(300, 10'000));
      });
    }
  }
  std::printf("%d wrong values\n", wrong.load());
  return wrong == 0 ? 0 : 1;
}
