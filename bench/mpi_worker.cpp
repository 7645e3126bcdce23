// Runs Open MPI's collectives for bench/compare. Buffers are allocated once and reused.

#include <mpi.h>

#include "worker_protocol.h"

namespace {

double checksum(const std::vector<float>& values) {
  double sum = 0;
  for (size_t i = 0; i < values.size(); ++i)
    sum += static_cast<double>(values[i]) * static_cast<double>(i % 13);
  return sum;
}

Workload prepare(const nlohmann::json& request, int rank, int ranks) {
  const std::string name = request.at("work");
  const int whole = request.at("rows").get<int>() * 1024;
  const int part = whole / ranks;
  const auto in = std::make_shared<std::vector<float>>(name == "all_gather" ? part : whole);
  for (size_t i = 0; i < in->size(); ++i) (*in)[i] = static_cast<float>(i % 1021 * (rank + 1));
  const auto out = name == "all_reduce"
                       ? in
                       : std::make_shared<std::vector<float>>(name == "all_gather" ? whole : part);
  Workload workload;
  if (name == "all_reduce") {
    workload.call = [=] {
      MPI_Allreduce(MPI_IN_PLACE, in->data(), whole, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    };
  } else if (name == "all_gather") {
    workload.call = [=] {
      MPI_Allgather(in->data(), part, MPI_FLOAT, out->data(), part, MPI_FLOAT, MPI_COMM_WORLD);
    };
  } else {
    workload.call = [=] {
      MPI_Reduce_scatter_block(in->data(), out->data(), part, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    };
  }
  workload.call();
  workload.check = {checksum(*out)};
  std::fill(in->begin(), in->end(), 0);  // sums of zeros never overflow
  return workload;
}

}  // namespace

int main(int argc, char** argv) try {
  MPI_Init(&argc, &argv);
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  serve_driver(
      argv[argc - 1], rank,
      [&](const nlohmann::json& request) { return prepare(request, rank, ranks); },
      [] { MPI_Barrier(MPI_COMM_WORLD); }, [] { return status_bytes("VmHWM"); });
  return MPI_Finalize();
} catch (const std::exception& error) {
  std::fprintf(stderr, "bench: %s\n", error.what());
  return 1;
}
