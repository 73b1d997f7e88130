#pragma once

// Note [Direct copies]
//
// Between the ranks of a host, flows of host memory need no rounds. Each pair has a ring (Note
// [Sharing a host] in dist/transport/shared_host.h), in which the sender writes a header for each
// flow, and then chooses:
//
// - A thread gives the address of its box. The receiver copies, casts or sums from one shard
//   straight into the other.
// - A process gives the address of a long contiguous box, if its peer may read its memory. But the
//   kernel copies slowly, so a rank that would only wait meanwhile, such as a trainer's, shares the
//   work through the ring, unless it has much more to send than its peer has to receive.
// - Otherwise it copies the box through the ring, a chunk at a time. For short rows that is several
//   times as fast as reading across processes, and it needs no permission.
//
// A rank serves all its rings in turn and never blocks on one, so there is no deadlock. Its local
// copies fill the gaps.

#include <memory>

#include <stridemesh/dist/execute/stage.h>
#include <stridemesh/dist/transport/shared_host.h>

namespace stridemesh::detail {

/// `stage` must outlive the runner. `host` may be null if the stage has no flows.
std::unique_ptr<StageRunner> make_direct(const Stage& stage, SharedHost* host,
                                         std::int64_t staging_limit);

}  // namespace stridemesh::detail
