#include <algorithm>

#include <fcntl.h>

#include <stridemesh/io/dense/writer.h>
#include <stridemesh/io/format/pending_save.h>

namespace stridemesh::detail {

DraftWriter::DraftWriter(const SavePlan& plan, std::filesystem::path drafts, File::Mode mode,
                         std::int64_t block_bytes, ProgressMeter meter)
    : plan_(plan),
      drafts_(std::move(drafts)),
      mode_(mode),
      block_bytes_(block_bytes),
      meter_(std::move(meter)),
      file_(open_draft(plan, drafts_, 0, mode)),
      checksums_(plan.tensors.size()) {}

void DraftWriter::write(std::size_t tensor, const TensorPart& part, const DenseTensor& values) {
  constexpr std::int64_t kWritebackBytes = 2 << 20;
  const TensorInfo& stored = plan_.tensors[tensor];
  if (stored.file != number_) {
    file_.sync();
    number_ = stored.file;
    dirty_bytes_ = 0;
    file_ = open_draft(plan_, drafts_, number_, mode_);
  }
  const auto write_run = [&](std::int64_t offset, std::span<const std::byte> bytes) {
    file_.write(offset, bytes);
    const Range run{offset, offset + std::ssize(bytes)};
    dirty_ = dirty_bytes_ == 0
                 ? run
                 : Range{std::min(dirty_.begin, run.begin), std::max(dirty_.end, run.end)};
    dirty_bytes_ += run.size();
    if (dirty_bytes_ >= kWritebackBytes) start_writeback();
    meter_.advance(run.size());
  };
  const std::uint64_t sum = for_each_run(stored, part, values, block_bytes_, host_, write_run);
  if (plan_.format != Format::npy) checksums_[tensor] += sum;
}

// It shortens the last sync, and keeps progress honest.
void DraftWriter::start_writeback() {
  ::sync_file_range(file_.descriptor(), dirty_.begin, dirty_.size(), SYNC_FILE_RANGE_WRITE);
  dirty_bytes_ = 0;
}

std::vector<std::uint64_t> DraftWriter::finish() {
  file_.sync();
  meter_.finish();
  return std::move(checksums_);
}

}  // namespace stridemesh::detail
