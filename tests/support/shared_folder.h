#pragma once

#include "support/process.h"
#include "support/ranks.h"

/// One scratch folder for all ranks.
class SharedFolder {
 public:
  SharedFolder()
      : path_(sw::all_gather_object(own_.path().string(), world()).front().toStringRef()) {}
  SharedFolder(const SharedFolder&) = delete;
  SharedFolder& operator=(const SharedFolder&) = delete;
  ~SharedFolder() { sw::barrier(world()); }

  const std::filesystem::path& path() const { return path_; }

  /// Runs `change` on the first rank, while no rank does anything else.
  template <typename Change>
  void edit(Change change) const {
    sw::barrier(world());
    if (world().rank() == 0) change();
    sw::barrier(world());
  }
  void write(const std::string& name, const std::string& contents) const {
    edit([&] { own_.write(name, contents); });
  }

 private:
  Scratch own_;
  std::filesystem::path path_;
};
