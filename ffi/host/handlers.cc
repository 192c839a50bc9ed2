// Binds `Call` to XLA's stages, and turns its exceptions into XLA errors.

#include "host/handlers.h"

#include <typeinfo>

#include "host/call.h"
#include "xla/ffi/api/ffi.h"

namespace ck::host {
namespace {

namespace ffi = xla::ffi;

Driver& cuda_for(const std::string&) { return cuda_driver(); }
Driver& hip_for(const std::string&) { return hip_driver(); }

// Each platform's plugin numbers the types that it is told of, so each needs a type of its own.
template <Call::DriverFor driver_for>
struct State : Call {
  explicit State(const ffi::Dictionary& attributes) : Call(attributes, driver_for) {}

  inline static ffi::TypeId id = {};
};

using CudaState = State<cuda_for>;
using HipState = State<hip_for>;
using CpuState = State<cpu_driver>;

template <class Body>
ffi::Error guarded(Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("ck_jax: ") + error.what());
  }
}

template <class State>
ffi::ErrorOr<std::unique_ptr<State>> instantiate(ffi::RemainingArgs, ffi::RemainingRets,
                                                 ffi::Dictionary attributes) {
  std::unique_ptr<State> state;
  ffi::Error error = guarded([&] { state = std::make_unique<State>(attributes); });
  if (error.failure()) return ffi::Unexpected(std::move(error));
  return state;
}

ffi::Error initialize(ffi::RemainingArgs, ffi::RemainingRets, Call* call) {
  return guarded([&] { call->load_on_current_device(); });
}

ffi::Error execute_on_gpu(ffi::RemainingArgs operands, ffi::RemainingRets results, Call* call,
                          void* stream) {
  return guarded([&] { call->execute({{operands, results}, stream, nullptr}); });
}

ffi::Error execute_on_cpu(ffi::RemainingArgs operands, ffi::RemainingRets results, Call* call,
                          ffi::ThreadPool threads) {
  return guarded([&] { call->execute({{operands, results}, nullptr, &threads}); });
}

template <ffi::ExecutionStage stage>
auto bind() {
  return ffi::Ffi::Bind<stage>().RemainingArgs().RemainingRets();
}

// XLA must know the state's type before it accepts this handler, which it first calls to ask for
// metadata. So the type is registered then. `jax.ffi.register_ffi_type` would be too late: a CPU
// backend that starts after our import takes the waiting handlers first, and their types after.
template <class State>
XLA_FFI_Error* instantiate_stage(XLA_FFI_CallFrame* frame) {
  if (State::id == XLA_FFI_UNKNOWN_TYPE_ID) {
    static constexpr XLA_FFI_TypeInfo info = ffi::MakeTypeInfo<State>();
    const char* name = typeid(State).name();
    if (auto* error = ffi::Ffi::RegisterTypeId(frame->api, name, &State::id, &info)) return error;
  }
  XLA_FFI_DEFINE_HANDLER(handler, instantiate<State>,
                         bind<ffi::ExecutionStage::kInstantiate>().Attrs());
  return handler(frame);
}

template <class State, class Context>
auto bind_execute() {
  return bind<ffi::ExecutionStage::kExecute>().Ctx<ffi::State<State>>().template Ctx<Context>();
}

using Stream = ffi::PlatformStream<void*>;

XLA_FFI_DEFINE_HANDLER(cuda_execute, execute_on_gpu, (bind_execute<CudaState, Stream>()),
                       {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER(hip_initialize, initialize,
                       bind<ffi::ExecutionStage::kInitialize>().Ctx<ffi::State<HipState>>());
XLA_FFI_DEFINE_HANDLER(hip_execute, execute_on_gpu, (bind_execute<HipState, Stream>()),
                       {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER(cpu_execute, execute_on_cpu, (bind_execute<CpuState, ffi::ThreadPool>()));

}  // namespace

// XLA runs an initialize stage at every execution, even when it replays a command buffer. CUDA
// does without one, since instantiate can tell there which devices are in use.
std::vector<Handlers> handlers() {
  return {
      {"CUDA", instantiate_stage<CudaState>, nullptr, cuda_execute},
      {"ROCM", instantiate_stage<HipState>, hip_initialize, hip_execute},
      {"cpu", instantiate_stage<CpuState>, nullptr, cpu_execute},
  };
}

}  // namespace ck::host
