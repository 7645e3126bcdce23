#include "dataset.h"

#include <c10/util/hash.h>

#include <numeric>
#include <random>
#include <span>

namespace lm {

Dataset Dataset::from_text(const Tensor& ids, int64_t window) {
  Dataset text;
  text.tokens_ = ids;
  const int64_t length = std::min(window, ids.numel() - 1);
  for (int64_t first = 0; first + length < ids.numel(); first += length) {
    text.rows_.push_back({first, length, text.size()});
  }
  return text;
}

Dataset Dataset::from_file(const std::filesystem::path& path, const std::string& option,
                           int64_t window, const sw::models::Config& config) {
  constexpr int64_t kHeader = 3;
  Dataset data;
  const auto total = static_cast<int64_t>(file_size(path) / sizeof(int32_t));
  if (total == 0) throw std::runtime_error(option + " has no examples");
  // The ranks of a host share its pages.
  data.tokens_ = at::from_file(path.string(), /*shared=*/false, total, at::kInt);
  const int32_t* values = data.tokens_.const_data_ptr<int32_t>();
  int64_t too_long = 0;
  std::pair<int64_t, int64_t> longest;  // of those chats: its tokens and its line
  for (int64_t start = 0, example = 0; start < total; ++example) {
    const int64_t first = start + kHeader;
    const int64_t length = first <= total ? values[start + 2] : 0;
    if (length < 2 || first + length > total) {
      throw std::runtime_error(path.string() + " is not a file of examples");
    }
    for (const int32_t token : std::span(values + first, length)) {
      if (std::max(token, ~token) < config.vocabulary) continue;
      throw std::runtime_error(c10::str(
          "line ", values[start], " of ", option, " has the token ", std::max(token, ~token),
          ", which the model's vocabulary of ", config.vocabulary, " lacks"));
    }
    if (values[start + 1] == 0 && length - 1 > window) {
      ++too_long;
      longest = std::max(longest, {length - 1, values[start]});
    }
    for (int64_t done = 0; done < length - 1; done += window) {
      data.rows_.push_back({first + done, std::min(window, length - 1 - done), example});
    }
    start = first + length;
  }
  if (too_long == 0) return data;
  const auto [tokens, line] = longest;
  throw std::runtime_error(c10::str(
      "line ", line, " of ", option, " is a chat of ", tokens, " tokens",
      too_long > 1 ? c10::str(", the longest of ", too_long, " that exceed") : ", which exceeds",
      " the window of ", window, "; ",
      tokens > config.context
          ? c10::str("the model's context is ", config.context, ", so shorten it")
          : c10::str("give --window ", tokens)));
}

Batch Dataset::batch(at::IntArrayRef rows) const {
  constexpr int64_t kIgnored = -100;
  int64_t longest = 0;
  for (const int64_t row : rows) longest = std::max(longest, length(row));
  Batch batch{at::zeros({std::ssize(rows), longest}, at::kLong),
              at::full({std::ssize(rows), longest}, kIgnored, at::kLong), 0, 0};
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    const Row& row = rows_[rows[i]];
    const Tensor tokens = tokens_.narrow(0, row.first, row.length + 1);
    batch.ids[i].narrow(0, 0, row.length).copy_(tokens.maximum(~tokens).slice(0, 0, -1));
    batch.targets[i]
        .narrow(0, 0, row.length)
        .copy_(tokens.masked_fill(tokens < 0, kIgnored).slice(0, 1));
    batch.tokens += row.length;
  }
  batch.count = batch.targets.ne(kIgnored).sum().item<int64_t>();
  return batch;
}

std::string Dataset::fingerprint() const {
  const std::string_view all(static_cast<const char*>(tokens_.const_data_ptr()), tokens_.nbytes());
  if (tokens_.scalar_type() == at::kLong) return c10::sha1(std::string(all)).str();
  constexpr size_t kBlock = 1 << 20;  // so that a large file is not copied
  std::string hash;
  for (size_t first = 0; first < all.size(); first += kBlock) {
    hash = c10::sha1(hash.append(all.substr(first, kBlock))).str();
  }
  return hash;
}

Dataset Dataset::split_off(double share, std::optional<uint64_t> seed) {
  const int64_t examples = rows_.back().example + 1;
  if (examples < 2) {
    throw std::runtime_error("--validation needs 2 or more examples or windows; give more data");
  }
  const int64_t count =
      std::clamp<int64_t>(std::llround(share * static_cast<double>(examples)), 1, examples - 1);
  const auto places = seed ? shuffled(examples, *seed, /*stream=*/0) : std::vector<int64_t>();
  const auto stays = [&](const Row& row) {
    return (seed ? places[row.example] : row.example) < examples - count;
  };
  const auto first = std::stable_partition(rows_.begin(), rows_.end(), stays);
  Dataset part;
  part.tokens_ = tokens_;
  part.rows_.assign(first, rows_.end());
  rows_.erase(first, rows_.end());
  return part;
}

// std::shuffle differs between standard libraries, and a run may be resumed by another build.
std::vector<int64_t> shuffled(int64_t count, uint64_t seed, uint64_t stream) {
  std::seed_seq words{seed, seed >> 32, stream};
  std::mt19937_64 random(words);
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t i = count - 1; i > 0; --i) std::swap(order[i], order[random() % (i + 1)]);
  return order;
}

}  // namespace lm
