#pragma once

// Runs a suite on the CPU, the test device and CUDA:
//
//   class Fill : public test::OnEachDevice {};
//   STRIDEMESH_ON_EACH_DEVICE(Fill);
//   TEST_P(Fill, SetsEveryElement) { const DenseTensor x = empty({3}, DType::int8, device()); }

#include <string>

#include <gtest/gtest.h>

#include <stridemesh/dense/device_backend.h>

#include "support/test_device.h"

/// Skips the rest of a test, or of a SetUp(), where there is no GPU.
#define STRIDEMESH_SKIP_WITHOUT_GPU()                                  \
  if (::stridemesh::device_count(::stridemesh::DeviceType::cuda) == 0) \
  GTEST_SKIP() << ::stridemesh::detail::cuda_backend().why_unavailable()

#define STRIDEMESH_ON_EACH_DEVICE(Suite)                                                 \
  INSTANTIATE_TEST_SUITE_P(                                                              \
      , Suite,                                                                           \
      ::testing::Values(::stridemesh::DeviceType::cpu, ::stridemesh::DeviceType::custom, \
                        ::stridemesh::DeviceType::cuda),                                 \
      ::stridemesh::test::OnEachDevice::name_of)

namespace stridemesh::test {

class OnEachDevice : public ::testing::TestWithParam<DeviceType> {
 public:
  static std::string name_of(const ::testing::TestParamInfo<DeviceType>& case_info) {
    return case_info.param == DeviceType::custom ? "custom" : to_string(case_info.param);
  }

 protected:
  void SetUp() override {
    if (GetParam() == DeviceType::cuda) {
      STRIDEMESH_SKIP_WITHOUT_GPU();
    }
  }

  /// Threads that a test starts may call it too.
  static Device device() {
    return GetParam() == DeviceType::custom ? test_device() : Device{GetParam()};
  }
};

}  // namespace stridemesh::test
