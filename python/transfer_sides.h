#pragma once

#include <string_view>

#include <stridemesh/dist/transfer/transfer_side.h>

#include "arguments.h"
#include "watched_memory.h"

namespace stridemesh::python {

/// Reads the targets or the sources of a Transfer, and adds their storages to `memory`, if it is to
/// outlast this call from Python.
TransferSide read_side(std::string_view op, nb::handle side, WatchedMemory* memory,
                       bool is_written);

}  // namespace stridemesh::python
