#pragma once

#include <future>
#include <memory>

#include <cuda_runtime_api.h>

namespace stridemesh::test {

/// Holds a stream up until it is opened or dies. A null stream is the current device's default one.
class Gate {
 public:
  explicit Gate(void* stream) {
    const auto wait = [](void* opened) {
      std::unique_ptr<std::future<void>>(static_cast<std::future<void>*>(opened))->wait();
    };
    cudaLaunchHostFunc(static_cast<cudaStream_t>(stream), wait,
                       new std::future(opened_.get_future()));
  }
  void open() { opened_ = {}; }

 private:
  std::promise<void> opened_;
};

}  // namespace stridemesh::test
