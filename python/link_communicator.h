#pragma once

#include <memory>

#include <nanobind/nanobind.h>

#include <stridemesh/dist/transport/communicator.h>
#include <stridemesh/dist/transport/deadline.h>

namespace stridemesh::python {

/// Carries host memory through a Python object like stridemesh.torch._link.Link. This call needs
/// the GIL; the communicator takes it whenever it is used.
std::unique_ptr<detail::Communicator> make_link_communicator(nanobind::object link,
                                                             detail::Seconds timeout);

}  // namespace stridemesh::python
