// What the parts of the Python module share. They read torch tensors through their Python
// attributes, so one build serves every torch version.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace rsfast {

namespace py = pybind11;

// Interned names and torch's own objects. They live as long as the process.
struct TorchNames {
  py::handle data_ptr, dtype, shape, stride, is_neg, get_device;
  py::handle tensor_type, parameter_type, dtype_type, dtypes[5];
};
inline TorchNames torch_names;

inline void look_up_torch_names() {
  const py::module_ torch = py::module_::import("torch");
  const auto name = [](const char* text) { return py::handle(PyUnicode_InternFromString(text)); };
  const auto own = [&](const char* text) { return py::object(torch.attr(text)).release(); };
  torch_names = {name("data_ptr"),
                 name("dtype"),
                 name("shape"),
                 name("stride"),
                 name("is_neg"),
                 name("get_device"),
                 own("Tensor"),
                 py::object(torch.attr("nn").attr("Parameter")).release(),
                 own("dtype"),
                 {own("float32"), own("bfloat16"), own("float16"), own("int64"), own("uint8")}};
}

inline py::object call_method(py::handle self, py::handle name) {
  PyObject* result = PyObject_CallMethodNoArgs(self.ptr(), name.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline void* address_of(py::handle tensor) {
  return PyLong_AsVoidPtr(call_method(tensor, torch_names.data_ptr).ptr());
}

void define_replay(py::module_& module);

}  // namespace rsfast
