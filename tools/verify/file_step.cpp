#include <cstdlib>
#include <filesystem>

#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/sync/control.h>
#include <stridemesh/io/npy.h>
#include <stridemesh/io/safetensors.h>
#include <stridemesh/tools/command/start.h>
#include <stridemesh/tools/verify/steps.h>

namespace stridemesh::command::cases {
namespace {

/// A temporary folder for the ranks of one host. Rank 0 makes it and removes it.
class SharedFolder {
 public:
  explicit SharedFolder(const Context& context) : is_owner_(context.rank() == 0) {
    detail::Communicator& comm = context.state().comm();
    detail::agree(comm, "verify", [&] {
      if (!is_owner_) return;
      path_ = std::filesystem::temp_directory_path() / "stridemesh-verify-XXXXXX";
      if (mkdtemp(path_.data()) == nullptr)
        detail::fail<IoError>("verify", "cannot create ", path_);
    });
    path_ = detail::broadcast_bytes(comm, "verify", 0, path_);
  }
  SharedFolder(const SharedFolder&) = delete;
  SharedFolder& operator=(const SharedFolder&) = delete;
  ~SharedFolder() {
    std::error_code ignored;
    if (is_owner_) std::filesystem::remove_all(path_, ignored);
  }

  std::filesystem::path operator/(const std::string& name) const { return path_ + "/" + name; }

 private:
  bool is_owner_;
  std::string path_;
};

bool numpy_has(DType dtype) {
  return dtype != DType::bfloat16 && !(is_floating_point(dtype) && element_size(dtype) == 1);
}

}  // namespace

void file_step(Case& c) {
  const Variable x = c.operand({.any_values = true});
  const bool is_npy =
      x.dtype() == DType::complex128 || (numpy_has(x.dtype()) && c.random.one_in(2));
  if (count_hosts(c.context()) > 1) return;  // They need not share a file system.
  const std::string name = is_npy ? "t.npy" : "t.safetensors";
  const SharedFolder folder(c.context());
  c.state(is_npy ? "save_npy" : "save", {name, x});
  is_npy ? save_npy(folder / name, x.tensor) : save(folder / name, {{"t", x.tensor}});

  if (c.random.one_in(3)) {
    const Variable target =
        c.operand({.shape = x.shape(), .dtype = x.dtype(), .writable = true, .any_values = true});
    c.state(is_npy ? "load_npy_into" : "load_into", {name, target});
    if (is_npy) {
      load_npy_into(folder / name, target.tensor);
    } else {
      load_into(folder / name, {{"t", target.tensor}});
    }
    c.expect_written(target, {x.model});
  } else {
    const ProcessMesh mesh = c.draw_mesh();
    const Placements placements = c.draw_placements(mesh, x.shape(), x.dtype());
    c.define(is_npy ? "load_npy" : "load", {name, mesh, placements});
    c.expect(is_npy ? load_npy(folder / name, mesh, placements)
                    : load(folder / name, mesh, PlacementRule::Table{{"t", placements}}).at("t"),
             {copy_of(x.model)});
  }
}

}  // namespace stridemesh::command::cases
