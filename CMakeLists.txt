# Builds rsfast._native. setup.py runs this and passes the options below.
cmake_minimum_required(VERSION 3.24)
project(rsfast LANGUAGES CXX)

option(RSFAST_CUDA "Build the CUDA kernels" OFF)
option(RSFAST_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF) # it would mix the instruction sets

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

include_directories(csrc)
if(RSFAST_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_options(${sanitizers} -O1 -g1 -fno-omit-frame-pointer)
  add_link_options(${sanitizers})
endif()

pybind11_add_module(_native NO_EXTRAS csrc/python/bindings.cpp csrc/python/replay.cpp)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})

# The same sources, once for each instruction set. The choice is made at run time.
file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
# GCC interleaves independent chains of instructions only on request.
set_source_files_properties(csrc/cpu/norm_act.cpp PROPERTIES
  COMPILE_OPTIONS "$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns>")
function(add_instruction_set name)
  add_library(${name} OBJECT ${cpu_sources})
  target_compile_definitions(${name} PRIVATE RSFAST_ISA=${name})
  target_compile_options(${name} PRIVATE ${ARGN} -fno-math-errno -ffp-contract=fast
    -Wall -Wextra $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>) # GCC 12 flags its own headers
  target_link_libraries(${name} PUBLIC OpenMP::OpenMP_CXX)
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(_native PRIVATE RSFAST_X86)
  add_instruction_set(avx2 -mavx2 -mfma -mf16c -mprfchw)
  set(avx512_flags -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mprfchw)
  add_instruction_set(avx512 ${avx512_flags})
  add_instruction_set(avx512bf16 ${avx512_flags} -mavx512bf16)
endif()

if(RSFAST_CUDA)
  # Machine code for Turing to Hopper, and PTX for whatever comes later.
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 86-real 90)
  enable_language(CUDA)
  file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)
  target_sources(_native PRIVATE ${cuda_sources})
  target_compile_definitions(_native PRIVATE RSFAST_CUDA)
  set_target_properties(_native PROPERTIES
    CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}" CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
endif()
