#pragma once

// One random program. Every rank draws the same one, runs it on the mesh, and follows it on an
// unsharded reference of its own. What is drawn never depends on the values that the library gives.

#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <stridemesh/dist/ops/differences.h>
#include <stridemesh/kernels/element_op.h>
#include <stridemesh/tools/verify/expected.h>
#include <stridemesh/tools/verify/random.h>
#include <stridemesh/tools/verify/run_cases.h>
#include <stridemesh/tools/verify/view_rules.h>

namespace stridemesh::command::cases {

/// A tensor of the program, and what it must hold. Views and snapshots share the bytes of their
/// base's model.
struct Variable {
  std::string name;
  DistTensor tensor;
  Reference model;
  std::uint64_t id = 0;  ///< Unlike the name, it stays when other steps are left out.

  const Shape& shape() const { return model.shape; }
  std::int64_t ndim() const { return std::ssize(model.shape); }
  DType dtype() const { return model.dtype; }
};

/// An argument, as the program's text shows it.
struct Word {
  std::string text;

  Word(std::string given) : text(std::move(given)) {}
  Word(const char* given) : text(given) {}
  Word(const Variable& x) : text(x.name) {}
  Word(const std::vector<Variable>& list);
  Word(std::int64_t number) : text(std::to_string(number)) {}
  Word(const Scalar& number) : text(to_string(number)) {}
  Word(const Shape& shape) : text(to_string(Dims(shape))) {}
  Word(DType dtype) : text(to_string(dtype)) {}
  Word(const Placements& placements);
  Word(const ProcessMesh& mesh) : text(to_string(mesh)) {}
};

/// "name(a, b)".
std::string call_text(std::string_view name, const std::vector<Word>& arguments);

/// What a step needs of an operand. What is unset is drawn.
struct Wish {
  std::optional<Shape> shape = std::nullopt;
  std::optional<DType> dtype = std::nullopt;
  detail::Kinds kinds = 0;  ///< 0 is any dtype, even one that only moves.
  std::optional<ProcessMesh> mesh = std::nullopt;
  int least_dims = 0;
  bool filled = false;      ///< It has elements.
  bool writable = false;    ///< It is neither read-only nor overlaps itself.
  bool summable = false;    ///< If it is Partial, then as a sum.
  bool any_values = false;  ///< They need not be tame, as they only move.
  /// Whole numbers between these two, both included. The operand is then always new.
  std::optional<std::pair<std::int64_t, std::int64_t>> range = std::nullopt;
};

/// New operands are many, so only their shards are checked, unless they are Partial.
enum class Depth : std::uint8_t { shards, gathered };

class Case {
 public:
  /// No dim that is drawn freely is longer than `longest_dim`.
  Case(Context context, std::uint64_t seed, std::int64_t longest_dim, Tally& tally);

  /// Each step draws from a stream of its own, so that a program can be shrunk.
  void begin_step(std::uint64_t seed);

  Random random;
  /// The tensors hold any bits, which must arrive unchanged. There is then no arithmetic, and no
  /// Partial. Otherwise they hold numbers; see Note [No false alarms].
  const bool moves_bits;

  const Context& context() const { return context_; }

  // Drawing operands, in operands.cpp.

  /// Mostly a tensor that the program already has, if one fits.
  Variable operand(const Wish& wish = {});
  /// A tensor of the program that cannot be written, if there is one.
  std::optional<Variable> unwritable_operand() const;
  /// operand() with x's dtype and mesh.
  Variable operand_like(const Variable& x, const Shape& shape);
  /// A new tensor in any layout, often a strided view.
  Variable fresh(const Wish& wish);
  /// distribute(), with real partial values on the ranks of Partial axes.
  Variable distributed(Reference values, const ProcessMesh& mesh, const Placements& placements);
  Shape draw_shape(const Wish& wish = {});
  /// A shape that broadcasts to `shape`.
  Shape draw_narrower(Shape shape);
  DType draw_dtype(detail::Kinds kinds = 0);
  ProcessMesh draw_mesh();
  Placements draw_placements(const ProcessMesh& mesh, const Shape& shape, DType dtype);
  Reference draw_values(const Shape& shape, DType dtype, const Wish& wish = {});
  Scalar draw_number(DType dtype);
  /// An unsharded tensor on the context's device.
  DenseTensor dense(const Reference& values) const;

  // Writing the program down. A step does so before it calls the library, which may throw.

  /// Adds the line "tN = op(arguments)".
  void define(std::string_view op, const std::vector<Word>& arguments);
  void define_as(std::string_view op, const std::string& text);
  /// Adds the line "op(arguments)".
  void state(std::string_view op, const std::vector<Word>& arguments);

  // Checking.

  /// Checks the result of the last line, and keeps it for later steps if its value is exact.
  Variable expect(const DistTensor& result, Expected expected, Depth depth = Depth::gathered);
  /// expect() for a view of x, whose elements `model` names in the memory of x's model.
  Variable expect_view(const Variable& x, const DistTensor& view, Reference model, Promise promise,
                       Depth depth = Depth::gathered);
  /// `op` is the last line, which the docs say is refused.
  void expect_refusal(const std::function<void()>& op);
  /// Checks without keeping.
  void check(const DistTensor& x, const Expected& expected, Depth depth = Depth::gathered);
  /// After the last line has given `target` these values: checks every tensor.
  void expect_written(const Variable& target, const Expected& expected);
  /// Reads every tensor again after a write to `targets`, whose models are up to date.
  void check_all(const std::vector<Variable>& targets);
  void report(const detail::Finding& finding, const DistTensor& x);
  Expected estimated(const Shape& shape, DType dtype, const Estimates& estimates,
                     Rounding rounding) const;

  /// The last line has thrown `error`.
  void note_error(const std::exception& error);

  /// This rank's first fault. Findings of earlier lines have lower positions.
  const detail::Finding& fault() const { return fault_; }
  /// The lines up to the one of `fault`.
  std::vector<std::string> program_until(const detail::Difference& fault) const;

 private:
  void count(std::string_view op);
  Variable keep(const DistTensor& result, Expected expected, Depth depth);
  void check_stale(const Variable& snapshot);
  std::int64_t draw_size(std::int64_t largest);
  void keep_first(std::int64_t position, std::string text);
  bool fits(const Variable& x, const Wish& wish) const;
  Reference partial_value_of(const Reference& values, ReduceOp op, std::int64_t own,
                             std::int64_t count);

  Context context_;
  Tally& tally_;
  const bool is_wide_;  // Its tensors are large enough for the kernels' vectors and tiles.
  const std::int64_t longest_dim_;
  const std::uint64_t usual_mesh_;
  const std::uint64_t usual_dtype_;
  std::vector<Variable> variables_;
  std::vector<std::string> lines_;
  int names_ = 0;
  std::uint64_t next_id_ = 0;
  detail::Finding fault_;
};

/// x with a view in the language of --view. Where one rank has no such view, it gives x.
Variable take_view(Case& c, const Variable& x, const std::string& text,
                   Depth depth = Depth::gathered);

}  // namespace stridemesh::command::cases
