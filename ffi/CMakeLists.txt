# Builds the extension _ck_jax: handlers, drivers, emulator and standard instances.
cmake_minimum_required(VERSION 3.18...3.30)
project(ck_jax LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
                                             ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

execute_process(
  COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_SOURCE_DIR}/check_plugins.py"
  ERROR_VARIABLE obstacle
  RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR "${obstacle}")
endif()

# A library built against one jaxlib's headers loads in that version and the later ones.
if(NOT XLA_INCLUDE_DIR)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import jax; print(jax.ffi.include_dir())"
    OUTPUT_VARIABLE XLA_INCLUDE_DIR
    OUTPUT_STRIP_TRAILING_WHITESPACE
    RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "The build needs XLA's FFI headers, which come with jax: install it.")
  endif()
endif()

# This runs at every build, and rewrites the archive only when its content changes.
set(instances "${CMAKE_CURRENT_BINARY_DIR}/instances.bin")
add_custom_target(
  standard_instances
  COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_SOURCE_DIR}/build_instances.py" "${instances}"
  BYPRODUCTS "${instances}"
  USES_TERMINAL)

file(GLOB sources CONFIGURE_DEPENDS host/*.cc emulator/*.cc)
list(FILTER sources EXCLUDE REGEX "host/module.cc$")
add_library(host OBJECT ${sources})
set_target_properties(host PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_include_directories(host PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_include_directories(host SYSTEM PUBLIC "${XLA_INCLUDE_DIR}")
target_compile_options(host PRIVATE -O2 -Wall -Wextra -Wno-return-type)
target_link_libraries(host PUBLIC ${CMAKE_DL_LIBS})

nanobind_add_module(_ck_jax STABLE_ABI host/module.cc)
add_dependencies(_ck_jax standard_instances)
set_source_files_properties(
  host/module.cc PROPERTIES OBJECT_DEPENDS "${instances}" COMPILE_DEFINITIONS
                                                          "CK_INSTANCES=\"${instances}\"")
target_link_libraries(_ck_jax PRIVATE host)

# Beside the package, not in it: in a checkout, Python imports the checkout's ck_jax even after
# `pip install .`, and that must find the library too.
install(TARGETS _ck_jax LIBRARY DESTINATION .)
install(
  DIRECTORY ./
  DESTINATION ck_jax/_runtime/include
  FILES_MATCHING
  PATTERN "*.h"
  PATTERN "host" EXCLUDE)
