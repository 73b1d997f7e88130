#pragma once

#include <nanobind/nanobind.h>

namespace stridemesh::python {

/// Adds the submodule `_bridge`: what stridemesh.torch needs beyond the public names. It uses
/// nothing of PyTorch's.
void bind_torch_support(nanobind::module_& module);

}  // namespace stridemesh::python
