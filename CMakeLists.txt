cmake_minimum_required(VERSION 3.18...4.0)
project(jaxrnn LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE)
if(NOT EXISTS "${JAXLIB_DIR}/include/xla/ffi/api/ffi.h")
  message(FATAL_ERROR "The build needs jaxlib's headers: install jaxlib for ${Python_EXECUTABLE}")
endif()

include_directories(lib)
include_directories(SYSTEM "${JAXLIB_DIR}/include")
add_compile_options(-Wall -Wextra)

# The trials of this build's GPU kernels are stored under a hash of their source.
file(GLOB_RECURSE hashed CONFIGURE_DEPENDS lib/*.h lib/*.cc)
set(digest "${CMAKE_CURRENT_BINARY_DIR}/source_digest.cc")
add_custom_command(
  OUTPUT "${digest}"
  COMMAND Python::Interpreter "${PROJECT_SOURCE_DIR}/lib/digest.py" "${digest}" ${hashed}
  DEPENDS lib/digest.py ${hashed})

# No GPU library is linked and no toolkit is needed: they are found at run time.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS lib/ffi/*.cc lib/runtime/*.cc lib/vendor/*.cc)
# NO_EXTRAS turns link-time optimisation off, which would mix the instruction sets' code.
pybind11_add_module(_jaxrnn NO_EXTRAS lib/module.cc "${digest}" ${sources})
target_link_libraries(_jaxrnn PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
add_subdirectory(lib/cpu)
add_subdirectory(lib/cuda)
install(TARGETS _jaxrnn LIBRARY DESTINATION .)
