#include "config/yaml_limits.h"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <map>
#include <sstream>
#include <vector>

#include "shardwise/errors.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

/// Checks the size and depth that each node would have with its aliases expanded.
class LimitChecker : public YAML::EventHandler {
 public:
  explicit LimitChecker(std::string file) : file_(std::move(file)) {}

  void OnDocumentStart(const YAML::Mark& mark) override {
    // yaml-cpp reports a stray comma as an endless run of empty documents.
    if (mark.pos == last_document_) refuse(mark, "is not valid YAML here; remove the stray text");
    last_document_ = mark.pos;
    anchors_.clear();
  }
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override { leaf(mark, anchor, 0); }
  void OnScalar(const YAML::Mark& mark, const std::string&, YAML::anchor_t anchor,
                const std::string& text) override {
    leaf(mark, anchor, text.size());
  }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) refuse(mark, "has an alias inside its own anchor; remove it");
    add(mark, found->second);
  }
  void OnSequenceStart(const YAML::Mark& mark, const std::string&, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value) override {
    open(mark, anchor);
  }
  void OnMapStart(const YAML::Mark& mark, const std::string&, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value) override {
    open(mark, anchor);
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

 private:
  struct Extent {
    size_t values = 1;
    size_t depth = 1;
    size_t bytes = 0;
  };
  struct OpenNode {
    YAML::anchor_t anchor;
    size_t values_before;
    size_t bytes_before;
    size_t depth = 1;
  };

  [[noreturn]] void refuse(const YAML::Mark& mark, const std::string& problem) const {
    throw ConfigError(concat(file_, ":", mark.line + 1, ": the file ", problem));
  }

  void add(const YAML::Mark& mark, Extent extent) {
    values_ += extent.values;
    if (values_ > kMaxYamlValues) {
      refuse(mark, concat("has over ", kMaxYamlValues,
                          " values once its aliases are written out; use fewer aliases"));
    }
    bytes_ += extent.bytes;
    if (bytes_ > kMaxExpandedYamlBytes) {
      refuse(mark, "is over 10 MB once its aliases are written out; use fewer aliases");
    }
    if (open_.size() + extent.depth > kMaxYamlDepth) {
      refuse(mark, concat("is nested over ", kMaxYamlDepth, " levels deep; flatten it"));
    }
    deepen_parent(extent.depth);
  }

  void deepen_parent(size_t child_depth) {
    if (!open_.empty()) open_.back().depth = std::max(open_.back().depth, child_depth + 1);
  }

  void leaf(const YAML::Mark& mark, YAML::anchor_t anchor, size_t bytes) {
    add(mark, {.bytes = bytes});
    if (anchor != YAML::NullAnchor) anchors_[anchor] = {.bytes = bytes};
  }

  void open(const YAML::Mark& mark, YAML::anchor_t anchor) {
    add(mark, {});
    open_.push_back({anchor, values_ - 1, bytes_});
  }

  void close() {
    const OpenNode node = open_.back();
    open_.pop_back();
    deepen_parent(node.depth);
    if (node.anchor != YAML::NullAnchor) {
      anchors_[node.anchor] = {values_ - node.values_before, node.depth,
                               bytes_ - node.bytes_before};
    }
  }

  std::string file_;
  int last_document_ = -1;
  size_t values_ = 0;
  size_t bytes_ = 0;
  std::vector<OpenNode> open_;
  std::map<YAML::anchor_t, Extent> anchors_;
};

}  // namespace

void check_yaml_limits(const std::string& text, const std::string& file) {
  if (text.size() > kMaxYamlBytes) {
    throw ConfigError(file +
                      ": the file is over 1 MB; move the `parallel` section to a file of its own");
  }
  std::istringstream stream(text);
  YAML::Parser parser(stream);
  LimitChecker checker(file);
  while (parser.HandleNextDocument(checker)) {
  }
}

}  // namespace shardwise::detail
