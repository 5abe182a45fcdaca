// What a CPU build of torch lacks to believe in two GPUs: a current device and stream for each
// thread, which autograd hands on to its own threads. It is also the simulated `libcuda.so.1`.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <mutex>
#include <vector>

namespace {

constexpr int DEVICES = 2;
thread_local c10::DeviceIndex device = 0;
thread_local c10::StreamId streams[DEVICES] = {};
std::atomic<c10::StreamId> last_stream{0};
std::mutex freed_lock;
std::vector<void*> freed;
void* (*find_function)(const char*, int, unsigned long long);

struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;
  static Stream stream(Device on, c10::StreamId id) {
    return Stream(Stream::UNSAFE, Device(c10::kCUDA, on.has_index() ? on.index() : device), id);
  }
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return Device(c10::kCUDA, device); }
  void setDevice(Device to) const override { uncheckedSetDevice(to); }
  void uncheckedSetDevice(Device to) const noexcept override {
    if (to.has_index()) device = to.index();
  }
  Device exchangeDevice(Device to) const override {
    Device before = getDevice();
    setDevice(to);
    return before;
  }
  Stream getStream(Device on) const override {
    return stream(on, streams[on.has_index() ? on.index() : device]);
  }
  Stream getDefaultStream(Device on) const override { return stream(on, 0); }
  Stream getNewStream(Device on, int) const override { return stream(on, last_stream += 16); }
  Stream exchangeStream(Stream to) const override {
    Stream before = getStream(to.device());
    streams[to.device_index()] = to.id();
    return before;
  }
  // Work is done as soon as it is launched, so there is nothing to wait for.
  void record(void** event, const Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    *event = &last_stream;
  }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
};

}  // namespace

namespace at {

struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return DEVICES; }
  DeviceIndex getCurrentDevice() const override { return ::device; }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};

REGISTER_CUDA_HOOKS(CUDAHooks);
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

}  // namespace at

extern "C" {

int current_device() { return device; }
void set_device(int index) { device = index; }
long current_stream(int index) { return streams[index]; }
void set_stream(int index, long id) { streams[index] = id; }
long new_stream() { return last_stream += 16; }

// DLPack's deleter. Any thread may call it, so it only queues the block for Python.
void free_block(void* managed) {
  std::lock_guard<std::mutex> held(freed_lock);
  freed.push_back(managed);
}

void* next_freed() {
  std::lock_guard<std::mutex> held(freed_lock);
  if (freed.empty()) return nullptr;
  void* managed = freed.back();
  freed.pop_back();
  return managed;
}

void set_finder(decltype(find_function) finder) { find_function = finder; }

// cuda-bindings finds every function of the driver through this one.
int cuGetProcAddress_v2(const char* name, void** found, int version, unsigned long long flags,
                        int* status) {
  *found = find_function(name, version, flags);
  if (status) *status = *found ? 0 : 1;
  return 0;
}

}
