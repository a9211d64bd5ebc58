# The kernels ship as text, which NVRTC compiles at run time for the GPU and the width in hand.
file(GLOB kernels CONFIGURE_DEPENDS kernels/*.h "${PROJECT_SOURCE_DIR}/lib/cell.h")
set(text "${CMAKE_CURRENT_BINARY_DIR}/cuda_kernel_text.inc")
add_custom_command(
  OUTPUT "${text}"
  COMMAND Python::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/embed.py" "${text}" ${kernels}
  DEPENDS embed.py ${kernels})

add_library(cuda_host OBJECT
  api.cc compiler.cc device.cc handlers.cc launcher.cc planner.cc sweep_call.cc "${text}")
target_include_directories(cuda_host PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(_jaxrnn PRIVATE cuda_host)
