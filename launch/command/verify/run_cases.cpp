#include <array>

#include <stridemesh/launch/command/verify/run_cases.h>
#include <stridemesh/launch/command/verify/steps.h>

namespace stridemesh::command::cases {
namespace {

struct Step {
  void (*run)(Case&);
  int weight;
  bool needs_numbers = false;
};

constexpr auto kSteps = std::to_array<Step>({
    {view_step, 24},
    {as_strided_step, 1},
    {reshard_step, 8},
    {copy_step, 3},
    {cast_step, 4},
    {cat_step, 3},
    {write_step, 6},
    {write_many_step, 1},
    {index_get_step, 3},
    {index_put_step, 3},
    {rows_step, 3},
    {pieces_grad_step, 1},
    {nonzero_step, 1, true},
    {view_grad_step, 8, true},
    {write_grad_step, 1, true},
    {index_grad_step, 2, true},
    {creation_step, 2, true},
    {element_step, 24, true},
    {unary_grad_step, 3, true},
    {binary_grad_step, 2, true},
    {reduce_step, 9, true},
    {reduce_grad_step, 1, true},
    {matmul_step, 4, true},
    {softmax_step, 1, true},
    {layer_norm_step, 1, true},
    {cross_entropy_step, 1, true},
});

const Step& draw_step(Case& c) {
  constexpr int kLargestWeight = 24;
  for (;;) {
    const Step& step = kSteps[c.random.below(kSteps.size())];
    if (c.random.below(kLargestWeight) < step.weight && !(step.needs_numbers && c.moves_bits)) {
      return step;
    }
  }
}

/// Whether the library may refuse like this: where a layout has no such view, it names a way out.
bool is_lawful(const Step& step, std::string_view refusal) {
  const auto says = [&](std::string_view words) { return refusal.find(words) != refusal.npos; };
  const bool takes_views = step.run == view_step || step.run == view_grad_step;
  return says("needs ranks to hold one interval") || (takes_views && says("; call "));
}

void run_program(Case& c) {
  if (c.moves_bits && c.random.one_in(128)) return bulk_step(c);
  for (std::int64_t steps = c.random.between(1, 5); steps > 0 && !c.is_over(); --steps) {
    const Step& step = draw_step(c);
    try {
      step.run(c);
    } catch (const ValueError& error) {
      if (!is_lawful(step, error.what())) throw;
      c.note_refusal();
    }
  }
}

std::optional<Failure> run_case(const Context& context, std::uint64_t seed, Tally& tally) {
  Case c(context, seed, tally);
  try {
    try {
      run_program(c);
    } catch (const CommError&) {
      throw;
    } catch (const std::exception& error) {
      c.note_error(error);
    }
    // A wrong value changes no rank's course, so one agreement at the end is enough.
    const detail::Finding fault = detail::first_among(context, c.fault());
    if (!fault) return std::nullopt;
    return Failure{seed, c.program_until(*fault), fault->text, true};
  } catch (const std::exception& error) {
    c.note_error(error);
    return Failure{seed, c.program_until(*c.fault()), c.fault()->text, false};
  }
}

}  // namespace

Outcome run_cases(const Context& context, std::uint64_t first, std::int64_t count,
                  const std::function<void(std::int64_t)>& progress) {
  constexpr std::int64_t kManyElements = 20000;
  Outcome outcome;
  for (std::int64_t& done = outcome.tally.cases; done < count;) {
    const std::int64_t elements_before = outcome.tally.elements;
    outcome.failure = run_case(context, first + done, outcome.tally);
    if (outcome.failure) break;
    ++done;
    // The pools would keep a block of every large size that was ever drawn.
    if (outcome.tally.elements - elements_before > kManyElements) {
      release_cached_memory(context.device());
      release_cached_memory(Device::cpu());
    }
    if (progress) progress(done);
  }
  return outcome;
}

}  // namespace stridemesh::command::cases
