#pragma once

// Calls an OpDef with Python's objects.

#include <span>

#include <stridemesh/transform/op_def.h>

#include "operands.h"
#include "results.h"

namespace stridemesh::python {

/// One call, from the reading of its arguments to its results. It needs the GIL.
class OpCall {
 public:
  /// There is an object for each parameter.
  OpCall(const OpDef& op, std::string_view name, std::span<const nb::handle> objects);

  /// Makes the op write to `out`, and return it.
  void add_output(const Site& site, nb::handle out);

  /// The same for the first argument.
  void write_to_first();

  nb::object run();
  /// What `name_grad` returns.
  nb::object run_gradient(nb::handle dout);

 private:
  struct Held {
    Held(Operand&& own, std::size_t own_place) : operand(std::move(own)), place(own_place) {}

    Operand operand;
    std::size_t place;
  };

  void read_argument(std::size_t place, nb::handle object);
  void hold(std::size_t place, Operand&& operand);
  AnyTensor fitted(Operand& operand, ArgType type, bool is_written) const;
  /// Casts the operands as torch.autocast would.
  void autocast(nb::handle modes);
  void fit_arguments();

  const OpDef& op_;
  std::string_view name_;
  OperandFitter fitter_;
  boost::container::small_vector<OpArg, 5> values_;
  boost::container::small_vector<Held, 4> held_;
  std::vector<std::pair<std::size_t, Indices>> keys_;
  boost::container::small_vector<Operand, 1> outputs_;
};

/// An argument as Python would pass it.
nb::object argument_to_python(const OpParam& param, const OpArg& value);

/// What help() and the stub show for a parameter.
std::string annotation_of(const OpParam& param);

}  // namespace stridemesh::python
