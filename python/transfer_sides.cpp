#include "transfer_sides.h"

#include <optional>
#include <string>
#include <utility>

#include <stridemesh/dist/tensor/dist_access.h>

#include "arrays.h"
#include "families.h"
#include "op_scope.h"

namespace stridemesh::python {
namespace {

class SideReader {
 public:
  SideReader(std::string_view op, WatchedMemory* memory, bool is_written)
      : op_(op), memory_(memory), is_written_(is_written) {}

  TransferSide read_all(nb::handle side) && {
    const Site site{op_, is_written_ ? "targets" : "sources"};
    if (side.is_none()) return {};
    if (nb::hasattr(side, "items")) {
      for (const nb::handle item : side.attr("items")()) add_named(item[0], item[1]);
      return std::move(side_);
    }
    if (!nb::hasattr(side, "__iter__") || nb::hasattr(side, "shape")) {
      refuse(site, "a dict, a list of Blocks or None", side);
    }
    const nb::module_ records = nb::module_::import_("stridemesh._block");
    const nb::object block = records.attr("Block");
    const nb::object shard = records.attr("NamedShard");
    for (const nb::handle item : side) {
      if (nb::isinstance(item, block)) {
        add_block(item);
      } else if (nb::isinstance(item, shard)) {
        std::string name = name_of(item.attr("name"));
        const DenseTensor local = local_of(name, item.attr("local"));
        side_.add(std::move(name), convert<DistAttr>(op_, "attr", item.attr("attr")), local);
      } else {
        refuse({op_, concat("each item of ", site.name)}, "a Block", item);
      }
    }
    return std::move(side_);
  }

 private:
  std::string name_of(nb::handle name) const {
    return convert<std::string>(op_, "each name", name);
  }
  std::string op_for(const std::string& name) const { return concat(op_, ", '", name, "'"); }

  void watch_storage(std::string op, const Storage& storage) {
    declare_use(op, storage);
    if (memory_ != nullptr) memory_->add(std::move(op), storage, is_written_);
  }

  /// Never a copy, which later runs would read or write in place of the array.
  DenseTensor local_of(const std::string& name, nb::handle array) {
    const std::string op = op_for(name);
    const Site site{op, is_written_ ? "the target" : "the source"};
    std::optional<DenseTensor> local;
    if (const DenseTensor* own = instance_of<DenseTensor>(array)) {
      local = *own;
    } else if (!is_literal(array) && instance_of<DistTensor>(array) == nullptr) {
      local = as_dense(site, array, false);
      const nb::handle torch = loaded_torch();
      if (local && torch && nb::isinstance(array, torch.attr("Tensor")) &&
          watcher_of(*local).is_none()) {
        fail<ValueError>(op, site.name, " has the conjugate or negation bit, so its memory cannot ",
                         "be shared; call resolve_conj() and resolve_neg()");
      }
    }
    if (!local) refuse(site, "an array", array);
    watch_storage(op, local->storage());
    return std::move(*local);
  }

  void add_named(nb::handle key, nb::handle value) {
    std::string name = name_of(key);
    if (const DistTensor* tensor = instance_of<DistTensor>(value)) {
      watch_storage(op_for(name), detail::DistAccess::parts(*tensor).local.storage());
      return side_.add(std::move(name), *tensor);
    }
    const DenseTensor local = local_of(name, value);
    side_.add({local, std::move(name), local.shape(), Dims::filled(local.ndim(), 0)});
  }

  void add_block(nb::handle block) {
    const std::string name = name_of(block.attr("name"));
    const std::string op = op_for(name);
    side_.add({local_of(name, block.attr("local")), name,
               convert<Dims>(op, "shape", block.attr("shape")),
               convert<Dims>(op, "offset", block.attr("offset"))});
  }

  std::string_view op_;
  WatchedMemory* memory_;
  bool is_written_;
  TransferSide side_;
};

}  // namespace

TransferSide read_side(std::string_view op, nb::handle side, WatchedMemory* memory,
                       bool is_written) {
  return SideReader(op, memory, is_written).read_all(side);
}

}  // namespace stridemesh::python
