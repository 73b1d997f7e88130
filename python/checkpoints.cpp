// Saves in the background, and what stridemesh.torch needs to save and load a nested state.

#include <set>
#include <string>
#include <utility>

#include <stridemesh/io/state_dict.h>

#include "agreement.h"
#include "docstrings.h"
#include "families.h"
#include "file_call.h"
#include "transfer_sides.h"

namespace stridemesh::python {
namespace {

/// `read()` gives a Transfer's side, the JSON of the values by name, and the PerRank names. If it
/// raises on any rank, all do.
StateDict read_state(const std::string& op, const Context& context, nb::handle read,
                     bool is_written, const std::function<void()>& read_options) {
  StateDict state;
  agree_with_gil(op, context, [&] {
    read_options();
    const nb::object parts = read();
    ValueMap values;
    for (auto& [name, json] : convert<Metadata>(op, "the values", parts[1])) {
      values.emplace(name, StateValue::from_json(std::move(json)));
    }
    const auto per_rank = convert<std::vector<std::string>>(op, "the PerRank names", parts[2]);
    state = {read_side(op, parts[0], nullptr, is_written),
             std::move(values),
             {per_rank.begin(), per_rank.end()}};
  });
  return state;
}

template <class T>
void read_option(const std::string& op, nb::handle options, const char* name, T& value) {
  const nb::object given = options.attr("get")(name);
  if (!given.is_none()) value = convert<T>(op, name, given);
}

nb::object save_state(const Context& context, nb::handle path, nb::handle read, nb::handle given,
                      bool is_async) {
  const std::string op = is_async ? "save_async" : "save";
  const nb::object progress = given.attr("get")("progress");
  std::optional<FileCall> call;
  Path target;
  SaveOptions options;
  const StateDict state = read_state(op, context, read, false, [&] {
    call.emplace(op, progress);
    target = convert<Path>(op, "path", path);
    std::optional<Int> keep_last;
    read_option(op, given, "metadata", options.metadata);
    std::optional<ByteCount> max_file_bytes;
    read_option(op, given, "max_file_bytes", max_file_bytes);
    options.max_file_bytes = bytes_of(max_file_bytes);
    read_option(op, given, "dtype", options.dtype);
    read_option(op, given, "keep_last", keep_last);
    options.keep_last = as_count(keep_last);
  });
  std::optional<SaveHandle> handle;
  {
    const WithoutGil released;
    call->run([&](const Progress& listener) {
      options.progress = listener;
      is_async ? void(handle = save_async(context, target, state, options))
               : save(context, target, state, options);
    });
  }
  return handle ? to_python(awaited_at_exit(std::move(*handle))) : nb::none();
}

nb::object load_state(const Context& context, nb::handle path, nb::handle read, nb::handle given) {
  const std::string op = "load_into";
  const nb::object progress = given.attr("get")("progress");
  std::optional<FileCall> call;
  Path source;
  LoadIntoOptions options;
  StateDict state = read_state(op, context, read, true, [&] {
    call.emplace(op, progress);
    source = convert<Path>(op, "path", path);
    read_option(op, given, "strict", options.strict);
    read_option(op, given, "verify", options.verify);
    read_option(op, given, "skip_per_rank", options.skip_per_rank);
  });
  SkippedKeys skipped = [&] {
    const WithoutGil released;
    return call->run([&](const Progress& listener) {
      options.progress = listener;
      return load_into(context, source, state, options);
    });
  }();
  const nb::dict values;
  for (const auto& [name, value] : state.values())
    values[to_python(name)] = to_python(value.json());
  return nb::make_tuple(to_python(std::move(skipped)), values);
}

}  // namespace

SaveHandle awaited_at_exit(SaveHandle handle) {
  const nb::object join = nb::cpp_function([join = handle.joiner()] {
    const WithoutGil released;
    join();
  });
  nb::module_::import_("threading")
      .attr("Thread")(nb::arg("target") = join, nb::arg("name") = "stridemesh save",
                      nb::arg("daemon") = false)
      .attr("start")();
  return handle;
}

void bind_checkpoints(const Scopes& in) {
  const nb::class_<SaveHandle> type(in.module, "SaveHandle",
                                    docstring(R"(
A save in the background, which `save_async()` has started. It ends even if nobody waits, and
the program's exit waits for it.
>>> handle = sm.save_async('w.safetensors', {'w': sm.ones(4, mesh, 'S0')})
>>> handle.wait())")
                                        .c_str());
  Scope{type}.def<SaveHandle>("wait", R"(
Blocks until the checkpoint is complete and in place.
Communicates: All ranks of the context call it.
OSError: The save has failed. All ranks raise it.
>>> sm.save_async('w.safetensors', {'w': sm.ones(4, mesh, 'S0')}).wait()
>>> list(sm.inspect('w.safetensors')['tensors'])
['w'])",
                              [](const SaveHandle& handle) { handle.wait(); });
  in.functions.def<Context>("finish_saves(ctx)",
                            R"(
Waits for the save in flight, and frees the memory that `save_async()` keeps for the next one.
ctx: The context that has saved.
Communicates: All ranks of the context call it.
OSError: The save has failed, and nobody has waited for it yet.
>>> handle = sm.save_async('run/step-1/', {'w': sm.ones(4, mesh, 'S0')})
>>> sm.finish_saves(ctx)
>>> sm.latest_checkpoint('run')
'run/step-1')",
                            [](const Context& context) { finish_saves(context); });
  in.functions.def<Path, std::optional<Context>>(
      "latest_checkpoint(folder, ctx=None)",
      R"(
Finds the newest complete checkpoint of a run. Of names that differ only in their numbers, it
takes the highest. It reads headers and sizes, and no data.
folder: The folder that holds the checkpoints.
ctx: A context whose ranks all want the same answer. It first waits for its save in flight.
Returns: The path of the checkpoint, or None if there is none.
Communicates: With `ctx`, all its ranks call it.
>>> for step in 90, 100:
...     sm.save(f'run/step-{step}/', {'w': sm.ones(4)})
>>> sm.latest_checkpoint('run')
'run/step-100')",
      [](const Path& folder, const std::optional<Context>& context) {
        const auto found =
            context ? latest_checkpoint(*context, folder) : latest_checkpoint(folder);
        return found ? std::optional(found->string()) : std::nullopt;
      });

  const Scope bridge{in.module.def_submodule("_bridge")};
  bridge.def_with_gil<Context, nb::handle, nb::handle, nb::handle, bool>(
      "save(ctx, path, read, options, is_async)", "", save_state);
  bridge.def_with_gil<Context, nb::handle, nb::handle, nb::handle>(
      "load_into(ctx, path, read, options)", "Returns what it skipped, and the values.",
      load_state);
  bridge.def_with_gil<std::string, Context, Path>(
      "inspect(op, ctx, path)", "inspect() that raises on all ranks if it does on any.",
      [](const std::string& op, const Context& context, const Path& path) {
        return describe_contents([&] {
          const WithoutGil released;
          return detail::inspect_together(op, context, path);
        }());
      });
}

}  // namespace stridemesh::python
