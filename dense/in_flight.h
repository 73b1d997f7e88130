#pragma once

// Tensors that work in the background reads or writes. An op that would race with it waits for it.

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include <stridemesh/dense/dense_tensor.h>

namespace stridemesh::detail {

/// Until `wait` has run, a write to a source or any use of a target runs it first.
class InFlight {
 public:
  InFlight(const std::vector<DenseTensor>& sources, const std::vector<DenseTensor>& targets,
           std::function<void()> wait);
  InFlight(const InFlight&) = delete;
  InFlight& operator=(const InFlight&) = delete;
  ~InFlight();

  void wait() const;

 private:
  std::shared_ptr<BackgroundUse::Work> work_;
};

/// What raw_data() waits for. For a kernel from outside, which may take addresses from storage().
void begin_reads(std::span<const DenseTensor> tensors);

/// The handle for the background work itself: x's memory, with no wait for that work. It first
/// waits for earlier work that writes x.
DenseTensor unguarded(const DenseTensor& x);

}  // namespace stridemesh::detail
