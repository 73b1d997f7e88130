#pragma once

// NumPy's arrays, and whatever else can stand for a DenseTensor.

#include <optional>

#include "arguments.h"

namespace stridemesh::python {

/// NumPy is imported at first use.
nb::object numpy_attr(const char* name);
bool is_numpy_scalar(nb::handle object);

/// A list or a number, which as_dense() has to copy.
bool is_literal(nb::handle object);

/// A tensor on the memory of a DLPack producer, or a copy of a list or number as NumPy reads it.
/// Nothing for other objects. With `may_copy`, a NumPy array that no tensor can describe is copied.
std::optional<DenseTensor> as_dense(const Site& site, nb::handle object, bool may_copy = true);

/// An array on x's memory, or on a copy if x is not on the host.
nb::object to_numpy(const DenseTensor& x);

}  // namespace stridemesh::python
