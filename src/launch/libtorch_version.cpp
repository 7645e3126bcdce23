#include "launch/libtorch_version.h"

#include <caffe2/core/common.h>
#include <torch/version.h>

#include <cstdio>
#include <optional>

#include "shardwise/errors.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

std::optional<std::string> version_conflict() {
  const auto& options = caffe2::GetBuildOptions();
  const auto loaded = options.find("TORCH_VERSION");
  const std::string release = concat(TORCH_VERSION_MAJOR, ".", TORCH_VERSION_MINOR, ".");
  if (loaded == options.end() || loaded->second.starts_with(release)) return std::nullopt;
  return concat("Shardwise was built with LibTorch ", TORCH_VERSION,
                ", but this process has loaded LibTorch ", loaded->second,
                "; check LD_LIBRARY_PATH, or rebuild Shardwise and the program");
}

/// A program's first use of a tensor may crash before it makes its manager, so the conflict is also
/// printed when the library is loaded.
[[gnu::constructor]] void print_version_conflict() {
  if (const auto conflict = version_conflict()) std::fprintf(stderr, "%s\n", conflict->c_str());
}

}  // namespace

void check_libtorch_version() {
  if (const auto conflict = version_conflict()) throw ConfigError(*conflict);
}

}  // namespace shardwise::detail
