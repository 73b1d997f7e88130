#pragma once

// PyTorch's CUDA streams and its caching allocator, reached through plain Python functions. Setting
// them, and entering the streams, needs the GIL.

#include <list>

#include <nanobind/nanobind.h>

#include <stridemesh/dense/device.h>

namespace stridemesh::python {

/// From now on, ops from Python run on the stream at the address `current_stream(index)`, on GPU
/// `index`. None ends that.
void follow_cuda_stream(int index, nanobind::handle current_stream);

/// Adds a guard for each such GPU on which the program has not chosen a stream itself.
void enter_torch_streams(std::list<StreamGuard>& guards);

/// A StreamGuard that PyTorch's current stream does not override.
class ChosenStream {
 public:
  ChosenStream(Device device, void* stream);
  ChosenStream(const ChosenStream&) = delete;
  ChosenStream& operator=(const ChosenStream&) = delete;
  ~ChosenStream();

 private:
  StreamGuard guard_;
  Device device_;
};

/// The address of the stream of this thread's ChosenStream on GPU `index`, or None.
nanobind::object chosen_stream(int index);

/// From now on, CUDA memory is at the address `allocate(bytes, index, stream)` until
/// `free(address)`. None brings the library's pool back; blocks keep the `free` that they came
/// with.
void set_cuda_allocator(nanobind::handle allocate, nanobind::handle free);

}  // namespace stridemesh::python
