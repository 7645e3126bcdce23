#include "safetensors/output_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstring>
#include <utility>

#include "shardwise/errors.h"
#include "util/text.h"

namespace shardwise::detail {

void fail_with_errno(std::string_view action, const std::filesystem::path& path) {
  const int error = errno;
  throw CheckpointError(concat("cannot ", action, " ", path.string(), ": ", std::strerror(error)));
}

OutputFile::OutputFile(std::filesystem::path path)
    : path_(std::move(path)),
      descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_with_errno("create", path_);
}

OutputFile::~OutputFile() {
  if (descriptor_ >= 0) close(descriptor_);
}

void OutputFile::write(uint64_t offset, std::string_view bytes) const {
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = pwrite(descriptor_, bytes.data() + done, bytes.size() - done,
                                 static_cast<off_t>(offset + done));
    if (count < 0 && errno != EINTR) fail_with_errno("write", path_);
    if (count > 0) done += count;
  }
}

void OutputFile::finish() {
  if (fsync(descriptor_) != 0) fail_with_errno("sync", path_);
  if (close(std::exchange(descriptor_, -1)) != 0) fail_with_errno("close", path_);
}

}  // namespace shardwise::detail
