#include "transport/shm/send_buffer_writer.h"

#include "kernels/stream_copy.h"
#include "transport/liveness/deadline.h"

namespace shardwise::detail {
namespace {

/// Smaller copies are too short to time.
constexpr size_t kMinTimedBytes = 16 << 10;
/// One copy in this many uses the slower method, to keep its timing current. The period is odd so
/// that the trials alternate between the two buffer sets.
constexpr uint32_t kTrialPeriod = 33;
/// Non-temporal stores must be this much faster, since they also make the reader miss the cache.
constexpr double kStreamingMargin = 1.5;

}  // namespace

void SendBufferWriter::write(const Block& block, size_t offset, size_t limit,
                             std::byte* send_buffer) {
  const size_t bytes = block.available(offset, limit);
  if (bytes < kMinTimedBytes || !block.has_long_runs())
    return block.read(offset, limit, send_buffer);

  const bool streaming_wins =
      std::min(plain_[0], plain_[1]) > kStreamingMargin * std::min(streaming_[0], streaming_[1]);
  const bool streams = streaming_wins != (++copies_ % kTrialPeriod == 0);
  const auto start = Clock::now();
  if (streams) {
    block.for_each_run(offset, limit, [=](const std::byte* run, size_t done, size_t length) {
      stream_copy(send_buffer + done, run, length);
    });
    end_streaming();
  } else {
    block.read(offset, limit, send_buffer);
  }
  const std::chrono::duration<double> spent = Clock::now() - start;
  Costs& costs = streams ? streaming_ : plain_;
  costs = {costs[1], spent.count() / static_cast<double>(bytes)};
}

}  // namespace shardwise::detail
