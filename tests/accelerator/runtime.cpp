// What a device needs and Python cannot give it: memory, pinned memory, a current device, streams and generators.
// It includes no operator's header, and so compiles in seconds. The kernels are in kernels.py.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <map>
#include <mutex>

using namespace c10;

extern "C" {
int64_t allocated_bytes, peak_bytes, waits;
}

namespace {

constexpr auto MOCK = DeviceType::PrivateUse1;
constexpr DeviceIndex DEVICE_COUNT = 2;
thread_local DeviceIndex current_index = 0;
std::mutex books;

DeviceIndex exchange_index(DeviceIndex index) {
  return index < 0 ? current_index : std::exchange(current_index, index);
}

void count_allocation(int64_t bytes) {
  std::lock_guard lock(books);
  allocated_bytes += bytes;
  peak_bytes = std::max(peak_bytes, allocated_bytes);
}

// A storage's memory, under another device's name. It keeps that storage alive.
DataPtr relabel(const Storage& storage, Device device) {
  struct Owner {
    Storage storage;
    int64_t counted_bytes;
  };
  auto* owner = new Owner{storage, device.is_cpu() ? 0 : static_cast<int64_t>(storage.nbytes())};
  count_allocation(owner->counted_bytes);
  auto release = [](void* context) {
    auto* owner = static_cast<Owner*>(context);
    count_allocation(-owner->counted_bytes);
    delete owner;
  };
  return {const_cast<void*>(storage.data()), owner, release, device};
}

DataPtr allocate_on(Device device, size_t bytes) {
  return relabel(Storage(Storage::use_byte_size_t(), bytes, GetDefaultCPUAllocator()), device);
}

struct HostBackedAllocator : Allocator {
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
};

struct DeviceMemory : HostBackedAllocator {
  DataPtr allocate(size_t bytes) override { return allocate_on(Device(MOCK, current_index), bytes); }
} device_memory;

struct PinnedMemory : HostBackedAllocator {
  static inline auto& sizes = *new std::map<const char*, size_t>;  // never destroyed: tensors may outlive statics

  DataPtr allocate(size_t bytes) override {
    auto* start = static_cast<char*>(GetDefaultCPUAllocator()->raw_allocate(bytes + 1));
    std::lock_guard lock(books);
    sizes[start] = bytes + 1;
    return {start, start, release, Device(kCPU)};
  }

  static void release(void* start) {
    std::lock_guard lock(books);
    sizes.erase(static_cast<char*>(start));
    GetDefaultCPUAllocator()->raw_deallocate(start);
  }

  static bool holds(const char* address) {
    std::lock_guard lock(books);
    auto next = sizes.upper_bound(address);
    return next != sizes.begin() && address < std::prev(next)->first + std::prev(next)->second;
  }
} pinned_memory;

struct MockGenerator : at::CPUGeneratorImpl {
  explicit MockGenerator(DeviceIndex index) { device_ = Device(MOCK, index); }
};

// Every kernel has finished when its call returns, so all streams are one, and waiting is only counted.
struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return MOCK; }
  DeviceIndex deviceCount() const noexcept override { return DEVICE_COUNT; }
  Device getDevice() const override { return Device(MOCK, current_index); }
  Device exchangeDevice(Device device) const override { return Device(MOCK, exchange_index(device.index())); }
  void setDevice(Device device) const override { exchange_index(device.index()); }
  void uncheckedSetDevice(Device device) const noexcept override { exchange_index(device.index()); }
  Stream getStream(Device device) const override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void** event, const Stream&, DeviceIndex, EventFlag) const override { *event = &waits; }  // any handle
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeEvent(void*) const override { ++waits; }
  void synchronizeStream(const Stream&) const override { ++waits; }
  void synchronizeDevice(DeviceIndex) const override { ++waits; }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return DEVICE_COUNT; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  void setCurrentDevice(DeviceIndex index) const override { exchange_index(index); }
  DeviceIndex exchangeDevice(DeviceIndex index) const override { return exchange_index(index); }
  DeviceIndex maybeExchangeDevice(DeviceIndex index) const override { return exchange_index(index); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* data) const override { return PinnedMemory::holds(static_cast<const char*>(data)); }
  at::Generator getNewGenerator(DeviceIndex index) const override { return at::make_generator<MockGenerator>(index); }
  void resizePrivateUse1Bytes(const Storage& storage, size_t bytes) const override {
    TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
    auto memory = allocate_on(storage.device(), bytes);
    std::copy_n(static_cast<const char*>(storage.data()), std::min(bytes, storage.nbytes()), static_cast<char*>(memory.get()));
    storage.set_data_ptr_noswap(std::move(memory));
    storage.set_nbytes(bytes);
  }
};

}  // namespace

extern "C" void register_runtime() {
  SetAllocator(MOCK, &device_memory);
  impl::registerDeviceGuard(MOCK, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

// Make `alias` a view of all that `source` is, but on the mock device `index`, or on the CPU if that is negative.
extern "C" void alias_on(TensorImpl* alias, TensorImpl* source, int index) {
  auto device = index < 0 ? Device(kCPU) : Device(MOCK, index);
  auto& memory = source->storage();
  Storage storage(Storage::use_byte_size_t(), memory.nbytes(), relabel(memory, device), GetAllocator(device.type()), true);
  alias->set_storage_and_dtype(storage, source->dtype());
  alias->set_sizes_and_strides(source->sizes(), source->strides(), source->storage_offset());
  alias->_change_backend_component_keys(device);
}
