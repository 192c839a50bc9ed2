// The Python extension `_ck_jax`: the handlers, and the standard instances.

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "host/drivers.h"
#include "host/handlers.h"
#include "host/modules.h"

// The build writes the archive that `_runtime/instances.py` describes, and names it here.
asm(".pushsection .rodata\n"
    "ck_instances_begin:\n"
    ".incbin \"" CK_INSTANCES
    "\"\n"
    "ck_instances_end:\n"
    ".popsection");
extern "C" [[gnu::visibility("hidden")]] const char ck_instances_begin[], ck_instances_end[];

namespace ck::host {
namespace {

namespace nb = nanobind;

nb::capsule capsule(XLA_FFI_Handler* handler) {
  return nb::capsule(reinterpret_cast<void*>(handler));
}

nb::dict stages_by_platform() {
  nb::dict platforms;
  for (const Handlers& platform : handlers()) {
    nb::dict stages;
    stages["instantiate"] = capsule(platform.instantiate);
    if (platform.initialize) stages["initialize"] = capsule(platform.initialize);
    stages["execute"] = capsule(platform.execute);
    platforms[platform.platform] = stages;
  }
  return platforms;
}

nb::object instances() {
  return nb::steal(PyMemoryView_FromMemory(const_cast<char*>(ck_instances_begin),
                                           ck_instances_end - ck_instances_begin, PyBUF_READ));
}

}  // namespace
}  // namespace ck::host

NB_MODULE(_ck_jax, module) {
  using namespace ck::host;
  module.attr("ffi_version") = nb::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.def("stages_by_platform", stages_by_platform);
  module.def("instances", instances);
  module.def("cpu_levels", cpu_levels);
  module.def("live_code_objects", CodeObject::live_count);
}
