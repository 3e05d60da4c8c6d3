// A CPU's counterpart of a CUDA graph. While a thread records, its calls of kernels are kept with
// their converted arguments and not run, unless they return a value. Playing them takes one call
// from Python.
#pragma once

#include <functional>
#include <vector>

#include "python/module.h"

namespace rsfast {

struct Tape {
  std::vector<std::function<void()>> calls;
  std::vector<py::object> arguments;  // which own the memory
};

inline thread_local Tape* recording_tape = nullptr;

inline void define_tape(py::module_& module) {
  py::class_<Tape>(module, "Tape")
      .def(py::init<>())
      .def("record",
           [](Tape& tape, const py::function& launcher) {
             struct Stop {
               ~Stop() { recording_tape = nullptr; }
             } stop;
             recording_tape = &tape;
             return launcher();
           })
      .def("__call__", [](const Tape& tape) {
        const py::gil_scoped_release unlocked;
        for (const auto& call : tape.calls) call();
      });
  // For Python code between kernels: it runs now, or whenever the tape that is recording plays.
  module.def("defer", [](const py::function& function) {
    if (!recording_tape) return void(function());
    recording_tape->arguments.push_back(function);
    recording_tape->calls.push_back([callable = py::handle(function)] {
      const py::gil_scoped_acquire locked;
      callable();
    });
  });
}

}  // namespace rsfast
