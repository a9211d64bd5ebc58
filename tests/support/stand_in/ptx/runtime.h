// What the C that `ptx` writes is compiled with. It includes no header, to keep compiling quick.
//
// Every register is 64 bits wide and holds the bits of its value.
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef unsigned __int128 u128;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long long s64;
typedef __int128 s128;

int dprintf(int file, const char* format, ...);
void abort(void);

#define REINTERPRET(From, To, value) \
  ((union {                          \
    From from;                       \
    To to;                           \
  }){value})                         \
      .to

// `from_<type>` reads a register as a float type, and `to_<type>` rounds to it and gives the bits.
#define from_f64(bits) REINTERPRET(u64, double, bits)
#define to_f64(x) REINTERPRET(double, u64, x)
#define from_f32(bits) REINTERPRET(u32, float, bits)
#define to_f32(x) ((u64)REINTERPRET(float, u32, x))
#define from_bf16(bits) from_f32((bits) << 16)
static float from_f16(u64 bits) { return REINTERPRET(u16, _Float16, bits); }
static u64 to_f16(float x) { return REINTERPRET(_Float16, u16, x); }
static u64 to_bf16(float x) {
  const u32 bits = to_f32(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// A fused multiply-add that rounds down, which the library's `expf` relies on.
static float fma_down(float a, float b, float c) {
  const double exact = (double)a * b + c;
  const float nearest = exact;
  return nearest > exact ? __builtin_nextafterf(nearest, -__builtin_inff()) : nearest;
}

static double saturate(double x) { return x > 0 ? x < 1 ? x : 1 : 0; }

// A float as an integer between two limits.
static s128 clamp_to_integer(double x, s128 least, s128 most) {
  return x != x ? 0 : x <= least ? least : x >= most ? most : (s128)x;
}

// Each nibble of the selector picks a byte of the pair. Its top bit spreads that byte's sign.
static u64 permute(u32 low, u32 high, u32 selector) {
  const u64 pair = (u64)high << 32 | low;
  u64 result = 0;
  for (int n = 0; n < 4; ++n, selector >>= 4) {
    const s8 byte = pair >> 8 * (selector & 7);
    result |= (u64)(u8)(selector & 8 ? byte >> 7 : byte) << 8 * n;
  }
  return result;
}

static void unsupported(const char* instruction) {
  dprintf(2, "The stand-in GPU cannot run this PTX: %s\n", instruction);
  abort();
}

typedef struct {
  u32 grid[3], block[3];
} Dimensions;

// The launch that is running, and its current block.
static const void* const* parameters;
static Dimensions dimensions;
static u32 block_index[3];
static char shared_memory[256 << 10] __attribute__((aligned(1024)));
static u64 shuffled[1024];

// A thread is a function that returns when it ends or must wait. It keeps its registers in a
// structure, so that the next call can go on from there.
typedef enum { kStarts, kWaitsForWarp, kWaitsForBlock, kEnded } Pause;
typedef Pause (*Thread)(u32 thread, int is_starting);

// Each warp runs until all its threads wait for the block, and then the next warp has its turn.
static void run_block(Thread run, u32 threads) {
  Pause pauses[1024];
  for (u32 n = 0; n < threads; ++n) pauses[n] = kStarts;
  for (int is_running = 1; is_running;) {
    for (u32 first = 0; first < threads; first += 32) {
      for (int warp_can_run = 1; warp_can_run;) {
        warp_can_run = 0;
        for (u32 n = first; n < first + 32 && n < threads; ++n) {
          if (pauses[n] <= kWaitsForWarp) pauses[n] = run(n, pauses[n] == kStarts);
          warp_can_run |= pauses[n] == kWaitsForWarp;
        }
      }
    }
    is_running = 0;
    for (u32 n = 0; n < threads; ++n) {
      if (pauses[n] == kWaitsForBlock) pauses[n] = kWaitsForWarp, is_running = 1;
    }
  }
}

static void run_grid(Thread run, const void* const* given, const Dimensions* sizes) {
  parameters = given, dimensions = *sizes;
  for (block_index[2] = 0; block_index[2] < sizes->grid[2]; ++block_index[2]) {
    for (block_index[1] = 0; block_index[1] < sizes->grid[1]; ++block_index[1]) {
      for (block_index[0] = 0; block_index[0] < sizes->grid[0]; ++block_index[0]) {
        run_block(run, sizes->block[0] * sizes->block[1] * sizes->block[2]);
      }
    }
  }
}
