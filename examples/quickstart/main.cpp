// Zeroes the anti-diagonal of a matrix that is sharded over four ranks:
//
//   stridemesh launch -n 4 quickstart in.npy out.npy

#include <iostream>

#include <stridemesh/stridemesh.h>

namespace sm = stridemesh;

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: quickstart IN.npy OUT.npy\n";
    return 2;
  }
  sm::Context ctx = sm::init(argc, argv);
  sm::ProcessMesh mesh(ctx, {2, 2}, {"dp", "tp"});
  sm::DistTensor x = sm::load_npy(argv[1], mesh, {sm::Shard(0), sm::Shard(1)});
  sm::DistTensor v = sm::flip(x, {0});  // A view: no copy, no message.
  sm::fill_(sm::diagonal(v), 0);        // Lands in x.
  sm::DistTensor y = sm::reshard(x, {sm::Shard(1), sm::Replicate()});
  sm::DenseTensor gathered = sm::gather(y);
  sm::save_npy(argv[2], y);
  if (ctx.rank() == 0) std::cout << "gathered " << sm::to_string(gathered) << '\n';
}
