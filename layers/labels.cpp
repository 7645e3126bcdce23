#include "layers/labels.h"

#include "parallel/groups/communicator.h"

namespace shardwise::detail {

std::string distinct_name(const std::string& name, const Group& group) {
  const int64_t number = group.size() > 1 ? group.communicator().next_number(name) : 1;
  return number == 1 ? name : concat(name, " #", number);
}

Label::Label(std::string kind, const Group& group)
    : kind_(std::move(kind)),
      group_(group),
      text_(group.size() == 1 ? kind_
                              : concat(kind_, " #", group.communicator().next_number(kind_))) {}

void Label::set_path(const std::string& path) {
  if (path_owner_ == this && path == path_) return;
  text_ = distinct_name(concat(kind_, " `", path, "`"), group_);
  path_ = path;
  path_owner_ = this;
}

}  // namespace shardwise::detail
