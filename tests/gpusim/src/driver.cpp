// The driver API, for primary contexts. Several GPUs differ only in their contexts: they share memory and streams.
#include <dlfcn.h>
#include <pthread.h>

#include <mutex>
#include <set>
#include <sstream>

#include "calls.h"
#include "decode.h"
#include "graphs.h"
#include "streams.h"

#define API extern "C" __attribute__((visibility("default"))) int

namespace {

using Handle = u64;
constexpr Handle FIRST_CONTEXT = 0x1000;  // GPU n has this plus n
constexpr u64 MOST_QUEUED = 1024;  // beyond this, the real driver too makes the caller wait

struct Event {
  Mark mark;
  u64 launches = 0;
  u32 flags = 0;

  bool timed() const { return !(flags & 2); }  // CU_EVENT_DISABLE_TIMING
};

struct State {
  std::mutex lock;
  bool started = false, forked = false;
  std::vector<int> visible;  // the GPU behind each of the process's devices
  std::set<Handle> retained;
  Result sticky = SUCCESS;
  Handle next = 0x10000;
  std::map<Handle, std::shared_ptr<Stream>> streams = {{0, std::make_shared<Stream>()}};
  std::map<Handle, Event> events;
  std::map<Handle, Module> modules;
  std::map<Handle, std::shared_ptr<Kernel>> functions;
  std::map<Handle, Graph> graphs;
  std::map<Handle, ExecutableGraph> executables;
  std::map<Handle, Graph> captures;  // by the stream that is being captured
  std::map<const u8*, u64> pinned;
};
State& state = *new State;  // never destroyed: other threads may still call in as the process ends
thread_local Handle current = 0;
thread_local std::vector<Handle> pushed;

enum Needs { NOTHING, STARTED, A_CONTEXT };

template <class F>
int result_of(const char* function, Needs needs, F body) {
  try {
    calls::fail_if_told(function);
    if (needs >= STARTED && !state.started) throw Failure{NOT_INITIALIZED, "cuInit has not been called"};
    if (needs == A_CONTEXT && !current) throw Failure{INVALID_CONTEXT, "this thread has no current context"};
    if (needs == A_CONTEXT && state.sticky) return state.sticky;
    body();
    return SUCCESS;
  } catch (Failure& failure) {
    if (!failure.message.empty()) report(state.sticky ? failure.message : function + (": " + failure.message));
    return failure.result;
  } catch (std::exception& error) {
    report(format("%s: internal error: %s", function, error.what()));
    return LAUNCH_FAILED;
  }
}

template <class F>
int guarded(const char* function, Needs needs, F body) {
  if (state.forked) return NOT_INITIALIZED;
  std::lock_guard guard(state.lock);
  int result = result_of(function, needs, body);
  calls::log(function, current ? state.visible[current - FIRST_CONTEXT] : -1, result);
  return result;
}
#define CALL(needs, ...) { return guarded(__func__, needs, [&] { __VA_ARGS__; }); }

void require(bool holds, Result result, const std::string& message) {
  if (!holds) throw Failure{result, message};
}

template <class T>
Handle add(std::map<Handle, T>& table, T value) {
  table[state.next += 16] = std::move(value);
  return state.next;
}

template <class T>
T& find(std::map<Handle, T>& table, Handle handle) {
  require(table.count(handle), INVALID_HANDLE, "no such handle");
  return table[handle];
}

Stream& stream_of(Handle handle) { return *find(state.streams, handle <= 2 ? 0 : handle); }  // 1 and 2 name default streams

// The default stream and the blocking streams wait for each other.
Mark enqueue(Handle handle, std::function<void()> work, Mark after = {}) {
  require(!state.captures.count(handle), STREAM_CAPTURE_UNSUPPORTED, "the stream is being captured, and gpusim captures only kernels");
  Stream &stream = stream_of(handle), &standard = stream_of(0);
  Stream::Task task{{after}, std::move(work)};
  for (auto& [_, other] : state.streams)
    if (other.get() != &stream && other->blocking && stream.blocking && (&stream == &standard || other.get() == &standard))
      task.after.push_back(other->end());
  stream.queue.push_back(std::move(task));
  if (stream.queue.size() > MOST_QUEUED) Mark{stream.shared_from_this(), stream.done + 1}.reach();
  return stream.end();
}

void synchronize() {
  for (auto& [_, stream] : state.streams) stream->end().reach();
}

// A fault in queued work spoils the context.
std::function<void()> sticking(std::function<void()> work) {
  return [work = std::move(work)] {
    try {
      work();
    } catch (Failure& failure) {
      state.sticky = failure.result;
      throw;
    }
  };
}

u8* device_bytes(u64 address, u64 size) {
  u8* host = heap::find(address, size);
  if (!host && size) throw Failure{INVALID_VALUE, format("a transfer of %lu bytes at %s", size, heap::describe(address).c_str())};
  return host;
}

bool is_pinned(const void* pointer, u64 size) {
  auto* host = static_cast<const u8*>(pointer);
  auto found = state.pinned.upper_bound(host);
  if (found == state.pinned.begin() || (--found, host >= found->first + found->second)) return false;
  require(host + size <= found->first + found->second, INVALID_VALUE, "the transfer runs past the pinned memory");
  return true;
}

// Pageable memory is staged at once, and pinned memory is read when the copy runs.
Mark upload(u64 to, const void* from, u64 size, Handle stream) {
  calls::note("uploaded", size);
  device_bytes(to, size);
  if (is_pinned(from, size)) return enqueue(stream, sticking([=] { memcpy(device_bytes(to, size), from, size); }));
  auto staged = std::make_shared<std::string>(static_cast<const char*>(from), size);
  return enqueue(stream, sticking([=] { memcpy(device_bytes(to, size), staged->data(), size); }));
}

Mark download(void* to, u64 from, u64 size, Handle stream) {
  calls::note("downloaded", size);
  device_bytes(from, size);
  bool pinned = is_pinned(to, size);
  Mark done = enqueue(stream, sticking([=] { memcpy(to, device_bytes(from, size), size); }));
  if (!pinned) done.reach();
  return done;
}

void copy(u64 to, u64 from, u64 size, Handle stream) {
  device_bytes(to, size), device_bytes(from, size);
  enqueue(stream, sticking([=] { memmove(device_bytes(to, size), device_bytes(from, size), size); }));
}

template <class T>
void fill(u64 to, T value, u64 count, Handle stream) {
  device_bytes(to, count * sizeof(T));
  enqueue(stream, sticking([=] { std::fill_n(reinterpret_cast<T*>(device_bytes(to, count * sizeof(T))), count, value); }));
}

u64 allocate(u64 size) {
  require(state.captures.empty(), STREAM_CAPTURE_UNSUPPORTED, "a stream is being captured");
  u64 address = heap::allocate(size);
  calls::note("allocated", size), calls::note("held", heap::used());
  return address;
}

// Triton's launcher asks this of each tensor that it is handed.
u64 device_pointer(int attribute, u64 address) {
  constexpr int DEVICE_POINTER = 3;
  require(attribute == DEVICE_POINTER, NOT_SUPPORTED, format("gpusim does not implement attribute %d", attribute));
  require(heap::find(address, 1), INVALID_VALUE, "");
  return address;
}

void* pin(u64 size) {
  calls::note("pinned", size);
  auto* host = static_cast<u8*>(aligned_alloc(4096, round_up(size, 4096)));
  require(host, OUT_OF_MEMORY, "");
  state.pinned[host] = size;
  return host;
}

void check_device(int device) { require(u32(device) < state.visible.size(), INVALID_DEVICE, ""); }

// The list ends at its first entry that names no GPU.
std::vector<int> visible_gpus() {
  std::vector<int> found;
  if (const char* list = getenv("CUDA_VISIBLE_DEVICES")) {
    std::istringstream entries(list);
    for (int gpu; entries >> gpu && gpu >= 0 && gpu < settings().gpus; entries.ignore()) found.push_back(gpu);
  } else {
    for (int gpu = 0; gpu < settings().gpus; gpu++) found.push_back(gpu);
  }
  return found;
}

void start() {
  if (state.started) return;
  state.visible = visible_gpus();
  require(!state.visible.empty(), NO_DEVICE, "");
  state.started = true;
  pthread_atfork(nullptr, nullptr, [] { state.forked = true; });
  if (settings().blocks) report(format("running at most %lu blocks of each launch: results are not valid", settings().blocks));
}

int device_attribute(int attribute) {
  const Settings& s = settings();
  bool graphics = s.capability == 86 || s.capability == 89 || s.capability == 120;
  // Kilohertz of the cores and of the memory, and the bus's bits: of an A100, an RTX 3090, 4090 and 5090, and an H200.
  const std::map<int, std::array<int, 3>> all_clocks = {
      {75, {1'590'000, 5'001'000, 256}},  {80, {1'410'000, 1'593'000, 5120}},  {86, {1'695'000, 9'751'000, 384}},
      {89, {2'520'000, 10'501'000, 384}}, {120, {2'407'000, 14'001'000, 512}}, {90, {1'980'000, 3'201'000, 6144}},
  };
  const auto& clocks = all_clocks.at(s.capability);
  const std::map<int, int> values = {
      {1, 1024}, {2, 1024}, {3, 1024}, {4, 64},                  // threads in a block
      {5, INT32_MAX}, {6, 65535}, {7, 65535},                    // blocks in a grid
      {8, 48 << 10}, {81, s.shared_limit + SHARED_START}, {97, s.shared_limit}, {111, SHARED_START},  // shared memory
      {10, LANES}, {12, 65536}, {82, 65536},                     // the warp; registers
      {13, clocks[0]}, {36, clocks[1]}, {37, clocks[2]},
      {16, s.multiprocessors}, {39, graphics ? 1536 : 2048},     // multiprocessors, and threads in each
      {38, (graphics ? 6 : s.capability == 80 ? 40 : 50) << 20},  // L2
      {18, 0}, {41, 1}, {75, s.capability / 10}, {76, s.capability % 10},
  };
  require(values.count(attribute), NOT_SUPPORTED, format("gpusim does not implement attribute %d", attribute));
  return values.at(attribute);
}

int function_attribute(const Kernel& k, int attribute) {
  const std::map<int, u32> values = {{0, k.most_threads}, {1, k.static_shared}, {2, 0}, {3, k.stack_bytes}, {4, k.registers}, {8, k.allowed_shared}};
  require(values.count(attribute), NOT_SUPPORTED, format("gpusim does not implement attribute %d", attribute));
  return values.at(attribute);
}

void set_function_attribute(Kernel& k, int attribute, int value) {
  constexpr int DYNAMIC_SHARED = 8, CARVEOUT = 9;
  if (attribute == CARVEOUT) return;
  require(attribute == DYNAMIC_SHARED, NOT_SUPPORTED, format("gpusim does not implement attribute %d", attribute));
  require(value >= 0 && value + k.static_shared <= settings().shared_limit, INVALID_VALUE,
          format("%s asks for %d bytes of shared memory, and the GPU has %u", k.name.c_str(), value, settings().shared_limit));
  k.allowed_shared = value;
}

Handle function_named(Handle module, const char* name) {
  auto& kernels = find(state.modules, module).kernels;
  require(kernels.count(name), NOT_FOUND, format("the module has no kernel %s", name));
  return add(state.functions, kernels[name]);
}

void unload(Handle handle) {
  synchronize();
  Module& module = find(state.modules, handle);
  for (auto& [_, address] : module.globals) heap::release(address);
  for (auto f = state.functions.begin(); f != state.functions.end();) {
    auto own = module.kernels.find(f->second->name);
    f = own != module.kernels.end() && own->second == f->second ? state.functions.erase(f) : std::next(f);
  }
  state.modules.erase(handle);
}

struct LaunchConfig {
  u32 grid[3], block[3], shared_bytes;
  Handle stream;
  const void* attributes;
  u32 attribute_count;
};

Launch checked_launch(const LaunchConfig& config, Handle function, void** parameters, void** extra) {
  auto &grid = config.grid, &block = config.block;
  Launch launch{find(state.functions, function), {grid[0], grid[1], grid[2]}, {block[0], block[1], block[2]}, config.shared_bytes};
  const Kernel& k = *launch.kernel;
  auto refusal = [&](Result result, const std::string& why) {
    return Failure{result, format("%s, grid (%u,%u,%u), block (%u,%u,%u): %s", k.name.c_str(), grid[0], grid[1], grid[2], block[0],
                                  block[1], block[2], why.c_str())};
  };
  if (!launch.blocks() || grid[0] > INT32_MAX || grid[1] > 65535 || grid[2] > 65535) throw refusal(INVALID_VALUE, "illegal grid");
  if (block[0] - 1 >= 1024 || block[1] - 1 >= 1024 || block[2] - 1 >= 64 || launch.threads() > 1024) throw refusal(INVALID_VALUE, "illegal block");
  if (k.required_threads && k.required_threads != launch.threads())
    throw refusal(INVALID_VALUE, format("it was compiled for %u threads", k.required_threads));
  if (launch.threads() > k.most_threads) throw refusal(LAUNCH_OUT_OF_RESOURCES, format("it allows %u threads", k.most_threads));
  if (launch.shared_bytes > k.allowed_shared)
    throw refusal(INVALID_VALUE, format("%u bytes of shared memory, where it has opted in to %u", launch.shared_bytes, k.allowed_shared));
  if (extra || config.attribute_count) throw refusal(NOT_SUPPORTED, "gpusim does not implement `extra` or launch attributes");
  if (!parameters && !k.parameters.empty()) throw refusal(INVALID_VALUE, "no parameters");
  launch.parameters.resize(k.parameter_bytes);
  for (auto& p : k.parameters) memcpy(&launch.parameters[p.offset], *parameters++, p.size);
  return launch;
}

Handle add_node(Graph& graph, Launch launch, std::vector<Handle> after) {
  for (Handle earlier : after) {
    require(graph.has(earlier), INVALID_VALUE, "a dependency is no node of this graph");
    require(std::count(after.begin(), after.end(), earlier) == 1, INVALID_VALUE, "a dependency is given twice");
  }
  graph.nodes.push_back({state.next += 16, std::move(launch), std::move(after)});
  return state.next;
}

void launch(const LaunchConfig& config, Handle function, void** parameters, void** extra) {
  Launch launch = checked_launch(config, function, parameters, extra);
  calls::note("launched", launch.kernel->name), calls::note("code", launch.kernel->ptx_hash);
  if (state.captures.count(config.stream)) {
    Graph& graph = state.captures[config.stream];
    add_node(graph, launch, graph.nodes.empty() ? std::vector<Handle>{} : std::vector{graph.nodes.back().handle});
    return;
  }
  stream_of(config.stream).launches++;
  enqueue(config.stream, sticking([launch] { execute(launch); }));
  if (settings().launch_blocking) synchronize();
}

struct KernelNode {  // the start of CUDA_KERNEL_NODE_PARAMS
  Handle function;
  u32 grid[3], block[3], shared_bytes;
  void **parameters, **extra;
};

Handle add_kernel_node(Handle graph, const Handle* after, u64 count, const KernelNode& node) {
  auto &grid = node.grid, &block = node.block;
  LaunchConfig config{{grid[0], grid[1], grid[2]}, {block[0], block[1], block[2]}, node.shared_bytes};
  require(after || !count, INVALID_VALUE, "no dependencies");
  Launch launch = checked_launch(config, node.function, node.parameters, node.extra);
  calls::note("node", launch.kernel->name);
  return add_node(find(state.graphs, graph), launch, {after, after + count});
}

Handle instantiate(Handle graph, u64 flags) {
  require(!flags, NOT_SUPPORTED, "gpusim does not implement a graph's flags");
  return add(state.executables, ExecutableGraph{find(state.graphs, graph).in_some_order(), current, {}});
}

void launch_graph(Handle handle, Handle stream) {
  ExecutableGraph& graph = find(state.executables, handle);
  require(graph.context == current, INVALID_VALUE, "the graph was instantiated in another context");
  calls::note("nodes", graph.launches.size()), calls::note("stream", stream);
  graph.last = enqueue(stream, sticking([launches = graph.launches] { for (auto& launch : launches) execute(launch); }), graph.last);
  stream_of(stream).launches += graph.launches.size();
  if (settings().launch_blocking) synchronize();
}

void begin_capture(Handle stream, int mode) {
  require(stream > 2, STREAM_CAPTURE_UNSUPPORTED, "the default stream cannot be captured");
  require(!mode && !stream_of(stream).blocking, NOT_SUPPORTED, "gpusim captures only non-blocking streams, in the global mode");
  require(state.captures.emplace(stream, Graph{}).second, INVALID_VALUE, "the stream is being captured already");
}

// A query answers "not yet" once, as it may on a GPU, and lets the work finish for the next.
void query(const Mark& mark) {
  if (!mark.reached()) mark.reach(), throw Failure{NOT_READY};
}

Handle create_event(u32 flags) {
  calls::note("flags", flags);
  return add(state.events, Event{{}, 0, flags});
}

void wait_for(const Event& event) {
  calls::note("flags", event.flags);
  event.mark.reach();
}

float elapsed_milliseconds(const Event& start, const Event& stop) {
  require(start.mark.stream && stop.mark.stream && start.timed() && stop.timed(), INVALID_HANDLE, "an event has no time");
  require(start.mark.reached() && stop.mark.reached(), NOT_READY, "nothing has waited for the events");
  static std::once_flag warned;
  std::call_once(warned, report, "event times are NOT REAL: every launch counts as exactly one second");
  return 1000.f * std::max<i64>(1, stop.launches - start.launches);
}

const char* name_of(int result) {
#define NAMED(x) {x, "CUDA_ERROR_" #x}
  static const std::map<int, const char*> names = {
      {SUCCESS, "CUDA_SUCCESS"}, NAMED(INVALID_VALUE), NAMED(OUT_OF_MEMORY), NAMED(NOT_INITIALIZED), NAMED(NO_DEVICE),
      NAMED(INVALID_DEVICE), NAMED(INVALID_IMAGE), NAMED(INVALID_CONTEXT), NAMED(NO_BINARY_FOR_GPU), NAMED(INVALID_PTX),
      NAMED(INVALID_HANDLE), NAMED(NOT_FOUND), NAMED(NOT_READY), NAMED(ILLEGAL_ADDRESS), NAMED(LAUNCH_OUT_OF_RESOURCES),
      NAMED(ASSERT), NAMED(ILLEGAL_INSTRUCTION), NAMED(MISALIGNED_ADDRESS), NAMED(LAUNCH_FAILED), NAMED(NOT_SUPPORTED),
      NAMED(STREAM_CAPTURE_UNSUPPORTED)};
  return names.count(result) ? names.at(result) : "CUDA_ERROR_UNKNOWN";
}

void make_current(Handle context) {
  require(!context || state.retained.count(context), INVALID_CONTEXT, "no such context");
  current = context;
}

}  // namespace

API cuInit(u32) CALL(NOTHING, start())
API cuDriverGetVersion(int* out) CALL(NOTHING, *out = settings().driver_version)
API cuGetErrorName(int result, const char** out) CALL(NOTHING, *out = name_of(result))
API cuGetErrorString(int result, const char** out) CALL(NOTHING, *out = name_of(result))

API cuDeviceGetCount(int* out) CALL(STARTED, *out = state.visible.size())
API cuDeviceGet(int* out, int index) CALL(STARTED, check_device(index), *out = index)
API cuDeviceGetName(char* out, int size, int device) CALL(STARTED, check_device(device), snprintf(out, size, "gpusim sm_%d", settings().capability))
API cuDeviceGetUuid_v2(u8* out, int device) CALL(STARTED, check_device(device), memset(out, 1 + state.visible[device], 16))
API cuDeviceGetAttribute(int* out, int attribute, int device) CALL(STARTED, check_device(device), *out = device_attribute(attribute))
API cuDeviceTotalMem_v2(u64* out, int device) CALL(STARTED, check_device(device), *out = settings().memory)

API cuDevicePrimaryCtxRetain(Handle* out, int device) CALL(STARTED, check_device(device), state.retained.insert(*out = FIRST_CONTEXT + device))
API cuDevicePrimaryCtxRelease_v2(int device) CALL(STARTED, check_device(device))
API cuCtxSetCurrent(Handle context) CALL(STARTED, make_current(context))
API cuCtxGetCurrent(Handle* out) CALL(STARTED, *out = current)
API cuCtxPushCurrent_v2(Handle context) CALL(STARTED, pushed.push_back(current), make_current(context))
API cuCtxPopCurrent_v2(Handle* out) CALL(A_CONTEXT, if (out) *out = current; current = 0; if (!pushed.empty()) current = pushed.back(), pushed.pop_back())
API cuCtxGetDevice(int* out) CALL(A_CONTEXT, *out = current - FIRST_CONTEXT)
API cuCtxSynchronize() CALL(A_CONTEXT, synchronize())

API cuMemGetInfo_v2(u64* free, u64* total) CALL(A_CONTEXT, *total = settings().memory, *free = *total - heap::used())
API cuMemAlloc_v2(u64* out, u64 size) CALL(A_CONTEXT, *out = allocate(size))
API cuMemFree_v2(u64 address) CALL(A_CONTEXT, if (address) heap::release(address))
API cuPointerGetAttribute(u64* out, int attribute, u64 address) CALL(STARTED, *out = device_pointer(attribute, address))
API cuMemHostAlloc(void** out, u64 size, u32) CALL(A_CONTEXT, *out = pin(size))
API cuMemAllocHost_v2(void** out, u64 size) CALL(A_CONTEXT, *out = pin(size))
API cuMemFreeHost(u8* host) CALL(A_CONTEXT, synchronize(), require(state.pinned.erase(host), INVALID_VALUE, "not pinned memory"), free(host))
API cuMemHostRegister_v2(u8* host, u64 size, u32) CALL(A_CONTEXT, state.pinned[host] = size)
API cuMemHostUnregister(u8* host) CALL(A_CONTEXT, synchronize(), require(state.pinned.erase(host), INVALID_VALUE, "not pinned memory"))
API cuMemcpyHtoD_v2(u64 to, const void* from, u64 size) CALL(A_CONTEXT, upload(to, from, size, 0).reach())
API cuMemcpyDtoH_v2(void* to, u64 from, u64 size) CALL(A_CONTEXT, download(to, from, size, 0).reach())
API cuMemcpyDtoD_v2(u64 to, u64 from, u64 size) CALL(A_CONTEXT, copy(to, from, size, 0))
API cuMemcpyHtoDAsync_v2(u64 to, const void* from, u64 size, Handle stream) CALL(A_CONTEXT, upload(to, from, size, stream))
API cuMemcpyDtoHAsync_v2(void* to, u64 from, u64 size, Handle stream) CALL(A_CONTEXT, download(to, from, size, stream))
API cuMemcpyDtoDAsync_v2(u64 to, u64 from, u64 size, Handle stream) CALL(A_CONTEXT, copy(to, from, size, stream))
API cuMemsetD8_v2(u64 to, u8 value, u64 count) CALL(A_CONTEXT, fill(to, value, count, 0))
API cuMemsetD32_v2(u64 to, u32 value, u64 count) CALL(A_CONTEXT, fill(to, value, count, 0))
API cuMemsetD8Async(u64 to, u8 value, u64 count, Handle stream) CALL(A_CONTEXT, fill(to, value, count, stream))
API cuMemsetD32Async(u64 to, u32 value, u64 count, Handle stream) CALL(A_CONTEXT, fill(to, value, count, stream))

API cuStreamCreate(Handle* out, u32 flags) CALL(A_CONTEXT, *out = add(state.streams, std::make_shared<Stream>()), stream_of(*out).blocking = !(flags & 1))
API cuStreamDestroy_v2(Handle stream) CALL(A_CONTEXT, require(stream > 2, INVALID_HANDLE, ""), stream_of(stream).end().reach(), state.streams.erase(stream))
API cuStreamSynchronize(Handle stream) CALL(A_CONTEXT, calls::note("stream", stream), enqueue(stream, {}).reach())
API cuStreamQuery(Handle stream) CALL(A_CONTEXT, query(stream_of(stream).end()))
API cuStreamIsCapturing(Handle stream, int* out) CALL(A_CONTEXT, stream_of(stream), *out = state.captures.count(stream))
API cuStreamBeginCapture_v2(Handle stream, int mode) CALL(A_CONTEXT, begin_capture(stream, mode))
API cuStreamEndCapture(Handle stream, Handle* out) CALL(A_CONTEXT, *out = add(state.graphs, find(state.captures, stream)), state.captures.erase(stream))
API cuStreamWaitEvent(Handle stream, Handle event, u32) CALL(A_CONTEXT, enqueue(stream, {}, find(state.events, event).mark))

API cuEventCreate(Handle* out, u32 flags) CALL(A_CONTEXT, *out = create_event(flags))
API cuEventDestroy_v2(Handle event) CALL(A_CONTEXT, find(state.events, event), state.events.erase(event))
API cuEventRecord(Handle event, Handle stream) CALL(A_CONTEXT, Event& e = find(state.events, event); e.mark = enqueue(stream, {}), e.launches = stream_of(stream).launches)
API cuEventSynchronize(Handle event) CALL(A_CONTEXT, wait_for(find(state.events, event)))
API cuEventQuery(Handle event) CALL(A_CONTEXT, query(find(state.events, event).mark))
API cuEventElapsedTime(float* out, Handle start, Handle stop) CALL(A_CONTEXT, *out = elapsed_milliseconds(find(state.events, start), find(state.events, stop)))

API cuModuleLoadData(Handle* out, const void* image) CALL(A_CONTEXT, *out = add(state.modules, load_module(image)))
API cuModuleUnload(Handle module) CALL(A_CONTEXT, unload(module))
API cuModuleGetFunction(Handle* out, Handle module, const char* name) CALL(A_CONTEXT, *out = function_named(module, name))
API cuFuncGetAttribute(int* out, int attribute, Handle function) CALL(A_CONTEXT, *out = function_attribute(*find(state.functions, function), attribute))
API cuFuncSetAttribute(Handle function, int attribute, int value) CALL(A_CONTEXT, set_function_attribute(*find(state.functions, function), attribute, value))
API cuFuncSetCacheConfig(Handle function, int) CALL(A_CONTEXT, find(state.functions, function))

API cuLaunchKernelEx(const LaunchConfig* config, Handle function, void** parameters, void** extra) CALL(A_CONTEXT, launch(*config, function, parameters, extra))
API cuLaunchKernel(Handle function, u32 gx, u32 gy, u32 gz, u32 bx, u32 by, u32 bz, u32 shared, Handle stream, void** parameters, void** extra)
    CALL(A_CONTEXT, launch({{gx, gy, gz}, {bx, by, bz}, shared, stream}, function, parameters, extra))

API cuGraphCreate(Handle* out, u32 flags) CALL(A_CONTEXT, require(!flags, INVALID_VALUE, "the flags must be 0"), *out = add(state.graphs, Graph{}))
API cuGraphAddKernelNode_v2(Handle* out, Handle graph, const Handle* after, u64 count, const KernelNode* node)
    CALL(A_CONTEXT, *out = add_kernel_node(graph, after, count, *node))
API cuGraphInstantiateWithFlags(Handle* out, Handle graph, u64 flags) CALL(A_CONTEXT, *out = instantiate(graph, flags))
API cuGraphLaunch(Handle graph, Handle stream) CALL(A_CONTEXT, launch_graph(graph, stream))
API cuGraphDestroy(Handle graph) CALL(A_CONTEXT, find(state.graphs, graph), state.graphs.erase(graph))
API cuGraphExecDestroy(Handle graph) CALL(A_CONTEXT, find(state.executables, graph), state.executables.erase(graph))

// Triton's launcher links to these, and calls them only to size printf's buffer.
API cuCtxGetLimit(u64*, int) CALL(A_CONTEXT, require(false, NOT_SUPPORTED, "gpusim has no limits"))
API cuCtxSetLimit(int, u64) CALL(A_CONTEXT, require(false, NOT_SUPPORTED, "gpusim has no limits"))

// No part of CUDA. With these, a tensor on the host can stand for one on the GPU: see pretend_torch.py.
API gpusimHostPointer(void** out, u64 address) CALL(STARTED, *out = device_bytes(address, 1))
API gpusimFinish() CALL(A_CONTEXT, synchronize())
API gpusimBorrow(u64* out, u8* host, u64 size) CALL(STARTED, *out = heap::borrow(host, size))
API gpusimGiveBack(u64 address) CALL(STARTED, heap::give_back(address))

// cuda-bindings finds every function through this one, by its plain name and the CUDA version that gave it its
// present form. As cuda.h says, a version beyond the driver's is refused: cuEventElapsedTime_v2 is asked for as 12080.
static int find_function(const char* name, void** out, int version, u64, int* status) {
  Dl_info own;
  dladdr(reinterpret_cast<void*>(start), &own);
  static void* self = dlopen(own.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  if (version > settings().driver_version) return *out = nullptr, INVALID_VALUE;
  *out = dlsym(self, (name + std::string("_v2")).c_str());
  if (!*out) *out = dlsym(self, name);
  if (status) *status = !*out;
  return SUCCESS;
}

// The loader calls this to resolve the symbol, which no driver before 12.0 has.
extern "C" auto function_finder() { return settings().driver_version >= 12000 ? find_function : nullptr; }
API cuGetProcAddress_v2(const char*, void**, int, u64, int*) __attribute__((ifunc("function_finder")));
