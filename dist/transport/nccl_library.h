#pragma once

#include <nccl.h>

namespace stridemesh::detail {

#define STRIDEMESH_NCCL_FUNCTIONS(F) \
  F(ncclAllGather)                   \
  F(ncclAllReduce)                   \
  F(ncclBroadcast)                   \
  F(ncclCommAbort)                   \
  F(ncclCommCount)                   \
  F(ncclCommCuDevice)                \
  F(ncclCommDestroy)                 \
  F(ncclCommFinalize)                \
  F(ncclCommGetAsyncError)           \
  F(ncclCommInitRankConfig)          \
  F(ncclCommSplit)                   \
  F(ncclCommUserRank)                \
  F(ncclGetErrorString)              \
  F(ncclGetLastError)                \
  F(ncclGetUniqueId)                 \
  F(ncclGroupEnd)                    \
  F(ncclGroupStart)                  \
  F(ncclRecv)                        \
  F(ncclReduceScatter)               \
  F(ncclSend)

/// NCCL's functions, under their own names.
struct NcclLibrary {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a name.
#define STRIDEMESH_NCCL_MEMBER(name) decltype(&::name) name = nullptr;
  STRIDEMESH_NCCL_FUNCTIONS(STRIDEMESH_NCCL_MEMBER)
#undef STRIDEMESH_NCCL_MEMBER
};

/// The first call loads NCCL, or shares the copy that the program has, as PyTorch does. Throws
/// DeviceError, with what to install, if there is none.
const NcclLibrary& nccl_library();

}  // namespace stridemesh::detail
