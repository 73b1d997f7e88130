#include "dist/comm/device_checks.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>

#include <gtest/gtest.h>

#include <stridemesh/dense/views.h>
#include <stridemesh/transform/creation.h>

namespace stridemesh::test {
namespace {

using detail::Collective;

/// Integers take any bits, so that they overflow. Floats are whole and small, so that the order of
/// a reduction does not matter, and some are NaN.
DenseTensor values_of(int seed, std::int64_t count, DType dtype) {
  std::mt19937 random(seed);
  if (!is_floating_point(dtype) && !is_complex(dtype)) {
    const DenseTensor bytes = empty({count * element_size(dtype)}, DType::uint8);
    std::generate_n(bytes.data<std::uint8_t>(), bytes.numel(), std::ref(random));
    return view(bytes, dtype);
  }
  std::vector<double> values(is_complex(dtype) ? 2 * count : count);
  for (double& value : values) value = static_cast<double>(random() % 15) - 7;
  values[seed % values.size()] = std::numeric_limits<double>::quiet_NaN();
  const DenseTensor wide = from_vector(values);
  return to(is_complex(dtype) ? view(wide, DType::complex128) : wide, dtype);
}

/// Bit for bit, except that any NaN is as good as another.
bool same_values(const DenseTensor& actual, const DenseTensor& expected) {
  const DenseTensor a = to(actual, Device::cpu());
  if (!is_floating_point(a.dtype()) && !is_complex(a.dtype())) {
    return std::memcmp(a.raw_data(), expected.raw_data(), a.nbytes()) == 0;
  }
  const auto reals = [](const DenseTensor& x) {
    return to_vector<double>(is_complex(x.dtype()) ? as_real(x) : x);
  };
  const std::vector<double> left = reals(a);
  const std::vector<double> right = reals(expected);
  return std::equal(left.begin(), left.end(), right.begin(), right.end(),
                    [](double x, double y) { return x == y || (std::isnan(x) && std::isnan(y)); });
}

void check_collective(detail::Communicator& comm, detail::CollectiveCall call) {
  const std::int64_t members = std::ssize(call.ranks);
  const std::int64_t count = call.count;
  const std::int64_t in_count = call.kind == Collective::reduce_scatter ? members * count : count;
  const auto input_of = [&](int rank) { return values_of(rank, in_count, call.dtype); };

  DenseTensor expected = input_of(call.ranks.front());
  if (call.kind == Collective::all_gather) {
    expected = empty({members * count}, call.dtype);
    for (int i = 0; i < members; ++i) {
      copy_(narrow(expected, 0, i * count, count), input_of(call.ranks[i]));
    }
  } else if (call.kind != Collective::broadcast) {
    for (int i = 1; i < members; ++i) {
      detail::combine_into(expected, expected, input_of(call.ranks[i]), call.reduce);
    }
  }
  if (call.kind == Collective::reduce_scatter) {
    const auto mine = std::find(call.ranks.begin(), call.ranks.end(), comm.rank());
    expected = narrow(expected, 0, (mine - call.ranks.begin()) * count, count);
  }

  const DenseTensor in = to(input_of(comm.rank()), call.device);
  const DenseTensor out = empty(expected.shape(), call.dtype, call.device);
  const bool has_input = call.kind != Collective::broadcast || comm.rank() == call.ranks.front();
  call.in = has_input ? in.raw_data() : nullptr;
  call.out = out.raw_data();
  comm.run_collective("probe", call);
  EXPECT_TRUE(same_values(out, expected)) << "collective " << static_cast<int>(call.kind) << ", "
                                          << to_string(call.dtype) << " " << to_string(call.reduce);
}

}  // namespace

void check_exchanges(detail::Communicator& comm, Device device) {
  const auto message = [](int from, int number) {
    return values_of(100 * from + number, 1 + 30011 * number + from, DType::uint8);
  };
  std::vector<DenseTensor> sent;
  std::vector<std::pair<DenseTensor, DenseTensor>> arrived_and_expected;
  std::vector<std::unique_ptr<detail::Request>> requests;
  for (int exchange = 0; exchange < 3; ++exchange) {
    std::vector<detail::Send> sends;
    std::vector<detail::Receive> receives;
    for (const int number : {2 * exchange, 2 * exchange + 1}) {
      const DenseTensor out = sent.emplace_back(to(message(comm.rank(), number), device));
      for (int peer = 0; peer < comm.size(); ++peer) {
        if (peer == comm.rank()) continue;
        const DenseTensor expected = message(peer, number);
        const DenseTensor in = empty(expected.shape(), DType::uint8, device);
        sends.push_back({peer, out.raw_data(), static_cast<std::size_t>(out.nbytes())});
        receives.push_back({peer, in.raw_data(), static_cast<std::size_t>(in.nbytes())});
        arrived_and_expected.emplace_back(in, expected);
      }
    }
    requests.push_back(comm.start_exchange("probe", device, sends, receives));
  }
  if (comm.rank() % 2 == 1) std::reverse(requests.begin(), requests.end());
  for (const auto& request : requests) request->wait();
  for (const auto& [arrived, expected] : arrived_and_expected) {
    EXPECT_TRUE(same_values(arrived, expected)) << expected.nbytes() << " bytes";
  }
}

int check_collectives(detail::Communicator& comm, Device device, const std::vector<int>& ranks) {
  int checked = 0;
  for (const Collective kind : {Collective::all_gather, Collective::broadcast,
                                Collective::all_reduce, Collective::reduce_scatter}) {
    const bool reduces = kind == Collective::all_reduce || kind == Collective::reduce_scatter;
    for (const DType dtype : kAllDTypes) {
      for (int op = 0; op < (reduces ? 4 : 1); ++op) {
        const auto reduce = static_cast<ReduceOp>(op);
        if (!comm.offers(kind, device.type, dtype, reduce)) continue;
        check_collective(comm, {kind, ranks, device, nullptr, nullptr, 67, dtype, reduce});
        ++checked;
      }
    }
  }
  return checked;
}

}  // namespace stridemesh::test
