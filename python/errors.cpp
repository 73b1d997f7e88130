#include <cstring>
#include <exception>

#include "docstrings.h"
#include "families.h"

namespace stridemesh::python {
namespace {

/// The module keeps them alive.
struct OwnErrors {
  PyObject* comm = nullptr;
  PyObject* device = nullptr;
  PyObject* overwritten = nullptr;
  PyObject* no_gradient = nullptr;
};

PyObject* add_error(nb::module_& module, const char* name, PyObject* base, const char* doc) {
  const std::string path = concat("stridemesh._core.", name);
  const nb::object type = nb::steal(PyErr_NewExceptionWithDoc(path.c_str(), doc, base, nullptr));
  module.attr(name) = type;
  return type.ptr();
}

/// The text may quote bytes of a damaged file.
void set_error(PyObject* type, const Error& error) {
  const auto size = static_cast<Py_ssize_t>(std::strlen(error.what()));
  const nb::object text = nb::steal(PyUnicode_DecodeUTF8(error.what(), size, "backslashreplace"));
  if (text.is_valid()) PyErr_SetObject(type, text.ptr());
}

void translate(const std::exception_ptr& thrown, void* payload) {
  const auto& own = *static_cast<const OwnErrors*>(payload);
  try {
    std::rethrow_exception(thrown);
  } catch (const IndexError& error) {
    set_error(PyExc_IndexError, error);
  } catch (const OverwrittenError& error) {
    set_error(own.overwritten, error);
  } catch (const NoGradientError& error) {
    set_error(own.no_gradient, error);
  } catch (const ValueError& error) {
    set_error(PyExc_ValueError, error);
  } catch (const TypeError& error) {
    set_error(PyExc_TypeError, error);
  } catch (const IoError& error) {
    set_error(PyExc_OSError, error);
  } catch (const CommError& error) {
    set_error(own.comm, error);
  } catch (const DeviceError& error) {
    set_error(own.device, error);
  } catch (const Error& error) {
    set_error(PyExc_RuntimeError, error);
  }
}

}  // namespace

void bind_errors(nb::module_& module) {
  static OwnErrors own;
  own.comm = add_error(module, "CommError", PyExc_RuntimeError,
                       docstring(R"(
The ranks ran different ops, or one timed out, died or failed inside a collective. The context
cannot be used again.
>>> def main(context):
...     if context.rank == 0:
...         context.barrier()  # Rank 1 never comes.
>>> sm.run_threads(2, main)
Traceback (most recent call last):
stridemesh._core.CommError: ...)")
                           .c_str());
  own.device = add_error(module, "DeviceError", PyExc_RuntimeError,
                         docstring(R"(
A device is missing, is out of memory or has failed.
>>> sm.zeros(2, device='cuda:99')
Traceback (most recent call last):
stridemesh._core.DeviceError: ...)")
                             .c_str());
  own.overwritten = add_error(module, "OverwrittenError", PyExc_ValueError,
                              docstring(R"(
A tensor has been written since an op saved it for its gradient, or since an op copied it in
place of a view. Write to a `clone()`, or take the view again.
>>> x, weight = sm.ones(2), sm.ones(2, requires_grad=True)
>>> loss = (x * weight).sum()
>>> x += 1
>>> loss.backward()
Traceback (most recent call last):
stridemesh._core.OverwrittenError: [backward] the gradient of mul needs a tensor that ...)")
                                  .c_str());
  own.no_gradient = add_error(module, "NoGradientError", PyExc_ValueError,
                              docstring(R"(
An operand requires a gradient, which the op cannot pass on. Call `detach()` first.
>>> sm.ones(2, requires_grad=True).numpy()
Traceback (most recent call last):
stridemesh._core.NoGradientError: [numpy] the tensor requires a gradient, which would ...)")
                                  .c_str());
  nb::register_exception_translator(translate, &own);
}

}  // namespace stridemesh::python
