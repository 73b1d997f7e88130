#pragma once

// Note [Defining a function]
//
//   ops.def<Tensor, Int, Int>("select(x, dim, index=0)", "The docstring.",
//                             [](const auto& x, Int dim, Int index) { return select(x, dim, index);
//                             });
//
// The types say how each argument is read (arguments.h, operands.h). The text gives Python's names
// and defaults; it may also override an annotation, and `*dims` takes several integers or one
// tuple. A result of `@` is a DistTensor if a mesh is given, else a DenseTensor.
//
// If an argument may be a tensor, the function is compiled for both tensor types. It runs
// without the GIL. The type stub is generated from all this when the module is built.
//
// nanobind sees only handles, so its templates are compiled once for each number of arguments, and
// a wrong argument gets an error of its own instead of a list of overloads.

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "gil.h"
#include "operands.h"
#include "results.h"

namespace stridemesh::python {

using Int = std::int64_t;

/// The arguments of a call, with the defaults filled in.
struct Call {
  const Site* sites;
  const nb::handle* objects;
};

struct Definition {
  std::string_view text;
  const char* doc;
  std::vector<std::string> parameter_types;
  std::string dense_result;
  std::string dist_result;
  std::function<nb::object(const Call&)> run;
};

/// Where definitions go: the module, classes, or both. A class takes the first parameter for self.
class Scope {
 public:
  Scope(std::initializer_list<nb::handle> owners) : owners_(owners) {}

  template <class... P, class Function>
  void def(std::string_view text, const char* doc, Function function) const {
    add(describe<false, P...>(text, doc, function), false);
  }

  /// Keeps the GIL: for functions that use Python's objects, or do neither work nor waiting.
  template <class... P, class Function>
  void def_with_gil(std::string_view text, const char* doc, Function function) const {
    add(describe<true, P...>(text, doc, function), false);
  }

  /// A method that returns NotImplemented if its second argument is no operand.
  template <class... P, class Function>
  void def_operator(std::string_view text, Function function) const {
    add_operator(describe<false, P...>(text, "", function));
  }

  template <class Self, class Function>
  void property(std::string_view text, const char* doc, Function function) const {
    add(describe<true, Self>(text, doc, function), true);
  }

 private:
  template <class P>
  using Read = decltype(read(As<P>(), std::declval<Site>(), nb::handle()));
  template <class T, class P>
  using Fitted = decltype(std::declval<Home>().fit(As<T>(), std::declval<P&>()));
  template <class T, class Function, class... P>
  using Result = std::decay_t<std::invoke_result_t<const Function&, Fitted<T, P>...>>;

  template <bool KeepsGil, class Function, class... Args>
  static auto run(const Function& function, Args&&... args) {
    if constexpr (KeepsGil) {
      return function(args...);
    } else {
      const WithoutGil released;
      return function(args...);
    }
  }

  template <bool KeepsGil, class T, class Function, class First, class... Rest>
  static nb::object run_as(const Function& function, const Home& home, First& first,
                           Rest&... rest) {
    const auto fit_and_run = [&] {
      return run<KeepsGil>(function, home.fit(As<T>(), first), home.fit(As<T>(), rest)...);
    };
    if constexpr (std::is_void_v<decltype(fit_and_run())>) {
      fit_and_run();
      return nb::none();
    } else if constexpr (std::same_as<First, Target>) {
      fit_and_run();
      return first.owner;
    } else if constexpr ((std::same_as<Rest, std::optional<Target>> || ...)) {
      // The last parameter is `out`.
      auto result = fit_and_run();
      const std::optional<Target>& out = std::get<sizeof...(Rest) - 1>(std::tie(rest...));
      return out ? out->owner : to_python(std::move(result));
    } else {
      return to_python(fit_and_run());
    }
  }

  template <class P>
  static void consider(Home& home, const P& argument) {
    if constexpr (kHoldsTensors<P>) home.consider(argument);
  }

  template <bool KeepsGil, class... P, class Function, std::size_t... I>
  static nb::object invoke(const Function& function, const Call& call, std::index_sequence<I...>) {
    return [&](Read<P>... args) {
      Home home(call.sites->op);
      if constexpr ((kHoldsTensors<P> || ...)) {
        (consider(home, args), ...);
        if (home.is_sharded()) return run_as<KeepsGil, DistTensor>(function, home, args...);
      }
      return run_as<KeepsGil, DenseTensor>(function, home, args...);
    }(read(As<P>(), call.sites[I], call.objects[I])...);
  }

  template <bool KeepsGil, class... P, class Function>
  static Definition describe(std::string_view text, const char* doc, Function function) {
    return {text,
            doc,
            {accepted(As<P>())...},
            returned(As<Result<DenseTensor, Function, P...>>()),
            returned(As<Result<DistTensor, Function, P...>>()),
            [function](const Call& call) {
              return invoke<KeepsGil, P...>(function, call, std::index_sequence_for<P...>());
            }};
  }

  void add(const Definition& definition, bool is_property) const;
  void add_operator(Definition definition) const;

  std::vector<nb::handle> owners_;
};

}  // namespace stridemesh::python
