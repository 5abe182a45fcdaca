// What NVRTC declares for device code, for g++. It goes before a generated source, which is
// compiled unchanged. `shim.cpp` has the threads, and checks every access to memory.

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static __attribute__((section("shim_shared")))
#define UNCHECKED __attribute__((no_sanitize("thread")))

struct ShimIndex { unsigned x; };

extern "C" {
unsigned shim_thread() __attribute__((const)), shim_block() __attribute__((const));
unsigned shim_threads() __attribute__((const)), shim_blocks() __attribute__((const));
void shim_barrier(int line);
unsigned long long shim_shuffle(unsigned mask, unsigned long long bits, int lane, int line);
void shim_atomic(const volatile void* address, int size);
void __assertfail(const char* message, const char* file, unsigned line, const char* function,
                  unsigned long size) __attribute__((noreturn));
extern char __start_shim_shared[] __attribute__((weak, visibility("hidden")));
extern char __stop_shim_shared[] __attribute__((weak, visibility("hidden")));
char* shim_shared_start() { return __start_shim_shared; }
char* shim_shared_stop() { return __stop_shim_shared; }

#define UNARY(name) double name(double) __attribute__((const)); float name##f(float) __attribute__((const));
#define BINARY(name) double name(double, double) __attribute__((const)); float name##f(float, float) __attribute__((const));
UNARY(sqrt) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(fabs) UNARY(exp) UNARY(expm1)
UNARY(log) UNARY(log1p) UNARY(tanh) UNARY(erf) UNARY(sin) UNARY(cos)
BINARY(copysign) BINARY(pow) BINARY(atan2) BINARY(fmod) BINARY(fmax) BINARY(fmin)
double fma(double, double, double);
float fmaf(float, float, float);
float from_float16(unsigned short bits) __attribute__((const));
unsigned short to_float16(float x) __attribute__((const));
}

#define threadIdx (ShimIndex{shim_thread()})
#define blockIdx (ShimIndex{shim_block()})
#define blockDim (ShimIndex{shim_threads()})
#define gridDim (ShimIndex{shim_blocks()})
#define __syncthreads() shim_barrier(__LINE__)

#define __fadd_rn(a, b) ((float)(a) + (float)(b))
#define __fsub_rn(a, b) ((float)(a) - (float)(b))
#define __fmul_rn(a, b) ((float)(a) * (float)(b))
#define __dadd_rn(a, b) ((double)(a) + (double)(b))
#define __dsub_rn(a, b) ((double)(a) - (double)(b))
#define __dmul_rn(a, b) ((double)(a) * (double)(b))
#define __uint_as_float(bits) __builtin_bit_cast(float, (unsigned)(bits))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, (float)(x))
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }

template <class T> T __shfl_sync(unsigned mask, T value, int lane, int line = __builtin_LINE()) {
  static_assert(sizeof(T) >= 4, "CUDA shuffles nothing narrower than an int");
  union { T value; unsigned long long bits; } word = {};
  word.value = value;
  word.bits = shim_shuffle(mask, word.bits, lane, line);
  return word.value;
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int flip, int line = __builtin_LINE()) {
  return __shfl_sync(mask, value, (shim_thread() % 32) ^ flip, line);
}

// Another thread may run before each atomic operation, and none runs during it.
#define ATOMIC(name, result) \
  template <class T> UNCHECKED T name(T* address, T value) { \
    shim_atomic(address, sizeof(T)); \
    T old = *address; \
    *address = result; \
    return old; \
  }
ATOMIC(atomicAdd, old + value)
ATOMIC(atomicExch, value)
ATOMIC(atomicMin, value < old ? value : old)
ATOMIC(atomicMax, value > old ? value : old)

template <class T> UNCHECKED T atomicCAS(T* address, T expected, T value) {
  shim_atomic(address, sizeof(T));
  T old = *address;
  if (old == expected) *address = value;
  return old;
}

// A kernel's one parameter is copied from the argument block, as the driver does.
template <class Block> UNCHECKED long shim_call(void (*kernel)(Block), const void* block) {
  if (block) kernel(*(const Block*)block);
  return sizeof(Block);
}

inline long shim_call(void (*kernel)(), const void* block) {
  if (block) kernel();
  return 0;
}
