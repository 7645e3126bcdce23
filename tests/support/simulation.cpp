#include "support/simulation.h"

#include <ATen/core/dispatch/Dispatcher.h>

bool is_simulated() {
  return c10::Dispatcher::singleton().findSchema({"simulated::sleep", ""}).has_value();
}

int64_t simulated_count(const std::string& name) {
  return c10::Dispatcher::singleton()
      .findSchemaOrThrow(("simulated::" + name).c_str(), "")
      .typed<int64_t()>()
      .call();
}
