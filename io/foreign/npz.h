#pragma once

#include <stridemesh/io/format/chunk.h>

namespace stridemesh::detail {

/// Lists what np.savez or np.savez_compressed wrote. Arrays of other dtypes count as unreadable.
Listing read_npz(const ZipArchive& archive);

}  // namespace stridemesh::detail
