#include "output_queue.h"

#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>

namespace shardwise::tools {

namespace {

bool is_device(int descriptor) {
  struct stat status{};
  return fstat(descriptor, &status) == 0 && S_ISCHR(status.st_mode);
}

}  // namespace

void OutputQueue::add(const void* source, int target, const std::string& label,
                      const std::string& text) {
  if (text.empty()) return;
  if (open_source_ != source) end_line();
  std::string& lines = texts_.emplace_back(target, "").second;
  for (size_t start = 0; start < text.size();) {
    // A lone carriage return ends a line too: progress bars redraw with it.
    size_t end = std::min(text.find_first_of("\r\n", start), text.size() - 1);
    if (text.compare(end, 2, "\r\n") == 0) ++end;
    if (start > 0 || open_source_ != source) lines += label;
    lines.append(text, start, end + 1 - start);
    start = end + 1;
  }
  // Unlabelled output may be binary data, so no newline is ever added to it.
  const bool is_open = !label.empty() && text.back() != '\n' && text.back() != '\r';
  open_source_ = is_open ? source : nullptr;
  open_target_ = target;
}

void OutputQueue::end_line() {
  if (open_source_ != nullptr) texts_.emplace_back(open_target_, "\n");
  open_source_ = nullptr;
}

void OutputQueue::flush() {
  while (!texts_.empty()) {
    const auto& [target, text] = texts_.front();
    while (written_ < text.size() && !is_broken(target) && !failed_.contains(target)) {
      pollfd room{target, POLLOUT, 0};
      if (poll(&room, 1, 0) <= 0) return;
      // A write of up to PIPE_BUF bytes to a writable pipe is atomic and does not block.
      std::string_view piece = std::string_view(text).substr(written_, PIPE_BUF);
      if (const size_t end = piece.rfind('\n'); end != std::string_view::npos)
        piece = piece.substr(0, end + 1);
      const ssize_t count = write(target, piece.data(), piece.size());
      if (count >= 0) {
        written_ += count;
      } else if (errno == EAGAIN) {
        return;
      } else if (errno == EPIPE || errno == ECONNRESET || (errno == EIO && is_device(target))) {
        abandon(target);  // the reader has gone, or the terminal has hung up
      } else if (errno != EINTR) {
        if (write_error_ == 0) write_error_ = errno;
        failed_.insert(target);
      }
    }
    written_ = 0;
    texts_.pop_front();
  }
}

}  // namespace shardwise::tools
