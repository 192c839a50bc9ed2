// The registry of live code objects, keyed on their content.

#include "host/modules.h"

#include <map>
#include <utility>

namespace ck::host {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::pair<Driver*, std::string_view>, std::weak_ptr<CodeObject>> objects;
};

// Never destroyed, since executables may outlive this library's static objects.
Registry& registry() {
  static auto* registry = new Registry;
  return *registry;
}

}  // namespace

std::shared_ptr<CodeObject> CodeObject::share(Driver& driver, std::string_view code) {
  auto& [mutex, objects] = registry();
  const std::lock_guard lock(mutex);
  if (const auto found = objects.find({&driver, code}); found != objects.end()) {
    if (auto object = found->second.lock()) return object;
    objects.erase(found);  // it is being destroyed, and the key points into it
  }
  std::shared_ptr<CodeObject> object(new CodeObject(driver, code));
  objects[{&driver, object->code_}] = object;
  return object;
}

std::size_t CodeObject::live_count() {
  const std::lock_guard lock(registry().mutex);
  return registry().objects.size();
}

CodeObject::~CodeObject() {
  for (int device = 0; device < max_devices; ++device) {
    if (void* module = modules_.find(device)) driver_.unload(device, module);
  }
  auto& [mutex, objects] = registry();
  const std::lock_guard lock(mutex);
  const auto found = objects.find({&driver_, code_});
  if (found != objects.end() && found->first.second.data() == code_.data()) objects.erase(found);
}

}  // namespace ck::host
