#pragma once

// file_tool is linked so that the library's file system calls pass through faults.cpp.

namespace stridemesh::test {

struct Faults {
  /// Counts this process's calls that change the file system, from 1. 0 picks none.
  int at_call = 0;
  /// Whether that call kills the process. Otherwise it fails as on a full disk.
  bool kill = false;
  /// Whether to print each call, reads and locks too: its name, bytes and offset.
  bool trace = false;
  /// Whether mmap, link, locks and fallocate are refused, as by a basic file system.
  bool basic = false;
};

/// Call it before any thread starts.
void inject(const Faults& faults);

}  // namespace stridemesh::test
