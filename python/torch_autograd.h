#pragma once

// The C++ side of stridemesh.torch.apply(). All of it needs the GIL.

#include <nanobind/nanobind.h>

namespace stridemesh::python {

/// While this thread runs the function of an apply(), the _TorchModes of torch/_autograd.py that
/// its ops obey. Otherwise null.
nanobind::handle torch_modes();

void bind_torch_autograd(nanobind::module_& bridge);

}  // namespace stridemesh::python
