#include <array>
#include <chrono>
#include <cinttypes>
#include <cstdio>
#include <cstring>
#include <iostream>
#include <random>

#include <boost/json/object.hpp>
#include <boost/json/serialize.hpp>
#include <boost/json/value.hpp>

#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/ops/distribute.h>
#include <stridemesh/dist/ops/prepare_data.h>
#include <stridemesh/dist/ops/reshard.h>
#include <stridemesh/dist/sync/control.h>
#include <stridemesh/dist/transport/deadline.h>
#include <stridemesh/kernels/cpu/simd.h>
#include <stridemesh/kernels/element_op.h>
#include <stridemesh/launch/run_threads.h>
#include <stridemesh/tools/command/commands.h>
#include <stridemesh/tools/command/progress_line.h>
#include <stridemesh/tools/command/run_check.h>
#include <stridemesh/tools/command/run_files.h>
#include <stridemesh/tools/command/text.h>
#include <stridemesh/transform/call_kernel.h>
#include <stridemesh/transform/copy.h>

namespace stridemesh::command {
namespace {

using detail::concat;
namespace json = boost::json;

/// The options, or an example that shows every step if they describe no job at all.
JobText job_text(const RunOptions& options) {
  JobText text = options.job;
  if (!options.input && text == JobText()) {
    text.view = "[::-1, 3::2].T";
    text.to = "S1,R";
  }
  return text;
}

/// Random numbers that every dtype holds, and the same on every rank.
std::string generate_bytes(const Job& job) {
  detail::check_shape("--shape", job.shape, element_size(job.dtype));
  const bool is_narrow = element_size(job.dtype) < 4;
  const DType part = detail::real_dtype_of(job.dtype);
  std::string bytes(job.shape.product() * element_size(job.dtype), '\0');
  std::minstd_rand random;
  for (std::size_t at = 0; at < bytes.size(); at += element_size(part)) {
    const auto number =
        job.dtype == DType::bool_ ? random() % 2 : random() % (is_narrow ? 127 : 99991);
    std::memcpy(&bytes[at], Scalar(number).to(part).data(), element_size(part));
  }
  return bytes;
}

std::uint64_t checksum(const DenseTensor& x) {
  if (!x.has_storage()) return 0;
  const DenseTensor sum = empty({}, DType::uint64, x.device());
  // With every transform off, the kernel gets the very shard that prepare_data gave.
  call_kernel("checksum", {x, sum}, {}, {false, false, false, false});
  return item(sum).to<std::uint64_t>();
}

std::string hex(std::uint64_t number) {
  std::array<char, 17> text{};
  std::snprintf(text.data(), text.size(), "%016" PRIx64, number);
  return text.data();
}

std::string milliseconds(double seconds) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%.2f ms", 1000 * seconds);
  return text.data();
}

/// One rank's part in the job.
class Run {
 public:
  Run(const RunOptions& options, Context context)
      : options_(options),
        text_(job_text(options)),
        context_(std::move(context)),
        job_(parse_job(text_, context_.world_size())) {}

  int operator()() {
    const DistTensor x = load();
    context_.barrier();
    context_.reset_stats();

    const auto begin = std::chrono::steady_clock::now();
    const DistTensor view = apply_view_chain(x, job_.view);
    const Kernel& kernel = detail::device_kernel("checksum", view.device().type, view.dtype());
    const DistTensor block = prepare_data(view, kernel.args.front());
    RankReport own{.view_checksum = checksum(block.local())};
    const DistTensor result = job_.target ? reshard(view, job_.target->placements(view.ndim()),
                                                    job_.target->mesh(context_))
                                          : block;
    synchronize(context_.device());
    own.seconds = detail::Seconds(std::chrono::steady_clock::now() - begin).count();
    own.bytes_sent = context_.stats().bytes_sent;
    own.contiguized = block.local().raw_data() != view.local().raw_data();
    std::ranges::copy(view.local().strides(), own.strides.begin());

    const DenseTensor gathered = prepare_data(gather(result), kernel.args.front());
    own.result_checksum = checksum(prepare_data(result.local(), kernel.args.front()));
    own.gathered_checksum = checksum(gathered);
    RunOutcome outcome{job_.source.placements(x.ndim()), view.dist_attr(), result.dist_attr(),
                       gathered, share(own)};

    // One rank that has the gathered tensor checks for all, and speaks for all.
    const int speaker = result.mesh().ranks().front();
    Verdict verdict;
    detail::agree(comm(), "run", [&] {
      if (context_.rank() != speaker) return;
      outcome.gathered = to(gathered, Device::cpu());
      verdict = judge(outcome, apply_view_chain(reference(), job_.view));
    });
    const bool verified =
        detail::broadcast_bytes(comm(), "run", speaker, verdict.verified() ? "1" : "0") == "1";
    if (verified && options_.output) {
      ProgressLine line("saving", context_.rank() == speaker);
      save_output(*options_.output, tensor_name(), result, line.callback());
    }
    if (context_.rank() == speaker) {
      std::cout << (options_.json ? as_json(outcome, verdict) : as_text(x, outcome, verdict))
                << std::flush;
    }
    return verified ? kSuccess : kFailure;
  }

 private:
  detail::Communicator& comm() const { return context_.state().comm(); }
  bool on_cpu() const { return context_.device().type == DeviceType::cpu; }

  DistTensor load() {
    const ProcessMesh mesh = job_.source.mesh(context_);
    detail::agree(comm(), "run", [&] {
      if (options_.input) {
        job_.shape = input_.emplace(*options_.input, options_.tensor).shape();
      } else {
        generated_ = generate_bytes(job_);
      }
    });
    const Placements placements = job_.source.placements(job_.shape.ndim());
    ProgressLine line("loading", mesh.position() == 0);
    if (input_) return input_->load(mesh, placements, line.callback());
    return distribute(from_blob(generated_.data(), job_.dtype, job_.shape), mesh, placements);
  }

  std::string tensor_name() const {
    return input_ && input_->name() ? *input_->name() : options_.tensor.value_or("tensor");
  }

  Reference reference() const {
    if (input_) return input_->reference();
    return Reference::from_row_major({job_.shape.begin(), job_.shape.end()}, job_.dtype,
                                     generated_);
  }

  std::vector<RankReport> share(const RankReport& own) const {
    std::vector<RankReport> reports;
    const std::string_view bytes(reinterpret_cast<const char*>(&own), sizeof own);
    for (const std::string& each : detail::all_gather_bytes(comm(), "run", bytes)) {
      each.copy(reinterpret_cast<char*>(&reports.emplace_back()), sizeof own);
    }
    return reports;
  }

  static Dims strides_of(const RunOutcome& outcome, int rank) {
    return Dims(std::span(outcome.ranks[rank].strides).first(outcome.view.shape().size()));
  }

  static std::int64_t bytes_moved(const RunOutcome& outcome) {
    std::int64_t bytes = 0;
    for (const RankReport& report : outcome.ranks) bytes += report.bytes_sent;
    return bytes;
  }

  std::string as_text(const DistTensor& x, const RunOutcome& outcome,
                      const Verdict& verdict) const {
    Table steps{{"job", describe_job(context_)},
                {"input", concat(options_.input.value_or("generated"), ": ", x.dtype(), " ",
                                 x.dist_attr())}};
    if (on_cpu()) steps.insert(steps.begin() + 1, {"vectors", detail::cpu::simd_name()});
    if (!job_.view.empty()) steps.push_back({"view", concat(*text_.view, ": ", outcome.view)});
    if (job_.target) steps.push_back({"reshard", to_string(outcome.result)});

    Table ranks{{"rank", "holds", "shape", "strides", "contiguized", "checksum", "sent", "time"}};
    for (int rank = 0; rank < context_.world_size(); ++rank) {
      const RankReport& report = outcome.ranks[rank];
      const auto if_present = [&](const std::string& cell) {
        return outcome.view.is_present(rank) ? cell : "-";
      };
      ranks.push_back({concat(rank), format_held(outcome.view, rank),
                       if_present(to_string(outcome.view.local_shape(rank))),
                       if_present(to_string(strides_of(outcome, rank))),
                       if_present(report.contiguized ? "yes" : "no"),
                       if_present(hex(report.view_checksum)), format_bytes(report.bytes_sent),
                       milliseconds(report.seconds)});
    }

    const auto finding = [](const std::string& fault) {
      return fault.empty() ? "match the reference" : concat("WRONG: ", fault);
    };
    Table findings{{"moved", format_bytes(bytes_moved(outcome))},
                   {"checksums", finding(verdict.checksums)},
                   {"values", finding(verdict.values)}};
    if (verdict.verified() && options_.output) findings.push_back({"saved", *options_.output});
    return concat(format_table(steps), "\n", format_table(ranks), "\n", format_table(findings),
                  verdict.verified() ? "verified\n" : "FAILED\n");
  }

  std::string as_json(const RunOutcome& outcome, const Verdict& verdict) const {
    const auto list = [](const Dims& dims) { return json::array(dims.begin(), dims.end()); };
    json::array contiguized;
    json::array ranks;
    for (int rank = 0; rank < context_.world_size(); ++rank) {
      const RankReport& report = outcome.ranks[rank];
      contiguized.emplace_back(report.contiguized);
      json::object row{
          {"rank", rank}, {"bytes_sent", report.bytes_sent}, {"seconds", report.seconds}};
      if (outcome.view.is_present(rank)) {
        row["holds"] = format_held(outcome.view, rank);
        row["shape"] = list(outcome.view.local_shape(rank));
        row["strides"] = list(strides_of(outcome, rank));
        row["checksum"] = hex(report.view_checksum);
      }
      ranks.emplace_back(std::move(row));
    }
    json::array faults;
    for (const std::string& fault : {verdict.checksums, verdict.values}) {
      if (!fault.empty()) faults.emplace_back(fault);
    }
    json::object report;
    report["verified"] = verdict.verified();
    report["shape"] = list(outcome.view.shape());
    report["dtype"] = to_string(outcome.gathered.dtype());
    report["bytes_moved"] = bytes_moved(outcome);
    report["contiguized"] = std::move(contiguized);
    report["device"] = to_string(context_.device().type);
    if (on_cpu()) report["vectors"] = detail::cpu::simd_name();
    report["comm"] = context_.comm_name();
    report["faults"] = std::move(faults);
    report["ranks"] = std::move(ranks);
    return json::serialize(report) + '\n';
  }

  const RunOptions& options_;
  JobText text_;
  Context context_;
  Job job_;
  std::optional<InputFile> input_;
  std::string generated_;
};

}  // namespace

int run(const RunOptions& options, const std::vector<std::string>& arguments) {
  if (options.output) check_output_name(*options.output);
  if (options.start.needs_launch()) {
    // Refuses what it can before any rank starts.
    parse_job(job_text(options), options.start.ranks);
    if (options.start.falls_back_to_threads()) {
      const auto run_rank = [&](const Context& context) { return Run(options, context)(); };
      return run_threads(*options.start.ranks, run_rank).front();
    }
    return relaunch_self(*options.start.ranks, arguments);
  }
  return Run(options, join_job("run", options.start))();
}

}  // namespace stridemesh::command
