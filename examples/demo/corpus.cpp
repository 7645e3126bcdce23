#include "corpus.h"

#include <fstream>
#include <random>
#include <set>

namespace {

namespace fs = std::filesystem;

/// Every rank holds the text in memory.
constexpr size_t kMaxBytes = size_t{1} << 30;

void append(const fs::path& path, std::string& text) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot read " + path.string() + ": " + std::strerror(errno));
  std::string block(1 << 20, '\0');
  while (file.read(block.data(), std::ssize(block)) || file.gcount() > 0) {
    text.append(block, 0, file.gcount());
    if (text.size() > kMaxBytes) throw std::runtime_error("the text is over 1 GiB; give a part");
  }
}

std::set<fs::path> text_files(const fs::path& path) {
  if (!fs::is_directory(path)) return {path};
  const std::set<fs::path> extensions = {".md", ".txt", ".h", ".cpp"};
  std::set<fs::path> files;
  for (const auto& entry : fs::recursive_directory_iterator(path)) {
    if (entry.is_regular_file() && extensions.contains(entry.path().extension()))
      files.insert(entry);
  }
  return files;
}

}  // namespace

Corpus::Corpus(const std::vector<fs::path>& paths, int64_t window) : window_(window) {
  std::string text;
  for (const fs::path& path : paths) {
    for (const fs::path& file : text_files(path)) append(file, text);
  }
  if (std::ssize(text) < window) {
    throw std::runtime_error(
        c10::str("the text has ", text.size(), " bytes; give at least ", window));
  }
  bytes_ = torch::from_blob(text.data(), {std::ssize(text)}, torch::kByte).clone();
}

torch::Tensor Corpus::batch(int64_t step, int64_t count) const {
  std::mt19937_64 random(step);
  std::vector<torch::Tensor> windows;
  for (int64_t i = 0; i < count; ++i) {
    const auto start = static_cast<int64_t>(random() % (size() - window_ + 1));
    windows.push_back(bytes_.narrow(0, start, window_));
  }
  return torch::stack(windows).to(torch::kLong);
}
