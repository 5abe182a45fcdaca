// CUDA's thread model on one thread of the host.
//
// Blocks run one after another, and a block's threads are fibers, which give way at barriers,
// shuffles and atomic operations. Kernels are compiled with g++'s sanitizers, whose hooks are
// defined here: so every access is checked for bounds, alignment and races, and every signed
// operation for overflow.

#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

namespace {

constexpr int MAX_THREADS = 1024, WARP = 32, STACK = 1 << 17;
enum Outcome { FINISHED, ASSERTED, FAULTED };
enum State { READY, AT_BARRIER, AT_SHUFFLE, DONE };

struct Fiber {
  jmp_buf context;
  bool started;
  State state;
  int line;
  uint64_t offered, received;
  int source;
};

// Who last touched a byte. An epoch is a block's time between two barriers.
struct Stamp { uint32_t epoch : 21, thread : 11; };
struct Shadow { Stamp writer, reader; };
constexpr int SEVERAL = MAX_THREADS;

struct Region { uintptr_t start, size; Shadow* shadow; };

struct Launch {
  long (*entry)(const void*);
  const void* block;
  long blocks, threads;
  const uintptr_t* regions;  // starts and sizes; with none, global memory is not checked
  long region_count;
  uintptr_t shared_start, shared_stop;
  uint64_t seed;
  long outcome;
  long loaded, stored;  // bytes of global memory
  char message[256];
};

Launch* launch;
Fiber fibers[MAX_THREADS];
char* stacks;
jmp_buf scheduler, caller;
unsigned thread, block, epoch, first_epoch;
Region* regions;
Region shared, *recent;

[[noreturn]] void stop(Outcome outcome, const char* format, ...) {
  int used = snprintf(launch->message, sizeof launch->message, "block %u, thread %u: ", block, thread);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(launch->message + used, sizeof launch->message - used, format, arguments);
  va_end(arguments);
  launch->outcome = outcome;
  for (Fiber& fiber : fibers) fiber.started = false;
  _longjmp(caller, 1);
}

void give_way(State state, int line) {
  Fiber& self = fibers[thread];
  self.state = state;
  self.line = line;
  if (!_setjmp(self.context)) _longjmp(scheduler, 1);
}

void serve() {
  for (;;) {
    launch->entry(launch->block);
    give_way(DONE, 0);
  }
}

void resume(unsigned number) {
  thread = number;
  if (_setjmp(scheduler)) return;
  if (fibers[thread].started) _longjmp(fibers[thread].context, 1);
  fibers[thread].started = true;
  static ucontext_t fresh;
  getcontext(&fresh);
  fresh.uc_stack = {.ss_sp = stacks + (size_t)thread * STACK, .ss_size = STACK};
  makecontext(&fresh, serve, 0);
  setcontext(&fresh);
}

uint64_t draw() {
  launch->seed = launch->seed * 6364136223846793005ull + 1442695040888963407ull;
  return launch->seed >> 33;
}

// Whether the threads from `first` on all wait at one line. None may be elsewhere for good.
bool have_met(int first, int count, State state, const char* what) {
  int waiting = -1;
  for (int k = first; k < first + count; ++k) {
    if (fibers[k].state == READY || (fibers[k].state == AT_SHUFFLE && state == AT_BARRIER)) return false;
    if (fibers[k].state == state) waiting = k;
  }
  if (waiting < 0) return false;
  for (thread = first; (int)thread < first + count; ++thread)
    if (fibers[thread].state != state || fibers[thread].line != fibers[waiting].line)
      stop(FAULTED, "divergent %s: it misses the one at line %d", what, fibers[waiting].line);
  return true;
}

void run_block() {
  const int threads = launch->threads;
  first_epoch = ++epoch;
  for (int k = 0; k < threads; ++k) fibers[k].state = READY;
  for (bool busy = true; busy;) {
    busy = false;
    // Threads start in a new order each time, since a GPU promises none.
    const int start = draw() % threads, step = draw() % 2 ? 1 : threads - 1;
    for (int k = 0, next = start; k < threads; ++k, next = (next + step) % threads)
      if (fibers[next].state == READY) resume(next), busy = true;
    for (int first = 0; first < threads; first += WARP)
      if (have_met(first, WARP, AT_SHUFFLE, "shuffle"))
        for (int k = first; k < first + WARP; ++k) {
          fibers[k].received = fibers[first + fibers[k].source].offered;
          fibers[k].state = READY;
        }
    if (have_met(0, threads, AT_BARRIER, "barrier")) {
      ++epoch;
      for (int k = 0; k < threads; ++k) fibers[k].state = READY;
    }
  }
}

bool holds(const Region& region, uintptr_t address, size_t size) {
  return address >= region.start && address + size <= region.start + region.size;
}

Region* find(uintptr_t address, size_t size, const char* verb) {
  if (address - (uintptr_t)stacks - (size_t)thread * STACK < STACK) return nullptr;
  if (address == (uintptr_t)launch->block) return nullptr;
  if (holds(shared, address, size)) return &shared;
  if (recent && holds(*recent, address, size)) return recent;
  for (recent = regions; recent < regions + launch->region_count; ++recent)
    if (holds(*recent, address, size)) return recent;
  recent = nullptr;
  if (launch->regions) stop(FAULTED, "%s %zu bytes out of bounds, at %#zx", verb, size, address);
  return nullptr;
}

bool is_concurrent(Stamp stamp, bool is_shared) {
  if (stamp.epoch < first_epoch) return stamp.epoch && !is_shared;
  return stamp.epoch == epoch && stamp.thread != thread;
}

void touch(const void* pointer, size_t size, bool writes) {
  const uintptr_t address = (uintptr_t)pointer;
  const char* verb = writes ? "writes" : "reads";
  Region* region = find(address, size, verb);
  if (!region) return;
  const bool is_shared = region == &shared;
  if (!is_shared) (writes ? launch->stored : launch->loaded) += size;
  const Stamp mine = {epoch, thread};
  for (Shadow *byte = region->shadow + (address - region->start), *end = byte + size; byte < end; ++byte) {
    const bool is_read = is_concurrent(byte->reader, is_shared);
    if (is_concurrent(byte->writer, is_shared) || (writes && is_read))
      stop(FAULTED, "%s %#zx in a race with another thread", verb, address);
    if (!writes && is_shared && byte->writer.epoch < first_epoch)
      stop(FAULTED, "reads shared memory that its block has not written");
    if (writes) byte->writer = mine;
    else if (is_read) byte->reader.thread = SEVERAL;
    else byte->reader = mine;
  }
}

Region watch(uintptr_t start, uintptr_t size) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  return {start, size, (Shadow*)mmap(0, (size + 1) * sizeof(Shadow), PROT_READ | PROT_WRITE, flags, -1, 0)};
}

void forget(const Region& region) { munmap(region.shadow, (region.size + 1) * sizeof(Shadow)); }

}  // namespace

extern "C" {

void shim_launch(Launch* given) {
  launch = given;
  if (!stacks)
    stacks = (char*)mmap(0, (size_t)MAX_THREADS * STACK, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  regions = (Region*)calloc(launch->region_count + 1, sizeof(Region));
  for (long k = 0; k < launch->region_count; ++k)
    regions[k] = watch(launch->regions[2 * k], launch->regions[2 * k + 1]);
  shared = watch(launch->shared_start, launch->shared_stop - launch->shared_start);
  recent = nullptr;
  epoch = 0;
  if (!_setjmp(caller)) {
    const bool backwards = draw() % 2;
    for (long k = 0; k < launch->blocks; ++k) {
      block = backwards ? launch->blocks - 1 - k : k;
      run_block();
    }
  }
  for (long k = 0; k < launch->region_count; ++k) forget(regions[k]);
  forget(shared);
  free(regions);
}

unsigned shim_thread() { return thread; }
unsigned shim_block() { return block; }
unsigned shim_threads() { return launch->threads; }
unsigned shim_blocks() { return launch->blocks; }
void shim_barrier(int line) { give_way(AT_BARRIER, line); }

uint64_t shim_shuffle(unsigned mask, uint64_t bits, int lane, int line) {
  if (mask != ~0u) stop(FAULTED, "the shim shuffles only whole warps");
  fibers[thread].offered = bits;
  fibers[thread].source = lane % WARP;
  give_way(AT_SHUFFLE, line);
  return fibers[thread].received;
}

// Atomic and volatile accesses may race.
void shim_atomic(const volatile void* address, int size) {
  if ((uintptr_t)address % size) stop(FAULTED, "misaligned atomic access at %p", address);
  find((uintptr_t)address, size, "atomically accesses");
  give_way(READY, 0);
}

void __assertfail(const char* message, const char*, unsigned, const char*, unsigned long) {
  stop(ASSERTED, "%s", message);
}

float from_float16(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }
uint16_t to_float16(float x) { return __builtin_bit_cast(uint16_t, (_Float16)x); }

#define HOOKS(size) \
  void __tsan_read##size(void* address) { touch(address, size, false); } \
  void __tsan_write##size(void* address) { touch(address, size, true); } \
  void __tsan_volatile_read##size(void* address) { shim_atomic(address, size); } \
  void __tsan_volatile_write##size(void* address) { shim_atomic(address, size); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* address, size_t size) { touch(address, size, false); }
void __tsan_write_range(void* address, size_t size) { touch(address, size, true); }
void __tsan_init() {}

struct Place { const char* file; unsigned line; };
#define UNDEFINED(name, what) \
  void __ubsan_handle_##name(Place* place) { stop(FAULTED, what " at line %u", place->line); }
UNDEFINED(type_mismatch_v1, "misaligned access")
UNDEFINED(out_of_bounds, "array index out of bounds")
UNDEFINED(add_overflow, "signed overflow")
UNDEFINED(sub_overflow, "signed overflow")
UNDEFINED(mul_overflow, "signed overflow")
UNDEFINED(negate_overflow, "signed overflow")
UNDEFINED(divrem_overflow, "division by zero, or its overflow")
UNDEFINED(shift_out_of_bounds, "shift out of range")
}
