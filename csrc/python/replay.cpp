// Repeats Triton launches that rsfast/ops/replay.py has recorded, straight through the driver.
#include <dlfcn.h>

#include <cstring>
#include <string>
#include <vector>

#include "python/module.h"

namespace rsfast {
namespace {

using Word = uint64_t;

bool has_type(py::handle item, py::handle type) { return py::type::handle_of(item).is(type); }

bool is_tensor(py::handle item) {
  return has_type(item, torch_names.tensor_type) || has_type(item, torch_names.parameter_type);
}

bool is_sequence(py::handle item) { return PyTuple_Check(item.ptr()) || PyList_Check(item.ptr()); }

// Whether every tensor is plain memory and every other item a plain value, so that torch's
// dispatcher would hand them on as they are.
bool are_ordinary(py::handle item) {
  PyObject* p = item.ptr();
  if (is_sequence(item)) {
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(p); ++i) {
      if (!are_ordinary(PySequence_Fast_GET_ITEM(p, i))) return false;
    }
    return true;
  }
  if (!is_tensor(item)) {
    return item.is_none() || PyLong_Check(p) || PyFloat_Check(p) || PyUnicode_Check(p) ||
           has_type(item, torch_names.dtype_type);
  }
  try {
    return address_of(item) && call_method(item, torch_names.is_neg).ptr() == Py_False;
  } catch (const py::error_already_set&) {  // a batched tensor has no memory of its own
    return false;
  }
}

// An operator's arguments, split into the tensors' addresses and all else that a launcher can see.
struct Description {
  std::vector<Word> layout, addresses;

  void add(py::handle item) {
    PyObject* p = item.ptr();
    if (is_sequence(item)) {
      tag('(', PySequence_Fast_GET_SIZE(p));
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(p); ++i) {
        add(PySequence_Fast_GET_ITEM(p, i));
      }
    } else if (item.is_none()) {
      tag('n', 0);
    } else if (PyLong_Check(p)) {
      tag('i', PyLong_AsLongLong(p));
    } else if (PyFloat_Check(p)) {
      const double value = PyFloat_AS_DOUBLE(p);
      tag('f', 0);
      std::memcpy(&layout.back(), &value, sizeof value);
    } else if (PyUnicode_Check(p)) {
      tag('s', PyUnicode_GET_LENGTH(p));
      for (const char letter : item.cast<std::string_view>()) layout.push_back(letter);
    } else {
      addresses.push_back(Word(address_of(item)));
      tag('t', addresses.back() % 16);  // Triton compiles for aligned pointers apart
      layout.push_back(Word(item.attr(torch_names.dtype).ptr()));
      add(call_method(item, torch_names.get_device));
      add(item.attr(torch_names.shape));
      add(call_method(item, torch_names.stride));
    }
  }

 private:
  void tag(char kind, Word value) { layout.insert(layout.end(), {Word(kind), value}); }
};

py::bytes as_bytes(const std::vector<Word>& words) {
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(Word)};
}

py::tuple describe(py::handle arguments) {
  Description description;
  description.layout.reserve(1024);
  description.add(arguments);
  return py::make_tuple(as_bytes(description.layout), as_bytes(description.addresses));
}

// Looked up at run time, so that the build needs no CUDA toolkit.
struct Driver {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);

  struct Symbol {
    void* address;
    template <class Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
  };

  Symbol find(const char* name) const {
    if (void* address = library ? dlsym(library, name) : nullptr) return {address};
    throw py::value_error(std::string("the driver lacks ") + name);
  }

  using U = unsigned;
  int (*launch)(void*, U, U, U, U, U, U, U, void*, void**, void**) = find("cuLaunchKernel");
  int (*parameter)(void*, size_t, size_t*, size_t*) = find("cuFuncGetParamInfo");
  int (*current_context)(void**) = find("cuCtxGetCurrent");
  int (*set_context)(void*) = find("cuCtxSetCurrent");
  int (*error_text)(int, const char**) = find("cuGetErrorString");

  void check(int status) const {
    const char* text = nullptr;
    if (status == 0) return;
    error_text(status, &text);
    throw std::runtime_error(std::string("CUDA error: ") + (text ? text : "unknown"));
  }
};

const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

// Its size in bytes, a base and a value to add to that. Base 0 is zero, 1 is the scratch, and the
// tensors follow.
using Parameter = std::tuple<size_t, size_t, Word>;
// A function, its programs, their threads and bytes of shared memory, and the parameters.
using Launch = std::tuple<Word, unsigned, unsigned, unsigned, std::vector<Parameter>>;

class Recording {
 public:
  explicit Recording(std::vector<Launch> recorded) : launches(std::move(recorded)) {
    driver().check(driver().current_context(&context));
    for (const auto& [function, programs, threads, shared, parameters] : launches) {
      // Triton appends pointers to scratch of its own, which these kernels do not use.
      size_t count = 0, offset, size;
      while (driver().parameter(reinterpret_cast<void*>(function), count, &offset, &size) == 0) {
        if (size != (count < parameters.size() ? std::get<0>(parameters[count]) : sizeof(Word))) {
          throw py::value_error("a kernel's parameter has another size than was recorded");
        }
        ++count;
      }
      if (count < parameters.size() || count > parameters.size() + 2 || count > kMostParameters) {
        throw py::value_error("a kernel has other parameters than were recorded");
      }
    }
  }

  void replay(std::string_view addresses, Word scratch, Word stream) const {
    const Driver& cuda = driver();
    const py::gil_scoped_release unlocked;  // a launch waits while the GPU's queue is full
    void* current;
    cuda.check(cuda.current_context(&current));
    if (current != context) cuda.check(cuda.set_context(context));  // a new thread has none
    for (const auto& [function, programs, threads, shared, parameters] : launches) {
      Word values[kMostParameters + 2] = {};
      void* pointers[kMostParameters + 2];
      for (size_t i = 0; i < parameters.size(); ++i) {
        const auto [size, base, value] = parameters[i];
        if (base == 1) values[i] = scratch;
        if (base > 1) addresses.copy(reinterpret_cast<char*>(values + i), 8, 8 * (base - 2));
        values[i] += value;
      }
      for (size_t i = 0; i < parameters.size() + 2; ++i) pointers[i] = values + i;
      cuda.check(cuda.launch(reinterpret_cast<void*>(function), programs, 1, 1, threads, 1, 1,
                             shared, reinterpret_cast<void*>(stream), pointers, nullptr));
    }
  }

 private:
  static constexpr size_t kMostParameters = 96;
  std::vector<Launch> launches;
  void* context = nullptr;
};

}  // namespace

void define_replay(py::module_& module) {
  module.def("are_ordinary", are_ordinary);
  module.def("describe", describe);
  py::class_<Recording>(module, "Recording")
      .def(py::init<std::vector<Launch>>())
      .def("replay", &Recording::replay);
}

}  // namespace rsfast
