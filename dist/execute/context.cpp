#include <stridemesh/dense/error.h>
#include <stridemesh/dense/parse.h>
#include <stridemesh/dense/trace.h>
#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/layout/process_mesh.h>
#include <stridemesh/dist/sync/control.h>

namespace stridemesh {
namespace detail {

std::chrono::duration<double> default_timeout() {
  constexpr const char* kVariable = "STRIDEMESH_TIMEOUT";
  const std::optional<std::string_view> text = environment_text(kVariable);
  if (!text) return std::chrono::minutes(10);
  const auto timeout = parse_duration(*text, {"init", kVariable});
  if (timeout.count() == 0)
    refuse_text({"init", kVariable}, *text, "a timeout", "it must be positive");
  return timeout;
}

std::int64_t default_staging_bytes() {
  constexpr const char* kVariable = "STRIDEMESH_STAGING_BYTES";
  const std::optional<std::string_view> text = environment_text(kVariable);
  if (!text) return ContextOptions::kAutomatic;
  const std::int64_t bytes = parse_bytes(*text, {"init", kVariable});
  if (bytes == 0) refuse_text({"init", kVariable}, *text, "a size", "it must be positive");
  return bytes;
}

bool is_switched_on(const char* variable) { return environment_switch(variable, true); }

Context make_context(std::unique_ptr<Communicator> communicator, Device device,
                     ContextOptions options) {
  if (options.staging_bytes == ContextOptions::kAutomatic) {
    options.staging_bytes = communicator->moves_in_place(DeviceType::cuda) ? 512 << 20 : 64 << 20;
  }
  if (options.staging_bytes <= 0) {
    fail<ValueError>("init", "staging_bytes must be positive, but it is ", options.staging_bytes);
  }
  if (!(options.timeout.count() > 0)) {
    fail<ValueError>("init", "the timeout must be positive, but it is ",
                     Scalar(options.timeout.count()), " s");
  }
  return Context(std::make_shared<ContextState>(std::move(communicator), device, options));
}

}  // namespace detail

int Context::rank() const { return state_->rank; }
int Context::world_size() const { return state_->world_size; }
Device Context::device() const { return state_->device; }
std::string Context::comm_name() const { return state_->comm_name(); }
const ContextOptions& Context::options() const { return state_->options; }
Stats Context::stats() const { return state_->stats(); }
void Context::reset_stats() const { state_->stats() = {}; }

void Context::barrier() const {
  const detail::TraceScope span("barrier");
  detail::agree(state_->comm(), "barrier", [] {});
}

ProcessMesh::ProcessMesh(const Context& context, const Dims& shape, std::vector<std::string> names,
                         std::optional<std::vector<int>> ranks) {
  Data data =
      arrange(shape, std::move(names), std::move(ranks), context.world_size(), context.rank());
  data.binding = {std::make_shared<const Context>(context), &context.state(),
                  context.state().mesh_id(shape, data.ranks)};
  data_ = std::make_shared<const Data>(std::move(data));
}

NoCommunication::NoCommunication(Context context) : context_(std::move(context)) {
  ++context_.state().no_communication_depth;
}

NoCommunication::~NoCommunication() { --context_.state().no_communication_depth; }

}  // namespace stridemesh
