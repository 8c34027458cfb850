// The twins of the functions in templates/cuda/ptx.cuh and imma_ptx.cuh. The longer ones are in ptx.cpp.
#pragma once
#include "device.h"
#include "hopper.h"

unsigned char* dynamic_shared();

float f16_to_float(unsigned bits);
unsigned float_to_f16(float value);
unsigned float_to_bf16(float value);
inline unsigned mask_and_flip(unsigned word, unsigned mask, unsigned flip) { return (word & mask) ^ flip; }
unsigned pick_bytes(unsigned low, unsigned high, unsigned selector);
int dot_bytes(unsigned a, unsigned b, int sum);
inline unsigned shared_byte(const void* table, unsigned indices, int i) { return ((const unsigned char*)table)[dot_bytes(indices, 1u << 8 * i, 0)]; }
unsigned add_bytes(unsigned word, unsigned sum);
unsigned subtract_f16x2(unsigned a, unsigned b);
unsigned subtract_bf16x2(unsigned a, unsigned b);
unsigned multiply_add_f16x2(unsigned a, unsigned b, unsigned c);
unsigned multiply_add_bf16x2(unsigned a, unsigned b, unsigned c);
unsigned pack_f16x2(float low, float high);
unsigned pack_bf16x2(float low, float high);

void mma_f16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1, int line = __builtin_LINE());
void mma_bf16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1, int line = __builtin_LINE());
void mma_i8_k32(int (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1, int line = __builtin_LINE());
void mma_u8_k32(int (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1, int line = __builtin_LINE());
void mma_i8_k16(int (&c)[4], unsigned a0, unsigned a1, unsigned b0, int line = __builtin_LINE());
void load_matrix(unsigned& upper, unsigned& lower, const void* row, int line = __builtin_LINE());
void load_four_matrices(unsigned (&words)[4], const void* row, int line = __builtin_LINE());

void copy_async(void* shared, const void* global, bool exists, int line = __builtin_LINE());
void commit_copies();
namespace emulator { void deliver_copies(unsigned pending); }
template <int PENDING> void await_copies() { emulator::deliver_copies(PENDING); }

inline uint4 load_once(const uint4* global) { return *global; }

// Kernels never overlap here.
inline void admit_next_kernel() {}
inline void await_earlier_kernels() {}
