// See Note [Observing calls] in observer.h.

#include "observer.h"

#include <utility>
#include <vector>

namespace stridemesh::python {

namespace nb = nanobind;

nb::object exchange_observer(nb::handle observer) {
  PyObject* before = std::exchange(current_observer, observer.is_none() ? nullptr : observer.ptr());
  return before == nullptr ? nb::none() : nb::borrow(before);
}

nb::object call_observed(std::string_view name, std::span<const nb::handle> args,
                         bool ends_with_out,
                         const std::function<nb::object(const nb::handle*)>& run) {
  struct Pause {
    PyObject* observer = std::exchange(current_observer, nullptr);
    ~Pause() { current_observer = observer; }
  };
  const Pause pause;

  nb::list list;
  for (const nb::handle arg : args) list.append(arg);
  const nb::object finish =
      nb::handle(pause.observer)(nb::str(name.data(), name.size()), list, ends_with_out);
  const nb::tuple kept(list);
  std::vector<nb::handle> objects;
  objects.reserve(args.size());
  for (std::size_t i = 0; i < args.size(); ++i) objects.push_back(nb::object(kept[i]));
  return finish(run(objects.data()));
}

}  // namespace stridemesh::python
