#pragma once

#include <stridemesh/io/foreign/pickle.h>
#include <stridemesh/io/format/value.h>

namespace stridemesh::detail {

/// `value` as JSON. What JSON lacks becomes an object with one key, such as {"$tuple": [...]};
/// docs/files.md lists them.
StateValue to_state_value(Pickle& pickle, const Pickled& value);

/// Whether unpickling would make a tensor, of whatever kind.
bool is_pickled_tensor(const Pickled& value);

}  // namespace stridemesh::detail
