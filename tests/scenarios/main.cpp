#include "scenarios/scenario.h"

namespace {

std::map<std::string, Scenario>& scenarios() {
  static std::map<std::string, Scenario> all;
  return all;
}

const char* type_of(const std::exception& error) {
  if (dynamic_cast<const sw::PeerError*>(&error) != nullptr) return "PeerError";
  if (dynamic_cast<const sw::MismatchError*>(&error) != nullptr) return "MismatchError";
  if (dynamic_cast<const sw::ConfigError*>(&error) != nullptr) return "ConfigError";
  if (dynamic_cast<const sw::CheckpointError*>(&error) != nullptr) return "CheckpointError";
  return "exception";
}

}  // namespace

bool register_scenario(const std::string& name, Scenario scenario) {
  return scenarios().emplace(name, scenario).second;
}

int main(int argc, char** argv) try {
  const Arguments words(argv, argv + argc);
  sw::Layout layout = sw::Layout::from_yaml(words.at(2));
  if (!layout.origins.contains("device") && layout.backend != "nccl") layout.device = "cpu";
  scenarios().at(words.at(1))(layout, {words.begin() + 3, words.end()});
  return 0;
} catch (const std::exception& error) {
  say(type_of(error), ": ", error.what());
  return 1;
}
