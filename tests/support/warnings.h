#pragma once

#include <c10/util/Exception.h>

#include <string>

/// Collects this thread's warnings while it lives, even those that are given only once.
class Warnings : public c10::WarningHandler {
 public:
  void process(const c10::Warning& warning) override { text += warning.msg() + "\n"; }
  std::string text;

 private:
  c10::WarningUtils::WarnAlways always_;
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};
