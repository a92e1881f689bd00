// Memory by address. An address, or a pitch between two, is a pair of words on devices without INT64.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_8bit_storage : require

#define Pitch Address

#ifdef INT64
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#define Address uint64_t

Address advance(Address address, uint index, Pitch pitch) { return address + index * pitch; }
Address advance(Address address, uint index, uint pitch) { return advance(address, index, Pitch(pitch)); }
#else
#extension GL_EXT_buffer_reference_uvec2 : require
#define Address uvec2

Address advance(Address address, uint index, Pitch pitch) {
  uint high, low, carry;
  umulExtended(index, pitch.x, high, low);
  low = uaddCarry(address.x, low, carry);
  return Address(low, address.y + high + carry + index * pitch.y);
}
Address advance(Address address, uint index, uint pitch) { return advance(address, index, Pitch(pitch, 0)); }
#endif

#define CEIL_DIV(value, step) (((value) + (step) - 1) / (step))
#define LARGER(a, b) ((a) > (b) ? (a) : (b))

layout(buffer_reference, buffer_reference_align = 16) buffer Quads { uvec4 at[]; };
layout(buffer_reference, buffer_reference_align = 8) buffer Pairs { uvec2 at[]; };
layout(buffer_reference, buffer_reference_align = 4) buffer Words { uint at[]; };
layout(buffer_reference, buffer_reference_align = 2) buffer Halves { uint16_t at[]; };
layout(buffer_reference, buffer_reference_align = 1) buffer Bytes { uint8_t at[]; };

bool is_null(Address address) { return address == Address(0); }
bool is_aligned(Address address, uint bytes) { return uint(address) % bytes == 0; }

// `bits` is 8, 16 or 32.
uint load_bits(uint bits, Address address, uint index) {
  if (bits == 32) return Words(address).at[index];
  return bits == 16 ? uint(Halves(address).at[index]) : uint(Bytes(address).at[index]);
}

void store_bits(uint bits, Address address, uint index, uint value) {
  if (bits == 32) {
    Words(address).at[index] = value;
  } else if (bits == 16) {
    Halves(address).at[index] = uint16_t(value);
  } else {
    Bytes(address).at[index] = uint8_t(value);
  }
}
