// ZeRO's three collectives on two ranks, through oneCCL's C API. They meet through argv[1].
#include <oneapi/ccl.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>
#include <thread>

static void check(onecclResult_t result) {
  if (result != onecclSuccess) std::exit(std::printf("%s\n", onecclGetErrorString(result)));
}

int main(int, char** argv) {
  const int rank = std::atoi(std::getenv("RANK"));
  const std::string path = argv[1];
  onecclUniqueId id;
  char* bytes = reinterpret_cast<char*>(&id);
  if (rank == 0) {
    check(onecclGetUniqueId(&id));
    std::ofstream(path + ".part").write(bytes, sizeof id);
    std::rename((path + ".part").c_str(), path.c_str());
  }
  while (!std::ifstream(path).read(bytes, sizeof id))
    std::this_thread::sleep_for(std::chrono::milliseconds(50));

  onecclComm_t ranks;
  check(onecclCommInitRank(&ranks, 2, id, rank));
  float own[2] = {rank + 1.0f, rank + 1.0f}, sum = 0, gathered[2] = {}, scattered = 0;
  check(onecclAllReduce(own, &sum, 1, onecclFloat32, onecclSum, ranks, nullptr));
  check(onecclAllGather(own, gathered, 1, onecclFloat32, ranks, nullptr));
  check(onecclReduceScatter(own, &scattered, 1, onecclFloat32, onecclSum, ranks, nullptr));
  std::printf("sum=%g gathered=%g,%g scattered=%g\n", sum, gathered[0], gathered[1], scattered);
}
