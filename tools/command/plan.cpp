#include <algorithm>
#include <iostream>

#include <boost/json/object.hpp>
#include <boost/json/serialize.hpp>
#include <boost/json/value.hpp>

#include <stridemesh/dist/execute/dry_run.h>
#include <stridemesh/dist/layout/picture.h>
#include <stridemesh/dist/ops/creation.h>
#include <stridemesh/dist/ops/reshard.h>
#include <stridemesh/tools/command/commands.h>
#include <stridemesh/tools/command/text.h>

namespace stridemesh::command {
namespace {

using detail::concat;
using detail::RankTraffic;
using detail::Traffic;
namespace json = boost::json;

/// The tensor after one part of the job, and what it took to get there.
struct Stage {
  std::string name;
  DistTensor tensor;
  std::vector<Traffic> moves;
};

std::vector<Stage> dry_run(const Job& job, int ranks_per_host) {
  const detail::DryRun dry(job.world_size, ranks_per_host);
  std::vector<Stage> stages;
  std::ptrdiff_t moves_seen = 0;
  const auto add_stage = [&](const char* name, DistTensor tensor) {
    stages.push_back(
        {name, std::move(tensor), {dry.moves().begin() + moves_seen, dry.moves().end()}});
    moves_seen = std::ssize(dry.moves());
  };
  add_stage("input", empty(job.shape, job.source.mesh(dry.context()),
                           job.source.placements(job.shape.ndim()), job.dtype));
  if (!job.view.empty()) add_stage("view", apply_view_chain(stages.back().tensor, job.view));
  if (job.target) {
    const DistTensor& x = stages.back().tensor;
    add_stage("reshard",
              reshard(x, job.target->placements(x.ndim()), job.target->mesh(dry.context())));
  }
  return stages;
}

/// All the moves as one. Its collective is that of the last move.
Traffic add_up(const std::vector<Stage>& stages, int world_size) {
  Traffic total{};
  total.collective = "none";
  total.ranks.resize(world_size);
  for (const Stage& stage : stages) {
    for (const Traffic& move : stage.moves) {
      total.collective = move.collective;
      total.bytes += move.bytes;
      total.messages += move.messages;
      total.bytes_between_hosts += move.bytes_between_hosts;
      for (std::size_t rank = 0; rank < move.ranks.size(); ++rank) {
        total.ranks[rank].bytes_sent += move.ranks[rank].bytes_sent;
        total.ranks[rank].bytes_received += move.ranks[rank].bytes_received;
        total.ranks[rank].messages_sent += move.ranks[rank].messages_sent;
        total.ranks[rank].messages_received += move.ranks[rank].messages_received;
      }
    }
  }
  return total;
}

int busiest_rank(const Traffic& traffic) {
  const auto is_less_busy = [](const RankTraffic& a, const RankTraffic& b) {
    return a.bytes_sent + a.bytes_received < b.bytes_sent + b.bytes_received;
  };
  const auto& ranks = traffic.ranks;
  return static_cast<int>(std::ranges::max_element(ranks, is_less_busy) - ranks.begin());
}

std::string amount(std::int64_t bytes, std::int64_t messages) {
  return concat(format_bytes(bytes), " in ", messages, messages == 1 ? " message" : " messages");
}

std::string as_text(const std::vector<Stage>& stages, const Traffic& total, bool knows_hosts) {
  std::string text;
  for (const Stage& stage : stages) {
    const DistTensor& x = stage.tensor;
    text += concat(stage.name, ": ", x.dtype(), " ", x.dist_attr(), "\n");
    const Picture picture = draw(x.dist_attr());
    for (const std::string_view line : split_text(picture.text, '\n')) {
      if (!line.empty()) text += concat("    ", line, "\n");
    }
    for (const Traffic& move : stage.moves) {
      if (move.bytes == 0) continue;
      text += concat("  ", move.op, " moves ", amount(move.bytes, move.messages), ", by ",
                     move.collective, "\n");
    }
    text += '\n';
  }
  Table summary{{"moved", amount(total.bytes, total.messages)}, {"collective", total.collective}};
  if (total.bytes > 0) {
    const int rank = busiest_rank(total);
    const RankTraffic& own = total.ranks[rank];
    summary.push_back(
        {"busiest rank", concat(rank, ": sends ", amount(own.bytes_sent, own.messages_sent),
                                ", receives ", amount(own.bytes_received, own.messages_received))});
  }
  if (knows_hosts) summary.push_back({"between hosts", format_bytes(total.bytes_between_hosts)});
  return text + format_table(summary);
}

json::object as_json(const Traffic& traffic) {
  return {{"bytes_moved", traffic.bytes},
          {"messages", traffic.messages},
          {"bytes_between_hosts", traffic.bytes_between_hosts},
          {"collective", traffic.collective}};
}

std::string as_json(const std::vector<Stage>& stages, const Traffic& total) {
  const DistTensor& result = stages.back().tensor;
  json::object report = as_json(total);
  report["shape"] = json::array(result.shape().begin(), result.shape().end());
  report["dtype"] = to_string(result.dtype());
  const int rank = busiest_rank(total);
  const RankTraffic& own = total.ranks[rank];
  report["busiest_rank"] = json::object{{"rank", rank},
                                        {"bytes_sent", own.bytes_sent},
                                        {"bytes_received", own.bytes_received},
                                        {"messages_sent", own.messages_sent},
                                        {"messages_received", own.messages_received}};
  json::array moves;
  for (const Stage& stage : stages) {
    for (const Traffic& move : stage.moves) {
      json::object entry = as_json(move);
      entry["op"] = move.op;
      moves.emplace_back(std::move(entry));
    }
  }
  report["moves"] = std::move(moves);
  return json::serialize(report) + '\n';
}

}  // namespace

int plan(const PlanOptions& options) {
  if (options.model) return plan_model(options);
  if (!options.job.shape || !options.job.mesh) {
    detail::fail<ValueError>("usage", "plan needs --shape and --mesh, or --model; see --help");
  }
  const Job job = parse_job(options.job, std::nullopt);
  const std::vector<Stage> stages = dry_run(job, options.ranks_per_host.value_or(job.world_size));
  const Traffic total = add_up(stages, job.world_size);
  std::cout << (options.json ? as_json(stages, total)
                             : as_text(stages, total, options.ranks_per_host.has_value()));
  return kSuccess;
}

}  // namespace stridemesh::command
