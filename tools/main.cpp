// The `shardwise` command.

#include <CLI/CLI.hpp>

#include <iostream>
#include <system_error>

#include "layout_command.h"
#include "run_command.h"

int main(int argc, char** argv) try {
  using namespace shardwise::tools;
  CLI::App app("Starts and inspects Shardwise jobs.", "shardwise");
  app.set_version_flag("--version", SHARDWISE_VERSION);
  app.require_subcommand(1);

  RunOptions run_options;
  CLI::App* run = app.add_subcommand("run", "Start a program on several ranks");
  run->add_option("-n,--ranks", run_options.ranks, "Ranks to start on this host")
      ->required()
      ->check(CLI::Range(1, 4096));
  run->add_option("--nodes", run_options.nodes, "Hosts in the job; run this command on each")
      ->check(CLI::Range(1, 1 << 16));
  run->add_option("--node-rank", run_options.node_rank, "This host's number, from 0")
      ->check(CLI::NonNegativeNumber);
  run->add_option("--master-addr", run_options.master_address, "The address of host 0");
  run->add_option("--master-port", run_options.master_port,
                  "Its port (default: a free one on one host, 29500 on several)");
  run->add_option("--shutdown-timeout", run_options.shutdown_seconds,
                  "Seconds for ranks to end after a stop signal (default: 30)")
      ->check(CLI::Range(0.0, 86400.0));
  run->add_flag("!--no-bind", run_options.bind, "Do not pin each rank to its share of the cores");
  run->add_flag("!--no-label", run_options.label, "Do not put the rank before each line of output");
  run->prefix_command();
  run->footer("The program and its arguments come last, after --.");

  LayoutOptions layout_options;
  CLI::App* layout = app.add_subcommand("layout", "Check a layout and print its ranks and groups");
  layout->add_option("file", layout_options.file, "A YAML file with a `parallel` section")
      ->required();
  layout->add_option("-n,--ranks", layout_options.ranks, "Ranks in the job")->required();
  CLI::Option* json =
      layout->add_flag("--json", layout_options.json, "Print each group's lists of ranks as JSON");
  layout
      ->add_option("-m,--micro-batches", layout_options.micro_batches,
                   "Micro-batches in the drawing of a pipeline's schedule (default: 8)")
      ->check(CLI::Range(1, 256))
      ->excludes(json);

  // What follows `--` is the program's. CLI11 must not see it: it would read `[x,y]` as a list.
  char** const end = argv + argc;
  char** const dashes = std::find(argv, end, std::string_view("--"));
  CLI11_PARSE(app, static_cast<int>(dashes - argv), argv);
  if (*run) {
    run_options.command = run->remaining();
    run_options.command.insert(run_options.command.end(),
                               run_options.command.empty() && dashes != end ? dashes + 1 : dashes,
                               end);
    return run_job(run_options);
  }
  print_layout(layout_options, std::cout);
  if (std::cout.flush()) return 0;
  throw std::system_error(errno, std::generic_category(), "cannot write the output");
} catch (const std::exception& error) {
  std::cerr << "shardwise: " << error.what() << '\n';
  return 1;
}
