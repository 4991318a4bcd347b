// Sums RANK + 1 over the ranks with oneCCL. The ranks meet through the file named in argv[1].
// With a second argument, they go on summing, slowly, for as long as the file that it names exists.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <oneapi/ccl.hpp>
#include <string>
#include <thread>

static ccl::shared_ptr_class<ccl::kvs> meet(int rank, const std::string& path) {
  ccl::kvs::address_type address;
  if (rank == 0) {
    auto store = ccl::create_main_kvs();
    address = store->get_address();
    std::ofstream(path + ".part").write(address.data(), address.size());
    std::rename((path + ".part").c_str(), path.c_str());
    return store;
  }
  while (!std::ifstream(path).read(address.data(), address.size()))
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  return ccl::create_kvs(address);
}

int main(int argc, char** argv) {
  const int rank = std::atoi(std::getenv("RANK")), size = std::atoi(std::getenv("WORLD_SIZE"));
  ccl::init();
  auto communicator = ccl::create_communicator(size, rank, meet(rank, argv[1]));
  int own = rank + 1, sum = 0;
  ccl::allreduce(&own, &sum, 1, ccl::reduction::sum, communicator).wait();
  std::printf("sum=%d\n", sum);
  std::fflush(stdout);
  while (argc > 2 && sum) {
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    own = std::ifstream(argv[2]).good();
    ccl::allreduce(&own, &sum, 1, ccl::reduction::sum, communicator).wait();
  }
}
