// Preloaded into a program, it makes LibTorch report the version in REPORTED_VERSION.

#include <cstdlib>
#include <map>
#include <string>

namespace caffe2 {

// NOLINTNEXTLINE(readability-identifier-naming,misc-use-internal-linkage): LibTorch's function
const std::map<std::string, std::string>& GetBuildOptions() {
  static const std::map<std::string, std::string> options = {
      {"TORCH_VERSION", std::getenv("REPORTED_VERSION")}};
  return options;
}

}  // namespace caffe2
