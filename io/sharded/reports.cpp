#include <algorithm>
#include <thread>

#include <sys/stat.h>
#include <unistd.h>

#include <stridemesh/dist/transfer/record.h>
#include <stridemesh/io/format/folder.h>
#include <stridemesh/io/sharded/reports.h>

namespace stridemesh::detail {

namespace fs = std::filesystem;

namespace {

fs::path report_path(const fs::path& drafts, int rank) { return drafts / concat("report-", rank); }
fs::path failure_path(const fs::path& drafts) { return drafts / "failed"; }

}  // namespace

void leave_report(const SavePlan& plan, const fs::path& drafts, int rank,
                  std::span<const std::uint64_t> checksums) {
  RecordWriter out;
  for (std::size_t tensor = 0; tensor < checksums.size(); ++tensor) {
    if (checksums[tensor] == 0) continue;
    out.number(tensor);
    out.number(checksums[tensor]);
  }
  out.number(checksums.size());  // It shows that the report is complete.
  const fs::path path = report_path(drafts, rank);
  const fs::path draft = path.native() + ".draft";
  File(plan.op, draft, File::Mode::create, plan.path)
      .write(0, std::as_bytes(std::span(out.bytes())));
  move_file(plan.op, draft, path);
}

void leave_failure_notice(const fs::path& drafts) {
  ::mknod(failure_path(drafts).c_str(), S_IFREG | 0600, 0);
}

void collect_reports(const SavePlan& plan, const fs::path& drafts, int ranks,
                     std::chrono::duration<double> timeout,
                     const std::function<bool()>& is_cancelled,
                     std::vector<std::uint64_t>& checksums) {
  using namespace std::chrono_literals;
  for (int rank = 1; rank < ranks; ++rank) {
    const fs::path path = report_path(drafts, rank);
    const auto start = std::chrono::steady_clock::now();
    for (refresh_name(path); !is_taken(path); refresh_name(path)) {
      const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - start;
      if (is_cancelled() || is_taken(failure_path(drafts))) {
        fail_file(plan.op, plan.path, "another rank has failed to write its part");
      }
      if (waited > timeout) {
        fail_file(plan.op, plan.path, concat("rank ", rank, " has not written its part in time"));
      }
      std::this_thread::sleep_for(
          std::clamp<std::chrono::duration<double>>(waited / 16, 1ms, 100ms));
    }
    const std::string text = [&] {
      const File file(plan.op, path, File::Mode::read, plan.path);
      return file.read_text(0, file.size());
    }();
    try {
      RecordReader in(text);
      for (std::size_t tensor = in.number_up_to(checksums.size()); tensor < checksums.size();
           tensor = in.number_up_to(checksums.size())) {
        checksums[tensor] += in.number<std::uint64_t>();
      }
    } catch (const CommError&) {
      fail_file(plan.op, plan.path, concat("the disk has lost the checksums of rank ", rank));
    }
    if (::unlink(path.c_str()) != 0) fail_system(plan.op, plan.path, "remove a temporary file");
  }
}

}  // namespace stridemesh::detail
